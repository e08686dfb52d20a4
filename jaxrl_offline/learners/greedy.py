"""The policy of the discrete Q-learners."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.networks import Network
from jaxrl_offline.policies import DiscretePolicy, takes_rows


def only_allowed(
    scores: Float[Array, "*batch labels"], allowed: Bool[Array, "*batch labels"] | None
) -> Float[Array, "*batch labels"]:
    return scores if allowed is None else jnp.where(allowed, scores, -jnp.inf)


class GreedyPolicy(DiscretePolicy):
    """Always takes the allowed, logged action with the highest score."""

    scaling: Scaling
    q: Network

    @takes_rows(gives_actions=True)
    def act(self, observation: ArrayLike, key: PRNGKeyArray) -> Array:  # type: ignore[override]
        return super().act(observation, key)

    @takes_rows()
    def q_values(self, observation: ArrayLike) -> Float[Array, "*batch labels"]:
        """The learner's own, optimistic, values in the rewards' units. `evaluate` estimates the real ones."""
        return self.q(self.scaling.standardize(observation)) * self.scaling.reward_unit

    def scores(self, features: Float[Array, "*batch features"], allowed: Array | None) -> Float[Array, "*batch labels"]:
        return only_allowed(self.q(features), allowed)

    @takes_rows()
    def probabilities(self, observation: ArrayLike) -> Float[Array, "*batch labels"]:
        features, allowed = self.scaling.standardize(observation), self.scaling.allowed(jnp.asarray(observation))
        scores = self.scores(features, allowed)
        best = jax.nn.one_hot(scores.argmax(axis=-1), scores.shape[-1])
        return best if allowed is None else best * allowed  # All zero where none is allowed.

    def action_labels(self, count: int) -> Int[Array, " labels"]:
        assert isinstance(self.scaling.action_space, Discrete)
        return jnp.asarray(self.scaling.action_space.labels)
