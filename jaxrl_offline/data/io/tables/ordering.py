"""Put a table's rows into episodes by their ids, steps or timestamps, whatever their order in the file."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxrl_offline.data.hashing import row_hashes
from jaxrl_offline.data.io.tables.cells import Categorical, NumberReader
from jaxrl_offline.data.io.tables.roles import Roles
from jaxrl_offline.data.io.tables.table import Table, as_mask
from jaxrl_offline.data.names import listed, quoted
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.errors import InputError

_TIMESTAMP = (
    r"(?i)^(?P<date>.+?)(?:[T ,:]+(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?"
    r"\s*(?P<half>[AP]M)?\s*(?P<zone>Z|UTC|GMT|(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_PLAIN_FORMATS = (
    *("%Y %m %d", "%Y %m", "%Y %b %d", "%d%b%Y", "%d %b %y", "%A %B %d %Y", "%A %d %B %Y"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%b %Y", "%B %Y"),
)
_FORMATS_BY_ORDER = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y"), "ymd": ("%y %m %d",)}
_PUNCTUATION = str.maketrans("-/.,", "    ")
_NOT_A_TIME = (
    ", which is neither a number nor a date such as 2024-01-31 08:30. Correct it, or remove the row if it holds "
    "units, totals or notes."
)
_EMPTY = ". Fill it in, or remove the row if it holds units, totals or notes."


@dataclass(frozen=True)
class Episodes:
    """This is a division of a table's rows into episodes."""

    order: np.ndarray
    """These are the table's rows, episode after episode."""
    ends: np.ndarray
    """This marks each episode's last row, in that order."""
    doubts: tuple[str, ...] = ()
    first_step: int | None = None
    """Every episode counts its steps up by 1 from this number. It is None if they do not."""


def check_order_is_known(name: str, roles: Roles, options: DataOptions) -> None:
    """Refuse a table that does not show which rows form an episode, or in which order.

    The file's order stands in for an id or a time only if the user says so, or no other column could be one.
    """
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


def step_readings(table: Table, reader: NumberReader, column: str, date_order: str | None) -> list[np.ndarray]:
    """Return every way to read a step column as numbers. There are several only if day and month could be swapped."""
    cells = table.columns[column]
    table.refuse(as_mask(pc.is_null(cells)), column, _EMPTY)
    if pa.types.is_temporal(cells.type):
        return [np.asarray(cells.cast(pa.int32() if cells.type.bit_width == 32 else pa.int64()), np.int64)]
    # Nanoseconds since 1970 are too long for float64.
    if (table.is_text(column) or pa.types.is_integer(cells.type)) and (
        whole := _cast_to(cells, pa.int64())
    ) is not None:
        return [whole]
    values = reader.numbers_if_all_are(column)
    if values is not None:
        table.refuse(np.isnan(values), column, _EMPTY)
        return [values]

    text = pc.utf8_trim_whitespace(table.text(column))
    table.refuse(as_mask(pc.equal(text, "")), column, _EMPTY)
    for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        if (instants := _cast_to(text, kind)) is not None:
            return [instants]
    if 2 * as_mask(pc.match_substring_regex(text, r"^-?\d+([.,]\d+)?$")).sum() >= table.rows:
        reader.numbers(column)  # Names the stray cell.
    return _timestamps(table, column, text, date_order)


def by_content(columns: Sequence[np.ndarray]) -> Episodes:
    """Make each row an episode. Having no ids, they are ordered by a hash of their cells."""
    return Episodes(np.argsort(row_hashes(columns)), np.ones(len(columns[0]), bool))


def by_flags(table: Table, roles: Roles, flagged: np.ndarray, steps: list[np.ndarray]) -> Episodes:
    """Keep the file's order, and end an episode on each flagged row. Any steps must rise within an episode."""
    ends = np.append(flagged[:-1], True)
    if steps and not any(((np.diff(reading) > 0) | ends[:-1]).all() for reading in steps):
        backward = np.append(False, (np.diff(steps[0]) <= 0) & ~ends[:-1])
        advice = ", which does not follow the row above, and no flag ends an episode there. Add an episode column."
        table.refuse(backward, roles.columns["step"][0], advice)
    return Episodes(np.arange(table.rows), ends)


def by_id(table: Table, roles: Roles, episodes: Categorical, steps: list[np.ndarray]) -> Episodes:
    """Sort the rows by episode id and then by step, refusing a repeated step and warning of skipped ones."""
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
    """Return which of the ordered rows are terminations. `flags` are ordered too, and keyed by role."""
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
    """Return the order of the rows by episode and then by step. Ties keep the file's order."""
    if (
        steps.dtype.kind == "i"
        and (span := int(steps.max()) - int(steps.min()) + 1) * (int(episodes.max()) + 1) < 2**63
    ):
        return np.argsort(episodes.astype(np.int64) * span + (steps - steps.min()), kind="stable")
    return np.lexsort((steps, episodes))


def _cast_to(cells: pa.ChunkedArray, kind: pa.DataType) -> np.ndarray | None:
    try:
        cells[:100].cast(kind)
        return np.asarray(cells.cast(kind).cast(pa.int64()))
    except pa.ArrowInvalid:
        return None


def _timestamps(table: Table, column: str, text: pa.ChunkedArray, date_order: str | None) -> list[np.ndarray]:
    """Return the timestamps in microseconds, once for each order of day and month that fits every cell."""
    parts = pc.extract_regex(pc.replace_substring_regex(text, r"[\s\p{Z}]+", " "), _TIMESTAMP)
    table.refuse(as_mask(pc.is_null(parts)), column, _NOT_A_TIME)
    dates = pc.struct_field(parts, "date")
    distinct = pc.unique(dates)
    positions = np.asarray(pc.index_in(dates, distinct))
    days: dict[str, list[int]] = {order: [] for order in ([date_order] if date_order else _FORMATS_BY_ORDER)}
    for position, date in enumerate(distinct.to_pylist()):
        for order, numbers in days.items():
            numbers.append(_day_number(date, order))
        if not any(numbers[-1] for numbers in days.values()):
            advice = f", which is not a date in the order {date_order}. Check --date-order." if date_order else None
            table.refuse(positions == position, column, advice or _NOT_A_TIME)

    fitting = {tuple(numbers) for numbers in days.values() if all(numbers)}
    if not fitting:
        likeliest = np.array(max(days.values(), key=np.count_nonzero))
        advice = ", with day and month in another order than other rows. Write all dates as 2024-01-31."
        table.refuse(likeliest[positions] == 0, column, advice)
    clock = _microseconds_of_day(table, column, parts)
    return [np.array(numbers, np.int64)[positions] * 86_400_000_000 + clock for numbers in sorted(fitting)]


def _day_number(date: str, order: str) -> int:
    """Return the date's ordinal, or 0 if it is no date in this order."""
    for form in (*_PLAIN_FORMATS, *_FORMATS_BY_ORDER[order]):
        try:
            return datetime.strptime(date.translate(_PUNCTUATION).strip(), form).toordinal()
        except ValueError:
            continue
    return 0


def _microseconds_of_day(table: Table, column: str, parts: pa.ChunkedArray) -> np.ndarray:
    def number(name: str) -> np.ndarray:
        digits = pc.utf8_lpad(pc.replace_substring(pc.struct_field(parts, name), ",", "."), 1, "0")
        return np.asarray(digits.cast(pa.float64()))

    def has(name: str, text: str) -> np.ndarray:
        return as_mask(pc.equal(pc.ascii_upper(pc.struct_field(parts, name)), text))

    hour, on_24_hours, without_zone = number("hour"), has("half", ""), has("zone", "")
    table.refuse(hour > np.where(on_24_hours, 24, 12), column, _NOT_A_TIME)
    table.refuse(without_zone != without_zone[0], column, ". Give a time zone on every row or on none.")
    hour = np.where(on_24_hours, hour, hour % 12 + 12 * has("half", "PM"))
    offset = np.where(has("sign", "-"), -1, 1) * (60 * number("zone_hour") + number("zone_minute"))
    return np.round(1e6 * (60 * (60 * hour + number("minute") - offset) + number("second"))).astype(np.int64)
