"""Find the few values that lie so far out that standardising with them would flatten all the others."""

import math

import numpy as np
from jaxtyping import Bool, Float

FAR_DEVIATIONS = 50
"""An outlier is this many usual deviations from the median."""
MIN_FLATTENING = 10
"""Outliers count only if they multiply the spread by this much. A heavy tail, such as that of incomes, does not."""
MAX_DISTINCT_SHARE = 0.01
"""With more distinct far values than this share of the rows, they are the signal of a column that is mostly noise."""
MIN_VARIED = 5
SCREENED_ROWS = 2000


def outliers(values: Float[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
    """Mark the outliers among one column's values, of which NaN is never one."""
    values = values.astype(np.float64)
    known = values[~np.isnan(values)]
    median, usual = _median_and_usual_deviation(known)
    far = np.abs(values - median) > FAR_DEVIATIONS * usual
    if far.any() and len(np.unique(values[far])) <= math.ceil(MAX_DISTINCT_SHARE * len(known)):
        return far & (known.std() > MIN_FLATTENING * np.nanstd(values[~far]))
    return np.zeros_like(far)


def outliers_by_column(table: np.ndarray, lowest: np.ndarray, highest: np.ndarray) -> dict[int, np.ndarray]:
    """Mark the outliers of each column that has some, given every column's extremes.

    A sample clears most columns, which saves sorting them.
    """
    rows = np.random.default_rng(0).integers(len(table), size=SCREENED_ROWS) if len(table) > SCREENED_ROWS else ...
    sample, found = table[rows].astype(np.float64), {}
    for index in np.flatnonzero(lowest < highest).tolist():
        median, usual = _median_and_usual_deviation(sample[~np.isnan(sample[:, index]), index])
        cleared = max(float(highest[index]) - median, median - float(lowest[index])) < FAR_DEVIATIONS / 2 * usual
        if not cleared and (marked := outliers(table[:, index])).any():
            found[index] = marked
    return found


def _median_and_usual_deviation(values: np.ndarray) -> tuple[float, float]:
    """Return the median and the 90th percentile of the distances from it, or NaN if too few values differ from it.

    Values at the median are left out, so that in a sparse column the rare values are the usual deviation.
    """
    median = float(np.median(values)) if len(values) else math.nan
    deviations = np.abs(values[values != median] - median)
    return median, float(np.quantile(deviations, 0.9, method="lower")) if len(deviations) >= MIN_VARIED else math.nan
