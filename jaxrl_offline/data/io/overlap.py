"""Refuse to join logs that hold the same episodes, which would then count twice."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.fingerprints import NEARLY_ALL, Sketch, episode_hashes
from jaxrl_offline.data.hashing import row_hashes
from jaxrl_offline.data.io.stray_rows import MAX_CHANCE, chance_of_so_few
from jaxrl_offline.errors import InputError

_ADVICE = (
    "They would count twice, so intervals would be too narrow and held-out episodes not new. Give each episode once; "
    "logs that were collected with one seed need different ones. If they are separate episodes, pass --all-rows."
)


def check_no_overlap(
    whole: ReplayBuffer, logs: Sequence[ReplayBuffer], ids: Sequence[np.ndarray] | None = None, named: bool = False
) -> None:
    """Raise if the logs share more episodes than independent ones would.

    Args:
        whole: The logs, joined, so that their labels have the same codes.
        logs: Its parts.
        ids: For each log, a number for each episode's id. By default, that is the episode's position.
        named: Whether the ids are names, which two logs do not share merely because both count from the start.
    """
    whole = whole.narrow
    hashes = episode_hashes(whole) if whole.offline is None else episode_hashes(whole) + whole.offline
    bounds = np.cumsum([0, *(log.episodes for log in logs)])
    names = [log.path or f"log {at + 1}" for at, log in enumerate(logs)]
    ids = ids or [np.arange(log.episodes) for log in logs]
    by_id = [_by_id(own, part) for own, part in zip(ids, np.split(hashes, bounds[1:-1]), strict=True)]
    for first, second in combinations(range(len(logs)), 2):
        if count := _equal_under_one_id(*by_id[first], *by_id[second], named):
            raise InputError(f"{names[first]} and {names[second]} share at least {count:,} episode(s). {_ADVICE}")

    def compare_halves(start: int, stop: int) -> None:
        if stop - start < 2:
            return
        middle = (start + stop) // 2
        compare_halves(start, middle)
        compare_halves(middle, stop)
        left, right = slice(bounds[start], bounds[middle]), slice(bounds[middle], bounds[stop])
        count = np.isin(hashes[right], hashes[left]).sum()
        if count and _recur_beyond_chance(_part(whole, left), _part(whole, right)):
            raise InputError(
                f"{count:,} episode(s) of {' + '.join(names[middle:stop])} are also in "
                f"{' + '.join(names[start:middle])}, more than chance explains. {_ADVICE}"
            )

    compare_halves(0, len(logs))


def _by_id(ids: np.ndarray, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct ids, and a hash of all that each one holds."""
    order = np.argsort(ids)
    distinct, firsts = np.unique(ids[order], return_index=True)
    return distinct, np.add.reduceat(hashes[order], firsts)


def _equal_under_one_id(
    ids: np.ndarray, hashes: np.ndarray, other_ids: np.ndarray, other_hashes: np.ndarray, named: bool
) -> int:
    """Return how many ids have the same rows in both logs, or 0 unless nearly all do and chance is no explanation."""
    _, here, there = np.intersect1d(ids, other_ids, assume_unique=True, return_indices=True)
    ours, theirs = hashes[here], other_hashes[there]
    if not (equal := ours == theirs).any():
        return 0
    # Neighbouring ids show how often episodes are equal by chance, even in logs that are sorted.
    evident = (named and equal.all()) or chance_of_so_few(~equal, ours != np.roll(theirs, 1)) < MAX_CHANCE
    return int(equal.sum()) if evident else 0


def _recur_beyond_chance(first: ReplayBuffer, second: ReplayBuffer) -> bool:
    """Return whether two logs have more episodes in common than independent ones would."""
    # A new experiment on a fixed list of contexts repeats many episodes, though not nearly all.
    ours, theirs = (row_hashes([log.observations[log.first_rows]]) for log in (first, second))
    shared, here, there = np.intersect1d(ours, theirs, return_indices=True)
    if len(shared) > NEARLY_ALL * min(first.episodes, second.episodes):
        equal = episode_hashes(first)[here] == episode_hashes(second)[there]
        if equal.mean() < NEARLY_ALL:
            return False
    # Both ways, because what is rare under one logging policy may be common under the other.
    return all(
        replace(Sketch.of(one), without_rewards=None).shares_episodes_with(other)
        for one, other in ((first, second), (second, first))
    )


def _part(whole: ReplayBuffer, episodes: slice) -> ReplayBuffer:
    """Return a view of these episodes, with only what their hashes need."""
    bounds = whole.episode_bounds[episodes.start : episodes.stop + 1]
    rows = {name: getattr(whole, name)[bounds[0] : bounds[-1]] for name in ("observations", "actions", "rewards")}
    return whole.replace(**rows, episode_bounds=bounds - bounds[0], offline=None)
