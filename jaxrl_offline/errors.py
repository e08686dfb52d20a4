"""The one exception that users are meant to read."""

import difflib
from collections.abc import Collection, Iterable


class InputError(ValueError):
    """Bad data, settings or usage. The message names the place, the cause and the way out."""


class OutOfMemory(InputError):
    """A job needs more memory than there is."""


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence offering the nearest known name, or all of them when none is near."""
    names = sorted(known)
    nearest = [full for full in names if full.endswith(f".{name}")] or difflib.get_close_matches(
        name.lower(), names, n=1
    )
    if nearest:
        return f'Did you mean "{prefix}{nearest[0]}"?'
    return f"Choose from: {', '.join(prefix + each for each in names)}."


def check_known(settings: Iterable[str], known: Collection[str], prefix: str = "") -> None:
    for name in settings:
        if name not in known:
            raise InputError(f'Unknown setting "{prefix}{name}". {suggest(name, known, prefix)}')
