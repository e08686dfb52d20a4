"""The bytes of a table file, decompressed if its name says so."""

import io
import lzma
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from jaxrl_offline.data.io.formats import check_zip_method, compression_of, read_lazily, reading_bytes
from jaxrl_offline.data.io.tables.table import check_size
from jaxrl_offline.data.limits import MAX_EXPANSION, MAX_LINE_BYTES, check_expansion
from jaxrl_offline.errors import InputError

ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
Opener = Callable[[], pa.NativeFile]


def opener_of(path: Path, is_text: bool) -> Opener:
    """Return a function that opens the file from its start, as one of Arrow's streams, which its threads can read."""

    def stored() -> pa.NativeFile:
        with reading_bytes(path):
            return pa.input_stream(path, compression=None)

    if (compression := compression_of(path)) is None:
        return stored
    whole, dense, position = pa.BufferOutputStream(), 0, 0
    with stored() as file, _decompressing(path, file, compression) as stream:
        blocks = blocks_of(path, stream)
        for block in with_short_lines(path, blocks) if is_text else blocks:
            whole.write(block)
            check_size(str(path), whole.tell())
            # Block by block, so that an ordinary start does not hide what follows it.
            dense += len(block) * (len(block) > MAX_EXPANSION * (file.tell() - position))
            position = file.tell()
            check_expansion(dense, stored=0, name=path)
    content = whole.getvalue()
    return lambda: pa.BufferReader(content)


def blocks_of(name: object, stream: Any) -> Iterator[bytes]:
    """Yield a stream's bytes in blocks as large as the longest line that is allowed."""
    return read_lazily(iter(partial(stream.read, MAX_LINE_BYTES), b""), name)


def with_short_lines(name: object, blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Pass on blocks of text, and refuse a line as soon as it is too long."""
    unfinished = 0
    for block in blocks:
        first = min((at for at in map(block.find, b"\n\r") if at >= 0), default=len(block))
        if unfinished + first > MAX_LINE_BYTES:
            raise _too_long(name)
        last = max(map(block.rfind, b"\n\r"))
        unfinished = len(block) - last - 1 if last >= 0 else unfinished + len(block)
        yield block


def lines_of(name: object, opener: Opener) -> Iterator[str]:
    """Yield a file's lines, refusing one that is too long or not UTF-8."""
    with io.TextIOWrapper(opener(), encoding="utf-8-sig", newline="") as text:
        try:
            while line := text.readline(MAX_LINE_BYTES + 1):
                if len(line) > MAX_LINE_BYTES:
                    raise _too_long(name)
                yield line
        except UnicodeDecodeError:
            raise not_utf8(name) from None


def not_utf8(name: object) -> InputError:
    """Return the refusal for a file in another text encoding."""
    return InputError(f'{name}: its text encoding is not UTF-8. Save it as UTF-8; in Excel, as "CSV UTF-8".')


def _too_long(name: object) -> InputError:
    return InputError(f"{name}: a line is longer than {MAX_LINE_BYTES >> 20} MB. Give each row a line of its own.")


def _decompressing(path: Path, file: Any, compression: str) -> Any:
    if compression == ".xz":
        return lzma.open(file)
    if compression != ".zip":
        return pa.CompressedInputStream(file, ARROW_CODECS[compression])
    with reading_bytes(path):
        archive = zipfile.ZipFile(file)
    members = [each for each in archive.infolist() if not each.is_dir() and not each.filename.startswith("__MACOSX")]
    if len(members) != 1:
        raise InputError(f"{path}: the archive must hold one file. Unpack it.")
    check_zip_method(members[0], path)
    with reading_bytes(path):
        return archive.open(members[0])
