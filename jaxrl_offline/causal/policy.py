"""The policy that carries a belief, and the choice of its planner."""

from typing import Any, Literal, TypeAlias

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_offline.causal import planning
from jaxrl_offline.causal.model import CausalModel
from jaxrl_offline.causal.planning import AlphaVectors, BeliefActor, PlanningHorizon
from jaxrl_offline.causal.simulation import BeliefState
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.errors import InputError
from jaxrl_offline.policies import DiscretePolicy

Planner: TypeAlias = Literal["auto", "point_based", "actor_critic"]
Plan: TypeAlias = AlphaVectors | BeliefActor

ACTOR_CRITIC_UPDATES = 10_000
MAX_POINT_BASED_MULTIPLICATIONS = 10**12


def make_plan(
    key: PRNGKeyArray, model: CausalModel, gamma: ArrayLike, outlook: PlanningHorizon, planner: Planner, updates: int
) -> Plan:
    affordable = planning.multiplications(model, outlook) <= MAX_POINT_BASED_MULTIPLICATIONS
    if planner == "point_based" or (planner == "auto" and affordable):
        return AlphaVectors.plan(key, model, gamma, outlook)
    return BeliefActor.plan(key, model, gamma, outlook, updates)


class BeliefPolicy(DiscretePolicy):
    """Acts on its belief about the hidden state. Its memory is a `BeliefState`."""

    model: CausalModel
    plan: Plan

    @property
    def scaling(self) -> Scaling:
        return self.model.scaling

    def start(self, observation: ArrayLike) -> BeliefState:
        observation = self.model.coded(observation)
        return BeliefState(self.model.start(observation), jnp.int32(0), self.model.allowed(observation))

    def observe_first_reward(self, memory: BeliefState, reward: ArrayLike) -> BeliefState:
        return memory.replace(belief=self.model.after_first_reward(memory.belief, reward))

    def observe(
        self, memory: BeliefState, action: ArrayLike, reward: ArrayLike, observation: ArrayLike, privileged: Any = False
    ) -> BeliefState:
        observation = self.model.coded(observation)
        belief = self.model.update(memory.belief, action, reward, observation, privileged)
        return BeliefState(belief, memory.time + 1, self.model.allowed(observation))

    def probabilities_given(self, memory: BeliefState) -> Float[Array, " labels"]:
        return self.plan.probabilities(memory)

    def decide(self, memory: BeliefState, key: PRNGKeyArray) -> Array:
        """Plans are deterministic, so the key is not used."""
        return self.model.actions[self.probabilities_given(memory).argmax()]

    def act(self, observation: ArrayLike, key: PRNGKeyArray) -> Array:  # type: ignore[override]
        return self.probabilities(observation)

    def probabilities(self, observation: ArrayLike) -> Float[Array, "*batch labels"]:
        raise InputError(
            "This policy holds a belief, so one observation is not enough for it. Use predict or rollout, or call its "
            "start, decide and observe."
        )

    def action_labels(self, count: int) -> Int[Array, " labels"]:
        return self.model.actions
