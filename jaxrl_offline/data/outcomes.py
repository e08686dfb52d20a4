"""Columns of rewards or costs that hold an episode's final outcome, which must count only once."""

from collections.abc import Callable

import numpy as np

from jaxrl_offline.errors import InputError

# A few short episodes can each keep one value by luck. Below this chance, luck is no explanation.
MAX_CHANCE = 1e-3
MAX_CHANGING = 0.05
"""A repeated outcome may change within this share of the episodes, as by typing errors."""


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
    mostly_at_ends = 2 * (empty & ~ends).sum() > (~ends).sum() and not empty.all()
    if (kind == "final" or (kind is None and mostly_at_ends)) and (rows := np.flatnonzero(empty & ends)).size:
        raise error(
            int(rows[0]),
            f", on an episode's last row, which must hold its outcome. Fill it in or remove {episode(int(rows[0]))}. "
            f"{rows.size:,} episode(s) lack an outcome. If they are still open, remove all that began as late as "
            "they did, or short episodes will count for too much.",
        )
    if kind == "final" or (kind is None and only_at_ends):
        outcomes = values[ends][np.cumsum(ends) - ends]
        differs = ~empty & (values != outcomes)
        # Earlier rows may be 0, but where the other episodes repeat their outcome, a 0 contradicts it.
        repeated = not empty.any() and chance_of_repeats(values, ends) is not None
        if (rows := np.flatnonzero(differs & (repeated | (values != 0)))).size:
            row, last = int(rows[0]), int(rows[0] + ends[rows[0] :].argmax())
            cause = f", but {outcomes[row]:g} on the episode's last row"
            if last - row > 1 and (values[row:last] == values[row]).all():
                row, cause = last, f", but {values[row]:g} on the episode's rows before it"
            raise error(row, f"{cause}. Correct the wrong cell, or if each row has its own, pass --{option} steps.")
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
    changing, lengths = _changing(values, ends), np.diff(np.flatnonzero(ends), prepend=-1)
    odd, longer = int(changing.sum()), int((lengths > 1).sum())
    outcomes, lengths = values[ends][~changing], lengths[~changing]
    if odd > MAX_CHANGING * longer or not outcomes[lengths > 1].any():
        return None
    # Where rewards are rare, most episodes keep the usual value. Those that keep another must outnumber the changes.
    if 3 * odd > longer - odd - np.unique_counts(outcomes[lengths > 1]).counts.max():
        return None
    distinct, positions = np.unique_inverse(outcomes)
    # Goal tasks charge 1 for each step away from the goal, so an episode that never gets there runs to the limit.
    misses_goal = distinct.tolist() == [-1, 0] and (lengths[:-1][outcomes[:-1] == -1] == lengths.max()).all()
    if len(distinct) == 1 or misses_goal:
        return None
    shares = np.bincount(positions, lengths) / lengths.sum()
    # Any of the episodes could have been the ones that change.
    return float(np.exp(np.clip((lengths - 1) @ np.log(shares[positions]) + odd * np.log(longer), -100, 0)))


def repeats_text(values: np.ndarray, ends: np.ndarray, option: str) -> str:
    """Return the sentences that ask how a column which hardly changes within an episode is meant."""
    summed, once = (part.sum(dtype=np.float64) / ends.sum() for part in (values, values[ends]))
    odd = _changing(values, ends).sum()
    how_often = f"change within only {odd:,} of {ends.sum():,} episodes" if odd else "never change within an episode"
    return (
        f"The {option} {how_often}, so they may be a final outcome that is repeated on every row. "
        f"Pass --{option} final to count it once (a mean of {once:.4g} an episode), or --{option} steps to add up "
        f"the rows ({summed:.4g})."
    )


def _changing(values: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return, for each episode, whether its rows hold different values."""
    changes = np.append((values[:-1] != values[1:]) & ~ends[:-1], False)
    return np.logical_or.reduceat(changes, np.flatnonzero(np.append(True, ends[:-1])))
