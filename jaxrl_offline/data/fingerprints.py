"""A sample of a log's episodes, by which to know them again in a log that is not the very same."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Self

import numpy as np
from scipy.special import chdtr

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import (
    time_steps,
)
from jaxrl_offline.data.hashing import hash_arrays, row_hashes
from jaxrl_offline.data.stray_rows import MAX_CHANCE, chance_of_so_few
from jaxrl_offline.errors import InputError

UNIQUE_SAMPLE = 4096
COMMON_SAMPLE = 512
STRETCH_SAMPLE = 1024
STRETCH_DOUBLINGS = 6
"""A stretch has 64 episodes."""
MIN_COMMON = 3
FALSE_ALARMS = 1e-4
NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Sketch:
    """Hashes of some of a log's episodes, and how often such episodes recur by chance."""

    episodes: int
    unique: str = field(repr=False)
    """The smallest hashes of episodes that occur once, as hexadecimal 64-bit numbers."""
    recurrence: float
    """The chance that one such episode is repeated by a given fresh one (Good and Turing's estimate)."""
    common: str = field(repr=False)
    """Hashes of episodes that occur several times, and then their counts."""
    without_rewards: "Sketch | None" = field(default=None, compare=False)
    """The same of observations and actions alone, which stay as they are when the rewards are read another way."""
    stretches: str = field(default="", repr=False, compare=False)
    """The smallest hashes of stretches of consecutive episodes. These are unique even where single episodes are not."""

    @classmethod
    def of(cls, buffer: ReplayBuffer) -> Self:
        whole, decisions = episode_hashes(buffer), episode_hashes(buffer, with_rewards=False)
        return replace(
            cls._of_hashes(whole),
            without_rewards=replace(cls._of_hashes(decisions), common=""),
            stretches=_written(_stretch_hashes(whole)[:STRETCH_SAMPLE]),
        )

    def shares_episodes_with(self, buffer: ReplayBuffer) -> bool:
        """Return whether the log repeats more of the sketched episodes than an independent one would."""
        in_order = episode_hashes(buffer)
        whole = np.sort(in_order)
        if self._too_many_recur(whole, buffer) or self._counts_agree_too_well(whole) or self._stretch_recurs(in_order):
            return True
        if (other := self.without_rewards) is None:
            return False
        decisions = np.sort(episode_hashes(buffer, with_rewards=False))
        # A new experiment on a fixed list of contexts repeats many single decisions, though not nearly all.
        may_be_shared = buffer.steps > buffer.episodes or other._nearly_all_recur(decisions)
        return may_be_shared and other._too_many_recur(decisions, buffer)

    @classmethod
    def _of_hashes(cls, episodes: np.ndarray) -> Self:
        hashes, counts = np.unique(episodes, return_counts=True)
        once, often = hashes[counts == 1], np.flatnonzero(counts >= MIN_COMMON)[:COMMON_SAMPLE]
        recurrence = 2 * int((counts == 2).sum()) / max(len(once), 1) / len(episodes)
        common = np.concatenate([hashes[often], counts[often].astype(np.uint64)])
        return cls(len(episodes), _written(once[:UNIQUE_SAMPLE]), recurrence, _written(common))

    def _too_many_recur(self, hashes: np.ndarray, buffer: ReplayBuffer) -> bool:
        sample = _read(self.unique)
        if not (found := np.isin(sample, hashes).sum()):
            return False
        pairs = len(sample) * len(hashes)
        none_repeats = not self.recurrence and not self.common and np.diff(hashes).all()
        if none_repeats and pairs * _chance_of_equal_observations(buffer) < FALSE_ALARMS:
            return True
        # The recurrence rests on few repeats, so one more is allowed for among the pairs within the two logs.
        rate = self.recurrence + 2 / (self.episodes**2 + len(hashes) ** 2)
        by_chance = len(sample) * -np.expm1(-rate * len(hashes))
        if len(hashes) > 2 * self.episodes:  # The larger log shows better which episodes are common.
            distinct, counts = np.unique(hashes, return_counts=True)
            sampled = self.episodes * float(sample.max()) / 2**64
            among_rare = sampled * 2 * (counts == 2).sum() / len(hashes)
            by_chance = max(by_chance, np.isin(sample, distinct[counts > 1]).sum() + among_rare)
        return bool(found > 1.25 * by_chance + 4 * np.sqrt(by_chance) + 3)

    def _nearly_all_recur(self, hashes: np.ndarray) -> bool:
        """Return whether one log is nearly all within the other, as far as the sample's range of hashes shows."""
        sample = _read(self.unique)
        theirs = np.unique(hashes[hashes <= sample.max(initial=0)])
        return bool(np.isin(sample, theirs).sum() >= NEARLY_ALL * min(len(sample), len(theirs)))

    def _stretch_recurs(self, episodes: np.ndarray) -> bool:
        """Return whether a tenth or more of the smaller log is in the other, in the same order."""
        sample, theirs = _read(self.stretches), _stretch_hashes(episodes)
        theirs = theirs[theirs <= sample.max(initial=0)]
        return bool(np.isin(sample, theirs).sum() >= max(min(len(sample), len(theirs)) / 10, 3))

    def _counts_agree_too_well(self, hashes: np.ndarray) -> bool:
        """Short episodes of few symbols recur anyway, but only shared ones take the noise out of their counts."""
        sample, ours = _read(self.common).reshape(2, -1)
        expected = ours / self.episodes * len(hashes) >= 1  # Below that, the statistic is not chi-squared.
        sample, ours = sample[expected], ours[expected]
        theirs = np.searchsorted(hashes, sample, side="right") - np.searchsorted(hashes, sample)
        pooled = (ours + theirs) / (self.episodes + len(hashes))
        squares = (ours / self.episodes - theirs / len(hashes)) ** 2 / (pooled * (1 / self.episodes + 1 / len(hashes)))
        return bool(len(sample) > 10 and chdtr(len(sample) - 1, squares.sum()) < FALSE_ALARMS)


def _chance_of_equal_observations(buffer: ReplayBuffer) -> float:
    """Estimate the chance that two observations are equal. Where none are, take their columns to be independent."""
    rows = buffer.observations[:: -(-buffer.steps // UNIQUE_SAMPLE)]
    pairs = len(rows) * (len(rows) - 1)

    def equal_pairs(values: np.ndarray) -> int:
        counts = np.unique(values, return_counts=True)[1]
        return int(counts @ (counts - 1))

    by_column = math.prod((equal_pairs(column) + 2) / (pairs + 2) for column in rows.T)
    return max(by_column, equal_pairs(row_hashes([rows])) / max(pairs, 1))


def _stretch_hashes(episodes: np.ndarray) -> np.ndarray:
    """Return the sorted hashes of all stretches of episodes, or none if the log is so regular that they too recur."""
    if len(episodes) < 2**STRETCH_DOUBLINGS:
        return episodes[:0]
    for length in 2 ** np.arange(STRETCH_DOUBLINGS):
        pieces = episodes.view(np.uint16).reshape(-1, 4)  # Small enough for float32, in which rows are hashed.
        episodes = row_hashes([pieces[:-length], pieces[length:]])
    distinct = np.unique(episodes)
    return distinct if len(distinct) >= 0.99 * len(episodes) else distinct[:0]


def _written(numbers: np.ndarray) -> str:
    return numbers.astype(">u8").tobytes().hex()


def _read(text: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(text), ">u8").astype(np.uint64)


def episode_hashes(buffer: ReplayBuffer, with_rewards: bool = True) -> np.ndarray:
    """Return a hash of each episode's observations and actions, in their order, and by default of its rewards."""
    columns = [time_steps(buffer), buffer.observations, buffer.actions]
    return np.add.reduceat(row_hashes([*columns, buffer.rewards] if with_rewards else columns), buffer.first_rows)


ADVICE = (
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
    hashes = episode_hashes(whole) if whole.offline is None else episode_hashes(whole) + whole.offline
    bounds = np.cumsum([0, *(log.episodes for log in logs)])
    names = [log.path or f"log {at + 1}" for at, log in enumerate(logs)]
    ids = ids or [np.arange(log.episodes) for log in logs]
    by_id = [_by_id(own, part) for own, part in zip(ids, np.split(hashes, bounds[1:-1]), strict=True)]
    for first, second in combinations(range(len(logs)), 2):
        if count := _equal_under_one_id(*by_id[first], *by_id[second], named):
            raise InputError(f"{names[first]} and {names[second]} share at least {count:,} episode(s). {ADVICE}")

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
                f"{' + '.join(names[start:middle])}, more than chance explains. {ADVICE}"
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


_FINGERPRINTED = ("observations", "actions", "rewards", "next_observations", "terminated", "has_target")


def fingerprint(buffer: ReplayBuffer) -> str:
    """A hash of the transitions, episode boundaries and any regimes, whatever file they came from."""
    arrays = [*(getattr(buffer, name) for name in _FINGERPRINTED), buffer.episode_bounds]
    if buffer.offline is not None:
        arrays += [buffer.offline, buffer.final_observed, buffer.first_rewards]
    return hash_arrays(array for array in arrays if array is not None)
