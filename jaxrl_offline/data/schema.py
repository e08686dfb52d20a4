"""What the numbers in a log stand for: its columns and their categories, and the record of how its file was read."""

import logging
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jaxrl_offline.data.names import folded, loosely
from jaxrl_offline.data.observations.parts import Parts, images_in

logger = logging.getLogger(__name__)

Labels = tuple[str, ...] | tuple[int | float, ...]

HISTORY_ROLES = ("episode", "step", "action", "reward", "regime", "first_reward")
"""A policy with a belief state reads these columns as well as the observations."""


EMPTY_CELL = float(np.finfo(np.float32).min)
"""This stands for NaN in a vocabulary of observations, so that an empty cell equals itself."""


@dataclass(frozen=True)
class Column:
    """A column of the observation is one numeric or categorical feature."""

    name: str
    categories: Labels | None = None
    """These are the column's categories in ascending order, or None if it is numeric."""
    has_gaps: bool = False
    """This is true if the log has empty cells here. Networks then also see a missing-value indicator."""

    @property
    def features(self) -> int:
        """Return how many inputs of a network the column becomes."""
        return (len(self.categories) if self.categories else 1) + self.has_gaps


@dataclass(frozen=True)
class Schema:
    """A schema says what each number of an observation stands for, in a log whose columns have names.

    An observation is one number for each of `observations`, NaN if empty, and then a 0 or 1 for each of `allowed`.
    In a log with images it is the arrays of `parts`, of whose vectors `observations` are the columns.
    """

    observations: tuple[Column, ...]
    actions: tuple[str, ...] = ("action",)
    """These are the names of the action's columns."""
    allowed: tuple[str, ...] = ()
    """These columns mask the actions: one for each label in turn, then those of actions that were never logged."""
    ordered: bool = True
    """This is true if the order of the columns means something, and is not merely alphabetical."""
    history: tuple[tuple[str, str], ...] = ()
    """In a table with regimes, this pairs each of `HISTORY_ROLES` that it has with its column."""
    first_step: int | None = None
    """In a table with regimes, this is the number from which every episode counts its steps, if they all do."""
    parts: Parts = ()
    """These are the arrays of an observation, if any of them is an image."""

    @property
    def columns(self) -> tuple[Column, ...]:
        """Return a column for each number of an observation, including the action mask."""
        return self.observations + tuple(Column(name) for name in self.allowed)

    @property
    def features(self) -> int:
        """Return how many inputs of a network the columns and any pixels become."""
        return sum(column.features for column in self.columns) + sum(part.size for part in images_in(self.parts))

    def gap_counts(self, observations: np.ndarray) -> dict[str, int]:
        """Return the number of empty cells in each column that has some."""
        counts = np.isnan(observations[:, : len(self.columns)]).sum(axis=0).tolist()
        return {column.name: count for column, count in zip(self.columns, counts, strict=True) if count}

    def identity(self) -> list[Any]:
        """Return what two schemas must share for the same arrays to mean the same."""
        return [[folded(column.name), column.categories] for column in self.columns] + list(self.parts)


@dataclass(frozen=True)
class Reading:
    """A reading records how a file was read, for the user to check."""

    used: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """This pairs each role with the names of its columns."""
    unused: tuple[str, ...] = ()
    """These columns have no role."""
    skipped: tuple[str, ...] = ()
    """These phrases describe the titles and empty rows that were skipped."""
    doubts: tuple[str, ...] = ()
    """These sentences warn of what may have been misread."""
    left_out: tuple[str, ...] = ()
    """These phrases describe the rows that were left out because they hold no decision."""
    notes: tuple[str, ...] = ()
    """These sentences say what was concluded from the log's layout."""

    def merged(self, *others: "Reading") -> Self:
        """Return this reading with the remarks of the others added."""
        remarks: dict[str, Any] = {
            name: tuple(dict.fromkeys(remark for each in (self, *others) for remark in getattr(each, name)))
            for name in ("unused", "skipped", "doubts", "left_out", "notes")
        }
        return replace(self, **remarks)

    def report(self, name: str) -> None:
        """Log the remarks on the log called `name`."""
        if self.skipped:
            logger.info("%s: skipped %s.", name, " and ".join(self.skipped))
        for note in self.notes:
            logger.info("%s: %s", name, note)
        for rows in self.left_out:
            logger.warning("%s: left out %s. If every row is a decision, pass --all-rows.", name, rows)
        for doubt in self.doubts:
            logger.warning("%s: %s", name, doubt)


def are_text(labels: Labels | None) -> bool:
    """Return whether the labels are text, and not numbers."""
    return bool(labels) and isinstance(labels[0], str)  # type: ignore[index]


def codes_of(labels: Labels) -> np.ndarray:
    """Return the labels as arrays hold them: a number as itself, and a text as its position."""
    if are_text(labels):
        return np.arange(len(labels), dtype=np.int32)
    return np.asarray(labels, np.int32 if all(isinstance(label, int) for label in labels) else np.float32)


def translation(labels: Labels, known: Labels) -> np.ndarray:
    """Return each label's code among the `known` ones, or NaN. Letter case may differ, if only one label fits."""
    codes = dict(zip(map(str, known), codes_of(known).tolist(), strict=True))
    loose: dict[str, float] = {}
    for label, code in codes.items():
        loose[loosely(label)] = np.nan if loosely(label) in loose else code
    return np.array([codes.get(str(label), loose.get(loosely(str(label)), np.nan)) for label in labels], np.float32)
