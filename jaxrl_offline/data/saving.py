"""Where results may be written, and writing them so that they appear whole or not at all."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from jaxrl_offline.errors import InputError

# A Path keeps only one of a URL's two slashes. A single letter is a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):[/\\]")


def output_path(out: str | os.PathLike[str]) -> Path:
    """Return `out` as a path. A URL is refused, as it would become a local folder that is lost with the machine."""
    if url := _URL.match(os.fspath(out)):
        raise InputError(
            f"--out is a {url[1]}:// URL, and only a file system can be written. Give a path on a disk that outlives "
            "this machine, such as an NFS mount, or write locally and copy the result."
        )
    return Path(out).expanduser()


@contextmanager
def appearing_whole(path: Path) -> Iterator[Path]:
    """Yield a draft's path, and move the draft to `path` if nothing goes wrong."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent, prefix=".draft-") as folder:
            yield Path(folder, path.name)
            Path(folder, path.name).replace(path)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}. Choose another --out.") from None
