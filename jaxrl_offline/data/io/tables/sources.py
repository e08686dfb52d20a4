"""Open any table: a file by its name, a frame, or a list of these."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jaxrl_offline.data.io.formats import TABLE_FORMATS, is_several, is_table, table_format
from jaxrl_offline.data.io.tables.delimited import delimited_source
from jaxrl_offline.data.io.tables.json_lines import json_lines_source
from jaxrl_offline.data.io.tables.streams import opener_of
from jaxrl_offline.data.io.tables.table import Source, Table, check_size
from jaxrl_offline.data.io.tables.typed import frame_source, parquet_source
from jaxrl_offline.data.names import folded, listed
from jaxrl_offline.errors import InputError


def open_table(data: Any, expected: Sequence[str]) -> Source:
    """Open a table and find its header. `expected` holds names or patterns, which tell a header from a title."""
    if is_several(data):
        return stacked_source([open_table(part, expected) for part in data])
    if is_table(data):
        return frame_source(data)
    if not isinstance(data, str | os.PathLike):
        raise InputError(f"Expected a table's file name or a pandas, Polars or Arrow frame, not {type(data).__name__}.")
    path = Path(data).expanduser()
    if (kind := table_format(path)) is None:
        raise InputError(f"{path}: not a table. Its name must end in {', '.join(TABLE_FORMATS)}.")
    if not path.is_file():
        raise InputError(f"{path}: {'this is a folder, not a file' if path.is_dir() else 'no such file'}.")
    if kind == "parquet":
        return parquet_source(path, opener_of(path, is_text=False))
    check_size(str(path), path.stat().st_size)
    if kind == "jsonl":
        return json_lines_source(path, opener_of(path, is_text=True))
    return delimited_source(path, opener_of(path, is_text=True), expected)


def stacked_source(sources: Sequence[Source]) -> Source:
    """Return a source with the columns of all. A column that is read must be in every one."""
    if len(sources) == 1:
        return sources[0]
    header = list(sources[0].header)
    for source in sources[1:]:
        known = set(map(folded, header))
        header += [name for name in source.header if folded(name) not in known]

    # Readers look for a totals row in the first column, so that must be one which all tables have.
    shared = set.intersection(*(set(map(folded, source.header)) for source in sources))
    header.sort(key=lambda name: not name or folded(name) not in shared)

    def read(wanted: Sequence[str]) -> Table:
        return stacked_table([_read_part(source, wanted) for source in sources], wanted)

    parents = {name: parent for source in sources for name, parent in source.parents.items() if name in header}
    return Source(" + ".join(source.name for source in sources), header, read, parents)


def stacked_table(parts: Sequence[Table], columns: Sequence[str]) -> Table:
    """Return the named columns of tables that all have them. Messages still name the file and the line."""
    name, bounds = " + ".join(part.name for part in parts), np.cumsum([0, *(part.rows for part in parts)])
    check_size(name, sum(part.columns[column].nbytes for part in parts for column in columns))

    def place(row: int) -> str:
        index = int(np.searchsorted(bounds, row, side="right")) - 1
        return f"{parts[index].place(row - int(bounds[index]))} of {parts[index].name}"

    return Table(
        name,
        {column: _stacked_cells(parts, column) for column in columns},
        int(bounds[-1]),
        place,
        separator=next((part.separator for part in parts if part.separator), None),
        skipped=tuple(f"{what} in {part.name}" for part in parts for what in part.skipped),
        parts=tuple(parts),
    )


def _read_part(source: Source, wanted: Sequence[str]) -> Table:
    """Read columns under the names in `wanted`, which this table may spell in another letter case."""
    own = {}
    for name in wanted:
        twins = [column for column in source.header if folded(column) == folded(name)]
        if len(twins) != 1:
            raise InputError(
                f"{source.name} has {len(twins) or 'no'} columns called {listed([name])}, and needs one. Give every "
                f"table the same columns. It has: {listed(source.header, 30)}."
            )
        own[name] = twins[0]
    table = source.read(list(own.values()))
    return replace(table, columns={name: table.columns[column] for name, column in own.items()})


def _stacked_cells(parts: Sequence[Table], column: str) -> pa.ChunkedArray:
    cells = [part.columns[column] for part in parts]
    if len({each.type for each in cells}) > 1:
        cells = [part.text(column).cast(pa.large_string()) for part in parts]
    return pa.chunked_array([chunk for each in cells for chunk in each.chunks], cells[0].type)
