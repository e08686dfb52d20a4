"""A log as a policy sees it. One trained on another table has other column positions and codes for the same things."""

import logging
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.names import folded, listed, quoted
from jaxrl_offline.data.naming import action_names, column_names
from jaxrl_offline.data.observations.parts import are_alike, parts_text
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import Schema, are_text, codes_of, translation
from jaxrl_offline.data.spaces import ActionSpace, Discrete
from jaxrl_offline.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PolicyView:
    """A policy's view translates a log's columns and action codes into those that the policy was trained on."""

    action_space: ActionSpace
    """The log's actions, in its order, under the policy's codes."""
    columns: list[int] | None = None
    """Where the log has each of the policy's columns. None if they are the same."""
    recoding: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    """The log's codes and the policy's, for each of the policy's columns of text."""
    action_names: tuple[str, ...] | None = None
    """What the policy's codes stand for, if that is text."""

    @classmethod
    def of(cls, buffer: ReplayBuffer, trained: Scaling | None) -> Self:
        """Match a log to a policy's scaling, or refuse it. A policy without a scaling sees the log as it is."""
        if trained is None:
            return cls(buffer.action_space)
        ours, theirs = buffer.schema, trained.schema
        if not are_alike(buffer.scaling.parts, trained.parts):
            raise InputError(
                f"{buffer.name} has {parts_text(buffer.scaling.parts)}, but the run has {parts_text(trained.parts)}. "
                "Check that they belong together."
            )
        same_kind = buffer.action_space.kind == trained.action_space.kind
        if not same_kind or (not (ours and theirs) and buffer.scaling.width != trained.width):
            raise InputError(
                f"{buffer.name} has {buffer.scaling.width} observation features and {buffer.action_space.kind} "
                f"actions, but the run has {trained.width} features and {trained.action_space.kind} actions. "
                "Check that they belong together."
            )
        names = trained.action_space.names if isinstance(trained.action_space, Discrete) else None
        if trained.parts:
            return cls(_action_space(buffer, trained), action_names=names)
        if ours and theirs:
            return cls(_action_space(buffer, trained), *_by_name(buffer, ours, theirs, trained), names)
        if schema := ours or theirs:
            _check_positions_suffice(buffer, schema, trained)
        return cls(_action_space(buffer, trained), action_names=names)

    def observations(self, logged: np.ndarray) -> np.ndarray:
        """Return logged observations with the policy's columns and codes."""
        if self.columns is None:
            return logged
        seen = logged[:, self.columns]
        for index, (ours, theirs) in self.recoding.items():
            # NaN sorts last, so that an empty cell stays empty.
            seen[:, index] = np.append(theirs, np.float32(np.nan))[np.searchsorted(ours, seen[:, index])]
        return seen

    def rows_of(self, buffer: ReplayBuffer) -> ReplayBuffer:
        """Return the log with the policy's columns and codes. A part of a table may lack a label, which shifts them."""
        actions, space = buffer.actions, buffer.action_space
        if isinstance(space, Discrete) and isinstance(self.action_space, Discrete):
            actions = np.asarray(self.action_space.labels)[space.positions(actions)]
        return buffer.replace(
            observations=self.observations(buffer.observations),
            actions=actions,
            next_observations=self.observations(buffer.next_observations),
        )


def _by_name(
    buffer: ReplayBuffer, ours: Schema, theirs: Schema, trained: Scaling
) -> tuple[list[int], dict[int, tuple[np.ndarray, np.ndarray]]]:
    positions = {folded(column.name): index for index, column in enumerate(ours.columns)}
    if missing := [column.name for column in theirs.columns if folded(column.name) not in positions]:
        raise InputError(f"{buffer.name} lacks {listed(missing)} among its observations, which the policy needs.")
    our_actions, their_actions = action_names(buffer.scaling), action_names(trained)
    if list(map(folded, our_actions)) != list(map(folded, their_actions)):
        raise InputError(f"{buffer.name} has the actions {listed(our_actions)}, the policy {listed(their_actions)}.")

    columns, recoding = [positions[folded(column.name)] for column in theirs.columns], {}
    for index, wanted in enumerate(theirs.columns):
        logged = ours.columns[columns[index]]
        if not wanted.categories or not logged.categories:
            if are_text(wanted.categories or logged.categories):
                raise InputError(
                    f"{buffer.name}: column {quoted(logged.name)} holds text in only one of this log and the "
                    f"policy's training log. If it holds labels, pass --categorical {quoted(logged.name)}."
                )
            continue
        codes = translation(logged.categories, wanted.categories)
        recoding[index] = (codes_of(logged.categories).astype(np.float32), codes)
        if unseen := [label for label, code in zip(logged.categories, codes, strict=True) if np.isnan(code)]:
            message = "%s: column %s holds categories that the policy never saw, and takes as missing: %s."
            logger.warning(message, buffer.name, quoted(logged.name), listed(unseen))
    return columns, recoding


def _check_positions_suffice(buffer: ReplayBuffer, schema: Schema, trained: Scaling) -> None:
    """Refuse to match columns by position, where only one side has names and that could go wrong."""
    if not schema.ordered or schema.allowed or any(are_text(column.categories) for column in schema.columns):
        raise InputError(
            f"{buffer.name} has the columns {listed(column_names(buffer.scaling))}, and the policy takes "
            f"{listed(column_names(trained))}. To match columns of numbers by position, list the table's in order "
            "with --column obs=A,B."
        )


def _action_space(buffer: ReplayBuffer, trained: Scaling) -> ActionSpace:
    ours, theirs = buffer.action_space, trained.action_space
    if isinstance(ours, Discrete) and isinstance(theirs, Discrete):
        if ours.names or theirs.names:
            return Discrete(translation(ours.user_labels, theirs.user_labels))
        if theirs.labels.dtype != ours.labels.dtype:
            return Discrete(ours.labels.astype(np.float32))
    return ours
