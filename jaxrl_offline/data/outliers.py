"""Find the values that would ruin a column's mean and standard deviation, such as typing errors or a code of -999."""

import math

import numpy as np
from jaxtyping import Bool, Float

FAR_DEVIATIONS = 50
"""An outlier is this many usual deviations from the median."""
MIN_FLATTENING = 10
"""Outliers count only if they multiply the spread by this much. A heavy tail, such as that of incomes, does not."""
MAX_DISTINCT_SHARE = 0.01
"""With more distinct far values than this share of the rows, they are the signal of a column that is mostly noise."""
PLACEHOLDERS = (9, 99, 999, 9999, 99_999)
"""With either sign, these often stand for unknown."""
MIN_VARIED = 5
"""A column needs this many values that differ from the rest before any can count as an outlier."""
SCREENED_ROWS = 2000
"""A sample of this many rows shows which columns need a full search."""


def outliers(values: Float[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
    """Mark the outliers among one column's values, of which NaN is never one."""
    values = values.astype(np.float64)
    marked = _far_out(values)
    for extreme in (np.nanmax, np.nanmin):
        rest = values[~marked & ~np.isnan(values)]
        if rest.size and _is_a_code(rest, value := extreme(rest)):
            marked |= values == value
    return marked


def outliers_by_column(table: np.ndarray, lowest: np.ndarray, highest: np.ndarray) -> dict[int, np.ndarray]:
    """Mark the outliers of each column that has some, given every column's extremes.

    A sample clears most columns, which saves sorting them.
    """
    rows = np.random.default_rng(0).integers(len(table), size=SCREENED_ROWS) if len(table) > SCREENED_ROWS else ...
    sample, found = table[rows].astype(np.float64), {}
    for index in np.flatnonzero(lowest < highest).tolist():
        known = sample[~np.isnan(sample[:, index]), index]
        median, usual = _median_and_usual_deviation(known)
        cleared = all(
            abs(extreme - median) < FAR_DEVIATIONS / 2 * usual and not _lies_apart(extreme, known[known != extreme])
            for extreme in (float(lowest[index]), float(highest[index]))
        )
        if not cleared and (marked := outliers(table[:, index])).any():
            found[index] = marked
    return found


def _is_a_code(values: np.ndarray, extreme: float) -> bool:
    """Return whether the extreme value is a code, such as -999 for unknown. Being one number, it may lie less far."""
    others = values[values != extreme]
    if not _lies_apart(extreme, others) or len(np.unique(others)) < MIN_VARIED:
        return False
    flattening, count = values.std() / others.std(), len(values) - len(others)
    if abs(extreme) in PLACEHOLDERS:
        return bool(flattening > 1.5)
    return bool(flattening > MIN_FLATTENING / 2 and MIN_VARIED <= count < len(values) / 10)


def _lies_apart(extreme: float, others: np.ndarray) -> bool:
    """Return whether the gap to the other values is wider than their whole range."""
    return bool(others.size and np.abs(others - extreme).min() > np.ptp(others))


def _far_out(values: np.ndarray) -> np.ndarray:
    """Mark the few values that lie far from the median and dominate the standard deviation."""
    known = values[~np.isnan(values)]
    median, usual = _median_and_usual_deviation(known)
    far = np.abs(values - median) > FAR_DEVIATIONS * usual
    if far.any() and len(np.unique(values[far])) <= math.ceil(MAX_DISTINCT_SHARE * len(known)):
        return far & (known.std() > MIN_FLATTENING * np.nanstd(values[~far]))
    return np.zeros_like(far)


def _median_and_usual_deviation(values: np.ndarray) -> tuple[float, float]:
    """Return the median and the 90th percentile of the distances from it, or NaN if too few values differ from it.

    Values at the median are left out, so that in a sparse column the rare values are the usual deviation.
    """
    median = float(np.median(values)) if len(values) else math.nan
    deviations = np.abs(values[values != median] - median)
    return median, float(np.quantile(deviations, 0.9, method="lower")) if len(deviations) >= MIN_VARIED else math.nan
