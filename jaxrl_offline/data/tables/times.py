"""The `step` column as something to sort by: a number, or a timestamp in any common spelling."""

from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxrl_offline.data.tables.numbers import NumberReader
from jaxrl_offline.data.tables.table import Table, as_mask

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


def step_readings(table: Table, reader: NumberReader, column: str, date_order: str | None) -> list[np.ndarray]:
    """Every way to read the column. There are several only where day and month could be swapped."""
    cells = table.columns[column]
    table.refuse(as_mask(pc.is_null(cells)), column, _EMPTY)
    if pa.types.is_temporal(cells.type):
        return [np.asarray(cells.cast(pa.int32() if cells.type.bit_width == 32 else pa.int64()), np.int64)]
    # Nanoseconds since 1970 are too long for float64.
    if (table.is_text(column) or pa.types.is_integer(cells.type)) and (whole := _cast(cells, pa.int64())) is not None:
        return [whole]
    values = reader.numbers_if_all_are(column)
    if values is not None:
        table.refuse(np.isnan(values), column, _EMPTY)
        return [values]

    text = pc.utf8_trim_whitespace(table.text(column))
    table.refuse(as_mask(pc.equal(text, "")), column, _EMPTY)
    for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        if (instants := _cast(text, kind)) is not None:
            return [instants]
    if 2 * as_mask(pc.match_substring_regex(text, r"^-?\d+([.,]\d+)?$")).sum() >= table.rows:
        reader.numbers(column)  # Names the stray cell.
    return _timestamps(table, column, text, date_order)


def _cast(cells: pa.ChunkedArray, kind: pa.DataType) -> np.ndarray | None:
    try:
        cells[:100].cast(kind)
        return np.asarray(cells.cast(kind).cast(pa.int64()))
    except pa.ArrowInvalid:
        return None


def _timestamps(table: Table, column: str, text: pa.ChunkedArray, date_order: str | None) -> list[np.ndarray]:
    """Microseconds, under each order of day and month that fits every cell."""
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
    """0 if `date` is no date in this order."""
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
