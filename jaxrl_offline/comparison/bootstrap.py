"""These are the statistics of Agarwal and others (2021), with intervals from a stratified bootstrap.

Each takes one array of scores for each task, with a score for each seed. A resample draws every task's seeds again, and
is held as the number of times that it drew each. The first "resample" draws each seed once, and so gives the statistic
itself. Every task has the same weight, however many seeds it has.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from jaxtyping import Float

from jaxrl_offline.comparison.results import Curve, Statistic

RESAMPLES = 2000
MIN_SEEDS = 3
"""The fewest seeds on every task that give an interval."""

Scores: TypeAlias = Sequence[Sequence[float]]


def interquartile_mean(scores: Scores) -> Statistic:
    """Return the mean of the middle half of the scores: of n, the lowest n // 4 and the highest n // 4 are left out."""
    values, below = _distributions(scores)
    total = below[0, -1]
    trimmed = total * (len(values) // 4) / len(values)
    weights = np.diff(np.clip(below, trimmed, total - trimmed), axis=1)
    return _statistic(weights @ values / (total - 2 * trimmed), scores)


def performance_profile(scores: Scores, minimize: bool = False) -> Curve:
    """Return, at each distinct score, the share of trials that do better than it. Between them it is constant."""
    sign = -1 if minimize else 1
    values, below = _distributions([[sign * score for score in each] for each in scores])
    thresholds = np.unique(values)
    shares = 1 - below[:, np.searchsorted(values, thresholds, side="right")] / below[0, -1]
    low, high = (None, None) if too_few_seeds(scores) else _percentile_interval(shares).tolist()
    return Curve((sign * thresholds).tolist(), shares[0].tolist(), low, high)


def probability_of_improvement(scores: Scores, others: Scores) -> Statistic:
    """Return the chance that, on a random task, a trial of one method scores above one of another. Ties count half.

    On one task this is the Mann-Whitney U over the number of pairs. Scores of different tasks never meet.
    """
    counts, other_counts = _counts(tuple(map(len, scores)), stream=0), _counts(tuple(map(len, others)), stream=1)
    chances = []
    for ours, theirs, our_counts, their_counts in zip(scores, others, counts, other_counts, strict=True):
        wins = (1 + np.sign(np.sort(ours)[:, None] - np.sort(theirs))) / 2
        chances.append(np.einsum("rs,rs->r", our_counts @ wins, their_counts) / wins.size)
    return _statistic(np.mean(chances, axis=0), [*scores, *others])


def too_few_seeds(scores: Scores) -> str | None:
    """Return why these scores give no interval, or None if they give one."""
    if (fewest := min(map(len, scores))) >= MIN_SEEDS:
        return None
    return f"No interval: {fewest} seed{'s' * (fewest > 1)} on a task, and it takes {MIN_SEEDS}. Train more seeds."


def _distributions(scores: Scores) -> tuple[Float[np.ndarray, " trials"], Float[np.ndarray, "resamples trials+1"]]:
    """Return all scores in order, and for each resample the weight of the lowest 0, 1, 2 and so on of them."""
    sizes = tuple(map(len, scores))
    # Whole numbers, so that an outlier that is trimmed keeps no weight from rounding.
    weights = np.hstack([counts * float(math.lcm(*sizes) // counts.shape[1]) for counts in _counts(sizes, stream=0)])
    values = np.concatenate([np.sort(each) for each in scores])
    order = np.argsort(values, kind="stable")
    return values[order], np.pad(weights[:, order].cumsum(axis=1), [(0, 0), (1, 0)])


@lru_cache(maxsize=8)
def _counts(sizes: tuple[int, ...], stream: int) -> list[Float[np.ndarray, "resamples seeds"]]:
    """Return each task's bootstrap counts. They are fixed, so the same scores always get the same interval."""
    rng = np.random.default_rng(stream)
    return [np.vstack([np.ones(size), rng.multinomial(size, np.full(size, 1 / size), RESAMPLES)]) for size in sizes]


def _percentile_interval(values: Float[np.ndarray, "resamples ..."]) -> np.ndarray:
    return np.quantile(values[1:], [0.025, 0.975], axis=0)


def _statistic(values: Float[np.ndarray, " resamples"], scores: Scores) -> Statistic:
    if reason := too_few_seeds(scores):
        return Statistic(float(values[0]), reason=reason)
    return Statistic(float(values[0]), *_percentile_interval(values).tolist())
