"""The bytes of a table file, decompressed if its name says so."""

import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from jaxrl_offline.data.kinds import compression_of
from jaxrl_offline.data.tables.table import check_size
from jaxrl_offline.errors import InputError

ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
Opener = Callable[[], pa.NativeFile]


def opener_of(path: Path) -> Opener:
    """A function that opens the file from its start. Arrow gets its own streams, which its threads read safely."""
    compression = compression_of(path)
    if compression is None:
        return lambda: pa.input_stream(path, compression=None)
    whole = pa.BufferOutputStream()
    with _decompressing(path, compression) as stream:
        while block := stream.read(1 << 24):
            whole.write(block)
            check_size(str(path), whole.tell())
    content = whole.getvalue()
    return lambda: pa.BufferReader(content)


def lines_of(opener: Opener) -> IO[str]:
    return io.TextIOWrapper(opener(), encoding="utf-8-sig", newline="")


@contextmanager
def explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise not_utf8(str(path)) from None
    except (OSError, EOFError, pa.ArrowException, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        cause = str(error).splitlines()[0][:200]
        raise InputError(
            f"{path}: cannot be read; it may be cut off or damaged ({cause}). Copy or save it again."
        ) from None


def not_utf8(name: str) -> InputError:
    return InputError(f'{name}: its text encoding is not UTF-8. Save it as UTF-8; in Excel, as "CSV UTF-8".')


def _decompressing(path: Path, compression: str) -> Any:
    if compression == ".xz":
        return lzma.open(path)
    if compression != ".zip":
        return pa.input_stream(path, compression=ARROW_CODECS[compression])
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(members) != 1 or archive.getinfo(members[0]).flag_bits & 1:
            raise InputError(f"{path}: the archive must hold one file, without a password. Unpack it.")
        return archive.open(members[0])
