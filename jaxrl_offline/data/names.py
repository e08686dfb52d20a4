"""Comparing, matching, sorting and quoting column names and labels, as people write them."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np


def tidy(text: str) -> str:
    """Return the text without differences that nobody can see: outer spaces, and how accents are stored."""
    return unicodedata.normalize("NFC", text).strip()


def folded(name: str) -> str:
    """Return the form in which names are compared, which ignores letter case and takes spaces for underscores."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def loosely(label: str) -> str:
    """Return the form in which labels are compared for typing slips, which also ignores a final full stop."""
    return folded(label).rstrip(".")


def matches(pattern: str, name: str) -> bool:
    """Return whether the name fits the pattern. Only * is special, since names such as "dose [mg]" are common."""
    first, *others = folded(pattern).split("*")
    text = folded(name)
    if not others or not text:
        return bool(text) and text == first
    if not text.startswith(first):
        return False
    text = text.removeprefix(first)
    for part in others[:-1]:
        if part not in text:
            return False
        text = text[text.index(part) + len(part) :]
    return text.endswith(others[-1])


def natural_key(name: str) -> list[tuple[int, str]]:
    """Return a key that sorts obs_2 before obs_10."""
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(re.split(r"(\d+)", folded(name)))]


def numbered(prefix: str, count: int) -> list[str]:
    """Return names for the columns of an array, such as obs_0 and obs_1, or the bare prefix for a single column."""
    return [prefix] if count == 1 else [f"{prefix}_{index}" for index in range(count)]


def are_numbered(names: Sequence[str]) -> bool:
    """Return whether the names differ only in a final number, so that they show their own order."""
    return len({re.sub(r"\d+$", "", folded(name)) for name in names}) == 1


def plain_number(value: float | np.floating) -> int | float:
    """Return the shortest number that is stored as the same float32, such as 0.1, or 250 without a point."""
    number = float(str(np.float32(value)))
    return int(number) if number.is_integer() else number


def listed(names: Sequence[object], limit: int = 12) -> str:
    """Return the first `limit` names for a message, quoted, with a count of the others."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(quoted, names[:limit])) + more


def quoted(value: object) -> str:
    """Return a user's text for a message: short, in quotes, and with no character that a terminal would act on."""
    if not isinstance(value, str):
        return str(value)
    text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in value[:60])
    return f'"{text}{"..." if len(value) > 60 else ""}"'
