"""Summaries of a result over seeds."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

MIN_BOOTSTRAP_SEEDS = 3
_RESAMPLES = 2000


@dataclass(frozen=True)
class SeedMean:
    """A mean with its 95% Student-t interval. The interval covers training randomness only."""

    mean: float | None
    low: float | None
    high: float | None
    seeds: int
    left_out: list[int]
    """Trials with no value, because they failed or their estimate was refused."""


def mean_over_seeds(values_by_trial: list[float | None]) -> SeedMean:
    values = np.array([value for value in values_by_trial if value is not None])
    left_out = [trial for trial, value in enumerate(values_by_trial) if value is None]
    if len(values) < 2:
        return SeedMean(float(values[0]) if len(values) else None, None, None, len(values), left_out)
    mean = float(values.mean())
    half_width = float(stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(values)))
    return SeedMean(mean, mean - half_width, mean + half_width, len(values), left_out)


def interquartile_mean(scores_by_task: list[list[float]]) -> tuple[float, float | None, float | None]:
    """The mean of the middle half of all scores, and its 95% interval from resampling within each task."""
    value = float(_middle_mean(np.concatenate(scores_by_task)))
    if min(map(len, scores_by_task)) < MIN_BOOTSTRAP_SEEDS:
        return value, None, None
    rng = np.random.default_rng(0)
    resamples = np.hstack([rng.choice(scores, (_RESAMPLES, len(scores))) for scores in scores_by_task])
    low, high = np.quantile(_middle_mean(resamples), [0.025, 0.975])
    return value, float(low), float(high)


def _middle_mean(scores: np.ndarray) -> np.ndarray:
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(axis=-1)
