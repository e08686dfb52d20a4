"""Cells as labels: categories, actions and ids."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from jaxrl_offline.data.io.tables.cells import NumberReader
from jaxrl_offline.data.io.tables.table import EMPTY_SPELLINGS, Table, as_mask
from jaxrl_offline.data.names import loosely, plain_number, quoted, tidy
from jaxrl_offline.data.schema import Labels, are_text, translation

FORMULA_STARTS = ("=", "+", "-", "@")
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0")
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[./-]\d\d?[./-]\d{4}")


@dataclass(frozen=True)
class Labelled:
    """A column as positions in its distinct `labels`, with -1 for an empty cell."""

    positions: np.ndarray
    labels: Labels

    def coded(self, labels: Labels) -> np.ndarray:
        """The cells as an observation holds them in a column with these `labels`; NaN if empty or not among them."""
        return np.append(translation(self.labels, labels), np.float32(np.nan))[self.positions]


def text_labels(
    table: Table, column: str, *, literal: bool, limit: int | None = None, key: Callable[[str], object] = str
) -> Labelled:
    """With `literal`, "NA" is a label like any other, and labels may differ in letter case alone."""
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
    result = Labelled(by_distinct[np.asarray(pc.index_in(cells, distinct))], labels)
    if not literal:
        _refuse_near_twins(table, column, result)
    return result


def ids(table: Table, column: str, *, literal: bool) -> Labelled:
    """Ordered by length first, so that whole numbers come in their own order."""
    return text_labels(table, column, literal=literal, key=lambda label: (len(label), label))


def offline_flags(table: Table, column: str, needed: np.ndarray | bool = True) -> np.ndarray:
    offline = text_labels(table, column, literal=True).coded(("online", "offline"))
    advice = '. A regime is "offline" or "online": use those words. If this is no regime, pass --column regime=.'
    table.refuse(np.isnan(offline) & needed, column, advice)
    return offline == 1


def number_labels(values: np.ndarray) -> Labelled:
    known = ~np.isnan(values)
    distinct = np.unique(values[known])
    return Labelled(np.where(known, np.searchsorted(distinct, values), -1), tuple(map(plain_number, distinct)))


def categories(table: Table, reader: NumberReader, column: str, *, literal: bool, limit: int) -> Labelled:
    """Numbers stay numbers if float32 can tell them apart. Codes such as 007 are text."""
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


def merged(table: Table, columns: Sequence[str], parts: Sequence[Labelled], limit: int) -> Labels:
    """The labels of columns that mean the same, such as an observation's and the next one's."""
    labels = {label for part in parts for label in part.labels}
    _check_count(table, columns[0], len(labels), limit)
    return tuple(sorted(map(str, labels) if any(are_text(part.labels) for part in parts) else labels))  # type: ignore[return-value]


def _label(text: str, from_delimited: bool) -> str:
    text = tidy(text)
    if from_delimited and text.startswith("'") and text[1:].startswith(FORMULA_STARTS):
        return text[1:]  # As our own writer keeps it from being a formula.
    whole = _WHOLE_NUMBER.fullmatch(text) if text.endswith((".0", ",0")) else None
    return whole[1] if whole else text


def _refuse_near_twins(table: Table, column: str, labelled: Labelled) -> None:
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
