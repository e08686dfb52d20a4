"""A small sample of a log's episodes, by which to know them again in a log that is not the very same."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import time_steps
from jaxrl_offline.data.hashing import row_hashes

SAMPLE_SIZE = 512


@dataclass(frozen=True)
class Sketch:
    hashes: str
    """Of episodes that occur once, as hexadecimal 64-bit numbers."""
    recurrence: float
    """The chance that one such episode is repeated by a given fresh one (Good and Turing's estimate)."""

    @classmethod
    def of(cls, buffer: ReplayBuffer) -> Self:
        hashes, counts = np.unique(_episode_hashes(buffer), return_counts=True)
        once, twice = hashes[counts == 1], int((counts == 2).sum())
        recurrence = 2 * twice / max(len(once), 1) / buffer.episodes
        return cls(once[:SAMPLE_SIZE].astype(">u8").tobytes().hex(), recurrence)

    def shares_episodes_with(self, buffer: ReplayBuffer) -> bool:
        """Whether more of the sample turns up than chance explains: short episodes of few symbols do recur."""
        sample = np.frombuffer(bytes.fromhex(self.hashes), ">u8").astype(np.uint64)
        by_chance = len(sample) * -np.expm1(-self.recurrence * buffer.episodes)
        return bool(np.isin(sample, _episode_hashes(buffer)).sum() > 1.25 * by_chance + 4 * np.sqrt(by_chance) + 3)


def _episode_hashes(buffer: ReplayBuffer) -> np.ndarray:
    rows = row_hashes([time_steps(buffer), buffer.observations, buffer.actions, buffer.rewards])
    return np.add.reduceat(rows, buffer.first_rows)
