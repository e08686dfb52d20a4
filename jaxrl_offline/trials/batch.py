"""A trial batch holds one group's trials on the devices, and a data source feeds their steps."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.return_range import RewardExtremes
from jaxrl_offline.trials.chunk import TrainState, Trials, finish_trials, for_devices, init_trials, train_chunk
from jaxrl_offline.trials.divergence import PossibleValues
from jaxrl_offline.trials.placement import Placement


class DataSource:
    """A data source holds the data that a batch of trials trains on, and runs their chunks of steps on it."""

    placement: Placement
    buffer: Any
    """The learner's prepared data, on the devices."""

    def advance(
        self, progress: TrainState, trials: Trials, start: int, stop: int, length: int
    ) -> tuple[TrainState, Metrics]:
        """Take steps `start` up to `stop`, of which there are never more than `length`."""
        return train_chunk(
            progress, trials, self.buffer, np.int32(start), np.int32(stop), placement=self.placement, length=length
        )

    def possible_values(self) -> Sequence[PossibleValues | None]:
        """Return, for each trial, the values that the rewards it has seen allow, or None if that is unknown."""
        raise NotImplementedError

    def shapes_for_a_trial(self) -> Any:
        """Return the data as one trial's `init` sees it. Its arrays may be only shapes."""
        return self.buffer


class FixedSource(DataSource):
    """A fixed source gives all trials the same prepared data.

    Args:
        data: What the learner's `prepared` returned.
        log: The log that it was prepared from, whose rewards bound the values. Without one, nothing does.
        placement: Where the trials run.
        gammas: Each trial's discount.
        placed: As in `Placement.share`.
    """

    def __init__(
        self, data: Any, log: ReplayBuffer | None, placement: Placement, gammas: Sequence[float], placed: dict[Any, Any]
    ) -> None:
        self.placement, self.buffer = placement, placement.share(for_devices(data), placed)
        # A learner that prepares a log of its own may have changed the rewards or their unit.
        self._log, self._gammas = data if isinstance(data, ReplayBuffer) else log, gammas

    def possible_values(self) -> Sequence[PossibleValues | None]:
        """Return the values that the log's rewards allow under each trial's discount."""
        return self._possible_values

    @cached_property
    def _possible_values(self) -> Sequence[PossibleValues | None]:
        if self._log is None:
            return [None] * len(self._gammas)
        extremes, unit = RewardExtremes.of(self._log), float(self._log.scaling.reward_unit)
        by_gamma = {gamma: PossibleValues.of(extremes, unit, gamma) for gamma in set(self._gammas)}
        return [by_gamma[gamma] for gamma in self._gammas]


class TrialBatch:
    """A trial batch is the trials of one group on one host, which share a compiled step.

    If they do not fit the devices together, they advance in waves, which rest on the host between their turns. A single
    wave stays on the devices.
    """

    def __init__(self, trials: Trials, feed: DataSource) -> None:
        self.feed, self._placement, self._count = feed, feed.placement, len(trials.seed)
        width = self._placement.trials
        # The last wave repeats its last trial, so that every wave has the same shapes.
        self._waves = np.minimum(np.arange(self._count + -self._count % width), self._count - 1).reshape(-1, width)
        self._trials = self._in_waves(trials)
        self._progress: list[TrainState] = []

    @property
    def wave_count(self) -> int:
        """Return the number of waves."""
        return len(self._waves)

    @property
    def devices(self) -> list[jax.Device]:
        """Return the devices that the trials run on."""
        return self._placement.devices

    def start(self, stored: TrainState | None) -> None:
        """Initialise the trials, or take their states from a checkpoint."""
        if stored is not None:
            self._progress = self._in_waves(stored)
            return
        self._progress = [
            self._at_rest(init_trials(self._awake(trials), self.feed.buffer, placement=self._placement))
            for trials in self._trials
        ]

    def advance(self, start: int, stop: int, length: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Take steps `start` up to `stop`, and return each trial's `failed_at` and metrics."""

        def work(progress: TrainState, trials: Trials) -> tuple[TrainState, Any]:
            progress, metrics = self.feed.advance(progress, trials, start, stop, length)
            return progress, self._placement.gather((progress.failed_at, metrics))

        return self._joined(self._each_wave(work))

    def finish(self) -> None:
        """Apply the learner's `finish` to every trial."""
        self._each_wave(lambda *wave: (finish_trials(*wave, self.feed.buffer, placement=self._placement), None))

    def on_host(self) -> TrainState:
        """Return every trial's state, copied to the host."""
        return self._placement.gather(self._progress[0]) if self.wave_count == 1 else self._joined(self._progress)

    def _each_wave(self, work: Callable[[TrainState, Trials], tuple[TrainState, Any]]) -> list[Any]:
        results = []
        for wave, trials in enumerate(self._trials):
            progress, result = work(self._awake(self._progress[wave]), self._awake(trials))
            self._progress[wave] = self._at_rest(progress)
            results.append(result)
            del progress  # Frees the devices for the next wave.
        return results

    def _in_waves(self, stacked: Any) -> list[Any]:
        if self.wave_count == 1:
            return [self._placement.split(stacked)]
        return [jax.tree.map(lambda array, rows=rows: np.asarray(array)[rows], stacked) for rows in self._waves]

    def _awake(self, wave: Any) -> Any:
        return wave if self.wave_count == 1 else self._placement.split(wave)

    def _at_rest(self, wave: Any) -> Any:
        return wave if self.wave_count == 1 else self._placement.gather(wave)

    def _joined(self, waves: list[Any]) -> Any:
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: self._count], *waves)
