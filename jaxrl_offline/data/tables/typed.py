"""Tables whose columns carry types: Parquet files and frames in memory."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from jaxrl_offline.data.kinds import is_labelled_row, is_records
from jaxrl_offline.data.limits import MAX_COLUMNS
from jaxrl_offline.data.names import quoted, tidy
from jaxrl_offline.data.tables.streams import Opener, explaining_damage
from jaxrl_offline.data.tables.table import Source, Table, check_column_count, check_size
from jaxrl_offline.errors import InputError

FRAME = "The table"


def frame_source(frame: Any) -> Source:
    try:
        if is_records(frame):
            frame = {key: [row.get(key) for row in frame] for key in {key: None for row in frame for key in row}}
        if hasattr(frame, "select_dtypes"):
            frame = _with_mixed_columns_as_text(frame)
        if isinstance(frame, Mapping) or is_labelled_row(frame):
            frame = {str(key): pa.array(_as_column(cells), from_pandas=True) for key, cells in frame.items()}
        table = pa.table(frame)
    except (pa.ArrowException, ValueError, TypeError) as error:
        causes = "; ".join(map(str, error.args))
        raise InputError(f"{FRAME} cannot be read ({causes}). Give each column one type and length.") from None
    check_column_count(FRAME, table.num_columns)
    flat = list(_flattened(table))
    columns = {name: cells for name, _, cells in flat}
    return Source(
        FRAME,
        [name for name, _, _ in flat],
        lambda wanted: _table(FRAME, {name: columns[name] for name in wanted}, len(table)),
        {name: parent for name, parent, _ in flat},
    )


def is_one_row(rows: Any) -> bool:
    return is_labelled_row(rows) or (isinstance(rows, Mapping) and all(np.ndim(cell) == 0 for cell in rows.values()))


def parquet_source(path: Path, opener: Opener) -> Source:
    file = pa.parquet.ParquetFile(opener())
    name, rows = str(path), file.metadata.num_rows
    check_column_count(name, len(file.schema_arrow))
    # Lists show their length only in the data.
    head = pa.Table.from_batches([next(file.iter_batches(1000))]) if rows else file.read()
    flat = list(_flattened(head))
    parents = {column: parent for column, parent, _ in flat}

    def read(wanted: Sequence[str]) -> Table:
        check_size(name, 8 * rows * len(wanted))
        with explaining_damage(path):
            whole = file.read(list(dict.fromkeys(parents[column] for column in wanted)))
        columns = {column: cells for column, _, cells in _flattened(whole)}
        if lost := [parents[column] for column in wanted if column not in columns]:
            raise InputError(f"{name}: the lists in column {quoted(lost[0])} differ in length. Make them the same.")
        return _table(name, {column: columns[column] for column in wanted}, rows)

    return Source(name, [column for column, _, _ in flat], read, parents)


def _with_mixed_columns_as_text(frame: Any) -> Any:
    """pandas lets a column mix numbers and words. As text it can go unused, or have its stray cell named."""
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
    """Polars gives string views, which few of Arrow's functions take."""
    return cells.cast(pa.large_string()) if pa.types.is_string_view(cells.type) else cells


def _flattened(table: pa.Table) -> Iterator[tuple[str, str, pa.ChunkedArray]]:
    """Each flat column's name, the name of the column that it came from, and its cells."""
    for parent, cells in zip(table.column_names, table.columns, strict=True):
        for name, part in _parts(tidy(parent), cells):
            yield name, parent, part


def _parts(name: str, cells: pa.ChunkedArray) -> Iterator[tuple[str, pa.ChunkedArray]]:
    if pa.types.is_struct(cells.type):
        for member, part in zip(cells.type, cells.flatten(), strict=True):
            yield from _parts(f"{name}_{tidy(member.name)}", part)
    elif length := _list_length(cells):
        for index in range(length):
            yield f"{name}_{index}", pc.list_element(cells, index)
    else:
        yield name, cells


def _list_length(cells: pa.ChunkedArray) -> int:
    """The one length of a column's flat lists, or 0."""
    is_list = isinstance(cells.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if not is_list or pa.types.is_nested(cells.type.value_type):
        return 0
    lengths = pc.unique(pc.list_value_length(cells)).drop_null().to_pylist()
    return lengths[0] if len(lengths) == 1 and lengths[0] <= MAX_COLUMNS else 0
