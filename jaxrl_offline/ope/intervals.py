"""Confidence intervals from an influence function or from bootstrap refits, and a bound for any sample size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.ope.results import Estimate
from jaxrl_offline.ope.thresholds import CLIP_CHOOSING_SHARE, TAIL

_MIN_SAMPLES = 4


@dataclass(frozen=True)
class Allowances:
    """Allowances widen an interval for the errors that resampling the log cannot show."""

    ess: float
    """The effective sample size. The smaller it is, the more an outcome that the sample missed could matter."""
    unsupported_share: float = 0.0
    """The share of the policy's episodes about which the log says nothing."""
    truncated_share: float = 0.0
    """The share of the return that time-outs hide from the estimate."""
    bias: float = 0.0
    """The amount by which the estimate is thought to be too high."""


def influence_interval(value: float, influence: np.ndarray, allowances: Allowances, dataset: OPEDataset) -> Estimate:
    """Return a value with its bootstrap-t interval, widened on each side by the allowances."""
    lowest, highest = dataset.return_range
    room = np.maximum([value - lowest, highest - value], 0)
    missed = -np.log(TAIL) / allowances.ess * room
    unshown = allowances.unsupported_share * room + allowances.truncated_share * max(abs(lowest), abs(highest))
    below, above = np.hypot(dataset.resampler.margins(influence), missed) + unshown
    low, high = float(value - below - max(allowances.bias, 0)), float(value + above - min(allowances.bias, 0))
    error = dataset.resampler.standard_error(influence)
    return Estimate(value, low, high, interval="approximate", standard_error=error)


def paired_gain(value: float, influence: np.ndarray, allowances: Allowances, dataset: OPEDataset) -> Estimate:
    """Return a value's gain over the logged return. Both come from the same episodes, so their errors are paired."""
    logged = dataset.logged_value
    assert logged is not None
    truncated = allowances.truncated_share + float(dataset.truncated_discounts.mean())
    paired = influence_interval(
        value, influence - dataset.returns, replace(allowances, truncated_share=truncated), dataset
    )
    assert paired.low is not None and paired.high is not None
    gain = float(np.clip(value, *dataset.possible_values)) - logged
    return replace(paired, value=gain, low=min(paired.low - logged, gain), high=max(paired.high - logged, gain))


def refit_interval(value: float, refits: Sequence[float], dataset: OPEDataset) -> Estimate:
    """Return a value with Student's interval, from the values of the same fit to bootstrap resamples."""
    # About the estimate, not about their own mean: a gap between the two is error too.
    error = float(np.sqrt(np.mean(np.square(np.subtract(refits, value)))))
    freedom = min(len(refits), max(dataset.resampler.effective_units - 1, 1))
    margin = float(stdtrit(freedom, 1 - TAIL)) * error
    return Estimate(value, value - margin, value + margin, interval="approximate", standard_error=error)


def clipped_bernstein(samples: np.ndarray, rng: np.random.Generator) -> float:
    """Return a lower bound on the mean of independent samples that are at least 0.

    It holds at any sample size (Thomas, Theocharous and Ghavamzadeh, 2015), because clipping only lowers a mean.
    """
    if len(samples) < _MIN_SAMPLES:
        return 0.0
    choosing, bounding = np.split(rng.permutation(samples), [max(2, round(CLIP_CHOOSING_SHARE * len(samples)))])
    if not choosing.any():
        return 0.0
    clips = choosing.max() * 2 ** np.arange(-10, 4.1, 0.5)
    clip = max(clips, key=lambda clip: _maurer_pontil(np.minimum(choosing, clip), clip, len(bounding)))
    return max(_maurer_pontil(np.minimum(bounding, clip), clip, len(bounding)), 0.0)


def _maurer_pontil(samples: np.ndarray, ceiling: float, count: int) -> float:
    """Return the empirical Bernstein bound that `count` samples like these would give."""
    log = np.log(2 / TAIL)
    return float(
        samples.mean() - np.sqrt(2 * samples.var(ddof=1) * log / count) - 7 * ceiling * log / (3 * (count - 1))
    )
