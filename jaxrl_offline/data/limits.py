"""The sizes past which a log is refused."""

import math
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from jaxrl_offline.errors import InputError

MAX_DISCRETE_ACTIONS = 1000
MAX_CATEGORIES = 1000
MAX_COLUMNS = 10_000
"""This limits a table's columns, and also the features that they become."""
MAX_NAME_LENGTH = 500
"""This limits the name of a column that comes out of lists and records, which holds every key on the way."""
MAX_LINE_BYTES = 1 << 22
MAX_EMPTY_ROWS = 1 << 20
"""This is the number of rows in a whole spreadsheet."""
MAX_EXPANSION = 100
SMALL_BYTES = 300_000_000
"""Data of more than this may be at most `MAX_EXPANSION` times as large as its file."""

MEMORY_VARIABLE = "JAXRL_OFFLINE_MEMORY_GB"
OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")

# Checking and converting hold up to this many copies of the data at once.
_WORKING_COPIES = 4


def usable_memory() -> int:
    """Return the bytes that this process may use: the machine's, unless its job or container is given fewer."""
    if not (override := os.environ.get(MEMORY_VARIABLE)):
        return min([psutil.virtual_memory().total, *_cgroup_limits()])
    with suppress(ValueError):
        if 0 < float(override) < math.inf:
            return math.ceil(float(override) * 1e9)
    raise InputError(f'{MEMORY_VARIABLE} is "{override}". Give a number of gigabytes, such as 64, or unset it.')


def memory_limit() -> int:
    """Return the most bytes that one set of arrays may take."""
    return usable_memory() // _WORKING_COPIES


def check_fits_memory(size: int, what: str = "its arrays take", remedy: str = "Use fewer episodes") -> None:
    """Refuse arrays of `size` bytes if they exceed the memory limit. `what` and `remedy` word the message."""
    if size > (limit := memory_limit()):
        raise InputError(
            f"{what} {size_text(size)}; the limit is a quarter of this machine's memory, or of its job's or "
            f"container's: {size_text(limit)}. {remedy} or more memory. If this process may really use more than "
            f"{size_text(usable_memory())}, set {MEMORY_VARIABLE}."
        )


def check_expansion(size: int, stored: int, name: object = None) -> None:
    """Refuse a small file that would fill the memory. `stored` is the bytes that it takes on disk."""
    if size > max(SMALL_BYTES, MAX_EXPANSION * stored):
        raise InputError(
            f"{'' if name is None else f'{name}: '}it unpacks to at least {size_text(size)}, more than "
            f"{MAX_EXPANSION} times what it takes on disk. If it is a real log, store it without compression, as "
            "plain CSV, NPZ or HDF5."
        )


def size_text(size: float) -> str:
    """Return a number of bytes as MB or GB, for a message."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.3g} MB"


def _cgroup_limits() -> list[int]:
    """Read the memory limits that Slurm, Docker and Kubernetes set, in cgroups of either version.

    The limit of every enclosing group binds too: Slurm sets it on the job, of which a process's group is a part.
    """
    files = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        if not controllers:
            files += [CGROUP_ROOT / each / "memory.max" for each in (group, *group.parents)]
        elif "memory" in controllers.split(","):
            files += [CGROUP_ROOT / "memory" / each / "memory.limit_in_bytes" for each in (group, *group.parents)]
    limits = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return [int(limit) for limit in limits if limit != "max"]
