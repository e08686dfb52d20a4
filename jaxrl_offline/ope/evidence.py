"""A log under one discount and horizon: all that estimators need of it, whatever the policy."""

import math
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer, sampling_units
from jaxrl_offline.data.episodes import (
    States,
    are_countable,
    bellman_weights,
    check_bellman_targets,
    deadline,
    episode_returns,
    logged_value,
    time_steps,
)
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners.return_range import RewardExtremes
from jaxrl_offline.ope.intervals import Resampler
from jaxrl_offline.ope.neighbours import Neighbours
from jaxrl_offline.runs.run import Objective
from jaxrl_offline.tabular.counts import Transitions

FOLDS = 10
RARE = 10
"""A reward that fewer rows hold is rare."""

_return_range = jax.jit(RewardExtremes.return_range)


@dataclass(frozen=True)
class Cells:
    """The states of the count model: observations, each with its step number if the clock matters."""

    state: np.ndarray
    """By cell."""
    current: np.ndarray
    arrival: np.ndarray
    """By row. One past the last cell is the end."""
    transitions: Transitions


class Evidence:
    def __init__(
        self, buffer: ReplayBuffer, objective: Objective, seed: int = 0, seen_rewards: np.ndarray | None = None
    ) -> None:
        """`seen_rewards` are what a policy with memory observes, if the buffer's rewards stand for costs."""
        self.buffer, self.gamma, self.horizon, self.seed = buffer, objective.gamma, objective.horizon, seed
        self.seen_rewards = buffer.rewards if seen_rewards is None else seen_rewards
        self.time, self.episode = time_steps(buffer), np.repeat(np.arange(buffer.episodes), buffer.episode_lengths)
        self.within = self.time < (self.horizon or math.inf)
        self.discounts = float(self.gamma) ** self.time * self.within
        self.rewards = buffer.rewards.astype(np.float64)
        self.returns = episode_returns(buffer, self.gamma, self.horizon)
        self.logged_value = logged_value(buffer, self.gamma, self.horizon)
        whole = buffer.terminated[buffer.last_rows] | (buffer.episode_lengths >= (self.horizon or math.inf))
        self.hidden = np.where(whole, 0, float(self.gamma) ** buffer.episode_lengths)
        """By episode, the discount still left when a time-out cut it short."""
        self.timed = self.horizon == 1 or deadline(buffer) is not None
        """Whether a transition holds only for the step at which it was logged."""

        self.units = sampling_units(buffer)
        rng = np.random.default_rng(seed)
        self.resampler = Resampler(self.units, rng)
        splitting = self.units if self.units.max() >= FOLDS - 1 else np.arange(buffer.episodes)
        self.folds = (rng.permutation(splitting.max() + 1) % FOLDS)[splitting][self.episode]
        """By row. Whatever is fitted for a row is fitted on the other folds."""

    @cached_property
    def actions(self) -> np.ndarray:
        """Positions among the labels."""
        assert isinstance(self.buffer.action_space, Discrete)
        return self.buffer.action_space.positions(self.buffer.actions)

    @cached_property
    def states(self) -> States:
        return States.of(self.buffer)

    @cached_property
    def neighbours(self) -> Neighbours:
        return Neighbours(self.buffer)

    @cached_property
    def cells(self) -> Cells | None:
        """None if observations repeat too seldom to be counted."""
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
        """Of the logged returns, scaled up for what time-outs hide."""
        returns = self.returns / max(1 - self.hidden.mean(), 0.1)
        return float(returns.min()), float(returns.max())

    @cached_property
    def possible_values(self) -> tuple[float, float]:
        """The lowest and highest return that any policy could make of the logged rewards.

        A rare reward is rounded outwards to two digits. It is no exact limit, and results must not give away a row.
        """
        rewards, (_, positions, counts) = self.rewards, np.unique(self.rewards, return_inverse=True, return_counts=True)
        digit = 10 ** (np.floor(np.log10(np.ptp(rewards) or abs(rewards[0]) or 1)) - 1)
        rounded = [
            np.where(counts[positions] < RARE, way(rewards / digit) * digit, rewards) for way in (np.floor, np.ceil)
        ]
        extremes = RewardExtremes.of_rewards(np.concatenate(rounded), np.tile(self.ends(self.timed), 2))
        low, high = _return_range(extremes, float(self.gamma), float(self.horizon or math.inf))
        return float(low) + 0.0, float(high)

    @cached_property
    def bellman_refusal(self) -> str | None:
        """Why bootstrapping from this log would give a wrong answer, if it would."""
        try:
            check_bellman_targets(self.buffer, self.gamma, self.horizon)
        except InputError as reason:
            return str(reason)
        return None

    def ends(self, timed: bool) -> np.ndarray:
        """The rows after which nothing counts."""
        return self.buffer.terminated | (timed & (self.time + 1 >= (self.horizon or math.inf)))

    def row_weights(self, timed: bool, knows_time_outs: bool = True) -> np.ndarray:
        """How much each row counts in a Markov model."""
        ends, has_target = self.ends(timed), self.buffer.has_target.copy()
        has_target[self.buffer.last_rows] &= knows_time_outs
        weights = bellman_weights(self.buffer.replace(terminated=ends, has_target=has_target | ends))
        return weights * self.within if timed else weights

    def by_episode(self, by_row: np.ndarray) -> np.ndarray:
        return np.add.reduceat(by_row, self.buffer.first_rows)

    def running_sums(self, by_row: np.ndarray) -> np.ndarray:
        """Within each episode, of finite numbers."""
        sums = np.cumsum(by_row)
        return sums - (sums - by_row)[self.buffer.first_rows][self.episode]
