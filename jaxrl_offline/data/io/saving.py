"""Where results may be written, and writing them so that they appear whole or not at all."""

import os
import re
import shutil
import socket
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from filelock import FileLock

from jaxrl_offline.errors import InputError, cannot_write

# A Path keeps only one of a URL's two slashes. A single letter is a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):[/\\]")
_DRAFTS = ".draft-jaxrl-offline-"
_ABANDONED_SECONDS = 24 * 3600
_BLOCK_BYTES = 2**20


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
    """Yield a draft's path, and move the draft to `path` if nothing goes wrong.

    Only its owner can reach the draft. It takes the permissions of a file that it replaces.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _draft_folder(path.parent) as folder:
            yield (draft := folder / path.name)
            if draft.is_file():
                with draft.open("r+b") as file:  # NFS reports a full disk only now.
                    os.fsync(file.fileno())
                inherit_permissions(draft, path)
            draft.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from None


def check_room(path: Path, size: int) -> None:
    """Refuse to write `path` unless `size` bytes fit beside it. Only trying shows a quota."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=path.parent) as file:
            file.writelines(bytes(min(_BLOCK_BYTES, size - done)) for done in range(0, size, _BLOCK_BYTES))
    except OSError as error:
        raise cannot_write(path, error) from None


def inherit_permissions(draft: Path, replaced: Path) -> None:
    """Give a draft the owner, group, mode and access list of the file that it will replace, if there is one."""
    if not replaced.is_file():
        return
    old, new = replaced.stat(), draft.stat()
    # Only root may give a file away, and only a member of a group may choose that group.
    if new.st_uid != old.st_uid:
        with suppress(OSError):
            os.chown(draft, old.st_uid, -1)
    if new.st_gid != old.st_gid:
        with suppress(OSError):
            os.chown(draft, -1, old.st_gid)
    with suppress(PermissionError):  # Some mounts fix every file's permissions themselves.
        shutil.copystat(replaced, draft)
        os.utime(draft)
        if draft.stat().st_gid != old.st_gid:  # The rights of one group must not pass to another.
            draft.chmod(stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG)


@contextmanager
def _draft_folder(parent: Path) -> Iterator[Path]:
    """Yield a private folder that is locked while in use, and first remove those that killed processes left."""
    for other in parent.glob(f"{_DRAFTS}*"):
        with suppress(OSError):  # It is locked, another user's, or already gone.
            _remove_if_abandoned(other)
    with TemporaryDirectory(dir=parent, prefix=_DRAFTS, ignore_cleanup_errors=True) as name:
        folder = Path(name)
        lock = _lock_of(folder)
        with suppress(OSError):  # Without flock, only its age will show that the folder is abandoned.
            lock.acquire(blocking=False)
            _locked_here(folder).touch()
        try:
            (folder / "draft").mkdir()
            yield folder / "draft"
        finally:
            lock.release()


def _remove_if_abandoned(folder: Path) -> None:
    if folder.is_symlink():
        return
    if _locked_here(folder).exists():
        with _lock_of(folder).acquire(blocking=False):
            pass
    # A lock may not show on another machine, so such a writer is known only by its changes.
    elif time.time() - max(each.lstat().st_mtime for each in (folder, *folder.rglob("*"))) < _ABANDONED_SECONDS:
        return
    shutil.rmtree(folder)


def _lock_of(folder: Path) -> FileLock:
    return FileLock(folder / "lock", fallback_to_soft=False)


def _locked_here(folder: Path) -> Path:
    """Return the file by which a writer on this machine says that it has taken the folder's lock."""
    return folder / f"locked-on-{socket.gethostname()}"
