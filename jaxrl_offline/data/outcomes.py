"""Columns of rewards or costs that hold an episode's final outcome, which must count only once."""

from collections.abc import Callable

import numpy as np

from jaxrl_offline.errors import InputError

# A few short episodes can each keep one value by luck. Below this chance, luck is no explanation.
MAX_CHANCE = 1e-3


def values_by_step(
    values: np.ndarray,
    ends: np.ndarray,
    kind: str | None,
    option: str,
    error: Callable[[int, str], InputError],
    episode: Callable[[int], str] = lambda row: "its episode",
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return what each step earned, and a note if the column was read as final outcomes.

    Args:
        values: The column, episode after episode, with NaN for an empty cell.
        ends: Whether each row is its episode's last.
        kind: "steps", "final", or None if the user did not say.
        option: "rewards" or "costs".
        error: Makes the error for a row, from the words that follow the cell's value.
        episode: Names a row's episode.
    """
    empty = np.isnan(values)
    only_at_ends = empty.any() and (empty == ~ends).all()
    if kind == "final" or (kind is None and only_at_ends):
        if (rows := np.flatnonzero(empty & ends)).size:
            raise error(rows[0], ", on an episode's last row, which must hold its outcome. Fill it in.")
        outcomes = values[ends][np.cumsum(ends) - ends]
        if (rows := np.flatnonzero(~empty & (values != 0) & (values != outcomes))).size:
            raise error(
                rows[0],
                f", but {outcomes[rows[0]]:g} on the episode's last row, so the column is no final outcome. If each "
                f"row has its own, pass --{option} steps.",
            )
        return np.where(ends, values, 0), (f"The {option} are final outcomes: each counts once, on the last step.",)
    if empty.any():
        advice = f" If the column holds each episode's outcome, pass --{option} final." * (not empty[ends].any())
        row = int(empty.argmax())
        raise error(row, f". Fill it in or remove {episode(row)}.{advice}")
    if kind is None and (chance := chance_of_repeats(values, ends)) is not None and chance < MAX_CHANCE:
        raise error(int(((values != 0) & ~ends).argmax()), f". {repeats_text(values, ends, option)}")
    return values, ()


def chance_of_repeats(values: np.ndarray, ends: np.ndarray) -> float | None:
    """Return the chance that independent draws would keep one value throughout each episode, as these do.

    The result is None unless the values look like a repeated outcome, and counting it once would change a return.
    """
    if ((values[:-1] != values[1:]) & ~ends[:-1]).any() or not values[~ends].any():
        return None
    outcomes, lengths = values[ends], np.diff(np.flatnonzero(ends), prepend=-1)
    distinct, positions = np.unique_inverse(outcomes)
    # Goal tasks charge 1 for each step away from the goal, so an episode that never gets there runs to the limit.
    misses_goal = distinct.tolist() == [-1, 0] and (lengths[:-1][outcomes[:-1] == -1] == lengths.max()).all()
    if len(distinct) == 1 or misses_goal:
        return None
    shares = np.bincount(positions, lengths) / len(values)
    return float(np.exp(max((lengths - 1) @ np.log(shares[positions]), -100)))


def repeats_text(values: np.ndarray, ends: np.ndarray, option: str) -> str:
    """Return the sentences that ask how a column which never changes within an episode is meant."""
    summed, once = (part.sum(dtype=np.float64) / ends.sum() for part in (values, values[ends]))
    return (
        f"The {option} never change within an episode, so they may be a final outcome that is repeated on every row. "
        f"Pass --{option} final to count it once (a mean of {once:.4g} an episode), or --{option} steps to add up "
        f"the rows ({summed:.4g})."
    )
