"""Simulation draws hidden states and symbols from a causal model, for planners and for sampled episodes."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxrl_offline.causal.model import Belief, CausalModel
from jaxrl_offline.pytree import PyTreeNode


def draw(weights: Array, uniform: Array) -> Int[Array, ""]:
    """Draw an index in proportion to its weight, by inverse transform sampling from one uniform number."""
    cumulative = jnp.cumsum(weights)
    return (cumulative < (1 - uniform) * cumulative[-1]).sum()


class LatentStep(PyTreeNode):
    """A latent step is a hidden state of one of the mixture's members, and the symbols that it emitted."""

    member: Int[Array, ""]
    state: Int[Array, ""]
    observation: Int[Array, ""]
    reward: Int[Array, ""]
    ending: Int[Array, ""]

    @classmethod
    def first(cls, model: CausalModel, uniforms: Array) -> Self:
        """Draw an episode's first state, which is never terminal, from four uniform numbers."""
        start = model.tables.start * model.tables.ending[..., 0]
        member, state = jnp.divmod(draw(start.ravel(), uniforms[0]), start.shape[-1])
        return cls._emitted(model, member, state, uniforms).replace(ending=jnp.int32(0))

    def after(self, model: CausalModel, action: Array, uniforms: Array) -> Self:
        """Draw the state that follows this one under an action's symbol, from four uniform numbers."""
        state = draw(model.tables.transition[self.member, action, self.state], uniforms[0])
        return self._emitted(model, self.member, state, uniforms)

    @classmethod
    def _emitted(cls, model: CausalModel, member: Array, state: Array, uniforms: Array) -> Self:
        emissions = (model.tables.observation, model.tables.reward, model.tables.ending)
        return cls(member, state, *(draw(table[member, state], uniforms[at]) for at, table in enumerate(emissions, 1)))


class BeliefState(PyTreeNode):
    """A belief state holds all that an agent's choice may depend on: its belief, the time and its options."""

    belief: Belief
    time: Int[Array, ""]
    allowed: Bool[Array, " actions"]


class SimulatedAgent(PyTreeNode):
    """A simulated agent plays episode after episode in the model, and tracks its belief for a planner."""

    latent: LatentStep
    belief_state: BeliefState

    @classmethod
    def first(cls, model: CausalModel, uniforms: Array) -> Self:
        """Start an episode, from four uniform numbers."""
        latent = LatentStep.first(model, uniforms)
        belief = model.start(model.observations[latent.observation], model.rewards[latent.reward])
        return cls(latent, BeliefState(belief, jnp.int32(0), model.allowed(model.observations[latent.observation])))

    def step(
        self, model: CausalModel, choose: Callable[[BeliefState], Array], horizon: int | None, key: PRNGKeyArray
    ) -> tuple[Self, Array, Array]:
        """Take an action drawn from the probabilities that `choose` gives, and start anew if the episode ends.

        Returns:
            The agent after the step, the action's symbol, and whether the episode ended.
        """
        uniforms, now = jax.random.uniform(key, (9,)), self.belief_state
        action = draw(choose(now), uniforms[8])
        latent = self.latent.after(model, action, uniforms[:4])
        belief = model.conditioned(model.predicted(now.belief, action), latent.observation, latent.reward, ending=0)
        onward = SimulatedAgent(
            latent, BeliefState(belief, now.time + 1, model.allowed(model.observations[latent.observation]))
        )
        over = (latent.ending == 1) | (now.time + 1 == (horizon or -1))
        return optax.tree.where(over, self.first(model, uniforms[4:8]), onward), action, over


def epsilon_greedy(probabilities: Array, allowed: Array, epsilon: Array | float) -> Array:
    """Mix a share `epsilon` of uniform allowed actions into a policy's probabilities."""
    return (1 - epsilon) * probabilities + epsilon * allowed / jnp.maximum(allowed.sum(), 1)


def best_allowed(scores: Array, allowed: Array) -> Array:
    """Return the allowed action with the highest score as one-hot, or all zeros if no action is allowed."""
    return jax.nn.one_hot(jnp.where(allowed, scores, -jnp.inf).argmax(), len(scores)) * allowed
