"""Make a `TargetPolicy` of a plain Python function."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.names import listed, plain_number, quoted
from jaxrl_offline.data.observations.parts import Observations, take
from jaxrl_offline.data.schema import are_text
from jaxrl_offline.data.spaces import Box, Discrete
from jaxrl_offline.errors import InputError
from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.ope.targets.sources import DRAWS
from jaxrl_offline.ope.targets.target_policy import TargetActions, TargetPolicy, check_actions, first_observations

_EXACT_UP_TO = 2**24


def function_target(function: Callable[[Any], Any], dataset: OPEDataset) -> TargetPolicy:
    """Make a target by calling a function from one observation to an action, or to probabilities."""
    buffer, space = dataset.buffer, dataset.buffer.action_space
    if isinstance(space, Box):
        going_on = take(dataset.states.observations, dataset.states.following)
        following, first = (
            _continuous_actions(function, buffer, space, rows) for rows in (going_on, first_observations(buffer))
        )
        return TargetPolicy(None, lambda: TargetActions(following, first.reshape(buffer.episodes, -1, space.size)))

    columns = {label: index for index, label in enumerate(space.user_labels)}
    states, cells, drawn = dataset.states, [], False
    for state, visits in enumerate(np.bincount(states.current, minlength=states.count)):
        seen = _as_given(buffer, take(states.observations, state))
        shares = _probabilities(answer := function(seen), space)
        if visits > 1 and not isinstance(answer, Mapping) and np.size(answer) == 1:  # A bare action may be a draw.
            draws = np.unique_counts([function(seen) for _ in range(DRAWS * visits)])
            shares = _probabilities(
                dict(zip(draws.values.tolist(), draws.counts / draws.counts.sum(), strict=True)), space
            )
            drawn |= len(shares) > 1
        cells += [(state, columns.setdefault(label, len(columns)), share) for label, share in shares.items()]
    rows, positions, probabilities = np.array(cells).T
    table = np.zeros((states.count, len(columns)))
    np.add.at(table, (rows.astype(int), positions.astype(int)), probabilities)
    target = TargetPolicy.of_table(dataset, table.astype(np.float32), tuple(columns)[space.size :], by_state=True)
    return replace(target, drawn=drawn)


def _as_given(buffer: ReplayBuffer, row: Observations) -> Any:
    """Return a table's row as a dictionary of its cells, with None for an empty one, or else the arrays."""
    if not (buffer.schema and buffer.reading.used):
        return jax.tree.map(np.copy, row)
    cells: dict[str, Any] = {}
    for column, value in zip(buffer.schema.columns, row, strict=True):
        words = column.categories if are_text(column.categories) else None
        cells[column.name] = None if np.isnan(value) else words[int(value)] if words else _cell(value)
    return cells


class _Whole(int):
    """This whole number refuses a comparison that reading the table has made meaningless. A False would mislead."""

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            raise InputError(
                f"The function compares the cell {self} with the text {quoted(other)}. Yes and no, and true and "
                "false, are read as 1 and 0. Compare with a number."
            )
        if abs(self) > _EXACT_UP_TO:
            raise InputError(
                f"The function tests the cell {self} for equality, but numbers above {_EXACT_UP_TO:,} are rounded. "
                "Pass --categorical for that column, and compare with its text."
            )
        return int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other


def _cell(value: np.floating) -> int | float:
    number = plain_number(value)
    return _Whole(number) if isinstance(number, int) else number


def _continuous_actions(
    function: Callable[[Any], Any], buffer: ReplayBuffer, space: Box, observations: Observations
) -> np.ndarray:
    rows = range(len(jax.tree.leaves(observations)[0]))
    answers = [np.ravel(function(_as_given(buffer, take(observations, row)))) for row in rows]
    if stray := [answer for answer in answers if answer.shape != (space.size,) or answer.dtype.kind not in "biuf"]:
        raise InputError(f"The function gave {stray[0]}, but the log's actions are {space.size} number(s).")
    encoded = np.asarray(space.encode(np.array(answers, np.float32)))
    check_actions(buffer, encoded, observations, None)
    return encoded


def _probabilities(answer: Any, space: Discrete) -> dict[Any, float]:
    labels, count = space.user_labels, np.size(answer)
    if isinstance(answer, Mapping):
        given = dict(answer)
    elif count == 1:
        given = {np.ravel(answer).tolist()[0]: 1.0}
    elif set(labels) <= set(range(count)) or count == len(labels):
        given = dict(zip(range(count) if count > len(labels) else labels, np.ravel(answer).tolist(), strict=True))
    else:
        given = {}
    numbers = np.array(list(given.values()))
    alike = all(isinstance(label, str) == are_text(labels) and label is not None for label in given)
    if not alike or numbers.dtype.kind not in "biuf" or not abs(numbers.sum() - 1) < 1e-3 or numbers.min() < 0:
        raise InputError(
            f"The function gave {answer!r}. It must give one of the actions {listed(labels)}, a probability for each "
            "in that order, or a dictionary of probabilities by action. They must sum to 1."
        )
    return {label if are_text(labels) else plain_number(label): share for label, share in given.items()}
