"""Know a log again: the very same one by its fingerprint, and one that shares episodes with it by a sketch."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import numpy as np
from scipy.special import chdtr

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import time_steps
from jaxrl_offline.data.hashing import hash_arrays, row_hashes

UNIQUE_SAMPLE = 4096
COMMON_SAMPLE = 512
STRETCH_SAMPLE = 1024
STRETCH_DOUBLINGS = 6
"""A stretch has 64 episodes."""
MIN_COMMON = 3
FALSE_ALARMS = 1e-4
"""Each test for shared episodes may fire on independent logs with about this probability."""
NEARLY_ALL = 0.9


# Stored runs hold the fingerprint, so changing this list would stop them from resuming.
_FINGERPRINTED = ("observations", "actions", "rewards", "next_observations", "terminated", "has_target")


def fingerprint(buffer: ReplayBuffer) -> str:
    """Return a hash of the transitions, episode boundaries and any regimes, whatever file they came from."""
    arrays = [*(getattr(buffer.narrow, name) for name in _FINGERPRINTED), buffer.episode_bounds]
    if buffer.frames is not None:
        arrays += jax.tree.leaves(buffer.observations)
    if buffer.offline is not None:
        arrays += [buffer.offline, buffer.final_observed, buffer.first_rewards]
    return hash_arrays(array for array in arrays if array is not None)


def episode_hashes(buffer: ReplayBuffer, with_rewards: bool = True) -> np.ndarray:
    """Return a hash of each episode's observations and actions, in their order, and by default of its rewards."""
    columns = [time_steps(buffer), buffer.narrow.observations, buffer.actions]
    return np.add.reduceat(row_hashes([*columns, buffer.rewards] if with_rewards else columns), buffer.first_rows)


@dataclass(frozen=True)
class Sketch:
    """A sketch holds the hashes of a sample of a log's episodes, and how often such episodes recur by chance.

    A run stores one, so that an evaluation can tell whether its data are really held out.
    """

    episodes: int
    unique: str = field(repr=False)
    """These are the smallest hashes of episodes that occur once, as hexadecimal 64-bit numbers."""
    recurrence: float
    """This is Good and Turing's estimate of the chance that a given fresh episode repeats one of them."""
    common: str = field(repr=False)
    """These are hashes of episodes that occur several times, followed by their counts."""
    without_rewards: "Sketch | None" = field(default=None, compare=False)
    """This sketches observations and actions alone, which stay the same when the rewards are read another way."""
    stretches: str = field(default="", repr=False, compare=False)
    """These are the smallest hashes of stretches of consecutive episodes, which are unique even if episodes recur."""

    @classmethod
    def of(cls, buffer: ReplayBuffer) -> Self:
        """Sketch a log's episodes."""
        whole, decisions = episode_hashes(buffer), episode_hashes(buffer, with_rewards=False)
        return replace(
            cls._of_hashes(whole),
            without_rewards=replace(cls._of_hashes(decisions), common=""),
            stretches=_to_hex(_stretch_hashes(whole)[:STRETCH_SAMPLE]),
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
        return cls(len(episodes), _to_hex(once[:UNIQUE_SAMPLE]), recurrence, _to_hex(common))

    def _too_many_recur(self, hashes: np.ndarray, buffer: ReplayBuffer) -> bool:
        """Return whether the sorted `hashes` hold more of the sampled unique episodes than chance explains."""
        sample = _from_hex(self.unique)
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
        sample = _from_hex(self.unique)
        theirs = np.unique(hashes[hashes <= sample.max(initial=0)])
        return bool(np.isin(sample, theirs).sum() >= NEARLY_ALL * min(len(sample), len(theirs)))

    def _stretch_recurs(self, episodes: np.ndarray) -> bool:
        """Return whether a tenth or more of the smaller log is in the other, in the same order."""
        sample, theirs = _from_hex(self.stretches), _stretch_hashes(episodes)
        theirs = theirs[theirs <= sample.max(initial=0)]
        return bool(np.isin(sample, theirs).sum() >= max(min(len(sample), len(theirs)) / 10, 3))

    def _counts_agree_too_well(self, hashes: np.ndarray) -> bool:
        """Return whether the common episodes' counts are closer than sampling noise allows, by a chi-squared test.

        Short episodes of few symbols recur anyway, but only shared ones take the noise out of their counts.
        """
        sample, ours = _from_hex(self.common).reshape(2, -1)
        expected = ours / self.episodes * len(hashes) >= 1  # Below that, the statistic is not chi-squared.
        sample, ours = sample[expected], ours[expected]
        theirs = np.searchsorted(hashes, sample, side="right") - np.searchsorted(hashes, sample)
        pooled = (ours + theirs) / (self.episodes + len(hashes))
        squares = (ours / self.episodes - theirs / len(hashes)) ** 2 / (pooled * (1 / self.episodes + 1 / len(hashes)))
        return bool(len(sample) > 10 and chdtr(len(sample) - 1, squares.sum()) < FALSE_ALARMS)


def _chance_of_equal_observations(buffer: ReplayBuffer) -> float:
    """Estimate the chance that two observations are equal. Where none are, take their columns to be independent."""
    rows = buffer.narrow.observations[:: -(-buffer.steps // UNIQUE_SAMPLE)]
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


def _to_hex(numbers: np.ndarray) -> str:
    return numbers.astype(">u8").tobytes().hex()


def _from_hex(text: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(text), ">u8").astype(np.uint64)
