"""Read CSV and TSV: find the header and the separator, and then keep the cells as text."""

import csv
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxrl_offline.data.io.formats import reading_bytes
from jaxrl_offline.data.io.tables.streams import Opener, blocks_of, lines_of, not_utf8, with_short_lines
from jaxrl_offline.data.io.tables.table import Source, Table, as_mask, check_column_count, check_empty_rows, check_size
from jaxrl_offline.data.limits import MAX_EMPTY_ROWS, MAX_LINE_BYTES
from jaxrl_offline.data.names import folded, matches, quoted, tidy
from jaxrl_offline.errors import InputError

SEPARATORS = ",;\t|"
HEADER_SEARCH_LINES = 100
MAX_BLOCK_CELLS = 30_000_000
_OPEN_QUOTE = "a quotation mark is not closed, so the rows after it would be lost in one cell. Close or remove it."


@dataclass(frozen=True)
class Layout:
    """A layout says how a delimited file separates its cells, and where its header is."""

    separator: str
    header: list[str]
    header_line: int
    """This is the header's last line, counting from 1."""
    titles: int
    """This many lines with text stand above the header."""


def delimited_source(path: Path, opener: Opener, expected: Sequence[str]) -> Source:
    """Open a delimited file, whose header is the row that best fits the `expected` names and patterns."""
    head = list(islice(lines_of(path, opener), HEADER_SEARCH_LINES))
    layout = _find_layout(str(path), head, expected)
    return Source(str(path), layout.header, partial(_read, path, opener, layout))


def _records(name: str, lines: Sequence[str], separator: str) -> list[tuple[int, list[str]]]:
    """Return the rows that are not empty, each with the number of its last line."""
    reader, records = csv.reader(lines, delimiter=separator, skipinitialspace=True), []
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                check_column_count(name, len(cells))
                records.append((reader.line_num, cells))
    except csv.Error:
        pass  # With the wrong separator, a wide line is one oversized cell.
    return records


def _find_layout(name: str, head: list[str], expected: Sequence[str]) -> Layout:
    """Take for the header the first row that holds the most of the `expected` names, under any separator."""
    if any("\0" in line for line in head[:1]):
        raise not_utf8(name)
    exact = {folded(pattern) for pattern in expected if "*" not in pattern}
    patterns = [pattern for pattern in expected if "*" in pattern and pattern.strip("* ")]

    def likeness(cells: list[str]) -> tuple[int, int]:
        words = [cell for cell in cells if any(map(str.isalpha, cell))]
        found = sum(folded(cell) in exact or any(matches(pattern, cell) for pattern in patterns) for cell in words)
        return found, sum(bool(cell.strip()) for cell in cells)

    by_separator = {separator: _records(name, head, separator) for separator in SEPARATORS}
    candidates = [(separator, index) for separator, records in by_separator.items() for index in range(len(records))]
    if not candidates:
        raise InputError(f"{name} is empty. Export it again.")
    separator, index = max(candidates, key=lambda at: likeness(by_separator[at[0]][at[1]][1]))
    records = by_separator[separator]
    line, header = records[index][0], [tidy(cell) for cell in records[index][1]]

    named = sum(map(bool, header))
    for above, cells in records[:index] if likeness(header)[0] else ():
        filled = [cell.strip() for cell in cells if cell.strip()]
        if len(filled) >= max(named, 3) and any(cell.lstrip("-")[:1].isdigit() for cell in filled):
            raise InputError(f"{name}, line {above}: this looks like data, above the header on line {line}. Move it.")

    if index + 1 < len(records):
        # Some programs end the header with a separator but not the rows, or the reverse.
        first_row = records[index + 1][1]
        if not any(cell.strip() for cell in header[len(first_row) :] + first_row[len(header) :]):
            header = [*header, *[""] * len(first_row)][: len(first_row)]
    return Layout(separator, header, line, index)


def _read(path: Path, opener: Opener, layout: Layout, wanted: Sequence[str]) -> Table:
    name, positions = str(path), [layout.header.index(column) for column in wanted]
    _check_lines(name, opener, len(layout.header))
    empty_rows = size = 0

    def on_ragged_row(row: pa.csv.InvalidRow) -> str:
        nonlocal empty_rows
        if row.text.strip(f' \t\xa0"{layout.separator}') or empty_rows > MAX_EMPTY_ROWS:
            return "error"
        empty_rows += 1
        return "skip"

    def place(row: int) -> str:
        return f"line {next(islice(_rows_by_line(name, opener, layout), row, None))[0]}"

    batches, rows = [], 0
    try:
        for batch in _batches(opener, layout, on_ragged_row):
            filled = _without_empty_rows(batch)
            if (row := _row_with_open_quote(filled, layout.separator)) is not None:
                raise InputError(f"{name}, {place(rows + row)}: {_OPEN_QUOTE}")
            batches.append(filled.select(positions))
            empty_rows, rows = empty_rows + len(batch) - len(filled), rows + len(filled)
            check_empty_rows(name, empty_rows)
            check_size(name, size := size + batches[-1].nbytes)
    except pa.ArrowInvalid:
        check_empty_rows(name, empty_rows)
        _refuse_bad_row(name, opener, layout)
        with reading_bytes(name):
            raise
    if not rows:
        raise InputError(f"{name} has a header but no rows. Export it again.")
    skipped = [f"{layout.titles} line(s) above the header on line {layout.header_line}"] * bool(layout.titles)
    skipped += [f"{empty_rows:,} empty row(s)"] * bool(empty_rows)
    columns = dict(zip(wanted, pa.Table.from_batches(batches).columns, strict=True))
    return Table(name, columns, rows, place, layout.separator, tuple(skipped))


def _check_lines(name: str, opener: Opener, width: int) -> None:
    """Refuse an endless line, and a mass of blank ones, for each of which Arrow would make a whole row of cells."""
    with opener() as stream:
        for block in with_short_lines(name, blocks_of(name, stream)):
            if len(block) * width > MAX_BLOCK_CELLS and max(map(block.count, b"\n\r")) * width > MAX_BLOCK_CELLS:
                raise InputError(f"{name}: most of its lines are empty, or far shorter than the header. Remove them.")


def _batches(opener: Opener, layout: Layout, on_ragged_row: Callable[[Any], str]) -> Iterator[pa.RecordBatch]:
    """Yield the rows as text. `on_ragged_row` decides about a row with the wrong number of cells.

    Arrow's streaming reader must never hold a Python function. One of its threads may be the last to let go of it,
    and if Python is exiting by then, the process aborts. So from the first ragged row on, this thread reads alone.
    """
    numbers = [str(position) for position in range(len(layout.header))]
    read = partial(pa.csv.ReadOptions, block_size=MAX_LINE_BYTES, skip_rows=layout.header_line, column_names=numbers)
    parse = partial(pa.csv.ParseOptions, delimiter=layout.separator, newlines_in_values=True, ignore_empty_lines=False)
    convert, done = pa.csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.string())), 0
    try:
        for batch in pa.csv.open_csv(opener(), read(), parse(), convert):
            done += len(batch)
            yield batch
    except pa.ArrowInvalid:
        whole = pa.csv.read_csv(opener(), read(use_threads=False), parse(invalid_row_handler=on_ragged_row), convert)
        yield from whole.slice(done).to_batches()


def _without_empty_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    if batch.num_columns == 1:
        return batch  # There, a blank line is how an empty cell is written.
    empty = np.ones(len(batch), bool)
    for cells in batch.columns:
        empty &= as_mask(pc.equal(pc.utf8_trim_whitespace(cells), ""))
        if not empty.any():
            return batch
    return batch.filter(~empty)


def _row_with_open_quote(batch: pa.RecordBatch, separator: str) -> int | None:
    """Return the first row with an unclosed quote. A cell may span lines, but not hold what looks like a whole row."""
    whole_row = rf"[\r\n]([^\r\n\x{ord(separator):02x}]*\x{ord(separator):02x}){{{min(batch.num_columns - 1, 20)}}}"
    for cells in batch.columns:
        content = cells.buffers()[2].to_pybytes() if cells.buffers()[2] else b""
        if b"\n" in content or b"\r" in content:
            rows = np.flatnonzero(as_mask(pc.match_substring_regex(cells, whole_row)))
            if rows.size:
                return int(rows[0])
    return None


def _rows_by_line(name: str, opener: Opener, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that `_read` keeps, each with its first line. Arrow does not count the lines within a cell."""
    reader = csv.reader(islice(lines_of(name, opener), layout.header_line, None), delimiter=layout.separator)
    line = layout.header_line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells) or len(layout.header) == 1:
                yield line, cells or [""]
            line = layout.header_line + reader.line_num + 1
    except csv.Error:
        yield line, []


def _refuse_bad_row(name: str, opener: Opener, layout: Layout) -> None:
    """Find and refuse the row that Arrow could not parse. Rereading also raises if the text is not UTF-8."""
    width, any_row = len(layout.header), False
    for line, cells in _rows_by_line(name, opener, layout):
        any_row = True
        if not cells or (len(cells) != width and any("\n" in cell for cell in cells)):
            raise InputError(f"{name}, line {line}: {_OPEN_QUOTE}")
        if len(cells) != width:
            advice = (
                f"Name every column, and put quotation marks right around cells that hold {quoted(layout.separator)}."
                if len(cells) > width
                else "If it is a note or a total, remove it; if the file is cut off, export it again."
            )
            raise InputError(
                f"{name}, line {line}: the row has {len(cells)} cell(s), starting with {quoted(cells[0])}, but the "
                f"header on line {layout.header_line} has {width}. {advice}"
            )
    if not any_row:
        raise InputError(f"{name} has a header but no rows. Export it again.")
