"""The lock that keeps two processes from writing one run."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from jaxrl_offline.errors import InputError, cannot_write

logger = logging.getLogger(__name__)

LOCK_FILES = _LOCK, _LEASE = "run.lock", "run.lease"
LEASE_SECONDS = 30.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class FolderLock:
    """An `flock`, which ends with its process, or a lease on a file system that has none.

    Lustre mounted `noflock` has none, nor has NFS without its lock service. The holder of a lease keeps renewing it,
    so a killed job's lease runs out, where a plain marker file would block the requeued job for ever.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lease: SoftFileLease | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        """Make the folder and hold it, or refuse it if another process does."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            lock = self._flock() or self._take_lease()
        except Timeout:
            raise InputError(f"{self._folder} is being written by another process. Stop it or wait for it.") from None
        except OSError as error:
            raise cannot_write(self._folder, error) from None
        try:
            yield
        finally:
            lock.release()

    def check_still_held(self) -> None:
        """Stop a process whose lease ran out while it was suspended, as another may now be writing."""
        if self._lease and self._lease.compromise:
            raise InputError(
                f"This process has lost its lease on {self._folder}, which another may have taken over. If none has, "
                "repeat the command to resume."
            )

    def _flock(self) -> BaseFileLock | None:
        lock = FileLock(self._folder / _LOCK, fallback_to_soft=False)
        try:
            lock.acquire(blocking=False)
        except OSError as error:
            if error.errno in _NO_FLOCK:
                return None
            raise
        return lock

    def _take_lease(self) -> BaseFileLock:
        self._lease = SoftFileLease(self._folder / _LEASE, lease_duration=LEASE_SECONDS)
        if (self._folder / _LEASE).exists():
            logger.info("Waiting up to %d seconds for the lease on %s to run out.", LEASE_SECONDS, self._folder)
        self._lease.acquire(timeout=1.2 * LEASE_SECONDS)
        return self._lease
