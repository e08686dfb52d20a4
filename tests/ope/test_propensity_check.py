"""Logged propensities are tested against the logged actions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import norm

import jaxrl_offline as jo
from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.ope.nuisance.behaviour import BehaviourModel
from jaxrl_offline.runs.run import Objective
from tests.clinic import saved
from tests.commands import json_of
from tests.logs import one_step_log
from tests.ope.judging import evaluated

ROWS = 3000
SEEN = np.random.default_rng(0).normal(size=(ROWS, 4))
CHANCES = {
    "one favourite": np.full(ROWS, 0.85),
    "a threshold": np.where(SEEN[:, 2] > 0, 0.85, 0.15),
    "a risk score": expit(SEEN.sum(axis=1)),
    "an interaction": np.where(SEEN[:, 1] * SEEN[:, 3] > 0, 0.9, 0.1),
}


def contradiction(log):
    return BehaviourModel(OPEDataset(log, Objective(0.99, None))).contradiction


def drawn(chance):
    return (np.random.default_rng(1).random(ROWS) < chance).astype(int)


@pytest.mark.parametrize("logger", CHANCES)
def test_one_over_n_and_the_chance_of_treating_are_caught_and_the_truth_is_not(logger):
    chance, actions = CHANCES[logger], drawn(CHANCES[logger])
    true, uniform = np.where(actions, chance, 1 - chance), np.full(ROWS, 0.5)
    found = [contradiction(one_step_log(SEEN, actions, actions, propensities=each)) for each in (true, uniform, chance)]
    assert found[0] is None and "1/n" in found[1] and "chance of treating" in found[2]


def test_the_chance_of_treating_is_caught_where_it_follows_nothing_in_the_log():
    chance = np.random.default_rng(2).uniform(0.5, 0.7, ROWS)
    assert contradiction(one_step_log(SEEN, drawn(chance), SEEN[:, 0], propensities=chance))


def test_a_uniform_density_written_for_a_logger_that_was_not():
    doses = np.random.default_rng(1).normal(5, 1, ROWS).clip(2.5, 7.5)
    true, uniform = (
        one_step_log(SEEN, doses, doses, propensities=each) for each in (norm.pdf(doses, 5, 1), np.full(ROWS, 0.2))
    )
    assert contradiction(true) is None and "uniform density" in contradiction(uniform)


def test_a_group_that_was_assigned_at_once_counts_as_one_draw():
    arms = np.repeat([0] * 11 + [1] * 19, ROWS // 30)
    log = one_step_log(0 * arms, arms, arms, propensities=np.full(ROWS, 0.5))
    assert contradiction(log) and contradiction(log.replace(groups=np.arange(30).repeat(ROWS // 30))) is None


@settings(max_examples=60)
@given(st.integers(2, 12), st.integers(1, 40), st.sampled_from([0.05, 1, 10]), st.integers(1, 2000), st.integers(0, 99))
def test_true_propensities_raise_no_alarm(labels, states, evenness, rows, seed):
    rng = np.random.default_rng(seed)
    table, seen = rng.dirichlet(np.full(labels, evenness), states), rng.integers(states, size=rows)
    actions = (table[seen].cumsum(axis=1)[:, :-1] < rng.random((rows, 1))).sum(axis=1)
    assert contradiction(one_step_log(seen, actions, seen, propensities=table[seen, actions])) is None


def test_contradicted_propensities_give_no_result_and_the_remedy_gives_the_right_one(tmp_path):
    """The favourite arm always pays, and the other never, so the uniform policy is worth 0.5 and not 0.85."""
    actions = drawn(0.85)
    rows = [{"obs": "x", "action": "ab"[each], "reward": int(each), "propensity": 0.5} for each in actions]
    table = saved(tmp_path / "log.csv", rows)
    trial = evaluated("uniform", log := jo.load_dataset(table, one_step=True), worst_return=0)
    assert trial.primary is None and trial.bound is None
    assert all("pass --column propensity= " in each.refused for each in trial.estimates.values())
    with pytest.raises(jo.InputError, match="contradict the logged propensities"):
        jo.improve(log)

    options = ["--target", "uniform", "--data", table, "--one-step", "--estimators", "wdr", "--column", "propensity="]
    assert json_of("evaluate", *options)["trials"][0]["estimates"]["wdr"]["value"] == pytest.approx(0.5, abs=0.001)


def test_propensities_rounded_to_two_decimals_pass():
    rng = np.random.default_rng(0)
    actions = rng.integers(7, size=100_000)
    log = one_step_log(0 * actions, actions, actions, propensities=np.full(100_000, 0.14))
    assert contradiction(log) is None


@pytest.mark.parametrize("name", ["men_bts.csv", "men_random.csv"])
def test_the_open_bandit_logs_pass(real_data, name):
    columns = {"obs": "user_feature_*,position", "action": "item_id", "reward": "click"}
    columns |= {"propensity": "propensity_score"}
    log = jo.load_dataset(real_data / "obd" / name, one_step=True, actions="discrete", columns=columns)
    assert contradiction(log) is None
