"""A log of discrete values as sequences of symbols, laid out for a scan."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from jaxrl_offline.data.spaces import HostOrDevice
from jaxrl_offline.errors import InputError
from jaxrl_offline.pytree import PyTreeNode

UNKNOWN = -1
"""The symbol of what was not logged, or was never seen in training."""

EMPTY_CELL = float(np.finfo(np.float32).min)
"""Stands for NaN in an alphabet, so that an empty cell equals itself."""


class Alphabet(PyTreeNode):
    """The values that a log holds. A value's symbol is its position here."""

    observations: HostOrDevice
    """Distinct rows."""
    rewards: HostOrDevice
    endings: HostOrDevice
    """False, then True if any episode terminates."""

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.observations.shape[-2], self.rewards.shape[-1], self.endings.shape[-1]

    def observation_symbol(self, observation: ArrayLike) -> Int[Array, ""]:
        row = jnp.atleast_1d(jnp.asarray(observation, jnp.float32))
        if row.shape != self.observations.shape[1:]:
            raise InputError(f"An observation has shape {row.shape}, but the log's had {self.observations.shape[1:]}.")
        return position_of((jnp.where(jnp.isnan(row), EMPTY_CELL, row) == self.observations).all(axis=-1))

    def reward_symbol(self, reward: ArrayLike) -> Int[Array, ""]:
        return position_of(jnp.asarray(reward, jnp.float32) == self.rewards)


def position_of(matches: Array) -> Array:
    return jnp.where(matches.any(), matches.argmax(), UNKNOWN)


class Lanes(PyTreeNode):
    """Episodes end to end in lanes of one length, so that a long one does not pad the short ones.

    An episode of n steps has n + 1 positions. All arrays but `events` are indexed by block, time and lane.
    """

    events: HostOrDevice
    """Distinct rows of symbols: observation, reward, ending, and the action if a privileged agent then took one."""
    event: HostOrDevice
    arrival: HostOrDevice
    """The action that led here. `UNKNOWN` where an episode starts."""
    weight: HostOrDevice
    """How many identical episodes this one stands for, scaled down if offline ones dominate. 0 in padding."""


class Sequences(PyTreeNode):
    alphabet: Alphabet
    has_first_rewards: HostOrDevice
    tried: HostOrDevice
    """By observation and action, whether an episode that counts as online holds the pair."""
    lanes: Lanes | None = None
    online_lanes: Lanes | None = None

    @classmethod
    def placeholder(cls, sizes: tuple[int, int, int], width: int, actions: int) -> Self:
        """No episodes, but an alphabet of these sizes."""
        arrays = np.zeros((sizes[0], width), np.float32), np.zeros(sizes[1], np.float32), np.zeros(sizes[2], bool)
        return cls(Alphabet(*arrays), np.False_, np.zeros((sizes[0], actions), bool))
