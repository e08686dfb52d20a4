"""What the discrete Q-learners share."""

from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.policies import LabelledPolicy, takes_rows
from jaxrl_offline.pytree import PyTreeNode


def only_allowed(
    scores: Float[Array, "*batch labels"], allowed: Bool[Array, "*batch labels"] | None
) -> Float[Array, "*batch labels"]:
    return scores if allowed is None else jnp.where(allowed, scores, -jnp.inf)


class GreedyPolicy(LabelledPolicy):
    """Always takes the allowed, logged action with the highest score."""

    q: Network

    @takes_rows()
    def q_values(self, observation: ArrayLike) -> Float[Array, "*batch labels"]:
        """The learner's own, optimistic, values in the rewards' units and sign. `evaluate` estimates the real ones."""
        return self.q(self.scaling.standardize(observation)) * self.scaling.signed_reward_unit

    def scores(self, features: Float[Array, "*batch features"], allowed: Array | None) -> Float[Array, "*batch labels"]:
        return only_allowed(self.q(features), allowed)

    @takes_rows()
    def probabilities(self, observation: ArrayLike) -> Float[Array, "*batch labels"]:
        features, allowed = self.scaling.standardize(observation), self.scaling.allowed(jnp.asarray(observation))
        scores = self.scores(features, allowed)
        best = jax.nn.one_hot(scores.argmax(axis=-1), scores.shape[-1])
        return best if allowed is None else best * allowed  # All zero where none is allowed.


class QState(PyTreeNode):
    scaling: Scaling
    q: Trainable[Network]
    target_q: Network

    @classmethod
    def create(cls, key: PRNGKeyArray, buffer: ReplayBuffer, hidden: tuple[int, ...], outputs: int) -> Self:
        q = Network.create(key, buffer.observation_size, hidden, outputs)
        return cls(buffer.scaling, Trainable.create(q), target_q=q)
