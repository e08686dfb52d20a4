"""Open any table: a file by its name, a frame, or a list of these."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrl_offline.data.kinds import TABLE_FORMATS, is_several, is_table, table_format
from jaxrl_offline.data.tables.delimited import delimited_source
from jaxrl_offline.data.tables.json_lines import json_lines_source
from jaxrl_offline.data.tables.stacking import stacked_source
from jaxrl_offline.data.tables.streams import opener_of
from jaxrl_offline.data.tables.table import Source, check_size
from jaxrl_offline.data.tables.typed import frame_source, parquet_source
from jaxrl_offline.errors import InputError


def open_table(data: Any, expected: Sequence[str]) -> Source:
    """`expected` holds names or patterns, by which a header is told from a title."""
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
