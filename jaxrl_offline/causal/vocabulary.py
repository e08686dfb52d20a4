"""A vocabulary numbers a log's distinct observations and rewards, which turns episodes into symbol sequences."""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.names import plain_number, quoted
from jaxrl_offline.data.naming import column_names
from jaxrl_offline.data.scaling import categorical_columns
from jaxrl_offline.data.schema import EMPTY_CELL
from jaxrl_offline.data.spaces import Discrete, HostOrDevice
from jaxrl_offline.errors import InputError
from jaxrl_offline.pytree import PyTreeNode

UNKNOWN = -1
"""The symbol of what was not logged, or was never seen in training."""
MAX_OBSERVATIONS = 240
MAX_REWARDS = 32
MAX_ACTIONS = 32


class Vocabulary(PyTreeNode):
    """A vocabulary lists the values that a log holds. A value's symbol is its position in the list."""

    observations: HostOrDevice
    """The distinct rows, in ascending order, with `EMPTY_CELL` for NaN."""
    rewards: HostOrDevice
    endings: HostOrDevice
    """False, then True if any episode terminates."""

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Return the numbers of observations, rewards and endings."""
        return self.observations.shape[-2], self.rewards.shape[-1], self.endings.shape[-1]

    def observation_symbol(self, observation: ArrayLike) -> Int[Array, ""]:
        """Return an observation's symbol, or `UNKNOWN` if the log never held it."""
        row = jnp.atleast_1d(jnp.asarray(observation, jnp.float32))
        if row.shape != self.observations.shape[1:]:
            raise InputError(f"An observation has shape {row.shape}, but the log's had {self.observations.shape[1:]}.")
        return position_of((jnp.where(jnp.isnan(row), EMPTY_CELL, row) == self.observations).all(axis=-1))

    def reward_symbol(self, reward: ArrayLike) -> Int[Array, ""]:
        """Return a reward's symbol, or `UNKNOWN` if the log never held it."""
        return position_of(jnp.asarray(reward, jnp.float32) == self.rewards)


def position_of(matches: Array) -> Array:
    """Return the position of the first true flag, or `UNKNOWN` if there is none."""
    return jnp.where(matches.any(), matches.argmax(), UNKNOWN)


@dataclass(frozen=True)
class CodedLog:
    """A coded log holds symbols by position. An episode of n steps has n + 1, as its last action leads to one."""

    vocabulary: Vocabulary
    observations: np.ndarray
    rewards: np.ndarray
    endings: np.ndarray
    actions: np.ndarray
    """The action taken next. `UNKNOWN` at an episode's last position."""
    bounds: np.ndarray
    """Each episode's first position, and then the number of positions."""
    offline: np.ndarray
    """For each episode, whether a privileged agent logged it."""
    action_count: int

    @classmethod
    def of(cls, buffer: ReplayBuffer, horizon: int | None = None) -> Self:
        """Code a log as symbols, and refuse one that is not categorical.

        An episode's end at the `horizon` is coded as unknown: it is the clock's doing, and says nothing about the
        state.
        """
        buffer.refuse_images("a latent POMDP", "Describe each frame by a few categories, or train iql on it.")
        _check_discrete(buffer)
        assert isinstance(buffer.action_space, Discrete)
        bounds = buffer.episode_bounds + np.arange(buffer.episodes + 1)
        lasts, after_last_rows = bounds[1:] - 1, buffer.episode_bounds[1:]

        rows = np.insert(buffer.observations, after_last_rows, buffer.next_observations[buffer.last_rows], axis=0)
        logged = np.ones(len(rows), bool)
        logged[lasts] = buffer.final_observed
        observations, observation_symbols = _distinct_observations(buffer, rows, logged)

        rewards = np.insert(buffer.rewards, buffer.first_rows, _or_nan(buffer.first_rewards))
        reward_values = np.unique(rewards[~np.isnan(rewards)])
        _check_count(buffer, len(reward_values), MAX_REWARDS, "rewards", "Round them to a few levels.")

        endings = np.insert(buffer.terminated.astype(np.int32), buffer.first_rows, 0)
        if horizon == buffer.episode_lengths.max():
            endings[lasts[buffer.episode_lengths == horizon]] = UNKNOWN
        return cls(
            vocabulary=Vocabulary(observations, reward_values, np.arange(endings.max() + 1).astype(bool)),
            observations=observation_symbols,
            rewards=np.where(np.isnan(rewards), UNKNOWN, np.searchsorted(reward_values, rewards)),
            endings=endings,
            actions=np.insert(np.searchsorted(buffer.action_space.labels, buffer.actions), after_last_rows, UNKNOWN),
            bounds=bounds,
            offline=np.asarray(buffer.offline),
            action_count=buffer.action_space.size,
        )

    def pairs_in(self, episodes: np.ndarray) -> np.ndarray:
        """Return, by observation and action, whether these episodes hold the pair."""
        positions = spans(self.bounds[episodes], self.bounds[episodes + 1] - self.bounds[episodes] - 1)
        pairs = np.zeros((self.vocabulary.sizes[0], self.action_count), bool)
        pairs[self.observations[positions], self.actions[positions]] = True
        return pairs


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the integers of several ranges, one range after another."""
    return np.arange(lengths.sum()) + np.repeat(starts - np.cumsum(lengths) + lengths, lengths)


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows in order, and each row's position among them, faster than `np.unique` does."""
    ranks = np.zeros(len(rows), np.int64)
    for column in rows.T:
        values, positions = np.unique(column, return_inverse=True)
        _, examples, ranks = np.unique(ranks * len(values) + positions, return_index=True, return_inverse=True)
    return rows[examples], ranks


def ranks_of(*columns: np.ndarray) -> np.ndarray:
    """Number the rows of these columns, so that two rows share a number only if they agree in every column."""
    return distinct_rows(np.stack(columns, axis=1))[1]


def _or_nan(values: np.ndarray | None) -> np.ndarray | float:
    return np.nan if values is None else values


def _check_discrete(buffer: ReplayBuffer) -> None:
    if buffer.offline is None:
        raise InputError(
            f"{buffer.name} does not say which episodes are offline (logged by an agent that saw more than the log "
            'holds) and which are online. Add a column "regime" of offline and online, name yours with --column '
            "regime=NAME, or pass regimes to from_arrays."
        )
    if not isinstance(buffer.action_space, Discrete):
        raise InputError(f"{buffer.name} has continuous actions, but the causal model needs discrete ones.")
    _check_count(buffer, buffer.action_space.size, MAX_ACTIONS, "actions", "Merge similar ones.")
    categorical = categorical_columns(buffer.schema)
    for index, (name, cells) in enumerate(zip(column_names(buffer.scaling), buffer.observations.T, strict=True)):
        if index not in categorical and (fractions := cells[cells % 1 > 0]).size:
            raise InputError(
                f"{buffer.name}: column {quoted(name)} holds numbers such as {plain_number(fractions[0])}, but the "
                "causal model needs categorical observations. Bin the column or leave it out; if its numbers are "
                "labels, name it with --categorical."
            )


def _distinct_observations(buffer: ReplayBuffer, rows: np.ndarray, logged: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    observations, ranks = distinct_rows(np.nan_to_num(rows[logged], nan=EMPTY_CELL))
    _check_count(buffer, len(observations), MAX_OBSERVATIONS, "observations", "Use fewer columns, or coarser bins.")
    symbols = np.full(len(rows), UNKNOWN)
    symbols[logged] = ranks
    return observations, symbols


def _check_count(buffer: ReplayBuffer, count: int, limit: int, what: str, advice: str) -> None:
    if count > limit:
        raise InputError(
            f"{buffer.name} has {count:,} different {what}; the causal model's limit is {limit:,}. {advice}"
        )
