"""Read a table's cells as numbers, flags or labels, however they are spelled."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxrl_offline.data.io.tables.table import EMPTY_SPELLINGS, Table, as_mask
from jaxrl_offline.data.names import loosely, plain_number, quoted, tidy
from jaxrl_offline.data.schema import Labels, are_text, translation

_SPACES = "[ '\u2019\u00a0\u202f\u2009]"
# For each decimal mark: the mark, and the one that may then stand between thousands.
_MARKS = {"point": (".", ","), "comma": (",", ".")}
_PATTERNS = {
    name: rf"^[+-]?((\d+|[1-9]\d{{0,2}}((\{group}\d{{3}})+|({_SPACES}\d{{3}})+))(\{mark}\d*)?|\{mark}\d+)"
    r"([eE][+-]?\d+)?$"
    for name, (mark, group) in _MARKS.items()
}
_MONEY_OR_PERCENT = r"^[-+(]?\s*(\p{Sc}\s*[-+]?\d[\d.,\s]*|\d[\d.,\s]*(\p{Sc}|%))\)?$"
# A column with only a few such values, like "250 mg", holds labels.
_NUMBER_WITH_UNIT = r"^[-+]?\d[\d.,]*\s?[\pL°][\pL/²³]{0,7}$"
# A record, a list or a tuple of fractions, as JSON, Python or NumPy write them.
_RECORD = r"""^\[?\s*\{\s*["'].*\}\s*\]?$|^\{\}$"""
_LIST = r"(?s)^((array|tensor)\()?\[.*\](,.*\)|\))?$|^\(.*\d\.\d.*\)$"
FEW_LABELS = 12
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FLAG_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0, "1": 1, "0": 0}
_SHORT_FLAG_WORDS = {"t": 1, "f": 0, "y": 1, "n": 0}


FORMULA_STARTS = ("=", "+", "-", "@")
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0")
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[./-]\d\d?[./-]\d{4}")


class NumberReader:
    """A number reader converts a table's columns to float64, with NaN for empty cells."""

    def __init__(self, table: Table, decimal: str | None) -> None:
        self._table, self._decimal = table, decimal
        self._parts = [NumberReader(part, decimal) for part in table.parts]

    def numbers(self, column: str, largest: float = _FLOAT32_MAX) -> np.ndarray:
        """Read a column that must hold numbers, none of them beyond `largest`. Flags count as 0 and 1."""
        values = self.numbers_if_all_are(column, largest)
        if values is None:
            values = self._words(column, _FLAG_WORDS | _SHORT_FLAG_WORDS)
        if values is None:
            self._refuse_stray_cells(column, can_be_labels=False)
        assert values is not None
        return values

    def numbers_unless_words(self, column: str, flags: bool = True) -> np.ndarray | None:
        """Read a column of numbers, or return None for one of words. One that mixes the two is refused."""
        values = self.numbers_if_all_are(column)
        if values is None and flags:
            values = self._words(column, _FLAG_WORDS)
        if values is None:
            self._refuse_stray_cells(column, can_be_labels=True)
        return values

    def flags(self, column: str) -> np.ndarray:
        """Read a column that must hold a flag on every row."""
        values = self.numbers_if_all_are(column)
        if values is None:
            values = self._words(column, _FLAG_WORDS | _SHORT_FLAG_WORDS, strict=False)
        assert values is not None
        self._table.refuse((values != 0) & (values != 1), column, ". A flag is 0 or 1, true or false, yes or no.")
        return values == 1

    def numbers_if_all_are(self, column: str, largest: float = _FLOAT32_MAX) -> np.ndarray | None:
        """Read a column of numbers, or return None if any cell holds something else."""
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
        """Parse text as numbers with either decimal mark. Return None if neither fits, and refuse an unclear mark."""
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
        """Return the decimal mark, if the columns that can be read in only one way agree on it."""
        evident = set()
        for column in filter(self._table.is_text, self._table.columns):
            cells = _cleaned(self._table.columns[column])
            if len(fitting := [name for name in _MARKS if _all_match(cells, _PATTERNS[name])]) == 1:
                evident.add(fitting[0])
        return evident.pop() if len(evident) == 1 else None

    def _words(self, column: str, meanings: dict[str, int], strict: bool = True) -> np.ndarray | None:
        """Return the words' meanings. A cell that is none of them gives None if `strict`, and otherwise NaN."""
        cells = pc.utf8_lower(_cleaned(self._table.text(column)))
        positions = pc.index_in(cells, pa.array(list(meanings), cells.type))
        if strict and positions.null_count > cells.null_count:
            return None
        return np.asarray(pa.array(list(meanings.values()), pa.float64()).take(positions))

    def _refuse_stray_cells(self, column: str, can_be_labels: bool) -> None:
        """Refuse the first cell that keeps a column from being numeric, unless it may hold labels and is all words."""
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
        if _all_match(cells, _MONEY_OR_PERCENT) or (
            _all_match(cells, _NUMBER_WITH_UNIT) and len(pc.unique(cells)) > FEW_LABELS
        ):
            advice = ". Write plain numbers, one to a column, without a unit, % or a currency."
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


@dataclass(frozen=True)
class Categorical:
    """A categorical column holds each cell's position in its distinct `labels`, with -1 for an empty cell."""

    positions: np.ndarray
    labels: Labels

    def coded(self, labels: Labels) -> np.ndarray:
        """Return the cells' codes in a column with these `labels`, with NaN where a cell is empty or unknown."""
        return np.append(translation(self.labels, labels), np.float32(np.nan))[self.positions]


def text_labels(
    table: Table, column: str, *, literal: bool, limit: int | None = None, key: Callable[[str], object] = str
) -> Categorical:
    """Read a column as text labels, sorted by `key`, and refuse more than `limit` of them.

    With `literal`, "NA" is a label like any other, and labels may differ in letter case alone.
    """
    cells = table.text(column)
    distinct = pc.unique(cells)
    if limit and len(distinct) > 10 * limit:  # Before the slow part. Tidying may still merge a few.
        _check_count(table, column, len(distinct), limit)
    spelled = [_label(text or "", from_delimited=table.separator is not None) for text in distinct.to_pylist()]
    kept = {label for label in spelled if label and (literal or label.lower() not in EMPTY_SPELLINGS)}
    _check_count(table, column, len(kept), limit)
    labels = tuple(sorted(kept, key=key))  # type: ignore[arg-type]
    position = {label: index for index, label in enumerate(labels)}
    by_distinct = np.array([position.get(label, -1) for label in spelled], np.int32)
    result = Categorical(by_distinct[np.asarray(pc.index_in(cells, distinct))], labels)
    if not literal:
        _refuse_misspellings(table, column, result)
    return result


def ids(table: Table, column: str, *, literal: bool) -> Categorical:
    """Read a column of ids. They are sorted by length first, so that whole numbers come in their own order."""
    return text_labels(table, column, literal=literal, key=lambda label: (len(label), label))


def offline_flags(table: Table, column: str, needed: np.ndarray | bool = True) -> np.ndarray:
    """Return whether each row's regime is offline. The rows that `needed` marks must have a regime."""
    offline = text_labels(table, column, literal=True).coded(("online", "offline"))
    advice = '. A regime is "offline" or "online": use those words. If this is no regime, pass --column regime=.'
    table.refuse(np.isnan(offline) & needed, column, advice)
    return offline == 1


def number_labels(values: np.ndarray) -> Categorical:
    """Return numbers as a categorical column, in which NaN is an empty cell."""
    known = ~np.isnan(values)
    distinct = np.unique(values[known])
    return Categorical(np.where(known, np.searchsorted(distinct, values), -1), tuple(map(plain_number, distinct)))


def categories(table: Table, reader: NumberReader, column: str, *, literal: bool, limit: int) -> Categorical:
    """Read a column as categories. Numbers stay numbers if float32 can tell them apart, but 007 is text."""
    values = reader.numbers_if_all_are(column) if table.columns[column].type != "bool" else None
    if values is not None and not _has_leading_zeros(table, column):
        distinct = np.unique(values[~np.isnan(values)])
        _check_count(table, column, len(distinct), limit)
        result = number_labels(values)
        if len(set(result.labels)) == len(distinct) and (np.abs(distinct) <= 2**24).all():
            return result
    result = text_labels(table, column, literal=literal and values is None, limit=limit)
    if not literal and result.labels and all(_DATE.match(str(label)) for label in result.labels):
        raise _dates_error(table, column)
    return result


def merged_labels(table: Table, columns: Sequence[str], parts: Sequence[Categorical], limit: int) -> Labels:
    """Return all the labels of columns that mean the same, such as an observation's and the next one's."""
    labels = {label for part in parts for label in part.labels}
    _check_count(table, columns[0], len(labels), limit)
    return tuple(sorted(map(str, labels) if any(are_text(part.labels) for part in parts) else labels))  # type: ignore[return-value]


def _cleaned(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the cells trimmed, with plain minus signs, and null where they are empty."""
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


def _label(text: str, from_delimited: bool) -> str:
    text = tidy(text)
    if from_delimited and text.startswith("'") and text[1:].startswith(FORMULA_STARTS):
        return text[1:]  # As our own writer keeps it from being a formula.
    whole = _WHOLE_NUMBER.fullmatch(text) if text.endswith((".0", ",0")) else None
    return whole[1] if whole else text


def _refuse_misspellings(table: Table, column: str, labelled: Categorical) -> None:
    """Refuse labels that differ only by a typing slip, naming a row with the rarer one."""
    seen: dict[str, int] = {}
    for position, label in enumerate(labelled.labels):
        twin = seen.setdefault(loosely(str(label)), position)
        if twin != position:
            rare, usual = sorted((position, twin), key=lambda at: (labelled.positions == at).sum())
            table.refuse(
                labelled.positions == rare,
                column,
                f", and {quoted(labelled.labels[usual])} elsewhere. Spell them alike, or pass --categorical "
                f"{quoted(column)} if they really differ.",
            )


def _check_count(table: Table, column: str, count: int, limit: int | None) -> None:
    if limit and count > limit:
        if _DATE.match(table.cell(0, column)):
            raise _dates_error(table, column)
        raise table.column_error(
            column,
            f"has {count:,} different labels; the limit is {limit:,}. Merge rare ones, or leave the column out if it "
            "holds ids or free text.",
        )


def _dates_error(table: Table, column: str) -> Exception:
    return table.column_error(
        column,
        "holds dates, which are not features. Use a number made from them, such as the hour or the days since the "
        f"start, or pass --categorical {quoted(column)}.",
    )


def _has_leading_zeros(table: Table, column: str) -> bool:
    if not table.is_text(column):
        return False
    return bool(as_mask(pc.match_substring_regex(pc.unique(table.columns[column]), r"^\s*0\d")).any())
