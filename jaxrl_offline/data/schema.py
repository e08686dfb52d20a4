"""What the numbers of an observation stand for, in a log whose columns have names."""

import logging
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jaxrl_offline.data.names import folded, loosely

logger = logging.getLogger(__name__)

Labels = tuple[str, ...] | tuple[int | float, ...]

HISTORY_ROLES = ("episode", "step", "action", "reward", "regime", "first_reward")
"""What a policy with a belief reads besides observations."""


def are_text(labels: Labels | None) -> bool:
    return bool(labels) and isinstance(labels[0], str)  # type: ignore[index]


def codes_of(labels: Labels) -> np.ndarray:
    """How arrays hold labels: a number as itself, and a text as its position."""
    if are_text(labels):
        return np.arange(len(labels), dtype=np.int32)
    return np.asarray(labels, np.int32 if all(isinstance(label, int) for label in labels) else np.float32)


def translation(labels: Labels, known: Labels) -> np.ndarray:
    """Each label's code among the `known` ones, or NaN. Another letter case will do, where only one label fits."""
    codes = dict(zip(map(str, known), codes_of(known).tolist(), strict=True))
    loose: dict[str, float] = {}
    for label, code in codes.items():
        loose[loosely(label)] = np.nan if loosely(label) in loose else code
    return np.array([codes.get(str(label), loose.get(loosely(str(label)), np.nan)) for label in labels], np.float32)


@dataclass(frozen=True)
class Column:
    name: str
    categories: Labels | None = None
    """In ascending order. None if the column holds amounts."""
    has_gaps: bool = False
    """Whether the log has empty cells here. Networks then see a was-missing indicator."""

    @property
    def features(self) -> int:
        return (len(self.categories) if self.categories else 1) + self.has_gaps


@dataclass(frozen=True)
class Schema:
    """An observation is one number for each of `observations`, NaN if empty, then a 0 or 1 for each of `allowed`."""

    observations: tuple[Column, ...]
    actions: tuple[str, ...] = ("action",)
    allowed: tuple[str, ...] = ()
    """A column for each action label in turn, then those of actions that were never logged."""
    ordered: bool = True
    """Whether the order of the columns means something, and is not merely alphabetical."""
    history: tuple[tuple[str, str], ...] = ()
    """In a table with regimes, the column of each of `HISTORY_ROLES` that it has."""
    first_step: int | None = None
    """In such a table, the number from which every episode counts its steps, if they all do."""

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.observations + tuple(Column(name) for name in self.allowed)

    @property
    def features(self) -> int:
        return sum(column.features for column in self.columns)

    def gap_counts(self, observations: np.ndarray) -> dict[str, int]:
        counts = np.isnan(observations).sum(axis=0).tolist()
        return {column.name: count for column, count in zip(self.columns, counts, strict=True) if count}

    def identity(self) -> list[Any]:
        """What two schemas must share for the same arrays to mean the same."""
        return [[folded(column.name), column.categories] for column in self.columns]


@dataclass(frozen=True)
class Reading:
    """How a file was read, for the user to check."""

    used: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Column names by role."""
    unused: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    """Titles and empty rows."""
    doubts: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    """Rows that hold no decision."""
    notes: tuple[str, ...] = ()
    """What was concluded from the log's layout."""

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


EMPTY_CELL = float(np.finfo(np.float32).min)
"""Stands for NaN in an alphabet, so that an empty cell equals itself."""
