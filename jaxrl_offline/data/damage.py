"""Failures of the libraries that read a file's bytes, as refusals."""

import lzma
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from jaxrl_offline.errors import InputError

T = TypeVar("T")
NO_PERMISSION = "there is no permission to read it. Ask its owner for that."

# What h5py, NumPy, Arrow and the decompressors raise on a damaged file. minari checks its own with assertions.
_DAMAGE = (
    *(OSError, EOFError, KeyError, RuntimeError, ValueError, TypeError, AssertionError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)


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
