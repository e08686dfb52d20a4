"""A small sample of a log's episodes, by which to know them again in a log that is not the very same."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import chdtr

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import time_steps
from jaxrl_offline.data.hashing import row_hashes

SAMPLE_SIZE = 512
MIN_COMMON = 3
FALSE_ALARMS = 1e-4


@dataclass(frozen=True)
class Sketch:
    episodes: int
    unique: str
    """Hashes of episodes that occur once, as hexadecimal 64-bit numbers."""
    recurrence: float
    """The chance that one such episode is repeated by a given fresh one (Good and Turing's estimate)."""
    common: str
    """Hashes of episodes that occur several times, and then their counts."""

    @classmethod
    def of(cls, buffer: ReplayBuffer) -> Self:
        hashes, counts = np.unique(_episode_hashes(buffer), return_counts=True)
        once, often = hashes[counts == 1], np.flatnonzero(counts >= MIN_COMMON)[:SAMPLE_SIZE]
        recurrence = 2 * int((counts == 2).sum()) / max(len(once), 1) / buffer.episodes
        common = np.concatenate([hashes[often], counts[often].astype(np.uint64)])
        return cls(buffer.episodes, _written(once[:SAMPLE_SIZE]), recurrence, _written(common))

    def shares_episodes_with(self, buffer: ReplayBuffer) -> bool:
        hashes = np.sort(_episode_hashes(buffer))
        return self._too_many_recur(hashes) or self._counts_agree_too_well(hashes)

    def _too_many_recur(self, hashes: np.ndarray) -> bool:
        sample = _read(self.unique)
        by_chance = len(sample) * -np.expm1(-self.recurrence * len(hashes))
        return bool(np.isin(sample, hashes).sum() > 1.25 * by_chance + 4 * np.sqrt(by_chance) + 3)

    def _counts_agree_too_well(self, hashes: np.ndarray) -> bool:
        """Short episodes of few symbols recur anyway, but only shared ones take the noise out of their counts."""
        sample, ours = _read(self.common).reshape(2, -1)
        theirs = np.searchsorted(hashes, sample, side="right") - np.searchsorted(hashes, sample)
        pooled = (ours + theirs) / (self.episodes + len(hashes))
        squares = (ours / self.episodes - theirs / len(hashes)) ** 2 / (pooled * (1 / self.episodes + 1 / len(hashes)))
        return bool(len(sample) > 10 and chdtr(len(sample) - 1, squares.sum()) < FALSE_ALARMS)


def _written(numbers: np.ndarray) -> str:
    return numbers.astype(">u8").tobytes().hex()


def _read(text: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(text), ">u8").astype(np.uint64)


def _episode_hashes(buffer: ReplayBuffer) -> np.ndarray:
    rows = row_hashes([time_steps(buffer), buffer.observations, buffer.actions, buffer.rewards])
    return np.add.reduceat(rows, buffer.first_rows)
