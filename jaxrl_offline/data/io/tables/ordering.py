"""Put a table's rows into episodes, in an order that does not depend on the file's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from jaxrl_offline.data.hashing import row_hashes
from jaxrl_offline.data.io.tables.labels import Labelled
from jaxrl_offline.data.io.tables.roles import Roles
from jaxrl_offline.data.io.tables.table import Table, as_mask
from jaxrl_offline.data.names import listed, quoted
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.errors import InputError


@dataclass(frozen=True)
class Episodes:
    order: np.ndarray
    """The table's rows, episode after episode."""
    ends: np.ndarray
    """In that order, whether a row is its episode's last."""
    doubts: tuple[str, ...] = ()
    first_step: int | None = None
    """Set if every episode counts its steps up by 1 from this number."""


def check_order_is_known(name: str, roles: Roles, options: DataOptions) -> None:
    """The file's order stands in for an id or a time only if the user says so, or no other column could be one."""
    flagged = "terminated" in roles.columns or "truncated" in roles.columns
    linked = "next_obs" in roles.columns and not flagged
    candidates = f" Columns without a role: {listed(roles.unused)}." if roles.unused else ""
    if "episode" not in roles.columns and linked:
        if "episode" not in options.columns:
            raise InputError(
                f"{name} does not say which rows form an episode. Pass --column episode=NAME, or, if the rows are "
                f"loose transitions, --column episode= --episode-end timeout.{candidates}"
            )
    elif "episode" not in roles.columns and not (flagged and ("episode" in options.columns or not roles.unused)):
        by_flags = ", --column episode= if the rows are in order and the flags end each episode," if flagged else ","
        raise InputError(
            f"{name} does not say which rows form an episode. Pass --column episode=NAME{by_flags} or --one-step if "
            f"each row is a decision on its own.{candidates}"
        )
    if "episode" in roles.columns and "step" not in roles.columns and "step" not in options.columns and roles.unused:
        raise InputError(
            f"{name} does not say in which order an episode's rows come. Pass --column step=NAME for a number or a "
            f"timestamp, or --column step= if the file's order is right.{candidates}"
        )


def by_content(columns: Sequence[np.ndarray]) -> Episodes:
    """One-step episodes have no id, so they are ordered by a hash of their cells."""
    return Episodes(np.argsort(row_hashes(columns)), np.ones(len(columns[0]), bool))


def by_flags(table: Table, roles: Roles, flagged: np.ndarray, steps: list[np.ndarray]) -> Episodes:
    ends = np.append(flagged[:-1], True)
    if steps and not any(((np.diff(reading) > 0) | ends[:-1]).all() for reading in steps):
        backward = np.append(False, (np.diff(steps[0]) <= 0) & ~ends[:-1])
        advice = ", which does not follow the row above, and no flag ends an episode there. Add an episode column."
        table.refuse(backward, roles.columns["step"][0], advice)
    return Episodes(np.arange(table.rows), ends)


def by_id(table: Table, roles: Roles, episodes: Labelled, steps: list[np.ndarray]) -> Episodes:
    order, *others = [_sorted(episodes.positions, reading) for reading in steps or [np.arange(table.rows)]]
    ends = np.append(np.diff(episodes.positions[order]) != 0, True)
    if not steps:
        return Episodes(order, ends, ("No column gives the step, so each episode's rows are in the file's order.",))

    column = roles.columns["step"][0]
    for other in others:
        if (differing := np.flatnonzero(other != order)).size:
            advice = ", where day and month could be either way round. Pass --date-order dmy, mdy or ymd."
            raise table.cell_error(order[differing[0]], column, advice)
    gaps = np.diff(steps[0][order])
    if (repeats := np.flatnonzero((gaps == 0) & ~ends[:-1])).size:
        first, second = order[repeats[0] : repeats[0] + 2]
        raise table.error(
            second,
            f"episode {quoted(episodes.labels[episodes.positions[first]])} repeats step "
            f"{quoted(table.cell(second, column))}, as on {table.place(first)}. Remove the duplicate, or give each "
            "row its own step.",
        )
    jumps = np.flatnonzero((gaps > 1) & ~ends[:-1])
    if jumps.size and ((gaps == 1) & ~ends[:-1]).sum() >= 2 * jumps.size:
        before, after = order[jumps[0] : jumps[0] + 2]
        doubt = (
            f"Steps mostly count up by 1, but jump {jumps.size:,} time(s), as from {table.cell(before, column)} to "
            f"{table.cell(after, column)} in episode {quoted(episodes.labels[episodes.positions[before]])}. "
            "If rows are missing there, their rewards are lost."
        )
        return Episodes(order, ends, (doubt,))
    starts = steps[0][order[np.roll(ends, 1)]]
    counted = starts[0] in (0, 1) and (starts == starts[0]).all() and (gaps[~ends[:-1]] == 1).all()
    return Episodes(order, ends, first_step=int(starts[0]) if counted else None)


def terminations(table: Table, episodes: Episodes, flags: dict[str, np.ndarray], episode_end: str | None) -> np.ndarray:
    """Which of the ordered rows are true ends. `flags` are ordered too, and keyed by role."""
    ends, truncated = episodes.ends, flags.get("truncated", np.zeros_like(episodes.ends))
    unexplained = ends & ~truncated
    if "terminated" in flags or not unexplained.any():
        return ends if episode_end == "terminal" else flags.get("terminated", unexplained)
    if episode_end is None:
        raise InputError(
            f"{table.name} does not say whether episodes really ended or were only cut off. Pass --episode-end "
            "terminal or --episode-end timeout, or name a flag with --column terminated=NAME."
        )
    return unexplained & (episode_end == "terminal")


def _sorted(episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Rows by episode, then step. Ties keep the file's order."""
    if (
        steps.dtype.kind == "i"
        and (span := int(steps.max()) - int(steps.min()) + 1) * (int(episodes.max()) + 1) < 2**63
    ):
        return np.argsort(episodes.astype(np.int64) * span + (steps - steps.min()), kind="stable")
    return np.lexsort((steps, episodes))


_SUM_WORDS = r"(grand |sub|sub-)?totals?|totale|totaal|sum|summe|gesamt(ergebnis)?"
_MEAN_WORDS = r"average|mean|overall"
_ADVICE = "this is a totals row, not a decision. Remove it."


def refuse_labelled_totals(table: Table, first_column: str, ids: Sequence[str], labels: Sequence[str]) -> None:
    """Look in the first column, among ids, and in those columns of `labels` that hold words."""
    worded = [column for column in labels if any(map(str.isalpha, table.cell(0, column)))]
    for column in filter(table.is_text, dict.fromkeys([first_column, *ids, *worded])):
        # "Total" and "average" can be real labels or notes, but those recur.
        words = _SUM_WORDS if column in labels else f"{_SUM_WORDS}|{_MEAN_WORDS}"
        rows = _rows_like(table, column, rf"^\s*({words})(:|\s*\(.*\)| g.n.ral)?\s*$")
        alone = rows.size == 1 and (rows[0] == table.rows - 1 or column not in labels)
        if alone or (rows.size and column in ids):
            raise table.error(rows[0], _ADVICE)
        # A spreadsheet puts "north Total" under the rows of "north".
        for row in _rows_like(table, column, rf"\S ({_SUM_WORDS})\s*$")[:100]:
            cell = table.cell(row, column)
            below_its_rows = row and cell.rpartition(" ")[0] == table.cell(row - 1, column)
            if below_its_rows and pc.sum(pc.equal(table.columns[column], table.columns[column][row])).as_py() == 1:
                raise table.error(row, _ADVICE)


def _rows_like(table: Table, column: str, pattern: str) -> np.ndarray:
    return np.flatnonzero(as_mask(pc.match_substring_regex(table.columns[column], pattern, ignore_case=True)))


def refuse_sums(table: Table, rewards: np.ndarray, amounts: Sequence[np.ndarray]) -> None:
    """An unlabelled one shows by holding the sum of the other rows, in its reward and in every amount."""

    def sums(values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float64)
        return np.isclose(values, np.nansum(values) - values, rtol=1e-4, atol=0)

    rewards = np.nan_to_num(rewards)
    if np.count_nonzero(rewards) < 5:
        return
    suspects = sums(rewards) & (rewards != 0)
    if suspects.any():
        informative = [values for values in amounts if np.count_nonzero(np.nan_to_num(values)) >= 5]
        for values in informative:
            suspects &= sums(values) | np.isnan(values)
        if suspects.any() and (
            informative or (np.abs(rewards[suspects]) > 3 * np.abs(rewards[~suspects]).max(initial=0)).all()
        ):
            raise table.error(int(suspects.argmax()), _ADVICE)
