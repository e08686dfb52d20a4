"""A lower bound that holds at any sample size (Thomas, Theocharous and Ghavamzadeh, 2015)."""

import numpy as np

from jaxrl_offline.ope.intervals import TAIL

CHOOSING_SHARE = 0.05
MIN_SAMPLES = 4


def clipped_bernstein(samples: np.ndarray, rng: np.random.Generator) -> float:
    """For the mean of independent samples that are at least 0. Clipping only lowers a mean, so the bound holds."""
    if len(samples) < MIN_SAMPLES:
        return 0.0
    choosing, bounding = np.split(rng.permutation(samples), [max(2, round(CHOOSING_SHARE * len(samples)))])
    if not choosing.any():
        return 0.0
    clips = choosing.max() * 2 ** np.arange(-10, 4.1, 0.5)
    clip = max(clips, key=lambda clip: _maurer_pontil(np.minimum(choosing, clip), clip, len(bounding)))
    return max(_maurer_pontil(np.minimum(bounding, clip), clip, len(bounding)), 0.0)


def _maurer_pontil(samples: np.ndarray, ceiling: float, count: int) -> float:
    """The empirical Bernstein bound that `count` samples like these would give."""
    log = np.log(2 / TAIL)
    return float(
        samples.mean() - np.sqrt(2 * samples.var(ddof=1) * log / count) - 7 * ceiling * log / (3 * (count - 1))
    )
