"""Read tables whose columns carry types: Parquet files, and frames in memory."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from jaxrl_offline.data.io.formats import is_labelled_row, is_records, reading_bytes
from jaxrl_offline.data.io.tables.streams import Opener
from jaxrl_offline.data.io.tables.table import (
    Source,
    Table,
    check_column_count,
    check_nested_name,
    check_size,
    counted_row,
)
from jaxrl_offline.data.limits import MAX_COLUMNS, check_expansion
from jaxrl_offline.data.names import quoted, tidy
from jaxrl_offline.errors import InputError

FRAME = "The table"
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def frame_source(frame: Any) -> Source:
    """Open a frame, a list of records, a dictionary of columns or a single row. Nested cells become columns."""
    if is_records(frame):
        if strays := [at for at, row in enumerate(frame) if not isinstance(row, Mapping)]:
            raise InputError(f"{FRAME}, {counted_row(strays[0])}: not a dictionary of cells, as the first row is.")
        frame = {key: [row.get(key) for row in frame] for key in {key: None for row in frame for key in row}}
    if hasattr(frame, "select_dtypes"):
        frame = _with_mixed_columns_as_text(frame)
    try:
        if isinstance(frame, Mapping) or is_labelled_row(frame):
            frame = {str(key): pa.array(_as_column(cells), from_pandas=True) for key, cells in frame.items()}
        table = pa.table(frame)
    except (pa.ArrowException, ValueError, TypeError) as error:
        causes = "; ".join(map(str, error.args))
        raise InputError(f"{FRAME} cannot be read ({causes}). Give each column one type and length.") from None
    flat = _flattened(FRAME, table.column_names, table.columns)
    columns = {name: cells for name, _, cells in flat}
    return Source(
        FRAME,
        [name for name, _, _ in flat],
        lambda wanted: _table(FRAME, {name: columns[name] for name in wanted}, len(table)),
        {name: parent for name, parent, _ in flat},
    )


def is_one_row(rows: Any) -> bool:
    """Return whether `rows` is a single row of named cells, and not a table of them."""
    return is_labelled_row(rows) or (isinstance(rows, Mapping) and all(np.ndim(cell) == 0 for cell in rows.values()))


def parquet_source(path: Path, opener: Opener) -> Source:
    """Open a Parquet file, whose columns are measured before they are read. Nested cells become columns."""
    name, stream = str(path), opener()
    with reading_bytes(name):
        plain = pa.parquet.ParquetFile(stream)
        schema, rows = plain.schema_arrow, plain.metadata.num_rows
    check_column_count(name, len(schema))
    # As dictionaries, a long text that every row repeats is measured before it is copied.
    texts = [field.name for field in schema if field.type in _TEXT_TYPES]
    with reading_bytes(name):
        file = pa.parquet.ParquetFile(stream, metadata=plain.metadata, read_dictionary=texts)
    stored = path.stat().st_size

    # Lists show their length only in the data.
    head = dict(zip(schema.names, schema.empty_table().columns, strict=True))
    if rows and (nested := [field.name for field in schema if pa.types.is_nested(field.type)]):
        check_expansion(_unpacked_size(name, file, nested), stored, name)
        with reading_bytes(name):
            first_rows = pa.Table.from_batches([next(file.iter_batches(1000, columns=nested))])
        head |= zip(first_rows.column_names, first_rows.columns, strict=True)
    flat = _flattened(name, schema.names, [head[column] for column in schema.names])
    parents = {column: parent for column, parent, _ in flat}

    def read(wanted: Sequence[str]) -> Table:
        fields = list(dict.fromkeys(parents[column] for column in wanted))
        check_size(name, 8 * rows * len(wanted))
        check_expansion(_unpacked_size(name, file, fields), stored, name)
        with reading_bytes(name):
            whole = file.read(fields)
            whole.validate(full=True)
        check_expansion(sum(map(_decoded_size, whole.columns)), stored, name)
        columns = {column: cells for column, _, cells in _flattened(name, whole.column_names, whole.columns)}
        if lost := [parents[column] for column in wanted if column not in columns]:
            raise InputError(f"{name}: the lists in column {quoted(lost[0])} differ in length. Make them the same.")
        return _table(name, {column: columns[column] for column in wanted}, rows)

    return Source(name, [column for column, _, _ in flat], read, parents)


def _with_mixed_columns_as_text(frame: Any) -> Any:
    """Turn a pandas column of both numbers and words into text, which can go unused or have its stray cell named."""
    from pandas.api.types import infer_dtype

    mixed = [
        name
        for name, cells in frame.items()
        if infer_dtype(cells).startswith("mixed") and any(isinstance(cell, str) for cell in cells)
    ]
    return frame.astype(dict.fromkeys(mixed, "string"))


def _as_column(cells: Any) -> Any:
    if np.ndim(cells) == 0:
        return [cells.item() if hasattr(cells, "item") else cells]
    return list(np.asarray(cells)) if np.ndim(cells) > 1 else cells


def _table(name: str, columns: dict[str, pa.ChunkedArray], rows: int) -> Table:
    if not rows:
        raise InputError(f"{name} has no rows.")
    check_size(name, 8 * rows * len(columns))
    for column, cells in columns.items():
        if pa.types.is_dictionary(cells.type):
            cells = pa.chunked_array([_plain(chunk.dictionary).take(chunk.indices) for chunk in cells.chunks])
        columns[column] = _plain(cells)
    return Table(name, columns, rows)


def _plain(cells: Any) -> Any:
    """Return string views, which Polars gives and few of Arrow's functions take, as ordinary strings."""
    return cells.cast(pa.large_string()) if pa.types.is_string_view(cells.type) else cells


def _unpacked_size(name: str, file: Any, fields: Sequence[str]) -> int:
    """Return the least that these fields of a Parquet file take in memory, from its metadata alone."""
    with reading_bytes(name):
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
        sizes = [(chunk.path_in_schema, chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks]
    starts = tuple(f"{field}." for field in fields)
    return sum(max(size, 4 * values) for path, size, values in sizes if f"{path}.".startswith(starts))


def _decoded_size(cells: pa.ChunkedArray) -> int:
    if not (pa.types.is_dictionary(cells.type) and cells.type.value_type in _TEXT_TYPES):
        return 0
    return sum(pc.sum(pc.binary_length(part.dictionary).take(part.indices)).as_py() or 0 for part in cells.chunks)


def _flattened(name: str, names: list[str], columns: list[pa.ChunkedArray]) -> list[tuple[str, str, pa.ChunkedArray]]:
    """Return each flat column's name, the name of the column that it came from, and its cells."""
    flat = []
    for parent, cells in zip(names, columns, strict=True):
        flat += [(column, parent, part) for column, part in _parts(name, tidy(parent), cells)]
        check_column_count(name, max(len(flat), len(names)))
    return flat


def _parts(name: str, column: str, cells: pa.ChunkedArray) -> Iterator[tuple[str, pa.ChunkedArray]]:
    if pa.types.is_nested(cells.type):
        check_nested_name(name, column)
    if pa.types.is_struct(cells.type):
        for member, part in zip(cells.type, cells.flatten(), strict=True):
            yield from _parts(name, f"{column}_{tidy(member.name)}", part)
    elif length := _list_length(cells):
        for index in range(length):
            yield f"{column}_{index}", pc.list_element(cells, index)
    else:
        yield column, cells


def _list_length(cells: pa.ChunkedArray) -> int:
    """Return the one length of a column's flat lists, or 0 if it has none."""
    is_list = isinstance(cells.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if not is_list or pa.types.is_nested(cells.type.value_type):
        return 0
    lengths = pc.unique(pc.list_value_length(cells)).drop_null().to_pylist()
    return lengths[0] if len(lengths) == 1 and lengths[0] <= MAX_COLUMNS else 0
