"""How far an estimate may be from its mean, by resampling the log's independent units."""

from functools import cached_property

import numpy as np
from scipy.special import stdtrit

TAIL = 0.025
RESAMPLES = 1000
# More units are summed at random into this many batches. That keeps the mean's variance and skew, at a fixed cost.
MAX_BATCHES = 1000
MAX_QUANTILE = 10


class Resampler:
    """An estimate's influence is one number for each episode, whose mean is the estimate's error to first order."""

    def __init__(self, units: np.ndarray, rng: np.random.Generator) -> None:
        self._units, self._sizes, self._rng = units, np.bincount(units), rng
        self._batches = rng.permutation(len(self._sizes)) % MAX_BATCHES
        self.effective_units = float(self._sizes.sum() ** 2 / np.square(self._sizes, dtype=float).sum())
        """Fewer than the groups, if their sizes differ."""

    def standard_error(self, influence: np.ndarray) -> float:
        totals = self._totals(influence)
        return float(np.sqrt(totals @ totals * len(totals) / max(len(totals) - 1, 1)) / len(influence))

    def margins(self, influence: np.ndarray) -> tuple[float, float]:
        """Below and above the estimate: the bootstrap-t interval, and never less than Student's."""
        batches = np.bincount(self._batches, self._totals(influence))
        means = self._counts @ batches / len(batches)
        variances = np.maximum(
            self._counts @ batches**2 / len(batches) - means**2, 1e-12 * (batches @ batches) + 1e-300
        )
        above, below = np.quantile(means / np.sqrt(variances / max(len(batches) - 1, 1)), [TAIL, 1 - TAIL])
        student = stdtrit(max(self.effective_units - 1, 1), 1 - TAIL)
        quantiles = np.maximum(np.minimum([below, -above], MAX_QUANTILE), student)
        return tuple((quantiles * self.standard_error(influence)).tolist())

    def _totals(self, influence: np.ndarray) -> np.ndarray:
        return np.bincount(self._units, influence - influence.mean())

    @cached_property
    def _counts(self) -> np.ndarray:
        return resampled_counts(min(len(self._sizes), MAX_BATCHES), RESAMPLES, self._rng).astype(float)


def resampled_counts(units: int, resamples: int, rng: np.random.Generator) -> np.ndarray:
    """How often each resample, drawn with replacement, holds each unit."""
    draws = rng.integers(units, size=(resamples, units)) + units * np.arange(resamples)[:, None]
    return np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
