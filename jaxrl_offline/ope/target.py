"""The evaluated policy as arrays over the log, whatever form it came in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.errors import InputError
from jaxrl_offline.ope.evidence import Evidence

FIRST_STATE_DRAWS = 4096


class Choices(NamedTuple):
    """Encoded like the logged actions; probabilities if they are discrete."""

    next_actions: np.ndarray
    """By row."""
    first_actions: np.ndarray
    """By episode, then by draw."""


@dataclass(frozen=True)
class Target:
    log_probabilities: np.ndarray | None
    """Of each logged action. None for a continuous policy that states no density."""
    make_choices: Callable[[], Choices]
    table: np.ndarray | None = None
    """Probabilities of the log's labels and then of `unlogged_labels`, by state, or else by row."""
    unlogged_labels: tuple[object, ...] = ()
    by_state: bool = True
    uses_history: bool = False
    """Whether it acts on more than the observation, which Markov estimators cannot follow."""
    drawn: bool = False
    """Whether the probabilities are only the shares of some draws."""
    knows_time_outs: bool = True
    """Whether its choice is known at the observation after a time-out."""

    @cached_property
    def choices(self) -> Choices:
        return self.make_choices()

    @classmethod
    def of_table(cls, evidence: Evidence, table: np.ndarray, unlogged: tuple[object, ...], by_state: bool) -> Self:
        buffer, size = evidence.buffer, evidence.buffer.action_space.size
        rows = np.arange(buffer.steps)
        current, following = rows, rows + np.isin(rows, buffer.last_rows, invert=True)
        if by_state:
            current, following = evidence.states.current, evidence.states.following
        check_choices(buffer, table, evidence.states.observations if by_state else buffer.observations, size)
        with np.errstate(divide="ignore"):
            logged = np.log(table[current, evidence.actions], dtype=np.float64)

        def choices() -> Choices:
            return Choices(table[following, :size], table[current[buffer.first_rows], None, :size])

        return cls(logged, choices, table, unlogged, by_state, knows_time_outs=by_state)

    def relied_on_labels(self) -> list[object]:
        """The actions that it takes somewhere and the log nowhere."""
        columns = enumerate(self.unlogged_labels, -len(self.unlogged_labels))
        return [label for column, label in columns if self.table is not None and self.table[:, column].any()]


def first_observations(buffer: ReplayBuffer) -> np.ndarray:
    """Each repeated, in a log of few episodes, so that the noise of a policy's draws averages out."""
    return np.repeat(buffer.observations[buffer.first_rows], min(32, -(-FIRST_STATE_DRAWS // buffer.episodes)), axis=0)


def check_choices(buffer: ReplayBuffer, choices: np.ndarray, observations: np.ndarray, labels: int | None) -> None:
    """`labels` is how many of the columns are the log's discrete actions."""
    if not np.isfinite(choices).all():
        raise InputError(f"The policy gives non-finite output on observations of {buffer.path or 'the data'}.")
    if labels and (choices.min() < 0 or choices.sum(axis=1).max() > 1.001):
        raise InputError("The policy's probabilities must be at least 0 and sum to 1.")
    allowed = buffer.scaling.allowed(observations)
    if allowed is not None and choices[:, :labels][~allowed].any():
        raise InputError(f"{buffer.name}: the policy takes actions that the table's allowed columns rule out.")
