"""How far a plan looks, and the values that it would have if the hidden state were seen."""

import math
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_offline.causal.model import CausalModel
from jaxrl_offline.causal.simulation import BeliefState, Walker, best_allowed, exploring
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import static

MAX_DEFAULT_LOOKAHEAD = 500


@dataclass(frozen=True)
class PlanningHorizon:
    horizon: int | None
    """None is infinite."""
    lookahead: int
    """The most steps that a decision accounts for."""

    @classmethod
    def of(cls, horizon: int | None, gamma: float, lookahead: int | None = None) -> Self:
        """By default, look as far as the discount stays above 1%."""
        reach = math.inf if gamma == 1 else math.ceil(math.log(0.01) / math.log(max(gamma, 0.01)))
        return cls(horizon, int(min(horizon or math.inf, lookahead or min(reach, MAX_DEFAULT_LOOKAHEAD))))

    def stage(self, time: ArrayLike) -> Int[Array, ""]:
        """How many later decisions count. Past the horizon no end is in sight, so as many as can."""
        left = (self.horizon or 0) - 1 - jnp.asarray(time)
        return jnp.where(left < 0, self.lookahead - 1, jnp.minimum(left, self.lookahead - 1))


def seeing_values(model: CausalModel, gamma: ArrayLike, stages: int) -> Float[Array, "stages actions members states"]:
    """Action values of an agent that sees the state from the next step on (QMDP). Planners start from them."""
    tables = model.tables

    def backup(later: Array, _: None) -> tuple[Array, Array]:
        arriving = model.state_utilities + gamma * tables.ending[..., 0] * later
        values = jnp.einsum("masz,mz->ams", tables.transition, arriving, precision="highest")
        return values.max(axis=0), values

    return jax.lax.scan(backup, jnp.zeros_like(tables.start), length=stages)[1]


BELIEFS = 128
"""Backed up at each stage."""
ROUNDS = 3
"""Each draws its beliefs by following the previous round's plan."""


def multiplications(model: CausalModel, outlook: PlanningHorizon) -> int:
    members, actions, states, _ = model.tables.transition.shape
    observations, rewards, _ = model.alphabet.sizes
    return ROUNDS * outlook.lookahead * BELIEFS**2 * actions * observations * rewards * members * states


class AlphaVectors(PyTreeNode):
    """Each vector is the exact value, by state, of one way to go on, so the best is a lower bound on the optimum."""

    vectors: Float[Array, "stages vectors members states"]
    actions: Int[Array, "stages vectors"]
    outlook: PlanningHorizon = static(PlanningHorizon(None, 1))

    def action_values(self, situation: BeliefState) -> Float[Array, " actions"]:
        stage = self.outlook.stage(situation.time) if self.outlook.horizon else 0
        values = (self.vectors[stage] * situation.belief).sum(axis=(1, 2))
        own = self.actions[stage] == jnp.arange(len(situation.allowed))[:, None]
        return jnp.where(own, values, -jnp.inf).max(axis=1)

    def probabilities(self, situation: BeliefState) -> Float[Array, " actions"]:
        return best_allowed(self.action_values(situation), situation.allowed)

    @classmethod
    def plan(cls, key: PRNGKeyArray, model: CausalModel, gamma: ArrayLike, outlook: PlanningHorizon) -> Self:
        kept = slice(None) if outlook.horizon else slice(-1, None)

        def improve(plan: Self, key: PRNGKeyArray) -> tuple[Self, None]:
            def stage(later: tuple, points: BeliefState) -> tuple[tuple, tuple]:
                current = _backup(model, gamma, points, *later)
                return current, current

            nothing = (jnp.zeros_like(plan.vectors[0]), plan.actions[0])
            _, (vectors, actions) = jax.lax.scan(stage, nothing, _points(key, model, plan))
            return cls(vectors[kept], actions[kept], outlook), None

        seeing = seeing_values(model, gamma, outlook.lookahead)[kept]
        actions = jnp.arange(BELIEFS) % len(model.actions)
        first = cls(seeing[:, actions], jnp.tile(actions, (len(seeing), 1)), outlook)
        return jax.lax.scan(improve, first, jax.random.split(key, ROUNDS))[0]


def _points(key: PRNGKeyArray, model: CausalModel, plan: AlphaVectors) -> BeliefState:
    """Beliefs by stage: half of them met at that stage's own time, and half at any time."""
    start_key, walk_key, draw_key = jax.random.split(key, 3)
    stages, horizon = plan.outlook.lookahead, plan.outlook.horizon
    epsilons = jnp.linspace(0, 1, BELIEFS) ** 2

    def step(walker: Walker, epsilon: Array, key: PRNGKeyArray) -> Walker:
        return walker.step(model, lambda now: exploring(plan.probabilities(now), now.allowed, epsilon), horizon, key)[0]

    def advance(walkers: Walker, key: PRNGKeyArray) -> tuple[Walker, BeliefState]:
        return jax.vmap(step)(walkers, epsilons, jax.random.split(key, BELIEFS)), walkers.situation

    walkers = jax.vmap(lambda uniforms: Walker.first(model, uniforms))(jax.random.uniform(start_key, (BELIEFS, 4)))
    _, met = jax.lax.scan(advance, walkers, jax.random.split(walk_key, stages))
    lanes = jnp.arange(BELIEFS)
    any_time = jax.random.randint(draw_key, (stages, BELIEFS), 0, stages)
    times = jnp.where((lanes % 2 == 0) & (horizon == stages), jnp.arange(stages)[::-1, None], any_time)
    return jax.tree.map(lambda array: array[times, lanes], met)


def _backup(
    model: CausalModel, gamma: ArrayLike, points: BeliefState, vectors: Array, actions: Array
) -> tuple[Array, Array]:
    tables, (observations, rewards, _) = model.tables, model.alphabet.sizes
    going_on, allowed_at = tables.ending[..., 0], model.allowed(model.observations)
    moved = jnp.einsum("bms,masz->bamz", points.belief, tables.transition, precision="highest") * going_on

    def add_outcome(outcome: Array, later: Array) -> Array:
        observation, reward = jnp.divmod(outcome, rewards)
        weighted = vectors * tables.observation[..., observation] * tables.reward[..., reward]
        scores = jnp.einsum("bamz,vmz->bav", moved, weighted, precision="highest")
        return later + weighted[jnp.where(allowed_at[observation, actions], scores, -jnp.inf).argmax(axis=-1)]

    later = jax.lax.fori_loop(0, observations * rewards, add_outcome, jnp.zeros_like(moved))
    arriving = model.state_utilities + gamma * going_on * later
    candidates = jnp.einsum("masz,bamz->bams", tables.transition, arriving, precision="highest")
    values = (candidates * points.belief[:, None]).sum(axis=(2, 3))
    best = jnp.where(points.allowed, values, -jnp.inf).argmax(axis=1)
    # Every action keeps a vector, so that one is at hand whichever actions are allowed.
    lanes = jnp.arange(BELIEFS)
    best = jnp.where(lanes >= BELIEFS - len(model.actions), BELIEFS - 1 - lanes, best)
    return candidates[lanes, best], best


WALKERS = 128
HIDDEN = (64, 64)
LEARNING_RATE = 3e-3
TARGET_RATE = 0.05


class BeliefActor(PyTreeNode):
    network: Network
    outlook: PlanningHorizon = static(PlanningHorizon(None, 1))

    def probabilities(self, situation: BeliefState) -> Float[Array, " actions"]:
        return best_allowed(self.network(_features(situation, self.outlook)), situation.allowed)

    @classmethod
    def plan(
        cls, key: PRNGKeyArray, model: CausalModel, gamma: ArrayLike, outlook: PlanningHorizon, updates: int
    ) -> Self:
        """The critic learns what hiding the state costs, and the actor learns to take the critic's best action."""
        actor_key, critic_key, start_key, train_key = jax.random.split(key, 4)
        seeing = seeing_values(model, gamma, outlook.lookahead) / model.scaling.reward_unit

        def q_values(critic: Network, now: BeliefState) -> Array:
            return (seeing[outlook.stage(now.time)] * now.belief).sum(axis=(1, 2)) + critic(_features(now, outlook))

        def experience(actor: Self, target: Network, walker: Walker, epsilon: Array, key: PRNGKeyArray) -> tuple:
            onward, action, over = walker.step(
                model, lambda now: exploring(actor.probabilities(now), now.allowed, epsilon), outlook.horizon, key
            )
            later = (actor.probabilities(onward.situation) * q_values(target, onward.situation)).sum()
            reward = model.expected_rewards(walker.situation.belief)[action] / model.scaling.signed_reward_unit
            return onward, action, reward + gamma * jnp.where(over, 0, later)

        def loss(networks: tuple[Network, Network], now: BeliefState, action: Array, target: Array) -> Array:
            values = q_values(networks[1], now)
            logits = jnp.where(now.allowed, networks[0](_features(now, outlook)), -1e9)
            best = best_allowed(jax.lax.stop_gradient(values), now.allowed)
            return (values[action] - target) ** 2 + optax.softmax_cross_entropy(logits, best)

        def update(carry: tuple, key_and_rate: tuple[PRNGKeyArray, Array]) -> tuple[tuple, None]:
            (trainable, target, walkers), (key, rate) = carry, key_and_rate
            onward, actions, targets = jax.vmap(experience, (None, None, 0, 0, 0))(
                cls(trainable.model[0], outlook), target, walkers, epsilons, jax.random.split(key, WALKERS)
            )
            losses = jax.vmap(loss, (None, 0, 0, 0))
            trainable, _ = trainable.minimize(
                lambda networks: (losses(networks, walkers.situation, actions, targets).mean(), None), rate
            )
            return (trainable, optax.incremental_update(trainable.model[1], target, TARGET_RATE), onward), None

        shape = (model.tables.start.size + 2, HIDDEN, len(model.actions))
        actor, critic = Network.create(actor_key, *shape), Network.create(critic_key, *shape)
        epsilons = jnp.linspace(0, 0.8, WALKERS) ** 2
        walkers = jax.vmap(lambda uniforms: Walker.first(model, uniforms))(jax.random.uniform(start_key, (WALKERS, 4)))
        if outlook.horizon:  # Staggered, so that each batch holds all stages.
            walkers = walkers.replace(situation=walkers.situation.replace(time=jnp.arange(WALKERS) % outlook.horizon))
        schedule = (jax.random.split(train_key, updates), jnp.linspace(LEARNING_RATE, 0, updates))
        (trainable, _, _), _ = jax.lax.scan(update, (Trainable.create((actor, critic)), critic, walkers), schedule)
        return cls(trainable.model[0], outlook)


def _features(situation: BeliefState, outlook: PlanningHorizon) -> Array:
    stage = outlook.stage(situation.time)
    # Square roots give a belief unit length, however many states share it.
    return jnp.append(2 * jnp.sqrt(situation.belief), jnp.stack([stage / outlook.lookahead, 1 / (1 + stage)]))
