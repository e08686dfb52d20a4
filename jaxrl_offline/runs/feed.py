"""Where the training loop's steps get their data."""

from functools import cached_property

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
    """One log, shared by all trials."""

    def __init__(self, log: ReplayBuffer, trials: int, gamma: float) -> None:
        self.placement = Placement.for_trials(trials)
        self.buffer = self.placement.share(log.for_learners())
        self._log, self._gamma = log, gamma

    def possible_values(self) -> list[PossibleValues]:
        return [self._possible_values] * self.placement.trials

    @cached_property
    def _possible_values(self) -> PossibleValues:
        return PossibleValues.of(RewardExtremes.of(self._log), float(self._log.scaling.reward_unit), self._gamma)
