"""Trials that share one compilation. If the devices cannot hold them all, they take turns in waves."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl_offline.runs.chunk import Progress, Trials, finish_trials, init_trials
from jaxrl_offline.runs.feed import Feed


class Stack:
    """A single wave stays on the devices. Several rest on the host between their turns."""

    def __init__(self, trials: Trials, feed: Feed) -> None:
        self.feed, self._placement, self._count = feed, feed.placement, len(trials.seed)
        width = self._placement.trials
        # The last wave repeats its last trial, so that every wave has the same shapes.
        self._waves = np.minimum(np.arange(self._count + -self._count % width), self._count - 1).reshape(-1, width)
        self._trials = self._in_waves(trials)
        self._progress: list[Progress] = []

    @property
    def wave_count(self) -> int:
        return len(self._waves)

    @property
    def devices(self) -> list[jax.Device]:
        return self._placement.devices

    def start(self, stored: Progress | None) -> None:
        if stored is not None:
            self._progress = self._in_waves(stored)
            return
        self._progress = [
            self._at_rest(init_trials(self._awake(trials), self.feed.buffer, placement=self._placement))
            for trials in self._trials
        ]

    def advance(self, start: int, stop: int, length: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Take steps `start` up to `stop`, and return each trial's `failed_at` and metrics."""

        def work(progress: Progress, trials: Trials) -> tuple[Progress, Any]:
            progress, metrics = self.feed.advance(progress, trials, start, stop, length)
            return progress, self._placement.gather((progress.failed_at, metrics))

        return self._joined(self._each_wave(work))

    def finish(self) -> None:
        self._each_wave(lambda *wave: (finish_trials(*wave, self.feed.buffer, placement=self._placement), None))

    def on_host(self) -> Progress:
        return self._placement.gather(self._progress[0]) if self.wave_count == 1 else self._joined(self._progress)

    def _each_wave(self, work: Callable[[Progress, Trials], tuple[Progress, Any]]) -> list[Any]:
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
