"""No result is given that is impossible, that rests on failed weights, or that another result contradicts."""

import math
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl_offline as jo
from jaxrl_offline.ope.conclusions import without_contradictions
from jaxrl_offline.ope.diagnostics import within_possible_values
from jaxrl_offline.ope.results import Bound, Estimate
from tests.logs import one_step_log
from tests.ope.judging import MARKOV, WEIGHTED, covers, evaluated


def survival_log(episodes, steps, seed, **options):
    """Twelve features that mean nothing, four actions at random, and a last reward that is 1 nine times in ten."""
    rng, last = np.random.default_rng(seed), np.arange(episodes * steps) % steps == steps - 1
    return jo.from_arrays(
        observations=rng.normal(size=(len(last), 12)),
        actions=rng.integers(4, size=len(last)),
        rewards=last & (rng.random(len(last)) < 0.9),
        terminated=last,
        **options,
    )


@settings(max_examples=12)
@given(st.integers(1, 6), st.booleans(), st.integers(0, 99))
@pytest.mark.slow
def test_nothing_said_of_a_probability_lies_outside_0_to_1(steps, logged, seed):
    log = survival_log(600 // steps, steps, seed, propensities=np.full(600 // steps * steps, 0.25) if logged else None)
    trial = evaluated(lambda _: [0.4, 0.3, 0.2, 0.1], log, gamma=1, worst_return=0)
    numbers = [end for each in trial.estimates.values() for end in (each.value, each.low, each.high) if end is not None]
    assert numbers and min(numbers) >= 0 and max(numbers) <= 1


def test_noise_is_clipped_to_the_possible_range_and_a_failure_is_refused():
    dataset = SimpleNamespace(possible_values=(0.0, 1.0))
    assert within_possible_values(Estimate(1.02, 0.9, 1.14), dataset) == Estimate(1, 0.9, 1)
    for failure in (Estimate(2.3), Estimate(1.2, 1.1, 1.3), Estimate(math.nan)):
        assert "outside 0 to 1" in within_possible_values(failure, dataset).refused


def test_no_bound_rests_on_a_fitted_behaviour_model():
    trial = evaluated("uniform", survival_log(1000, 3, 0), gamma=1, worst_return=0)
    assert covers(trial.estimates[trial.primary], 0.9) and trial.bound is None


def test_without_overlap_only_a_guaranteed_bound_is_given():
    log = survival_log(300, 6, 0, propensities=np.full(1800, 0.25))
    stated, unstated = (evaluated(lambda _: 0, log, gamma=1, estimators="is", worst_return=each) for each in (0, None))
    assert stated.estimates["is"].refused and stated.bound.value <= 0.9 and unstated.bound is None


@pytest.mark.parametrize("sign", [1, -1])
def test_a_bound_and_an_interval_that_exclude_each_other_both_go(sign):
    estimates = {"wdr": Estimate(0, -1, 1), "is": Estimate(0, -5, 5)}
    assert without_contradictions(estimates, bound := Bound(0.5 * sign, "guaranteed"), sign < 0) == (estimates, bound)
    checked, bound = without_contradictions(estimates, Bound(2 * sign, "guaranteed"), sign < 0)
    assert bound is None and checked["wdr"].low is None and checked["is"] == estimates["is"]
    assert "finite-sample bound" in checked["wdr"].withheld


def test_two_intervals_that_exclude_each_other_both_go():
    checked = without_contradictions({"wdr": Estimate(0, -1, 1), "fqe": Estimate(3, 2, 4)}, None, False)[0]
    assert "contradicted by fqe" in checked["wdr"].withheld and "contradicted by wdr" in checked["fqe"].withheld


@pytest.mark.parametrize("repeats", [True, False])
@pytest.mark.parametrize("target", ["pi_*", "rule"])
def test_markov_estimators_do_not_value_a_rule_that_sees_more_than_the_observation(repeats, target):
    """The rule matches a hidden coin and earns 1, while any policy of the observation alone earns 0.5."""
    rng = np.random.default_rng(0)
    coin, actions = rng.integers(2, size=(2, 2000))
    columns = {"obs": rng.integers(3, size=2000) if repeats else rng.normal(size=2000), "action": actions}
    columns |= {"reward": (coin == actions) + rng.normal(0, 0.1, 2000), "propensity": np.full(2000, 0.5)}
    table = pa.table(columns | {"pi_0": 1 - coin, "pi_1": coin, "rule": coin})
    log = jo.load_dataset(table, one_step=True, actions="discrete", columns={"target": target})
    trial = evaluated(target, log, estimators=["fqe", *WEIGHTED, *MARKOV], steps=300, fqe={"hidden": []})
    assert covers(trial.estimates[trial.primary], 1)
    assert all("more than the observation" in trial.estimates[name].refused for name in ("lstd", "fqe"))


def test_a_policy_of_unknown_origin_is_said_to_need_an_independent_log():
    log = one_step_log(np.zeros(200), np.arange(200) % 2, np.arange(200))
    function, uniform = (jo.evaluate(each, log, estimators="wdr").assumption for each in (lambda _: 1, "uniform"))
    assert "independent log" in function and "independent log" not in uniform


def test_a_clipped_interval_does_not_give_away_the_lowest_reward():
    rewards = np.append(3.217, np.random.default_rng(0).exponential(size=39) ** 4 + 3.3)
    log = one_step_log(0 * rewards, np.arange(40) % 2, rewards, propensities=np.full(40, 0.5))
    low = evaluated("uniform", log).estimates["is"].low
    assert low < 3.217 and low == pytest.approx(round(low, 1))


def test_a_lone_column_named_after_an_action_is_not_read_as_actions():
    table = pa.table({"obs": [0, 1], "action": [0, 1], "reward": [0, 1], "pi_0": [1, 0]})
    with pytest.raises(jo.InputError, match='such as "pi_1"'):
        jo.load_dataset(table, one_step=True, actions="discrete", columns={"target": "pi_0"})
