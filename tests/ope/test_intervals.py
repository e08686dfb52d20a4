"""Intervals, the finite-sample bound, and the sensitivity analysis."""

import math

import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.ope.intervals import clipped_bernstein
from jaxrl_offline.ope.resampling import Resampler
from tests.logs import one_step_log
from tests.ope.judging import covers, evaluated, on_task


def coin_log(rewards, **options):
    count = len(rewards)
    return one_step_log(np.zeros(count), np.arange(count) % 2, rewards, propensities=np.full(count, 0.5), **options)


def test_primary_intervals_cover_on_a_known_task():
    task = jo.known_task("treatment")
    trials = [on_task("treatment", "halfway", task.sample(400, seed=seed), worst_return=0) for seed in range(40)]
    truth, gain = task.value("halfway"), task.value("halfway") - task.value("logging")
    given = [trial for trial in trials if trial.primary]
    assert sum(covers(trial.estimates[trial.primary], truth) for trial in given) >= 36
    assert sum(covers(trial.gain, gain) for trial in given) >= 36
    assert all(trial.gain.low > 0 and trial.bound.value <= truth for trial in given)


def test_margins_follow_the_skew_where_students_would_miss():
    rng = np.random.default_rng(0)
    resampler, samples = Resampler(np.arange(40), rng), rng.lognormal(size=(1000, 40))
    highs = samples.mean(axis=1) + [resampler.margins(sample)[1] for sample in samples]
    students = samples.mean(axis=1) + 2.023 * samples.std(axis=1, ddof=1) / 40**0.5
    assert (highs < np.exp(0.5)).mean() < 0.07 < (students < np.exp(0.5)).mean()


def test_groups_are_resampled_whole():
    means = np.random.default_rng(0).normal(size=30)
    log = coin_log(means.repeat(20)).replace(groups=np.arange(30).repeat(20))
    assert evaluated("uniform", log).estimates["is"].standard_error == pytest.approx(
        means.std(ddof=1) / 30**0.5, rel=1e-5
    )
    few = evaluated("uniform", log.replace(groups=np.arange(6).repeat(100)))
    assert few.primary is None and "worth only 6 groups" in few.estimates["is"].withheld


def test_no_interval_has_no_width():
    assert "same return" in evaluated("uniform", coin_log(np.zeros(500))).estimates["wdr"].withheld
    # Action 0 never paid in 250 tries, which leaves room for a chance of 1.5%.
    estimate = evaluated(lambda _: 0, coin_log(np.arange(500) % 2)).estimates["wdr"]
    assert estimate.value == pytest.approx(0, abs=0.01) and estimate.high > 1 - 0.025 ** (1 / 250) - 1e-3


def test_the_little_that_time_outs_hide_is_no_gain():
    """Every step pays about 1, so the value is 2. Episodes of 7 steps show only 1.984 of it."""
    rng, zeros = np.random.default_rng(0), np.zeros(7000)
    log = jo.from_arrays(
        observations=zeros,
        next_observations=zeros,
        actions=rng.integers(2, size=7000),
        rewards=rng.normal(1, 0.01, 7000),
        terminated=zeros,
        propensities=zeros + 0.5,
        time_limit=7,
    )
    assert all(covers(each, 2) for each in evaluated("uniform", log, gamma=0.5, horizon=math.inf).estimates.values())
    assert covers(evaluated("uniform", log, gamma=0.5, horizon=math.inf, estimators="marginal_dr").gain, 0)


def test_wrong_propensities_show_in_the_mean_weight():
    rows, rewards = np.arange(2100), np.random.default_rng(0).normal(size=2100)
    log = one_step_log(0 * rows, rows % 3, rewards, propensities=np.full(2100, 0.4))
    trial = evaluated(lambda _: [0.2, 0.3, 0.5], log, worst_return=-10)
    assert trial.primary is None and trial.bound is None and "should be 1" in trial.estimates["is"].withheld


@pytest.mark.parametrize("index", [0.3, 0.75])
def test_heavy_tailed_weights_get_no_interval(index):
    """The weights are the quantiles of a Pareto distribution with mean 1."""
    rows = np.arange(20_000)
    weights = (1 - index) * ((rows + 0.5) / len(rows)) ** -index
    trial = evaluated("uniform", one_step_log(0 * rows, rows % 5, rows % 2, propensities=0.2 / weights))
    assert trial.overlap.ess == pytest.approx(weights.sum() ** 2 / (weights @ weights), rel=1e-5)
    assert ("heavy a tail" in (trial.estimates["wis"].withheld or "")) == (index > 0.7)


def test_the_bound_on_paper_and_at_its_level():
    rng = np.random.default_rng(0)
    assert clipped_bernstein(np.full(1000, 2.0), rng) == pytest.approx(2 - 7 * 2 * np.log(80) / (3 * 949))
    bounds = [clipped_bernstein(rng.pareto(1.5, 400), rng) for _ in range(200)]
    assert np.mean(np.array(bounds) > 2) <= 0.025 and np.median(bounds) > 0.6


def test_a_bound_is_guaranteed_only_with_logged_propensities_and_a_stated_worst_return():
    rewards = np.random.default_rng(0).integers(-1, 2, 4000)
    log = coin_log(rewards, costs=rewards)
    bound = evaluated("uniform", log, worst_return=-1).bound
    assert bound.kind == "guaranteed" and -0.1 < bound.value < rewards.mean()
    assert rewards.mean() < evaluated("uniform", log, worst_return=1, signal="cost").bound.value < 0.1
    assert "--worst-return" in evaluated("uniform", log).bound.reason
    assert evaluated("uniform", log.replace(propensities=None), worst_return=-1).bound.kind == "approximate"


def test_sensitivity_allows_for_a_confounder_of_known_strength():
    """The action does nothing. A hidden coin is the reward, and multiplies or divides the action's odds by 2."""
    coin = np.tile([0, 0, 0, 1, 1, 1], 3000)
    log = one_step_log(0 * coin, np.tile([0, 0, 1, 0, 1, 1], 3000), coin)
    trial = evaluated(lambda _: 1, log, sensitivity=True)
    ranges = {row.odds_factor: row for row in trial.sensitivity.ranges}
    assert trial.gain.value == pytest.approx(2 / 3 - 1 / 2, abs=1e-3) and trial.gain.low > 0.14
    assert (ranges[1].low, ranges[1].high) == pytest.approx((trial.gain.low, trial.gain.high))
    assert covers(ranges[2], 0)
    # Errors of +1/3 and -2/3 each sum to 2/9, and are scaled by (1 + 1/L) / 2 and (1 + L) / 2: L - 1/L = 3/2 at L = 2.
    assert 1.85 < trial.sensitivity.overturned_at < 2
