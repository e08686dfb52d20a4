"""Read JSON Lines. Values are kept as their text, as Arrow's own reader refuses Python's NaN and rounds long ids."""

import json
from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from jaxrl_offline.data.io.tables.streams import Opener, lines_of
from jaxrl_offline.data.io.tables.table import (
    Source,
    Table,
    check_column_count,
    check_empty_rows,
    check_nested_name,
    check_size,
)
from jaxrl_offline.data.limits import check_expansion
from jaxrl_offline.data.names import quoted, tidy
from jaxrl_offline.errors import InputError

_BATCH_CELLS = 1 << 20


def json_lines_source(path: Path, opener: Opener) -> Source:
    """Read a JSON Lines file, with a column for each value in its lists and records."""
    name, lines, batches, size = str(path), array("q"), [], 0
    parents: dict[str, str] = {}
    rows = _rows(name, opener, lines, parents)
    stored = path.stat().st_size
    while batch := list(islice(rows, max(1, _BATCH_CELLS // max(len(parents), 256)))):
        # A key that one line holds is a cell on all the others too.
        check_expansion(4 * len(lines) * len(parents), stored, name)
        present = set(islice(parents, 1)).union(*batch)  # One column at least, which keeps the count of rows.
        batches.append(pa.table({key: pa.array([row.get(key) for row in batch], pa.string()) for key in present}))
        check_size(name, size := size + batches[-1].nbytes)
    if not parents:
        raise InputError(f"{name} is empty. Export it again.")
    check_size(name, 4 * len(lines) * len(parents))
    whole = pa.concat_tables(batches, promote_options="default")
    # A list that is null on some lines has already given its columns.
    containers = {parent for key, parent in parents.items() if key != parent}
    keys = [key for key in parents if key not in containers or whole[key].null_count < len(whole)]
    columns = {tidy(key): whole[key] for key in keys}
    return Source(
        name,
        [tidy(key) for key in keys],
        lambda wanted: Table(name, {key: columns[key] for key in wanted}, len(whole), lambda row: f"line {lines[row]}"),
        {tidy(key): parents[key] for key in keys},
    )


def _rows(name: str, opener: Opener, lines: "array[int]", parents: dict[str, str]) -> Iterator[dict[str, str | None]]:
    """Yield flat rows, and note each one's line in `lines` and each column's top-level key in `parents`."""
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
    for number, line in enumerate(lines_of(name, opener), 1):
        if not line.strip():
            check_empty_rows(name, number - len(lines))
            continue
        try:
            record = decoder.decode(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f"{name}, line {number}: not a whole JSON object. JSON Lines has one, in braces, on each line."
            )
        row: dict[str, str | None] = {}
        for key, value in record.items():
            for column, cell in [(key, value)] if type(value) is str else _cells(name, key, value):
                if column in row:
                    raise InputError(f"{name}, line {number}: two keys give the column {quoted(column)}. Rename one.")
                row[column] = cell
                if column not in parents:
                    parents[column] = key
                    check_column_count(name, len(parents))
        lines.append(number)
        yield row


def _cells(name: str, column: str, value: Any) -> Iterator[tuple[str, str | None]]:
    if isinstance(value, dict | list):
        check_nested_name(name, column)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _cells(name, f"{column}_{key}", item)
    else:
        yield column, json.dumps(value) if isinstance(value, bool) else value
