"""The bootstrap over a log's independent units, which are its episodes or its groups."""

from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from jaxrl_offline.ope.thresholds import MAX_QUANTILE, RESAMPLES, TAIL

# More units are summed at random into this many batches. That keeps the mean's variance and skew, at a fixed cost.
MAX_BATCHES = 1000


class Resampler:
    """A resampler turns an estimate's influence values into its standard error and its interval's margins.

    The influence function gives one number for each episode. To first order, the estimate's error is their mean's.
    """

    def __init__(self, units: np.ndarray, rng: np.random.Generator) -> None:
        self._units, self._sizes, self._rng = units, np.bincount(units), rng
        self._batches = rng.permutation(len(self._sizes)) % MAX_BATCHES
        self.effective_units = float(self._sizes.sum() ** 2 / np.square(self._sizes, dtype=float).sum())
        """The number of equal units that the log is worth. It is below the number of groups if their sizes differ."""

    def standard_error(self, influence: np.ndarray) -> float:
        """Return the standard error of the mean of one number for each episode, clustered by unit."""
        totals = self._totals(influence)
        return float(np.sqrt(totals @ totals * len(totals) / max(len(totals) - 1, 1)) / len(influence))

    def margins(self, influence: np.ndarray) -> tuple[float, float]:
        """Return the bootstrap-t margins below and above the estimate, which are never less than Student's."""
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
    """Return how often each resample, drawn with replacement, holds each unit."""
    draws = rng.integers(units, size=(resamples, units)) + units * np.arange(resamples)[:, None]
    return np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
