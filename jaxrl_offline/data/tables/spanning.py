"""Whether an id that several tables hold means the same episode, or the same group, in all of them."""

import re
from typing import NamedTuple

import numpy as np

from jaxrl_offline.data.names import quoted
from jaxrl_offline.data.tables.labels import Labelled
from jaxrl_offline.errors import InputError

_ASK = "Pass --ids shared if an id means the same in every file, or --ids separate if each file has its own."


class Rows(NamedTuple):
    """The rows of several tables, one table after another."""

    ids: Labelled
    files: np.ndarray
    steps: np.ndarray | None
    flagged: np.ndarray
    """Whether a flag ends the episode on this row."""


def ids_by_file(ids: Labelled, files: np.ndarray) -> list[np.ndarray]:
    """Return the positions of the distinct ids that each file holds, in ascending order."""
    return [np.unique(own) for own in np.split(ids.positions, np.flatnonzero(np.diff(files)) + 1)]


def shared_ids(ids: Labelled, files: np.ndarray) -> np.ndarray:
    """Return, for each id, whether more than one file holds it."""
    return np.bincount(np.concatenate(ids_by_file(ids, files)), minlength=len(ids.labels)) > 1


def count_from_the_start(ids: Labelled, files: np.ndarray) -> bool:
    """Return whether every file numbers its ids from 0 or 1, as in "0" or "ep_1", with few numbers left out."""
    endings = [re.search(r"\d{1,9}$", str(label)) for label in ids.labels]
    numbers = np.array([int(ending[0]) if ending else -1 for ending in endings])
    by_file = (numbers[own] for own in ids_by_file(ids, files))
    return all(own.min() in (0, 1) and own.max() <= 2 * len(own) for own in by_file)


def episodes_span_files(name: str, rows: Rows, stated: bool) -> tuple[bool, tuple[str, ...]]:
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


def groups_span_files(ids: Labelled, files: np.ndarray) -> tuple[bool, tuple[str, ...]]:
    """Return whether equal group ids mean one group, and any doubt about that."""
    if not shared_ids(ids, files).any():
        return False, ()
    if count_from_the_start(ids, files):
        return False, (f"Each file numbers its groups from the start, so equal ids are kept apart. {_ASK}",)
    return True, ()
