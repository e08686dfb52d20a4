"""Tell the formats of data apart without loading their libraries, and turn those libraries' errors into refusals."""

import lzma
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

from jaxrl_offline.errors import InputError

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


T = TypeVar("T")
NO_PERMISSION = "there is no permission to read it. Ask its owner for that."

# What h5py, NumPy, Arrow and the decompressors raise on a damaged file. minari checks its own with assertions.
_DAMAGE = (
    *(OSError, EOFError, KeyError, RuntimeError, ValueError, TypeError, AssertionError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)


@runtime_checkable
class Frame(Protocol):
    """A data frame of pandas, Polars or Arrow, all of which export their cells through Arrow's stream protocol."""

    @property
    def columns(self) -> Any:
        """A frame has columns, which tells it from a single column, as that exports a stream too."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


def compression_of(path: Path) -> str | None:
    """Return the suffix that says how the file is compressed, or None."""
    return path.suffix.lower() if path.suffix.lower() in COMPRESSIONS else None


def table_format(path: Path) -> str | None:
    """Return the kind of table that the file's name says it is, or None for any other file."""
    return TABLE_FORMATS.get((path.with_suffix("") if compression_of(path) else path).suffix.lower())


def is_frame(data: Any) -> bool:
    """Return whether `data` is a `Frame`."""
    return hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns")


def is_table(data: Any) -> bool:
    """Return whether `data` is in memory, and can be read as a table."""
    return isinstance(data, Mapping) or is_frame(data) or is_labelled_row(data) or is_records(data)


def is_records(data: Any) -> bool:
    """Return whether `data` is a list with a dictionary for each row, and not with one of arrays for each log."""
    if not (isinstance(data, list) and data and isinstance(data[0], Mapping)):
        return False
    return not data[0] or not _holds_only_arrays(data[0])


def _holds_only_arrays(cells: Any) -> bool:
    if isinstance(cells, Mapping):
        return all(map(_holds_only_arrays, cells.values()))
    return bool(getattr(cells, "ndim", 0) and len(cells) > 1)


def is_several(data: Any) -> bool:
    """Return whether `data` is a list of datasets, and not one table's list of records."""
    return isinstance(data, list | tuple) and bool(data) and not is_records(data)


def is_labelled_row(data: Any) -> bool:
    """Return whether `data` is one row of a pandas frame, as `frame.iloc[0]` gives."""
    return hasattr(data, "to_dict") and not is_frame(data) and all(isinstance(key, str) for key in data.keys())  # noqa: SIM118


@contextmanager
def reading_bytes(name: object = None) -> Iterator[None]:
    """Blame the file for what a library raises. Enclose only the library's call, or a bug would pass for damage."""
    prefix = "" if name is None else f"{name}: "
    try:
        yield
    except PermissionError:
        raise InputError(f"{prefix}{NO_PERMISSION}") from None
    except _DAMAGE as error:
        cause = (str(error) or type(error).__name__).splitlines()[0][:200]
        raise InputError(
            f"{prefix}cannot be read; it may be cut off or damaged ({cause}). Copy or save it again."
        ) from None


def read_lazily(items: Iterable[T], name: object = None) -> Iterator[T]:
    """Yield what a library's iterator reads. Errors in the caller's own loop are not taken for damage."""
    with reading_bytes(name):
        yield from items


def check_zip_method(member: zipfile.ZipInfo, name: object = None) -> None:
    """Refuse a member that `zipfile` cannot unpack, or unpacks with no bound on the size."""
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        prefix = "" if name is None else f"{name}: "
        raise InputError(f"{prefix}the archive has a password, or a method other than deflate. Unpack it.")
