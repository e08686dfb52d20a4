"""Point-based value iteration (Pineau, Gordon and Thrun, 2003), with a set of vectors for each stage."""

from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_offline.causal.dynamics import Situation, Walker, best_allowed, exploring
from jaxrl_offline.causal.model import CausalModel
from jaxrl_offline.causal.outlook import Outlook, seeing_values
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import static

BELIEFS = 128
"""Backed up at each stage."""
ROUNDS = 3
"""Each draws its beliefs by following the previous round's plan."""


def multiplications(model: CausalModel, outlook: Outlook) -> int:
    members, actions, states, _ = model.tables.transition.shape
    observations, rewards, _ = model.alphabet.sizes
    return ROUNDS * outlook.lookahead * BELIEFS**2 * actions * observations * rewards * members * states


class AlphaVectors(PyTreeNode):
    """Each vector is the exact value, by state, of one way to go on, so the best is a lower bound on the optimum."""

    vectors: Float[Array, "stages vectors members states"]
    actions: Int[Array, "stages vectors"]
    outlook: Outlook = static(Outlook(None, 1))

    def action_values(self, situation: Situation) -> Float[Array, " actions"]:
        stage = self.outlook.stage(situation.time) if self.outlook.horizon else 0
        values = (self.vectors[stage] * situation.belief).sum(axis=(1, 2))
        own = self.actions[stage] == jnp.arange(len(situation.allowed))[:, None]
        return jnp.where(own, values, -jnp.inf).max(axis=1)

    def probabilities(self, situation: Situation) -> Float[Array, " actions"]:
        return best_allowed(self.action_values(situation), situation.allowed)

    @classmethod
    def plan(cls, key: PRNGKeyArray, model: CausalModel, gamma: ArrayLike, outlook: Outlook) -> Self:
        kept = slice(None) if outlook.horizon else slice(-1, None)

        def improve(plan: Self, key: PRNGKeyArray) -> tuple[Self, None]:
            def stage(later: tuple, points: Situation) -> tuple[tuple, tuple]:
                current = _backup(model, gamma, points, *later)
                return current, current

            nothing = (jnp.zeros_like(plan.vectors[0]), plan.actions[0])
            _, (vectors, actions) = jax.lax.scan(stage, nothing, _points(key, model, plan))
            return cls(vectors[kept], actions[kept], outlook), None

        seeing = seeing_values(model, gamma, outlook.lookahead)[kept]
        actions = jnp.arange(BELIEFS) % len(model.actions)
        first = cls(seeing[:, actions], jnp.tile(actions, (len(seeing), 1)), outlook)
        return jax.lax.scan(improve, first, jax.random.split(key, ROUNDS))[0]


def _points(key: PRNGKeyArray, model: CausalModel, plan: AlphaVectors) -> Situation:
    """Beliefs by stage: half of them met at that stage's own time, and half at any time."""
    start_key, walk_key, draw_key = jax.random.split(key, 3)
    stages, horizon = plan.outlook.lookahead, plan.outlook.horizon
    epsilons = jnp.linspace(0, 1, BELIEFS) ** 2

    def step(walker: Walker, epsilon: Array, key: PRNGKeyArray) -> Walker:
        return walker.step(model, lambda now: exploring(plan.probabilities(now), now.allowed, epsilon), horizon, key)[0]

    def advance(walkers: Walker, key: PRNGKeyArray) -> tuple[Walker, Situation]:
        return jax.vmap(step)(walkers, epsilons, jax.random.split(key, BELIEFS)), walkers.situation

    walkers = jax.vmap(lambda uniforms: Walker.first(model, uniforms))(jax.random.uniform(start_key, (BELIEFS, 4)))
    _, met = jax.lax.scan(advance, walkers, jax.random.split(walk_key, stages))
    lanes = jnp.arange(BELIEFS)
    any_time = jax.random.randint(draw_key, (stages, BELIEFS), 0, stages)
    times = jnp.where((lanes % 2 == 0) & (horizon == stages), jnp.arange(stages)[::-1, None], any_time)
    return jax.tree.map(lambda array: array[times, lanes], met)


def _backup(
    model: CausalModel, gamma: ArrayLike, points: Situation, vectors: Array, actions: Array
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
