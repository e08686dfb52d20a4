"""What the discrete Q-learners share: their state, and the policy that takes the best allowed action."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.policies import LabelledPolicy, takes_rows
from jaxrl_offline.pytree import PyTreeNode


def only_allowed(
    scores: Float[Array, "*batch labels"], allowed: Bool[Array, "*batch labels"] | None
) -> Float[Array, "*batch labels"]:
    """Return the scores with minus infinity for each action that is not allowed."""
    return scores if allowed is None else jnp.where(allowed, scores, -jnp.inf)


def best_allowed(
    scores: Float[Array, "*batch labels"], allowed: Bool[Array, "*batch labels"] | None
) -> Float[Array, "*batch labels"]:
    """Return 1 for the allowed action with the highest score and 0 for the others."""
    best = jax.nn.one_hot(only_allowed(scores, allowed).argmax(axis=-1), scores.shape[-1])
    return best if allowed is None else best * allowed


def logged_values(q_values: Float[Array, "*batch labels"], actions: Float[Array, "*batch labels"]) -> Array:
    """Return the value of each row's own action, which is one-hot."""
    chex.assert_equal_shape([q_values, actions])
    return (q_values * actions).sum(axis=-1)


class GreedyPolicy(LabelledPolicy):
    """This policy always takes the allowed, logged action with the highest score."""

    q: Network

    @takes_rows()
    def q_values(self, observation: ArrayLike) -> Float[Array, "*batch labels"]:
        """Return the learner's own, optimistic values in the user's units. `evaluate` estimates the real ones."""
        return self.q(self.scaling.standardize(observation)) * self.scaling.signed_reward_unit

    def scores(self, features: Float[Array, "*batch features"], allowed: Array | None) -> Float[Array, "*batch labels"]:
        """Return what the policy maximises over the actions, given standardised features."""
        return only_allowed(self.q(features), allowed)

    @takes_rows()
    def probabilities(self, observation: ArrayLike) -> Float[Array, "*batch labels"]:
        """Return 1 for the best action and 0 for the others, or 0 for all where none is allowed."""
        features, allowed = self.scaling.standardize(observation), self.scaling.allowed(observation)
        return best_allowed(self.scores(features, allowed), allowed)


class QState(PyTreeNode):
    """The state of a Q-learner is a network with an output for each action, and its target network."""

    scaling: Scaling
    q: Trainable[Network]
    target_q: Network
