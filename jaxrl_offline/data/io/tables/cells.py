"""Cells as numbers and flags, however they are spelled."""

from datetime import datetime
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxrl_offline.data.io.tables.table import EMPTY_SPELLINGS, Table, as_mask
from jaxrl_offline.data.names import quoted

_SPACES = "[ '\u2019\u00a0\u202f\u2009]"
# For each decimal mark: the mark, and the one that may then stand between thousands.
_MARKS = {"point": (".", ","), "comma": (",", ".")}
_PATTERNS = {
    name: rf"^[+-]?((\d+|[1-9]\d{{0,2}}((\{group}\d{{3}})+|({_SPACES}\d{{3}})+))(\{mark}\d*)?|\{mark}\d+)"
    r"([eE][+-]?\d+)?$"
    for name, (mark, group) in _MARKS.items()
}
_DRESSED_NUMBER = r"^[-+(]?\s*(\p{Sc}\s*[-+]?\d[\d.,\s]*|\d[\d.,\s]*(\p{Sc}|%))\)?$"
# A number with a unit. A few such, like "250 mg", are taken for labels.
_MEASURE = r"^[-+]?\d[\d.,]*\s?[\pL°][\pL/²³]{0,7}$"
# A record, a list or a tuple of fractions, as JSON, Python or NumPy write them.
_RECORD = r"""^\[?\s*\{\s*["'].*\}\s*\]?$|^\{\}$"""
_LIST = r"(?s)^((array|tensor)\()?\[.*\](,.*\)|\))?$|^\(.*\d\.\d.*\)$"
FEW_LABELS = 12
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FLAG_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0, "1": 1, "0": 0}
_SHORT_FLAG_WORDS = {"t": 1, "f": 0, "y": 1, "n": 0}


class NumberReader:
    """Reads a table's columns as float64, with NaN for empty cells."""

    def __init__(self, table: Table, decimal: str | None) -> None:
        self._table, self._decimal = table, decimal
        self._parts = [NumberReader(part, decimal) for part in table.parts]

    def numbers(self, column: str, largest: float = _FLOAT32_MAX) -> np.ndarray:
        """A column that must hold numbers. Flags count as 0 and 1."""
        values = self.numbers_if_all_are(column, largest)
        if values is None:
            values = self._words(column, _FLAG_WORDS | _SHORT_FLAG_WORDS)
        if values is None:
            self._refuse_stray_cells(column, can_be_labels=False)
        assert values is not None
        return values

    def numbers_unless_words(self, column: str, flags: bool = True) -> np.ndarray | None:
        """None for a column of words. One that mixes numbers and words is refused."""
        values = self.numbers_if_all_are(column)
        if values is None and flags:
            values = self._words(column, _FLAG_WORDS)
        if values is None:
            self._refuse_stray_cells(column, can_be_labels=True)
        return values

    def flags(self, column: str) -> np.ndarray:
        values = self.numbers_if_all_are(column)
        if values is None:
            values = self._words(column, _FLAG_WORDS | _SHORT_FLAG_WORDS, strict=False)
        assert values is not None
        self._table.refuse((values != 0) & (values != 1), column, ". A flag is 0 or 1, true or false, yes or no.")
        return values == 1

    def numbers_if_all_are(self, column: str, largest: float = _FLOAT32_MAX) -> np.ndarray | None:
        if self._parts:
            parts = [reader.numbers_if_all_are(column, largest) for reader in self._parts]
            return None if any(part is None for part in parts) else np.concatenate(parts)  # type: ignore[arg-type]
        table, cells = self._table, self._table.columns[column]
        if table.is_text(column):
            values = self._parsed(column)
        elif pa.types.is_duration(cells.type):
            values = np.asarray(cells) / np.timedelta64(1, "s")
        elif pa.types.is_temporal(cells.type) or pa.types.is_binary(cells.type):
            return None
        else:
            try:
                values = np.asarray(pc.cast(cells, pa.float64(), safe=False))
            except pa.ArrowException:
                return None
        if values is not None:
            table.refuse(np.abs(values) > largest, column, ", which is infinite or too large. Correct it.")
        return values

    def _parsed(self, column: str) -> np.ndarray | None:
        cells = self._table.columns[column]
        plain = _cast(cells)
        # Where commas separate cells, or JSON does, 1.234 can only be what it seems.
        may_be_european = self._table.separator not in (",", None)
        if plain is not None and not may_be_european:
            return plain
        if plain is not None and not _all_match(_cleaned(cells[:1000]), _PATTERNS["comma"]):
            return plain

        cells = _cleaned(cells)
        plain = plain if plain is not None else _cast(cells)
        readings = {} if plain is None else {"point": plain}
        for name, (mark, group) in _MARKS.items():
            if name not in readings and _all_match(cells, _PATTERNS[name]):
                digits = pc.replace_substring_regex(cells, rf"\{group}|{_SPACES}", "")
                readings[name] = np.asarray(pc.cast(pc.replace_substring(digits, mark, "."), pa.float64()))
        if len(readings) < 2 or (plain is not None and not may_be_european):
            return next(iter(readings.values()), None)
        differing = np.abs(readings["point"] - readings["comma"]) > 0
        if not differing.any():
            return readings["point"]
        mark_used = self._evident_mark or self._decimal
        if mark_used is None and plain is not None and self._table.separator != ";":
            return plain
        if mark_used is None:
            advice = ", whose mark could be a decimal one or stand between thousands. Pass --decimal point or comma."
            raise self._table.cell_error(int(differing.argmax()), column, advice)
        return readings[mark_used]

    @cached_property
    def _evident_mark(self) -> str | None:
        """The decimal mark, if columns that can be read in only one way agree on it."""
        evident = set()
        for column in filter(self._table.is_text, self._table.columns):
            cells = _cleaned(self._table.columns[column])
            if len(fitting := [name for name in _MARKS if _all_match(cells, _PATTERNS[name])]) == 1:
                evident.add(fitting[0])
        return evident.pop() if len(evident) == 1 else None

    def _words(self, column: str, meanings: dict[str, int], strict: bool = True) -> np.ndarray | None:
        """The words' meanings. A cell that is none of them gives None if `strict`, and otherwise NaN."""
        cells = pc.utf8_lower(_cleaned(self._table.text(column)))
        positions = pc.index_in(cells, pa.array(list(meanings), cells.type))
        if strict and positions.null_count > cells.null_count:
            return None
        return np.asarray(pa.array(list(meanings.values()), pa.float64()).take(positions))

    def _refuse_stray_cells(self, column: str, can_be_labels: bool) -> None:
        table, cells = self._table, _cleaned(self._table.text(column))
        filled = as_mask(pc.is_valid(cells))
        is_number = max(
            (as_mask(pc.match_substring_regex(cells, pattern)) for pattern in _PATTERNS.values()), key=np.sum
        )
        as_labels = f" If the column holds labels, pass --categorical {quoted(column)}." if can_be_labels else ""
        is_list = _all_match(cells, _LIST) and (not can_be_labels or len(pc.unique(cells)) > FEW_LABELS)
        if is_list or _all_match(cells, _RECORD):
            advice = (
                ", a list or a record written as text. Put its values one to a column, or save the table as JSON "
                "Lines or Parquet with real lists and records, which are split into columns."
            )
            table.refuse(filled, column, advice + as_labels)
        if _all_match(cells, _DRESSED_NUMBER) or (_all_match(cells, _MEASURE) and len(pc.unique(cells)) > FEW_LABELS):
            advice = ". Write amounts as plain numbers, one to a column, without a unit, % or a currency."
            table.refuse(filled, column, advice + as_labels)
        if can_be_labels and not is_number.any():
            return
        if can_be_labels and 2 * is_number.sum() < filled.sum():
            table.refuse(is_number, column, f", a number among words. Correct it.{as_labels}")
        table.refuse(
            filled & ~is_number,
            column,
            ", which is not a number or a flag like the others. Correct it, or remove the row if it holds units, "
            f"totals or notes.{as_labels}",
        )


def _cleaned(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Trimmed, with plain minus signs, and null where empty."""
    cells = pc.replace_substring(pc.utf8_trim_whitespace(cells), "\u2212", "-")
    empty = pc.is_in(pc.ascii_lower(cells), pa.array(EMPTY_SPELLINGS, cells.type))
    return pc.if_else(empty, pa.scalar(None, cells.type), cells)


def _cast(cells: pa.ChunkedArray) -> np.ndarray | None:
    try:
        pc.cast(cells[:100], pa.float64())  # A cast that fails is slow, so it should fail on little.
        return np.asarray(pc.cast(cells, pa.float64()))
    except pa.ArrowInvalid:
        return None


def _all_match(cells: pa.ChunkedArray, pattern: str) -> bool:
    return all(pc.all(pc.match_substring_regex(part, pattern), min_count=0).as_py() for part in (cells[:1000], cells))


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


def _cast_to(cells: pa.ChunkedArray, kind: pa.DataType) -> np.ndarray | None:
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
