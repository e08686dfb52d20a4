"""Read several tables as one log, and decide whether an id that two of them hold means the same in both."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.io.joining import joined
from jaxrl_offline.data.io.overlap import check_no_overlap
from jaxrl_offline.data.io.tables.cells import Categorical, NumberReader, ids
from jaxrl_offline.data.io.tables.log import LogTable
from jaxrl_offline.data.io.tables.ordering import step_readings
from jaxrl_offline.data.io.tables.sources import stacked_table
from jaxrl_offline.data.io.tables.table import Table
from jaxrl_offline.data.names import folded, listed, quoted
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.schema import Reading
from jaxrl_offline.errors import InputError

_ASK = "Pass --ids shared if an id means the same in every file, or --ids separate if each file has its own."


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
        return [_with_remarks(_as_one_table(logs).buffer(), notes=[_SHARED.format("episode")])]

    groups = _ids(logs, "group")
    groups_span, group_doubts = groups_span_files(groups, files) if groups else (False, ())
    if groups and options.ids == "shared":
        groups_span, group_doubts = True, ()
    buffers = [log.buffer() for log in logs]
    if not options.all_rows:
        _check_ids_hold_new_rows(buffers, episodes, groups, files)
    buffers[0] = _with_remarks(buffers[0], doubts=[*episode_doubts, *group_doubts])
    if not groups or not groups_span:
        return buffers
    numbers = np.concatenate(_group_numbers(buffers, groups, files))
    return [_with_remarks(joined(buffers).replace(groups=numbers), notes=[_SHARED.format("group")])]


class StackedRows(NamedTuple):
    """These are the episode ids, file numbers, steps and end flags of several tables, one table after another."""

    ids: Categorical
    files: np.ndarray
    steps: np.ndarray | None
    flagged: np.ndarray
    """This marks the rows on which a flag ends the episode."""


def ids_by_file(ids: Categorical, files: np.ndarray) -> list[np.ndarray]:
    """Return the positions of the distinct ids that each file holds, in ascending order."""
    return [np.unique(own) for own in np.split(ids.positions, np.flatnonzero(np.diff(files)) + 1)]


def shared_ids(ids: Categorical, files: np.ndarray) -> np.ndarray:
    """Return, for each id, whether more than one file holds it."""
    return np.bincount(np.concatenate(ids_by_file(ids, files)), minlength=len(ids.labels)) > 1


def count_from_the_start(ids: Categorical, files: np.ndarray) -> bool:
    """Return whether every file numbers its ids from 0 or 1, as in "0" or "ep_1", with few numbers left out."""
    endings = [re.search(r"\d{1,9}$", str(label)) for label in ids.labels]
    numbers = np.array([int(ending[0]) if ending else -1 for ending in endings])
    by_file = (numbers[own] for own in ids_by_file(ids, files))
    return all(own.min() in (0, 1) and own.max() <= 2 * len(own) for own in by_file)


def episodes_span_files(name: str, rows: StackedRows, stated: bool) -> tuple[bool, tuple[str, ...]]:
    """Return whether episodes go on from file to file, and any doubt about that.

    Raise if the files leave that open, unless the user has `stated` that ids are shared.
    """
    shared = shared_ids(rows.ids, rows.files)
    steps = np.arange(len(rows.files)) if rows.steps is None else rows.steps
    order = np.lexsort((steps, rows.ids.positions))
    ids, files, steps, flagged = (each[order] for each in (rows.ids.positions, rows.files, steps, rows.flagged))
    same_id, gaps = ids[:-1] == ids[1:], np.diff(steps)
    seams = same_id & (files[:-1] != files[1:])
    # One episode cannot repeat a step, or go on after its end.
    reused = np.isin(np.arange(len(shared)), ids[:-1][seams & ((gaps == 0) | flagged[:-1])])
    numbered = count_from_the_start(rows.ids, rows.files)
    starts = steps[np.append(True, ~same_id)]
    counted = rows.steps is not None and starts[0] in (0, 1) and (starts == starts[0]).all()

    def refusal(position: int, cause: str) -> InputError:
        return InputError(f"{name}: several files hold episode {quoted(rows.ids.labels[position])}, {cause}")

    if reused.any():
        # Each file's first row of each episode.
        _, firsts = np.unique(ids.astype(np.int64) * (files.max() + 1) + files, return_index=True)
        late = ids[firsts[steps[firsts] > 1]] if counted else ids[:0]
        if (unclear := late if late.size or (numbered and not stated) else np.flatnonzero(shared & ~reused)).size:
            raise refusal(
                unclear[0],
                f"which seems to go on from one to the next, yet episode {quoted(rows.ids.labels[reused.argmax()])} "
                "repeats a step or goes on after its end. Remove rows that two files both hold, or give each episode "
                "its own id. Pass --ids separate if no episode spans files.",
            )
        return False, ()

    usual_gaps = np.unique(gaps[same_id & ~seams]) if (same_id & ~seams).any() else [1]
    regular = rows.steps is not None and len(usual_gaps) == 1 and (gaps[seams] == usual_gaps[0]).all()
    ends_later = flagged[np.append(~same_id, True) & shared[ids]].any()
    if stated or counted or regular or (ends_later and not numbered):
        return True, ()
    if numbered and not ends_later and rows.steps is None:
        return False, (f"Each file numbers its episodes from the start, so equal ids are kept apart. {_ASK}",)
    raise refusal(int(shared.argmax()), f"and do not show whether it goes on from one to the next. {_ASK}")


def groups_span_files(ids: Categorical, files: np.ndarray) -> tuple[bool, tuple[str, ...]]:
    """Return whether equal group ids mean one group, and any doubt about that."""
    if not shared_ids(ids, files).any():
        return False, ()
    if count_from_the_start(ids, files):
        return False, (f"Each file numbers its groups from the start, so equal ids are kept apart. {_ASK}",)
    return True, ()


def _group_numbers(buffers: list[ReplayBuffer], groups: Categorical, files: np.ndarray) -> list[np.ndarray]:
    """Return, for each table, its episodes' groups in the numbering that all the tables share."""
    # Each table numbers its own groups in the order of their ids.
    return [own[buffer.groups] for own, buffer in zip(ids_by_file(groups, files), buffers, strict=True)]


def _check_ids_hold_new_rows(
    buffers: list[ReplayBuffer], episodes: Categorical | None, groups: Categorical | None, files: np.ndarray
) -> None:
    """Refuse tables that overlap, going by the episodes' ids if each is one episode, and otherwise by the groups'."""
    if not any(each and shared_ids(each, files).any() for each in (episodes, groups)):
        return
    numbers, named = None, False
    if episodes and list(map(len, own := ids_by_file(episodes, files))) == [log.episodes for log in buffers]:
        numbers, named = own, not count_from_the_start(episodes, files)
    elif groups:
        numbers = _group_numbers(buffers, groups, files)
    check_no_overlap(joined(buffers), buffers, numbers, named)


def _episodes_span(
    logs: list[LogTable], episodes: Categorical | None, files: np.ndarray, options: DataOptions
) -> tuple[bool, tuple[str, ...]]:
    if not episodes or not shared_ids(episodes, files).any():
        return False, ()
    steps = None
    if table := _column(logs, "step"):
        (column,) = table.columns
        steps = step_readings(table, NumberReader(table, options.decimal), column, options.date_order)[0]
    flagged = np.concatenate([log.flagged() for log in logs])
    name = " + ".join(log.table.name for log in logs)
    return episodes_span_files(name, StackedRows(episodes, files, steps, flagged), options.ids == "shared")


def _column(logs: list[LogTable], role: str) -> Table | None:
    """Return the role's column of all the tables, or None if one lacks it."""
    if not all(role in log.roles.columns for log in logs):
        return None
    name = logs[0].roles.columns[role][0]
    parts = [replace(log.table, columns={name: log.table.columns[log.roles.columns[role][0]]}) for log in logs]
    return stacked_table(parts, [name])


def _ids(logs: list[LogTable], role: str) -> Categorical | None:
    if (table := _column(logs, role)) is None:
        return None
    (column,) = table.columns
    # Not yet knowing whether the files belong together, "p1" in one is no misspelling of "P1" in another.
    labelled = ids(table, column, literal=True)
    table.refuse(labelled.positions < 0, column, ". Fill it in, or remove the row.")
    return labelled


def _as_one_table(logs: list[LogTable]) -> LogTable:
    """Stack the tables into one, which needs the same columns in all of them."""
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


def _with_remarks(buffer: ReplayBuffer, notes: Sequence[str] = (), doubts: Sequence[str] = ()) -> ReplayBuffer:
    added = Reading(notes=tuple(notes), doubts=tuple(doubts))
    added.report(buffer.name)
    return buffer.replace(reading=buffer.reading.merged(added))
