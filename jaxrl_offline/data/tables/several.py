"""Several tables of one log, between which episodes and groups may be divided."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.joining import joined
from jaxrl_offline.data.names import folded, listed
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.overlap import check_no_overlap
from jaxrl_offline.data.schema import Reading
from jaxrl_offline.data.tables import spanning
from jaxrl_offline.data.tables.labels import Labelled, ids
from jaxrl_offline.data.tables.log import LogTable
from jaxrl_offline.data.tables.numbers import NumberReader
from jaxrl_offline.data.tables.stacking import stacked_table
from jaxrl_offline.data.tables.table import Table
from jaxrl_offline.data.tables.times import step_readings
from jaxrl_offline.errors import InputError

_SHARED = "An id that several files hold means the same {} in all of them."


def buffers_from_tables(tables: Sequence[Any], options: DataOptions) -> list[ReplayBuffer]:
    """Return one buffer if the tables share episodes or groups, and otherwise one for each table."""
    logs = [LogTable.open(table, options) for table in tables]
    if len(logs) < 2 or options.ids == "separate":
        return [log.buffer() for log in logs]
    files = np.repeat(np.arange(len(logs)), [log.table.rows for log in logs])
    episodes = _ids(logs, "episode")
    episodes_span, episode_doubts = _episodes_span(logs, episodes, files, options)
    if episodes_span:
        return [_noted(_as_one(logs).buffer(), notes=[_SHARED.format("episode")])]

    groups = _ids(logs, "group")
    groups_span, group_doubts = spanning.groups_span_files(groups, files) if groups else (False, ())
    if groups and options.ids == "shared":
        groups_span, group_doubts = True, ()
    buffers = [log.buffer() for log in logs]
    if not options.all_rows:
        _check_ids_hold_new_rows(buffers, episodes, groups, files)
    buffers[0] = _noted(buffers[0], doubts=[*episode_doubts, *group_doubts])
    if not groups or not groups_span:
        return buffers
    numbers = np.concatenate(_group_numbers(buffers, groups, files))
    return [_noted(joined(buffers).replace(groups=numbers), notes=[_SHARED.format("group")])]


def _group_numbers(buffers: list[ReplayBuffer], groups: Labelled, files: np.ndarray) -> list[np.ndarray]:
    # Each table numbers its own groups in the order of their ids.
    return [own[buffer.groups] for own, buffer in zip(spanning.ids_by_file(groups, files), buffers, strict=True)]


def _check_ids_hold_new_rows(
    buffers: list[ReplayBuffer], episodes: Labelled | None, groups: Labelled | None, files: np.ndarray
) -> None:
    """Refuse tables that overlap, going by the episodes' ids if each is one episode, and otherwise by the groups'."""
    if not any(each and spanning.shared_ids(each, files).any() for each in (episodes, groups)):
        return
    numbers, named = None, False
    if episodes and list(map(len, own := spanning.ids_by_file(episodes, files))) == [log.episodes for log in buffers]:
        numbers, named = own, not spanning.count_from_the_start(episodes, files)
    elif groups:
        numbers = _group_numbers(buffers, groups, files)
    check_no_overlap(joined(buffers), buffers, numbers, named)


def _episodes_span(
    logs: list[LogTable], episodes: Labelled | None, files: np.ndarray, options: DataOptions
) -> tuple[bool, tuple[str, ...]]:
    if not episodes or not spanning.shared_ids(episodes, files).any():
        return False, ()
    steps = None
    if table := _column(logs, "step"):
        (column,) = table.columns
        steps = step_readings(table, NumberReader(table, options.decimal), column, options.date_order)[0]
    flagged = np.concatenate([log.flagged() for log in logs])
    name = " + ".join(log.table.name for log in logs)
    return spanning.episodes_span_files(name, spanning.Rows(episodes, files, steps, flagged), options.ids == "shared")


def _column(logs: list[LogTable], role: str) -> Table | None:
    """Return the role's column of all the tables, or None if one lacks it."""
    if not all(role in log.roles.columns for log in logs):
        return None
    name = logs[0].roles.columns[role][0]
    parts = [replace(log.table, columns={name: log.table.columns[log.roles.columns[role][0]]}) for log in logs]
    return stacked_table(parts, [name])


def _ids(logs: list[LogTable], role: str) -> Labelled | None:
    if (table := _column(logs, role)) is None:
        return None
    (column,) = table.columns
    # Not yet knowing whether the files belong together, "p1" in one is no misspelling of "P1" in another.
    labelled = ids(table, column, literal=True)
    table.refuse(labelled.positions < 0, column, ". Fill it in, or remove the row.")
    return labelled


def _as_one(logs: list[LogTable]) -> LogTable:
    first, parts = logs[0], []
    wanted = first.roles.used
    for log in logs:
        own = {folded(name): name for name in log.roles.used}
        if differing := sorted(own.keys() ^ set(map(folded, wanted))):
            raise InputError(
                f"Episodes go on from file to file, but only one of {first.table.name} and {log.table.name} has "
                f"{listed(differing)}. Give both the same columns."
            )
        parts.append(replace(log.table, columns={name: log.table.columns[own[folded(name)]] for name in wanted}))
    path = " + ".join(log.path or "arrays" for log in logs) if any(log.path for log in logs) else None
    return replace(first, table=stacked_table(parts, wanted), path=path)


def _noted(buffer: ReplayBuffer, notes: Sequence[str] = (), doubts: Sequence[str] = ()) -> ReplayBuffer:
    added = Reading(notes=tuple(notes), doubts=tuple(doubts))
    added.report(buffer.name)
    return buffer.replace(reading=buffer.reading.merged(added))
