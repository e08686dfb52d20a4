"""Where the training loop's steps get their data."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.return_range import RewardExtremes
from jaxrl_offline.runs.chunk import Progress, Trials, train_chunk
from jaxrl_offline.runs.divergence import PossibleValues
from jaxrl_offline.runs.placement import Placement


class Feed:
    placement: Placement
    buffer: ReplayBuffer
    """On the devices."""

    def advance(
        self, progress: Progress, trials: Trials, start: int, stop: int, length: int
    ) -> tuple[Progress, Metrics]:
        """Take steps `start` up to `stop`, of which there are never more than `length`."""
        return train_chunk(
            progress, trials, self.buffer, np.int32(start), np.int32(stop), placement=self.placement, length=length
        )

    def possible_values(self) -> list[PossibleValues]:
        """By trial, from the rewards that it has seen."""
        raise NotImplementedError


class FixedFeed(Feed):
    """One log, shared by all trials. `gammas` go by trial, and `placed` is as in `Placement.share`."""

    def __init__(
        self, log: ReplayBuffer, placement: Placement, gammas: Sequence[float], placed: dict[Any, Any]
    ) -> None:
        self.placement, self.buffer = placement, placement.share(log.for_learners(), placed)
        self._log, self._gammas = log, gammas

    def possible_values(self) -> list[PossibleValues]:
        return self._possible_values

    @cached_property
    def _possible_values(self) -> list[PossibleValues]:
        extremes, unit = RewardExtremes.of(self._log), float(self._log.scaling.reward_unit)
        by_gamma = {gamma: PossibleValues.of(extremes, unit, gamma) for gamma in set(self._gammas)}
        return [by_gamma[gamma] for gamma in self._gammas]
