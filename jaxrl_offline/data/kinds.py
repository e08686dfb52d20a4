"""Telling tables from other data, without loading a table library."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

TABLE_FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zip")
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")


def compression_of(path: Path) -> str | None:
    return path.suffix.lower() if path.suffix.lower() in COMPRESSIONS else None


def table_format(path: Path) -> str | None:
    return TABLE_FORMATS.get((path.with_suffix("") if compression_of(path) else path).suffix.lower())


def is_frame(data: Any) -> bool:
    """pandas, Polars and Arrow all export their frames through Arrow's stream protocol. So do their single columns."""
    return hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns")


def is_table(data: Any) -> bool:
    return isinstance(data, Mapping) or is_frame(data) or is_labelled_row(data) or is_records(data)


def is_records(data: Any) -> bool:
    """Whether `data` is a list with a dictionary for each row, and not one with a dictionary of arrays for each log."""
    if not (isinstance(data, list) and data and isinstance(data[0], Mapping)):
        return False
    return not data[0] or not all(getattr(cells, "ndim", 0) and len(cells) > 1 for cells in data[0].values())


def is_several(data: Any) -> bool:
    """Whether `data` is a list of datasets, and not one table's list of records."""
    return isinstance(data, list | tuple) and bool(data) and not is_records(data)


def is_labelled_row(data: Any) -> bool:
    """A row of a pandas frame, as `frame.iloc[0]` gives."""
    return hasattr(data, "to_dict") and not is_frame(data) and all(isinstance(key, str) for key in data.keys())  # noqa: SIM118
