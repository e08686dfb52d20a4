"""The policy of the discrete Q-learners."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.networks import Network
from jaxrl_offline.policies import DiscretePolicy


class GreedyPolicy(DiscretePolicy):
    """Always takes the logged action with the highest score."""

    scaling: Scaling
    q: Network

    def q_values(self, observation: ArrayLike) -> Float[Array, "*batch labels"]:
        """The learner's own, optimistic, values in the rewards' units. `evaluate` estimates the real ones."""
        return self.q(self.scaling.standardize(observation)) * self.scaling.reward_unit

    def scores(self, features: Float[Array, "*batch features"]) -> Float[Array, "*batch labels"]:
        return self.q(features)

    def probabilities(self, observation: ArrayLike) -> Float[Array, "*batch labels"]:
        scores = self.scores(self.scaling.standardize(observation))
        return jax.nn.one_hot(scores.argmax(axis=-1), scores.shape[-1])

    def action_labels(self, count: int) -> Int[Array, " labels"]:
        assert isinstance(self.scaling.action_space, Discrete)
        return jnp.asarray(self.scaling.action_space.labels)
