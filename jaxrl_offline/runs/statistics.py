"""The mean of a result over seeds."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit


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
