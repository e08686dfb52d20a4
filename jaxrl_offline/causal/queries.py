"""Questions put to a model: its episodes, a policy's value, the best plan, and its distance from another model."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl_offline.causal.model import TINY, CausalModel
from jaxrl_offline.causal.planning import PlanningHorizon
from jaxrl_offline.causal.policy import ACTOR_CRITIC_UPDATES, BeliefPolicy, Planner, make_plan
from jaxrl_offline.causal.simulation import Arrival, draw
from jaxrl_offline.causal.vocabulary import UNKNOWN
from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.io.arrays import assemble
from jaxrl_offline.data.limits import check_fits_memory
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import are_text
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.draws import seed_key
from jaxrl_offline.errors import InputError
from jaxrl_offline.policies import Policy
from jaxrl_offline.settings import Count, Fraction, Seed, validated

_BLOCK_EPISODES = 500


@dataclass(frozen=True)
class _Query:
    horizon: Count | None
    episodes: Count = 1
    seed: Seed = 0
    gamma: Fraction = 1.0
    epsilon: Fraction = 0.0
    planner: Planner = "auto"


@dataclass(frozen=True)
class ModelValue:
    value: float
    standard_error: float
    """From drawing episodes. It says nothing of how wrong the model may be."""
    gamma: float
    horizon: int


def plan(
    model: CausalModel, horizon: int | None, *, gamma: float = 1.0, planner: Planner = "auto", seed: int = 0
) -> BeliefPolicy:
    """The policy that planning in `model` finds. A horizon of None is infinite."""
    query = validated(_Query(horizon, seed=seed, gamma=gamma, planner=planner))
    outlook = PlanningHorizon.of(query.horizon, query.gamma)
    return BeliefPolicy(model, _plan(seed_key(seed), model, query.gamma, outlook, planner, ACTOR_CRITIC_UPDATES))


_plan = jax.jit(make_plan, static_argnums=(3, 4, 5))


def sample_episodes(
    model: CausalModel,
    policy: Policy | None = None,
    *,
    episodes: int,
    horizon: int,
    epsilon: float = 0.0,
    privileged: bool = False,
    seed: int = 0,
) -> ReplayBuffer:
    """Online episodes of a policy, or of uniform actions. With `privileged`, offline ones of the model's own expert."""
    if privileged and policy is not None:
        raise InputError("Privileged episodes follow the model's own expert. Leave the policy out.")
    arrivals, actions, playing = _episodes(model, policy, _Query(horizon, episodes, seed, epsilon=epsilon), privileged)
    observations = np.asarray(model.observations)[arrivals.observation]
    rewards, labels = np.asarray(model.rewards)[arrivals.reward], np.asarray(model.actions)[actions[playing]]
    ends = playing & ~np.pad(playing[:, 1:], ((0, 0), (0, 1)))
    before, earned = observations[:, :-1][playing], rewards[:, 1:][playing]
    taken = np.unique(actions[playing])
    space = model.scaling.action_space
    if not (model.scaling.schema and model.scaling.schema.allowed):  # Otherwise its columns go with every label.
        space = Discrete.of(tuple(model.action_labels[at] for at in taken))
        labels = space.labels[np.searchsorted(taken, actions[playing])]
    scaling = Scaling.fit(before, earned, space, model.scaling.schema, model.scaling.minimize)
    terminated = np.asarray(arrivals.ending)[:, 1:][playing] == 1
    return assemble(before, labels, earned, observations[:, 1:][playing], terminated, ends[playing], scaling).replace(
        offline=np.full(len(playing), privileged),
        first_rewards=rewards[:, 0] if model.knows_first_reward else None,
        options=DataOptions(minimize=scaling.minimize),
    )


def model_value(
    model: CausalModel,
    policy: Policy | None,
    *,
    horizon: int,
    gamma: float = 1.0,
    episodes: int = 10_000,
    seed: int = 0,
) -> ModelValue:
    """The mean return in the model of a policy, or of uniform actions."""
    arrivals, _, playing = _episodes(model, policy, _Query(horizon, episodes, seed, gamma))
    rewards = np.asarray(model.rewards, np.float64)[arrivals.reward[:, 1:]] * playing
    returns = rewards @ float(gamma) ** np.arange(playing.shape[1])
    error = returns.std(ddof=1) / math.sqrt(len(returns)) if len(returns) > 1 else math.inf
    return ModelValue(float(returns.mean()), float(error), gamma, horizon)


def js_divergence(
    model: CausalModel, other: CausalModel, *, horizon: int, episodes: int = 10_000, seed: int = 0
) -> float:
    """The Jensen-Shannon divergence, in nats, between two models' episodes under uniform actions, by sampling."""
    total = 0.0
    for offset, (source, rival) in enumerate([(model, other), (other, model)]):
        drawn = _episodes(source, None, _Query(horizon, episodes, seed + offset))
        first_reward = bool(model.knows_first_reward and other.knows_first_reward)
        ours, theirs = (
            np.asarray(_scores(judge, source, *drawn, first_reward), np.float64) for judge in (source, rival)
        )
        # The entropy of the guess at which model drew the episode. It varies far less than the log-ratio.
        share = np.exp(ours - np.logaddexp(ours, theirs)).clip(1e-15, 1 - 1e-15)
        total += math.log(2) + np.mean(share * np.log(share) + (1 - share) * np.log1p(-share))
    return max(0.0, float(total / 2))


def _episodes(
    model: CausalModel, policy: Policy | None, query: _Query, privileged: bool = False
) -> tuple[Arrival, np.ndarray, np.ndarray]:
    """By episode and time: arrivals (one more than the steps), actions' symbols, and whether the step happened."""
    query = validated(query)
    if query.horizon is None or not isinstance(model, CausalModel) or not isinstance(policy, Policy | None):
        raise InputError("Drawing episodes needs a model (a causal policy's .model), a Policy or None, and a horizon.")
    check_fits_memory(query.episodes * query.horizon * (40 + 4 * model.scaling.width), "The episodes would take")
    if isinstance(policy, BeliefPolicy):
        _check_same_words(policy.scaling, model.scaling)
    # Whole blocks, so that a new count seldom compiles anew.
    keys = jax.random.split(seed_key(query.seed), (-(-query.episodes // _BLOCK_EPISODES), _BLOCK_EPISODES))
    blocks = [_play(model, policy, block, query.epsilon, query.horizon, privileged) for block in keys]
    arrivals, actions = jax.tree.map(lambda *parts: np.concatenate(parts)[: query.episodes], *blocks)
    playing = np.cumsum(arrivals.ending[:, :-1], axis=1) == 0
    allowed = np.asarray(model.allowed(model.observations))[arrivals.observation[:, :-1], actions]
    if ((actions == UNKNOWN) | ~allowed)[playing].any():
        raise InputError("The policy takes an action that is not allowed, or that the model's log never held.")
    return arrivals, actions, playing


def _check_same_words(ours: Scaling, theirs: Scaling) -> None:
    def words(scaling: Scaling) -> list[Any]:
        columns = scaling.schema.columns if scaling.schema else ()
        labels = [*(column.categories for column in columns), tuple(scaling.action_space.describe()["labels"])]
        return [values for values in labels if are_text(values)]

    if words(ours) != words(theirs):
        raise InputError("The policy and the model were trained on logs with different text labels.")


@partial(jax.jit, static_argnums=(4, 5))
@partial(jax.vmap, in_axes=(None, None, 0, None, None, None))
def _play(
    model: CausalModel, policy: Policy | None, key: PRNGKeyArray, epsilon: Array, horizon: int, privileged: bool
) -> tuple[Arrival, Array]:
    def step(carry: tuple[Arrival, Any], randomness: tuple[Array, PRNGKeyArray]) -> tuple[tuple, tuple]:
        (arrival, memory), (uniforms, key) = carry, randomness
        action = draw(model.allowed(model.observations[arrival.observation]), uniforms[4])
        if privileged or policy:
            if policy:
                proposed = model.action_symbol(policy.decide(memory, key))
            else:
                weights = model.tables.expert[arrival.member, arrival.state]
                proposed = draw(weights * model.allowed(model.observations[arrival.observation]), uniforms[4])
            action = jnp.where(uniforms[5] < epsilon, action, proposed)
        arrival = arrival.after(model, action, uniforms[:4])
        if policy:
            seen = model.actions[action], model.rewards[arrival.reward], model.observations[arrival.observation]
            memory = policy.observe(memory, *seen)
        return (arrival, memory), (arrival, action)

    model_key, policy_key = jax.random.split(key)
    uniforms = jax.random.uniform(model_key, (horizon + 1, 6))
    first, memory = Arrival.first(model, uniforms[0]), None
    if policy:
        reward = jnp.where(model.knows_first_reward, model.rewards[first.reward], jnp.nan)
        memory = policy.observe_first_reward(policy.start(model.observations[first.observation]), reward)
    _, (later, actions) = jax.lax.scan(step, (first, memory), (uniforms[1:], jax.random.split(policy_key, horizon)))
    return jax.tree.map(lambda head, tail: jnp.append(head, tail), first, later), actions


@jax.jit
def _scores(
    judge: CausalModel, source: CausalModel, arrivals: Arrival, actions: Array, playing: Array, first_reward: Array
) -> Array:
    """Log-probabilities under `judge` of episodes in `source`'s symbols. Values that it never saw are impossible."""
    observations = jax.vmap(judge.alphabet.observation_symbol)(source.observations)[arrivals.observation]
    rewards = jax.vmap(judge.alphabet.reward_symbol)(source.rewards)[arrivals.reward]
    actions = jax.vmap(judge.action_symbol)(source.actions)[actions]
    # An end at the horizon cannot be told from a time-out.
    endings = arrivals.ending.at[:, -1].set(UNKNOWN)
    counted = jnp.ones_like(rewards, bool).at[:, 0].set(first_reward)
    possible = (observations != UNKNOWN) & ((rewards != UNKNOWN) | ~counted) & (endings < judge.alphabet.sizes[2])
    events = jnp.stack(
        [observations, jnp.where(counted, rewards, UNKNOWN), endings, jnp.full_like(endings, UNKNOWN)], -1
    )

    def step(belief: Array, position: tuple[Array, Array]) -> tuple[Array, Array]:
        joint = belief * judge.tables.likelihoods(position[0])
        evidence = jnp.maximum(joint.sum(), TINY)
        return judge.moved(joint / evidence, position[1]), jnp.log(evidence)

    def of_episode(positions: tuple[Array, Array]) -> Array:
        return jax.lax.scan(step, judge.given(judge.tables.start, ending=0), positions)[1]

    logs = jax.lax.map(of_episode, (events, jnp.pad(actions, ((0, 0), (0, 1)))), batch_size=_BLOCK_EPISODES)
    happened = jnp.pad(playing, ((0, 0), (1, 0)), constant_values=True)
    return jnp.where(happened, jnp.where(possible, logs, -jnp.inf), 0).sum(axis=1)
