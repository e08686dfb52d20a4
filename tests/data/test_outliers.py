"""An outlier must not flatten its column, and a column without one keeps its plain mean and spread."""

import logging

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_offline as jo
from jaxrl_offline.errors import InputError
from tests.logs import TINY, one_step_log, random_arrays

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ORDINARY = {
    "normal": lambda rng, rows: rng.normal(100, 3, rows),
    "incomes": lambda rng, rows: rng.lognormal(10, 1.5, rows),
    "one flag": lambda rng, rows: np.arange(rows) == 7,
    "rare flags": lambda rng, rows: rng.random(rows) < 0.003,
    "sparse amounts": lambda rng, rows: (rng.random(rows) < 0.02) * rng.exponential(500, rows),
    "spikes over jitter": lambda rng, rows: rng.normal(0, 1e-6, rows) + (rng.random(rows) < 0.05) * rng.random(rows),
}


def scaling_of(column):
    return one_step_log(column, np.arange(len(column)) % 2, np.zeros(len(column))).scaling


@pytest.mark.parametrize("rows", [1000, 20_000])
@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_column_is_standardised_by_its_plain_mean_and_spread(kind, rows):
    column = ORDINARY[kind](np.random.default_rng(0), rows).astype(np.float32)
    mean, std = np.float32(column.mean(dtype=np.float64)), np.float32(column.std(dtype=np.float64))
    scaling = scaling_of(column)
    assert (scaling.observation_mean, scaling.observation_std) == (mean, std)
    np.testing.assert_allclose(scaling.standardize(column[:, None])[:, 0], (column - mean) / std, rtol=1e-6)


@given(st.sampled_from(["normal", "rare flags", "sparse amounts"]), st.floats(7, 38), st.sampled_from([-1, 1]))
def test_an_outlier_leaves_the_statistics_of_the_other_rows_and_stays_in_order(kind, exponent, sign):
    column = ORDINARY[kind](np.random.default_rng(1), 5000).astype(np.float32)
    column[3] = sign * 10**exponent
    scaling, others = scaling_of(column), np.delete(column, 3).astype(np.float64)
    np.testing.assert_allclose(
        [*scaling.observation_mean, *scaling.observation_std], [others.mean(), others.std()], 1e-6
    )
    scores = sign * np.asarray(scaling.standardize(column[:, None]))[:, 0]
    assert np.delete(scores, 3).max() < scores[3] < 26


def test_a_placeholder_on_many_rows_is_left_out_too():
    column = np.where(np.arange(2000) % 20, np.random.default_rng(0).normal(size=2000), -9999)
    assert scaling_of(column).observation_std == pytest.approx(1, abs=0.05)


def test_a_learner_finds_the_deciding_feature_despite_an_outlier(tmp_path, caplog):
    rng = np.random.default_rng(0)
    observations, actions = rng.normal(size=(1000, 2)), rng.integers(2, size=1000)
    rewards = actions == (observations[:, 1] > 0)
    observations[5, 1] = 1e25
    learner = jo.FQI(hidden=(16,), learning_rate=0.01, rounds=1, steps_per_round=400)
    with caplog.at_level(logging.WARNING):
        run = jo.train(learner, one_step_log(observations, actions, rewards), out=tmp_path / "run")
    assert 'outliers in "obs_1"' in caplog.text
    policy = jo.restore(tmp_path / "run").policy(0)
    assert policy.act(np.array([[0, -1], [0, -0.3], [0, 0.3], [0, 1]]), jax.random.key(0)).tolist() == [0, 0, 1, 1]
    np.testing.assert_array_equal(policy.q_values(observations), run.policy(0).q_values(observations))


def test_a_run_that_was_scaled_with_its_outliers_is_not_resumed_without_them(tmp_path):
    log = one_step_log(np.append(np.arange(99), 1e25), np.arange(100) % 2, np.arange(100) % 3)
    jo.train(TINY["fqi"], log.replace(scaling=log.scaling.replace(outlier_columns=())), steps=2, out=tmp_path)
    with pytest.raises(InputError, match="outliers"):
        jo.train(TINY["fqi"], log, steps=4, out=tmp_path)


def test_the_largest_float32_in_a_narrow_column_can_be_evaluated():
    rng = np.random.default_rng(0)
    log = one_step_log(np.append(rng.normal(0, 0.01, 399), -3.4e38), np.arange(400) % 2, np.arange(400) % 2)
    assert jo.evaluate("uniform", log, estimators="wis").trials[0].estimates["wis"].value == pytest.approx(
        0.5, abs=0.03
    )


def test_an_outlier_in_a_final_observation_does_not_reach_the_bellman_target():
    arrays = random_arrays()
    plain = jo.load_dataset(arrays).batch(np.array([23]))
    arrays["next_observations"] = arrays["next_observations"].copy()
    arrays["next_observations"][23, 2] = 1e25
    expected = plain.next_observations.at[0, 2].set(plain.observations[0, 2])
    np.testing.assert_array_equal(jo.load_dataset(arrays).batch(np.array([23])).next_observations, expected)


def test_outlying_rewards_are_named_and_those_that_drown_the_others_are_refused(caplog):
    def log_with(reward):
        return one_step_log(
            np.arange(500), np.arange(500) % 2, np.where(np.arange(500) == 9, reward, np.arange(500) % 3)
        )

    with caplog.at_level(logging.WARNING):
        TINY["fqi"].check(log_with(-20))
        TINY["bc"].check(log_with(1e25))
        assert not caplog.text
        TINY["fqi"].check(log_with(-9999))
    assert "-9999 at step 0 of episode 9" in caplog.text
    with pytest.raises(InputError, match=r"1e\+25 at step 0 of episode 9"):
        jo.train(TINY["fqi"], log_with(1e25))


@pytest.mark.parametrize(("code", "every"), [(-999, 50), (-999, 4), (-99, 50), (999, 1000), (-888, 50)])
def test_a_code_for_unknown_is_left_out_even_if_it_is_not_very_far(code, every):
    column, coded = np.random.default_rng(0).normal(120, 15, 3000), np.arange(3000) % every == 0
    scaling = scaling_of(np.where(coded, code, column))
    assert scaling.outlier_columns == (0,)
    assert scaling.observation_std == pytest.approx(column[~coded].std())


def test_inspect_says_how_to_find_an_outlying_reward():
    table = {"obs": np.arange(500), "action": ["a", "b"] * 250, "paid": np.append(9999, np.arange(499) % 3)}
    (found,) = jo.inspect(jo.load_dataset(table, one_step=True, columns={"reward": "paid"}))["suspicious"]
    assert '9999 (sort the table by "paid"' in found
    arrays = random_arrays()
    arrays["rewards"][27] = -9999
    assert "-9999 at step 3 of episode 2" in jo.inspect(arrays)["suspicious"][0]
