"""The statistics match scipy, hand calculation, and the enumeration of every resample."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxrl_offline.comparison.bootstrap import interquartile_mean, performance_profile, probability_of_improvement

SCORE = st.integers(-5, 5).map(float) | st.floats(-1e3, 1e3)  # The integers make ties.
SEEDS = st.lists(SCORE, min_size=1, max_size=9)
EQUAL_TASKS = st.integers(1, 9).flatmap(
    lambda n: st.lists(st.lists(SCORE, min_size=n, max_size=n), min_size=1, max_size=3)
)
TASKS = [[1.0, 2.0, 4.0], [3.0, 7.0, 8.0]]


def every_resample(tasks):
    return np.array(list(itertools.product(*(task for task in tasks for _ in task))))


def assert_is_the_percentile_interval(low, high, exact):
    """2,000 resamples find a quantile's level to within 0.35%, so each end lies within three of those."""
    assert np.quantile(exact, 0.015) - 1e-9 <= low <= np.quantile(exact, 0.035) + 1e-9
    assert np.quantile(exact, 0.965) - 1e-9 <= high <= np.quantile(exact, 0.985) + 1e-9


@given(EQUAL_TASKS)
def test_the_interquartile_mean_is_scipys_trimmed_mean(tasks):
    iqm = interquartile_mean(tasks)
    assert iqm.value == pytest.approx(stats.trim_mean(np.concatenate(tasks), 0.25), abs=1e-9)
    assert (iqm.low is None) == (iqm.reason is not None) == (len(tasks[0]) < 3)
    assert interquartile_mean([task[::-1] for task in tasks]) == iqm


def test_a_task_with_more_seeds_has_no_more_weight():
    # The 4 scores weigh 1/8 each, and the 8 weigh 1/16. The middle half is 2 and 3, and 10 to 13.
    iqm = interquartile_mean([[0, 1, 2, 3], list(range(10, 18))])
    assert iqm.value == pytest.approx(2 * ((2 + 3) / 8 + (10 + 11 + 12 + 13) / 16))


def test_a_trimmed_outlier_has_no_weight_at_all():
    assert interquartile_mean([[1, 2, 3], [4, 5, 1e300], [-1e300, 6, 7]]).value == 4


def test_the_interval_of_the_interquartile_mean_resamples_within_tasks():
    apart = interquartile_mean([[0.0] * 4, [10.0] * 4])
    assert (apart.value, apart.low, apart.high) == (5, 5, 5)
    iqm = interquartile_mean(TASKS)
    assert_is_the_percentile_interval(iqm.low, iqm.high, stats.trim_mean(every_resample(TASKS), 0.25, axis=1))


@given(st.lists(SEEDS, min_size=1, max_size=3), st.booleans())
def test_a_profile_is_the_mean_share_of_trials_that_do_better(tasks, minimize):
    profile, better = performance_profile(tasks, minimize), np.less if minimize else np.greater
    assert profile.x == sorted(set(np.concatenate(tasks)), reverse=minimize)
    assert profile.value == pytest.approx([np.mean([better(task, x).mean() for task in tasks]) for x in profile.x])
    assert (profile.low is None) == (min(map(len, tasks)) < 3)


def test_the_band_of_a_profile():
    profile = performance_profile(TASKS)
    for threshold, low, high in zip(profile.x, profile.low, profile.high, strict=True):
        assert_is_the_percentile_interval(low, high, (every_resample(TASKS) > threshold).mean(axis=1))


@given(st.lists(st.tuples(SEEDS, SEEDS), min_size=1, max_size=3))
def test_the_probability_of_improvement_is_the_mean_of_mann_whitneys_u(tasks):
    ours, theirs = zip(*tasks, strict=True)
    shares = [stats.mannwhitneyu(x, y, method="exact").statistic / (len(x) * len(y)) for x, y in tasks]
    assert probability_of_improvement(ours, theirs).value == pytest.approx(np.mean(shares))
    assert probability_of_improvement(theirs, ours).value == pytest.approx(1 - np.mean(shares))


def test_the_two_methods_are_resampled_independently():
    ours = theirs = [1.0, 2.0, 3.0, 4.0]
    resamples = every_resample([ours, theirs])
    exact = stats.mannwhitneyu(resamples[:, :4], resamples[:, 4:], axis=1, method="asymptotic").statistic / 16
    probability = probability_of_improvement([ours], [theirs])
    assert probability.value == 0.5
    assert_is_the_percentile_interval(probability.low, probability.high, exact)


def test_too_few_seeds_of_either_method_give_no_interval():
    probability = probability_of_improvement(TASKS, [[0.0, 3.0, 9.0], [5.0, 6.0]])
    assert (probability.value, probability.low) == (pytest.approx((4 / 9 + 4 / 6) / 2), None)
    assert "2 seeds on a task, and it takes 3" in probability.reason
