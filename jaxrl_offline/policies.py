"""The policy protocol. Rollouts, evaluation and deployment all call a policy through it."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_offline.errors import InputError


class Policy(struct.PyTreeNode):
    """A pytree that turns raw observations into actions in the user's units.

    A subclass is a frozen dataclass. One without memory only defines `act`, with JAX operations.
    """

    def act(self, observation: ArrayLike, key: PRNGKeyArray) -> Array:
        raise InputError(f"{type(self).__name__} does not define act, so it cannot decide from one observation alone.")

    def start(self, observation: ArrayLike) -> Any:
        """The memory at an episode's first observation."""
        return observation

    def decide(self, memory: Any, key: PRNGKeyArray) -> Array:
        return self.act(memory, key)

    def observe(self, memory: Any, action: ArrayLike, reward: ArrayLike, observation: ArrayLike) -> Any:
        """The memory after a step."""
        return observation


class DiscretePolicy(Policy):
    """A policy that states its probabilities, so that evaluation can average over actions exactly."""

    def probabilities(self, observation: ArrayLike) -> Float[Array, "*batch labels"]:
        raise NotImplementedError

    def action_labels(self, count: int) -> Int[Array, " labels"]:
        """The action that each of the `count` probabilities stands for."""
        return jnp.arange(count)

    @jax.jit
    def act(self, observation: ArrayLike, key: PRNGKeyArray) -> Int[Array, "*batch"]:
        probabilities = self.probabilities(observation)
        return self.action_labels(probabilities.shape[-1])[jax.random.categorical(key, jnp.log(probabilities))]
