"""This module defines the exceptions that users are meant to read, and turns a full disk or memory into them."""

import difflib
import errno
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InputError(ValueError):
    """This is raised for bad data, settings or usage. The message names the place, the cause and the way out."""


class OutOfMemory(InputError):
    """This is raised when a job needs more memory than there is."""


def cannot_write(place: object, error: OSError) -> InputError:
    """Return the refusal for a failed write. Arrow and HDF5 fill `strerror` with details of their own."""
    cause = os.strerror(error.errno) if error.errno else error
    way_out = "Free some space and repeat the command" if error.errno in _NO_ROOM else "Choose another --out"
    return InputError(f"{place} cannot be written: {cause}. {way_out}.")


@contextmanager
def refusing_a_full_disk(place: object) -> Iterator[None]:
    """Turn a lack of room, on the disk or in a quota, into a refusal that names `place`."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise cannot_write(place, error) from None


@contextmanager
def refusing_a_full_memory(way_out: str) -> Iterator[None]:
    """Turn an allocation that failed, on the host or on a device, into a refusal that ends in `way_out`."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        # XLA has no type for it, and reports one that happens in a running program as INTERNAL.
        by_xla = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory allocating" in str(error)
        if isinstance(error, InputError) or not (by_xla or isinstance(error, MemoryError)):
            raise
        cause = shortened(str(error).partition("\n")[0]).rstrip(".")
        raise OutOfMemory(f"There is not enough memory{f' ({cause})' if cause else ''}. {way_out}") from None


@contextmanager
def refusing_for(place: object) -> Iterator[None]:
    """Begin any refusal with the place that it concerns."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from None


def shortened(text: str) -> str:
    """Return as much of a user's text as a message can quote."""
    return text if len(text) <= 200 else f"{text[:200]}..."


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """Return a sentence that offers the nearest known name, or all of them when none is near."""
    names = sorted(known)
    nearest = [full for full in names if full.endswith(f".{name}")] or difflib.get_close_matches(
        name.lower(), names, n=1
    )
    if nearest:
        return f'Did you mean "{prefix}{nearest[0]}"?'
    return f"Choose from: {', '.join(prefix + each for each in names)}."


def check_known(settings: Iterable[str], known: Collection[str], prefix: str = "") -> None:
    """Refuse the first setting whose name is not known, and suggest the nearest one."""
    for name in settings:
        if name not in known:
            raise InputError(f'Unknown setting "{prefix}{name}". {suggest(name, known, prefix)}')
