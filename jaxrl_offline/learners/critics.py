"""Critics of continuous actions. Inside the networks, actions lie in [-1, 1]."""

from typing import TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.networks import Network

Critics: TypeAlias = tuple[Network, ...]


def create_critics(keys: list[PRNGKeyArray], buffer: ReplayBuffer, hidden: tuple[int, ...]) -> Critics:
    """One for each key."""
    return tuple(Network.create(key, buffer.observation_size + buffer.action_space.size, hidden, 1) for key in keys)


def critic_values(critics: Critics, observations: Array, actions: Array) -> Float[Array, "critics ..."]:
    return jnp.stack([critic(observations, actions)[..., 0] for critic in critics])


def bellman_loss(
    critics: Critics, batch: Batch, targets: Float[Array, " batch"], scaling: Scaling
) -> tuple[Array, Metrics]:
    """The sum of the critics' mean squared errors."""
    q_values = critic_values(critics, batch.observations, batch.actions)
    error = batch.mean_over_targets((q_values - targets) ** 2).sum()
    return error, {"critic_loss": error, "logged_q": q_values.mean() * scaling.signed_reward_unit}


def repeat(observations: Float[Array, "*batch features"], count: int) -> Float[Array, "*batch count features"]:
    """To value several actions in each state."""
    return jnp.repeat(observations[..., None, :], count, axis=-2)
