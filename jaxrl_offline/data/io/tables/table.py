"""A table's columns as its file holds them, with the way back from a row to its line for messages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxrl_offline.data.limits import MAX_COLUMNS, MAX_EMPTY_ROWS, MAX_NAME_LENGTH, check_fits_memory
from jaxrl_offline.data.names import quoted, tidy
from jaxrl_offline.errors import InputError

# How R, pandas, databases and spreadsheets write an empty cell. "None" is absent: it is often a real answer.
EMPTY_SPELLINGS = ("", "na", "n/a", "nan", "null", "#n/a", "<na>", "\\n")


def counted_row(row: int) -> str:
    """Name a row of a table that has no lines, such as a frame."""
    return f"row {row} (counting from 0)"


@dataclass(frozen=True)
class Table:
    """A table holds the columns that were read, and words the refusals of their cells."""

    name: str
    columns: dict[str, pa.ChunkedArray]
    rows: int
    place: Callable[[int], str] = counted_row
    """This names a row. It may reread the file, so it is for messages only."""
    separator: str | None = None
    """This is the character between cells if they came from delimited text, and None otherwise."""
    skipped: tuple[str, ...] = ()
    parts: tuple["Table", ...] = ()
    """These tables were stacked into this one. Each may spell its numbers in its own way."""

    def is_text(self, column: str) -> bool:
        """Return whether a column's cells are stored as text."""
        return self.columns[column].type in (pa.string(), pa.large_string())

    def text(self, column: str) -> pa.ChunkedArray:
        """Return a column's cells as text, whatever their type."""
        cells = self.columns[column]
        if self.is_text(column):
            return cells
        try:
            return pc.cast(cells, pa.large_string())
        except pa.ArrowException:
            raise self.column_error(
                column,
                f"holds values of type {cells.type}. Give numbers, text, or flat lists of one length. Give images to "
                "from_arrays.",
            ) from None

    def filtered(self, kept: np.ndarray) -> "Table":
        """Return the rows that the mask marks. Messages still name their lines in the file."""
        rows = np.flatnonzero(kept)
        masks = np.split(kept, np.cumsum([part.rows for part in self.parts]))
        return replace(
            self,
            columns={name: cells.filter(kept) for name, cells in self.columns.items()},
            rows=len(rows),
            place=lambda row: self.place(int(rows[row])),
            parts=tuple(part.filtered(mask) for part, mask in zip(self.parts, masks, strict=False)),
        )

    def keep_only(self, columns: Sequence[str]) -> None:
        """Give back the memory of text that has been converted."""
        for column in set(self.columns) - set(columns):
            del self.columns[column]
        for part in self.parts:
            part.keep_only(columns)
        pa.default_memory_pool().release_unused()

    def cell(self, row: int | np.integer, column: str) -> str:
        """Return one cell as text, for a message."""
        value = self.columns[column][int(row)].as_py()
        return "" if value is None else tidy(str(value))

    def error(self, row: int | np.integer, problem: str) -> InputError:
        """Return a refusal that names a row."""
        return InputError(f"{self.name}, {self.place(int(row))}: {problem}")

    def cell_error(self, row: int | np.integer, column: str, advice: str) -> InputError:
        """Return a refusal that names a cell and its text, which `advice` follows directly."""
        text = self.cell(row, column)
        return self.error(row, f"column {quoted(column)} is {quoted(text) if text else 'empty'}{advice}")

    def column_error(self, column: str, problem: str) -> InputError:
        """Return a refusal that names a column."""
        return InputError(f"{self.name}: column {quoted(column)} {problem}")

    def refuse(self, wrong: Any, column: str, advice: str) -> None:
        """Raise for the first row that the mask `wrong` marks. `advice` follows the cell's text directly."""
        if (rows := np.flatnonzero(wrong)).size:
            raise self.cell_error(rows[0], column, advice)


@dataclass(frozen=True)
class Source:
    """A source is a table whose header is known, and whose columns are read only when asked for."""

    name: str
    header: list[str]
    read: Callable[[Sequence[str]], Table]
    parents: dict[str, str] = field(default_factory=dict)
    """This maps a column that came out of a list or a record to the name of that list or record."""

    def __post_init__(self) -> None:
        check_column_count(self.name, len(self.header))


def check_column_count(name: str, count: int) -> None:
    """Refuse a table with too many columns."""
    if count > MAX_COLUMNS:
        raise InputError(
            f"{name} has {count:,} columns; the limit is {MAX_COLUMNS:,}. Keep the ones that matter. "
            "Give images to from_arrays."
        )


def check_nested_name(name: str, column: str) -> None:
    """Refuse a column whose lists and records make its name too long."""
    if len(column) > MAX_NAME_LENGTH:
        raise InputError(
            f"{name}: lists and records give a column {quoted(column)} whose name has more than {MAX_NAME_LENGTH} "
            "characters. Use shorter keys and less nesting."
        )


def check_empty_rows(name: str, count: int) -> None:
    """Refuse a table with more empty rows than a spreadsheet can have."""
    if count > MAX_EMPTY_ROWS:
        raise InputError(f"{name} has more than {MAX_EMPTY_ROWS:,} empty rows. Remove them.")


def check_size(name: str, size: int) -> None:
    """Refuse a table whose cells take more bytes than the memory limit."""
    check_fits_memory(size, f"{name}: its cells take at least")


def as_mask(flags: Any) -> np.ndarray:
    """Return Arrow booleans as a NumPy mask, which is false where they are null."""
    return np.asarray(pc.fill_null(flags, False), bool)
