"""The OPE dataset: a log under one discount and horizon, with all that does not depend on the target policy."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self, TypeAlias

import jax
import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer, sampling_units
from jaxrl_offline.data.episodes import (
    States,
    are_countable,
    bellman_weights,
    check_bellman_targets,
    check_first_states,
    deadline,
    episode_returns,
    logged_value,
    time_steps,
)
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners.return_range import RewardExtremes
from jaxrl_offline.ope.neighbours import Neighbours
from jaxrl_offline.ope.resampling import Resampler
from jaxrl_offline.ope.thresholds import FOLDS, RARE_REWARD_ROWS
from jaxrl_offline.runs.run import Objective
from jaxrl_offline.tabular.counts import Transitions

Signal: TypeAlias = Literal["reward", "cost"]

_return_range = jax.jit(RewardExtremes.return_range)


@dataclass(frozen=True)
class Cells:
    """The cells are the states of the count model: observations, each with its step number if the clock matters."""

    state: np.ndarray
    """The observation's number, for each cell."""
    current: np.ndarray
    arrival: np.ndarray
    """The cells that each row leaves and reaches. One past the last cell is the end."""
    transitions: Transitions


class OPEDataset:
    """An OPE dataset is a log under one discount and horizon. All the policies that are evaluated on it share it.

    Args:
        buffer: The log. Its rewards are the signal that is being evaluated.
        objective: The discount and the horizon.
        seed: Fixes the folds and the bootstrap.
        seen_rewards: The rewards that a policy with memory observes, if the buffer's stand for costs.
    """

    def __init__(
        self, buffer: ReplayBuffer, objective: Objective, seed: int = 0, seen_rewards: np.ndarray | None = None
    ) -> None:
        self.buffer, self.gamma, self.horizon, self.seed = buffer, objective.gamma, objective.horizon, seed
        self.seen_rewards = buffer.rewards if seen_rewards is None else seen_rewards
        self.time, self.episode = time_steps(buffer), np.repeat(np.arange(buffer.episodes), buffer.episode_lengths)
        self.within = self.time < (self.horizon or math.inf)
        self.discounts = float(self.gamma) ** self.time * self.within
        self.rewards = buffer.rewards.astype(np.float64)
        self.returns = episode_returns(buffer, self.gamma, self.horizon)
        self.logged_value = logged_value(buffer, self.gamma, self.horizon)
        whole = buffer.terminated[buffer.last_rows] | (buffer.episode_lengths >= (self.horizon or math.inf))
        self.truncated_discounts = np.where(whole, 0, float(self.gamma) ** buffer.episode_lengths)
        """The discount that each episode had left when a time-out cut it short, or 0 if none did."""
        self.timed = self.horizon == 1 or deadline(buffer) is not None
        """True if a transition holds only for the step at which it was logged."""

        self.units = sampling_units(buffer)
        rng = np.random.default_rng(seed)
        self.resampler = Resampler(self.units, rng)
        splitting = self.units if self.units.max() >= FOLDS - 1 else np.arange(buffer.episodes)
        self.folds = (rng.permutation(splitting.max() + 1) % FOLDS)[splitting][self.episode]
        """The fold of each row. Whatever is fitted for a row is fitted on the other folds."""

    @classmethod
    def of(cls, log: ReplayBuffer, signal: Signal, objective: Objective, seed: int) -> Self:
        """Make the dataset of a log's rewards or of its costs. Refuse a log that does not show its first states."""
        check_first_states(log)
        if signal == "reward":
            return cls(log, objective, seed)
        if log.costs is None:
            raise InputError(
                f'{log.name} has no costs to evaluate. Store them under the key "costs", or in a column "cost".'
            )
        return cls(log.with_rewards(log.costs), objective, seed, seen_rewards=log.rewards)

    @cached_property
    def actions(self) -> np.ndarray:
        """Return the position of each row's discrete action among the labels."""
        assert isinstance(self.buffer.action_space, Discrete)
        return self.buffer.action_space.positions(self.buffer.actions)

    @cached_property
    def states(self) -> States:
        """Return the log's distinct observations, and which of them each row leaves and reaches."""
        return States.of(self.buffer)

    @cached_property
    def neighbours(self) -> Neighbours:
        """Return the index for nearest-neighbour searches."""
        return Neighbours(self.buffer.narrow)

    @cached_property
    def cells(self) -> Cells | None:
        """Return the states of the count model, or None if observations repeat too seldom to be counted."""
        if not isinstance(self.buffer.action_space, Discrete):
            return None
        count, ends = self.states.count, self.ends(self.timed)
        clock = np.minimum(self.time, (self.horizon or self.buffer.steps) - 1) * self.timed
        current = clock * count + self.states.current
        following = np.where(ends, current, (clock + self.timed) * count + self.states.following)
        keys, positions = np.unique(np.concatenate([current, following]), return_inverse=True)
        used = self.within | (not self.timed)
        if not are_countable(self.buffer, np.count_nonzero(np.bincount(positions[: len(ends)], used)) / used.mean()):
            return None
        current, arrival = positions[: len(ends)], np.where(ends, len(keys), positions[len(ends) :])
        return Cells(keys % count, current, arrival, Transitions(len(keys), current, self.actions, arrival))

    @cached_property
    def return_range(self) -> tuple[float, float]:
        """Return the lowest and highest logged return, scaled up for what time-outs hide."""
        returns = self.returns / max(1 - self.truncated_discounts.mean(), 0.1)
        return float(returns.min()), float(returns.max())

    @cached_property
    def possible_values(self) -> tuple[float, float]:
        """Return the lowest and highest return that any policy could make of the logged rewards.

        A rare reward is rounded outwards to two digits. It is no exact limit, and results must not give away a row.
        """
        rewards, (_, positions, counts) = self.rewards, np.unique(self.rewards, return_inverse=True, return_counts=True)
        digit = 10 ** (np.floor(np.log10(np.ptp(rewards) or abs(rewards[0]) or 1)) - 1)
        rounded = [
            np.where(counts[positions] < RARE_REWARD_ROWS, way(rewards / digit) * digit, rewards)
            for way in (np.floor, np.ceil)
        ]
        extremes = RewardExtremes.of_rewards(np.concatenate(rounded), np.tile(self.ends(self.timed), 2))
        low, high = _return_range(extremes, float(self.gamma), float(self.horizon or math.inf))
        return float(low) + 0.0, float(high)

    @cached_property
    def bellman_refusal(self) -> str | None:
        """Return why bootstrapping from this log would give a wrong answer, or None if it would not."""
        try:
            check_bellman_targets(self.buffer, self.gamma, self.horizon)
        except InputError as reason:
            return str(reason)
        return None

    def ends(self, timed: bool) -> np.ndarray:
        """Flag the rows after which nothing counts. With `timed`, the horizon's last step is one of them."""
        return self.buffer.terminated | (timed & (self.time + 1 >= (self.horizon or math.inf)))

    def row_weights(self, timed: bool, knows_time_outs: bool = True) -> np.ndarray:
        """Return how much each row counts in a Markov model."""
        ends, has_target = self.ends(timed), self.buffer.has_target.copy()
        has_target[self.buffer.last_rows] &= knows_time_outs
        weights = bellman_weights(self.buffer.replace(terminated=ends, has_target=has_target | ends))
        return weights * self.within if timed else weights

    def sum_by_episode(self, by_row: np.ndarray) -> np.ndarray:
        """Add up one number for each row to one for each episode."""
        return np.add.reduceat(by_row, self.buffer.first_rows)

    def running_sums(self, by_row: np.ndarray) -> np.ndarray:
        """Return the cumulative sums of finite numbers within each episode."""
        sums = np.cumsum(by_row)
        return sums - (sums - by_row)[self.buffer.first_rows][self.episode]
