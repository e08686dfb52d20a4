"""These functions query a causal model for its episodes, a policy's value, a plan, or its distance from another."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl_offline.causal.model import TINY, CausalModel
from jaxrl_offline.causal.planning import ACTOR_CRITIC_UPDATES, Planner, PlanningHorizon, make_plan
from jaxrl_offline.causal.policy import BeliefPolicy
from jaxrl_offline.causal.simulation import LatentStep, draw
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
from jaxrl_offline.settings import UNCHECKED, Count, Fraction, Seed, validating

_BLOCK_EPISODES = 500


@dataclass(frozen=True)
class ModelValue:
    """A model value is a policy's mean return over episodes drawn from a causal model."""

    value: float
    standard_error: float
    """The error from drawing finitely many episodes. It says nothing of how wrong the model may be."""
    gamma: float
    horizon: int


@validating
def plan(
    model: Annotated[CausalModel, UNCHECKED],
    horizon: Count | None,
    *,
    gamma: Fraction = 1.0,
    planner: Planner = "auto",
    seed: Seed = 0,
) -> BeliefPolicy:
    """Plan in a causal model, and return the policy.

    Args:
        model: A causal policy's `model`, or a task's true one.
        horizon: The steps in an episode, or None for no limit.
        gamma: The discount.
        planner: `"point_based"` value iteration, an `"actor_critic"` on beliefs, or `"auto"` for the first where it is
            affordable.
        seed: Fixes the beliefs that the planner visits.
    """
    _check_types(model)
    planning_horizon = PlanningHorizon.of(horizon, gamma)
    return BeliefPolicy(model, _plan(seed_key(seed), model, gamma, planning_horizon, planner, ACTOR_CRITIC_UPDATES))


_plan = jax.jit(make_plan, static_argnums=(3, 4, 5))


@validating
def sample_episodes(
    model: Annotated[CausalModel, UNCHECKED],
    policy: Annotated[Policy | None, UNCHECKED] = None,
    *,
    episodes: Count,
    horizon: Count,
    epsilon: Fraction = 0.0,
    privileged: bool = False,
    seed: Seed = 0,
) -> ReplayBuffer:
    """Draw a log of episodes from a causal model.

    Args:
        model: A causal policy's `model`, or a task's true one.
        policy: The policy to follow. Without one, actions are uniform.
        episodes: How many episodes to draw.
        horizon: The most steps in an episode.
        epsilon: The chance of a uniform action at each step.
        privileged: Follow the model's own expert, who sees the hidden state, in place of a policy.
        seed: Fixes the draws.

    Returns:
        The log. Its episodes are marked offline if they are privileged, and otherwise online.
    """
    if privileged and policy is not None:
        raise InputError("Privileged episodes follow the model's own expert. Leave the policy out.")
    latents, actions, playing = _episodes(model, policy, episodes, horizon, seed, epsilon, privileged)
    observations = np.asarray(model.observations)[latents.observation]
    rewards, labels = np.asarray(model.rewards)[latents.reward], np.asarray(model.actions)[actions[playing]]
    ends = playing & ~np.pad(playing[:, 1:], ((0, 0), (0, 1)))
    before, earned = observations[:, :-1][playing], rewards[:, 1:][playing]
    taken = np.unique(actions[playing])
    space = model.scaling.action_space
    if not (model.scaling.schema and model.scaling.schema.allowed):  # Otherwise its columns go with every label.
        space = Discrete.of(tuple(model.action_labels[at] for at in taken))
        labels = space.labels[np.searchsorted(taken, actions[playing])]
    scaling = Scaling.fit(before, earned, space, model.scaling.schema, model.scaling.minimize)
    terminated = np.asarray(latents.ending)[:, 1:][playing] == 1
    return assemble(before, labels, earned, observations[:, 1:][playing], terminated, ends[playing], scaling).replace(
        offline=np.full(len(playing), privileged),
        first_rewards=rewards[:, 0] if model.knows_first_reward else None,
        options=DataOptions(minimize=scaling.minimize),
    )


@validating
def model_value(
    model: Annotated[CausalModel, UNCHECKED],
    policy: Annotated[Policy | None, UNCHECKED],
    *,
    horizon: Count,
    gamma: Fraction = 1.0,
    episodes: Count = 10_000,
    seed: Seed = 0,
) -> ModelValue:
    """Estimate a policy's mean return in a causal model, by drawing episodes.

    Args:
        model: A causal policy's `model`, or a task's true one.
        policy: The policy to follow, or None for uniform actions.
        horizon: The most steps in an episode.
        gamma: The discount.
        episodes: How many episodes to draw.
        seed: Fixes the draws.
    """
    latents, _, playing = _episodes(model, policy, episodes, horizon, seed)
    rewards = np.asarray(model.rewards, np.float64)[latents.reward[:, 1:]] * playing
    returns = rewards @ float(gamma) ** np.arange(playing.shape[1])
    error = returns.std(ddof=1) / math.sqrt(len(returns)) if len(returns) > 1 else math.inf
    return ModelValue(float(returns.mean()), float(error), gamma, horizon)


@validating
def js_divergence(
    model: Annotated[CausalModel, UNCHECKED],
    other: Annotated[CausalModel, UNCHECKED],
    *,
    horizon: Count,
    episodes: Count = 10_000,
    seed: Seed = 0,
) -> float:
    """Estimate the Jensen-Shannon divergence, in nats, between two models' episodes under uniform actions.

    Args:
        model: One causal model.
        other: Another, whose labels are numbers or the same as the first one's.
        horizon: The most steps in an episode.
        episodes: How many episodes to draw from each.
        seed: Fixes the draws.
    """
    _check_types(other)
    total = 0.0
    for offset, (source, rival) in enumerate([(model, other), (other, model)]):
        drawn = _episodes(source, None, episodes, horizon, seed + offset)
        first_reward = bool(model.knows_first_reward and other.knows_first_reward)
        ours, theirs = (
            np.asarray(_log_probabilities(scorer, source, *drawn, first_reward), np.float64)
            for scorer in (source, rival)
        )
        # The entropy of the guess at which model drew the episode. It varies far less than the log-ratio.
        share = np.exp(ours - np.logaddexp(ours, theirs)).clip(1e-15, 1 - 1e-15)
        total += math.log(2) + np.mean(share * np.log(share) + (1 - share) * np.log1p(-share))
    return max(0.0, float(total / 2))


def _episodes(
    model: CausalModel,
    policy: Policy | None,
    episodes: int,
    horizon: int,
    seed: int,
    epsilon: float = 0.0,
    privileged: bool = False,
) -> tuple[LatentStep, np.ndarray, np.ndarray]:
    """Return, by episode and time, the latent steps, the actions' symbols, and whether each step happened."""
    _check_types(model, policy)
    check_fits_memory(episodes * horizon * (40 + 4 * model.scaling.width), "The episodes would take")
    if isinstance(policy, BeliefPolicy):
        _check_same_labels(policy.scaling, model.scaling)
    # Whole blocks, so that a new count seldom compiles anew.
    keys = jax.random.split(seed_key(seed), (-(-episodes // _BLOCK_EPISODES), _BLOCK_EPISODES))
    blocks = [_play(model, policy, block, epsilon, horizon, privileged) for block in keys]
    latents, actions = jax.tree.map(lambda *parts: np.concatenate(parts)[:episodes], *blocks)
    playing = np.cumsum(latents.ending[:, :-1], axis=1) == 0
    allowed = np.asarray(model.allowed(model.observations))[latents.observation[:, :-1], actions]
    if ((actions == UNKNOWN) | ~allowed)[playing].any():
        raise InputError("The policy takes an action that is not allowed, or that the model's log never held.")
    return latents, actions, playing


def _check_types(model: object, policy: object = None) -> None:
    if not isinstance(model, CausalModel):
        raise InputError(f"The model is a {type(model).__name__}. Pass a causal policy's .model, or a task's .model().")
    if not isinstance(policy, Policy | None):
        raise InputError(f"The policy is a {type(policy).__name__}. Pass a Policy, such as run.policy(), or None.")


def _check_same_labels(ours: Scaling, theirs: Scaling) -> None:
    def text_labels(scaling: Scaling) -> list[Any]:
        columns = scaling.schema.columns if scaling.schema else ()
        labels = [*(column.categories for column in columns), tuple(scaling.action_space.describe()["labels"])]
        return [values for values in labels if are_text(values)]

    if text_labels(ours) != text_labels(theirs):
        raise InputError("The policy and the model were trained on logs with different text labels.")


@partial(jax.jit, static_argnums=(4, 5))
@partial(jax.vmap, in_axes=(None, None, 0, None, None, None))
def _play(
    model: CausalModel, policy: Policy | None, key: PRNGKeyArray, epsilon: Array, horizon: int, privileged: bool
) -> tuple[LatentStep, Array]:
    def step(carry: tuple[LatentStep, Any], randomness: tuple[Array, PRNGKeyArray]) -> tuple[tuple, tuple]:
        (latent, memory), (uniforms, key) = carry, randomness
        action = draw(model.allowed(model.observations[latent.observation]), uniforms[4])
        if privileged or policy:
            if policy:
                proposed = model.action_symbol(policy.decide(memory, key))
            else:
                weights = model.tables.expert[latent.member, latent.state]
                proposed = draw(weights * model.allowed(model.observations[latent.observation]), uniforms[4])
            action = jnp.where(uniforms[5] < epsilon, action, proposed)
        latent = latent.after(model, action, uniforms[:4])
        if policy:
            seen = model.actions[action], model.rewards[latent.reward], model.observations[latent.observation]
            memory = policy.observe(memory, *seen)
        return (latent, memory), (latent, action)

    model_key, policy_key = jax.random.split(key)
    uniforms = jax.random.uniform(model_key, (horizon + 1, 6))
    first, memory = LatentStep.first(model, uniforms[0]), None
    if policy:
        reward = jnp.where(model.knows_first_reward, model.rewards[first.reward], jnp.nan)
        memory = policy.observe_first_reward(policy.start(model.observations[first.observation]), reward)
    _, (later, actions) = jax.lax.scan(step, (first, memory), (uniforms[1:], jax.random.split(policy_key, horizon)))
    return jax.tree.map(lambda head, tail: jnp.append(head, tail), first, later), actions


@jax.jit
def _log_probabilities(
    scorer: CausalModel, source: CausalModel, latents: LatentStep, actions: Array, playing: Array, first_reward: Array
) -> Array:
    """Return each episode's log-probability under `scorer`. The episodes are in the symbols of `source`.

    A value that `scorer` never saw has probability 0.
    """
    observations = jax.vmap(scorer.alphabet.observation_symbol)(source.observations)[latents.observation]
    rewards = jax.vmap(scorer.alphabet.reward_symbol)(source.rewards)[latents.reward]
    actions = jax.vmap(scorer.action_symbol)(source.actions)[actions]
    # An end at the horizon cannot be told from a time-out.
    endings = latents.ending.at[:, -1].set(UNKNOWN)
    counted = jnp.ones_like(rewards, bool).at[:, 0].set(first_reward)
    possible = (observations != UNKNOWN) & ((rewards != UNKNOWN) | ~counted) & (endings < scorer.alphabet.sizes[2])
    events = jnp.stack(
        [observations, jnp.where(counted, rewards, UNKNOWN), endings, jnp.full_like(endings, UNKNOWN)], -1
    )

    def step(belief: Array, position: tuple[Array, Array]) -> tuple[Array, Array]:
        joint = belief * scorer.tables.likelihoods(position[0])
        evidence = jnp.maximum(joint.sum(), TINY)
        return scorer.predicted(joint / evidence, position[1]), jnp.log(evidence)

    def of_episode(positions: tuple[Array, Array]) -> Array:
        return jax.lax.scan(step, scorer.conditioned(scorer.tables.start, ending=0), positions)[1]

    logs = jax.lax.map(of_episode, (events, jnp.pad(actions, ((0, 0), (0, 1)))), batch_size=_BLOCK_EPISODES)
    happened = jnp.pad(playing, ((0, 0), (1, 0)), constant_values=True)
    return jnp.where(happened, jnp.where(possible, logs, -jnp.inf), 0).sum(axis=1)
