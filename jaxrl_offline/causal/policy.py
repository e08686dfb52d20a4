"""A belief policy filters an episode's history through a causal model, and acts on the result."""

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_offline.causal.model import CausalModel
from jaxrl_offline.causal.planning import Plan
from jaxrl_offline.causal.simulation import BeliefState
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.errors import InputError
from jaxrl_offline.policies import DiscretePolicy


class BeliefPolicy(DiscretePolicy):
    """A belief policy acts on its belief about the hidden state, so it needs an episode's whole history.

    Call `start` at the first observation, then `decide` and `observe` in turn. The memory that they pass on is a
    `BeliefState`.
    """

    model: CausalModel
    plan: Plan

    @property
    def scaling(self) -> Scaling:
        """Return the columns and action labels of the log that the model was fitted to."""
        return self.model.scaling

    def start(self, observation: ArrayLike) -> BeliefState:
        """Return the belief state at an episode's first observation."""
        observation = self.model.coded(observation)
        return BeliefState(self.model.start(observation), jnp.int32(0), self.model.allowed(observation))

    def observe_first_reward(self, memory: BeliefState, reward: ArrayLike) -> BeliefState:
        """Return the first belief state once the reward that came with the first observation is known."""
        return memory.replace(belief=self.model.after_first_reward(memory.belief, reward))

    def observe(
        self, memory: BeliefState, action: ArrayLike, reward: ArrayLike, observation: ArrayLike, privileged: Any = False
    ) -> BeliefState:
        """Return the belief state after a step. Set `privileged` if the offline episodes' agent chose the action."""
        observation = self.model.coded(observation)
        belief = self.model.update(memory.belief, action, reward, observation, privileged)
        return BeliefState(belief, memory.time + 1, self.model.allowed(observation))

    def probabilities_given(self, memory: BeliefState) -> Float[Array, " labels"]:
        """Return the plan's choice in a belief state, as one-hot probabilities."""
        return self.plan.probabilities(memory)

    def decide(self, memory: BeliefState, key: PRNGKeyArray) -> Array:
        """Return the plan's action in a belief state. Plans are deterministic, so the key is not used."""
        return self.model.actions[self.probabilities_given(memory).argmax()]

    def act(self, observation: ArrayLike, key: PRNGKeyArray) -> Array:  # type: ignore[override]
        """Refuse to act on a single observation, which does not determine the belief."""
        return self.probabilities(observation)

    def probabilities(self, observation: ArrayLike) -> Float[Array, "*batch labels"]:
        """Refuse to give probabilities for a single observation, which does not determine the belief."""
        raise InputError(
            "This policy holds a belief, so one observation is not enough for it. Use predict or rollout, or call its "
            "start, decide and observe."
        )

    def action_labels(self, count: int) -> Int[Array, " labels"]:
        """Return the actions that the probabilities stand for, in order."""
        return self.model.actions
