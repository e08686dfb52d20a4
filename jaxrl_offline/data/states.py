"""A log's distinct observations, which count as its states."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.hashing import row_hashes

# Visits to the average state, from which counting beats fitting a function. Labels have no order to fit along.
MIN_VISITS_OF_AMOUNTS = 20
MIN_VISITS_OF_LABELS = 3


@dataclass(frozen=True)
class States:
    observations: np.ndarray
    """By state."""
    current: np.ndarray
    following: np.ndarray
    """By row. A terminated row repeats its own state."""

    @classmethod
    def of(cls, buffer: ReplayBuffer) -> Self:
        # Adding 0 turns -0.0 into 0.0, so that equal observations have equal bits.
        now, then = (row_hashes([rows + np.float32(0)]) for rows in (buffer.observations, buffer.next_observations))
        hashes = np.concatenate([now, np.where(buffer.terminated, now, then)])
        _, examples, positions = np.unique(hashes, return_index=True, return_inverse=True)
        rows, is_next = examples % buffer.steps, examples >= buffer.steps
        observations = np.where(is_next[:, None], buffer.next_observations[rows], buffer.observations[rows])
        return cls(observations, positions[: buffer.steps], positions[buffer.steps :])

    @property
    def count(self) -> int:
        return len(self.observations)


def are_labels(buffer: ReplayBuffer) -> bool:
    """Whether every column is categorical, or the observation is one whole number, such as a state's id."""
    if buffer.schema and all(column.categories for column in buffer.schema.observations):
        return True
    return buffer.scaling.width == 1 and not (buffer.observations % 1).any()


def are_countable(buffer: ReplayBuffer, states: float) -> bool:
    return buffer.steps >= states * (MIN_VISITS_OF_LABELS if are_labels(buffer) else MIN_VISITS_OF_AMOUNTS)
