"""The target policy as arrays over the log, whatever form it came in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.observations.parts import Observations, take
from jaxrl_offline.errors import InputError
from jaxrl_offline.ope.dataset import OPEDataset

FIRST_STATE_DRAWS = 4096


class TargetActions(NamedTuple):
    """The target actions are encoded like the logged ones. If they are discrete, they are probabilities."""

    next_actions: np.ndarray
    """The action at each row's next observation."""
    first_actions: np.ndarray
    """The actions at the first observations, by episode and then by draw."""


@dataclass(frozen=True)
class TargetPolicy:
    """A target policy is what estimators know of the evaluated policy: its outputs at the log's observations."""

    log_probabilities: np.ndarray | None
    """The log probability of each logged action. None for a continuous policy that states no density."""
    make_actions: Callable[[], TargetActions]
    table: np.ndarray | None = None
    """Probabilities of the log's labels and then of `unlogged_labels`, by state, or else by row."""
    unlogged_labels: tuple[object, ...] = ()
    by_state: bool = True
    uses_history: bool = False
    """True if it acts on more than the observation, which Markov estimators cannot follow."""
    drawn: bool = False
    """True if the probabilities are only the shares of some draws."""
    knows_time_outs: bool = True
    """True if its action is known at the observation after a time-out."""

    @cached_property
    def actions(self) -> TargetActions:
        """Return the actions that value models need. They are worked out only if one asks."""
        return self.make_actions()

    @classmethod
    def of_table(cls, dataset: OPEDataset, table: np.ndarray, unlogged: tuple[object, ...], by_state: bool) -> Self:
        """Make a discrete target policy from its probabilities, for each distinct observation or for each row."""
        buffer, size = dataset.buffer, dataset.buffer.action_space.size
        rows = np.arange(buffer.steps)
        current, following = rows, rows + np.isin(rows, buffer.last_rows, invert=True)
        if by_state:
            current, following = dataset.states.current, dataset.states.following
        check_actions(buffer, table, dataset.states.observations if by_state else buffer.observations, size)
        with np.errstate(divide="ignore"):
            logged = np.log(table[current, dataset.actions], dtype=np.float64)

        def actions() -> TargetActions:
            return TargetActions(table[following, :size], table[current[buffer.first_rows], None, :size])

        return cls(logged, actions, table, unlogged, by_state, knows_time_outs=by_state)

    def relied_on_labels(self) -> list[object]:
        """Return the actions that the policy takes somewhere and the log nowhere."""
        columns = enumerate(self.unlogged_labels, -len(self.unlogged_labels))
        return [label for column, label in columns if self.table is not None and self.table[:, column].any()]


def first_state_draws(buffer: ReplayBuffer) -> int:
    """Return how often a policy acts at each first observation, so that its draws average out in few episodes."""
    return min(32, -(-FIRST_STATE_DRAWS // buffer.episodes))


def first_observations(buffer: ReplayBuffer) -> Observations:
    """Return each episode's first observation, once for each draw."""
    return take(buffer.observations, np.repeat(buffer.first_rows, first_state_draws(buffer)))


def check_actions(buffer: ReplayBuffer, actions: np.ndarray, observations: np.ndarray, labels: int | None) -> None:
    """Refuse a policy's impossible outputs. `labels` is how many columns are the log's discrete actions."""
    if not np.isfinite(actions).all():
        raise InputError(f"The policy gives non-finite output on observations of {buffer.path or 'the data'}.")
    if labels and (actions.min() < 0 or actions.sum(axis=1).max() > 1.001):
        raise InputError("The policy's probabilities must be at least 0 and sum to 1.")
    allowed = buffer.scaling.allowed(observations)
    if allowed is not None and actions[:, :labels][~allowed].any():
        raise InputError(f"{buffer.name}: the policy takes actions that the table's allowed columns rule out.")
