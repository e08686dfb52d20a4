"""Draw steps from a model, in symbols."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxrl_offline.causal.model import Belief, CausalModel
from jaxrl_offline.pytree import PyTreeNode


def draw(weights: Array, uniform: Array) -> Int[Array, ""]:
    """By the inverse distribution function, which needs one random number however many the choices."""
    cumulative = jnp.cumsum(weights)
    return (cumulative < (1 - uniform) * cumulative[-1]).sum()


class Arrival(PyTreeNode):
    """A hidden state, and the symbols that it emitted."""

    member: Int[Array, ""]
    state: Int[Array, ""]
    observation: Int[Array, ""]
    reward: Int[Array, ""]
    ending: Int[Array, ""]

    @classmethod
    def first(cls, model: CausalModel, uniforms: Array) -> Self:
        start = model.tables.start * model.tables.ending[..., 0]
        member, state = jnp.divmod(draw(start.ravel(), uniforms[0]), start.shape[-1])
        return cls._emitted(model, member, state, uniforms).replace(ending=jnp.int32(0))

    def after(self, model: CausalModel, action: Array, uniforms: Array) -> Self:
        state = draw(model.tables.transition[self.member, action, self.state], uniforms[0])
        return self._emitted(model, self.member, state, uniforms)

    @classmethod
    def _emitted(cls, model: CausalModel, member: Array, state: Array, uniforms: Array) -> Self:
        emissions = (model.tables.observation, model.tables.reward, model.tables.ending)
        return cls(member, state, *(draw(table[member, state], uniforms[at]) for at, table in enumerate(emissions, 1)))


class BeliefState(PyTreeNode):
    """All that an agent's choice may depend on."""

    belief: Belief
    time: Int[Array, ""]
    allowed: Bool[Array, " actions"]


class Walker(PyTreeNode):
    """A planner's agent, which plays episode after episode in the model."""

    arrival: Arrival
    situation: BeliefState

    @classmethod
    def first(cls, model: CausalModel, uniforms: Array) -> Self:
        arrival = Arrival.first(model, uniforms)
        belief = model.start(model.observations[arrival.observation], model.rewards[arrival.reward])
        return cls(arrival, BeliefState(belief, jnp.int32(0), model.allowed(model.observations[arrival.observation])))

    def step(
        self, model: CausalModel, choose: Callable[[BeliefState], Array], horizon: int | None, key: PRNGKeyArray
    ) -> tuple[Self, Array, Array]:
        """The next walker, the action taken, and whether that ended the episode. `choose` gives probabilities."""
        uniforms, now = jax.random.uniform(key, (9,)), self.situation
        action = draw(choose(now), uniforms[8])
        arrival = self.arrival.after(model, action, uniforms[:4])
        belief = model.given(model.moved(now.belief, action), arrival.observation, arrival.reward, ending=0)
        onward = Walker(
            arrival, BeliefState(belief, now.time + 1, model.allowed(model.observations[arrival.observation]))
        )
        over = (arrival.ending == 1) | (now.time + 1 == (horizon or -1))
        return optax.tree.where(over, self.first(model, uniforms[4:8]), onward), action, over


def exploring(probabilities: Array, allowed: Array, epsilon: Array | float) -> Array:
    return (1 - epsilon) * probabilities + epsilon * allowed / jnp.maximum(allowed.sum(), 1)


def best_allowed(scores: Array, allowed: Array) -> Array:
    """One-hot. All zero where no action is allowed."""
    return jax.nn.one_hot(jnp.where(allowed, scores, -jnp.inf).argmax(), len(scores)) * allowed
