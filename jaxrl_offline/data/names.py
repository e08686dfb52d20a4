"""Column names and labels as people write them: comparing, matching and sorting."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np


def tidy(text: str) -> str:
    """Without the differences that nobody can see: outer spaces, and how accents are stored."""
    return unicodedata.normalize("NFC", text).strip()


def folded(name: str) -> str:
    """The form in which names are compared: any letter case, and spaces as underscores."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def loosely(label: str) -> str:
    """What remains of a label without the slips of typing it."""
    return folded(label).rstrip(".")


def matches(pattern: str, name: str) -> bool:
    """Only * is special, since names such as "dose [mg]" are common."""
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
    """Sorts obs_2 before obs_10."""
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(re.split(r"(\d+)", folded(name)))]


def numbered(prefix: str, count: int) -> list[str]:
    """Names for the columns of an array that has none."""
    return [prefix] if count == 1 else [f"{prefix}_{index}" for index in range(count)]


def are_numbered(names: Sequence[str]) -> bool:
    """Whether names differ only in a final number, so that they show their own order."""
    return len({re.sub(r"\d+$", "", folded(name)) for name in names}) == 1


def plain_number(value: float | np.floating) -> int | float:
    """The shortest number that is stored as the same float32: 0.1, and 250 without a point."""
    number = float(str(np.float32(value)))
    return int(number) if number.is_integer() else number


def listed(names: Sequence[object], limit: int = 12) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(quoted, names[:limit])) + more


def quoted(value: object) -> str:
    """A user's text for a message: short, and with no character that a terminal would act on."""
    if not isinstance(value, str):
        return str(value)
    text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in value[:60])
    return f'"{text}{"..." if len(value) > 60 else ""}"'
