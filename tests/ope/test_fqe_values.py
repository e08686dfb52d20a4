"""FQE against exact answers. Its settings are the defaults, but for a shorter budget where that is not the point."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_offline as jo
from tests.corridor import STATES, TablePolicy, corridor_log, exact_values, from_first_states
from tests.logs import one_step_log

MOSTLY_RIGHT = np.array([[0.1, 0.9], [0.0, 1.0], [0.3, 0.7], [0.5, 0.5], [0.2, 0.8]])
ALWAYS_RIGHT = np.tile([0.0, 1.0], (STATES, 1))


def estimate(policy, log, **options):
    result = jo.evaluate(policy, log, estimators="fqe", **options).trials[0].estimates["fqe"]
    assert result.refused is None
    return result.value


@pytest.mark.parametrize(
    ("log_options", "table", "gamma", "horizon"),
    [
        pytest.param({"exits": True, "limit": 1000}, MOSTLY_RIGHT, 0.9, None, id="terminals"),
        pytest.param({"exits": True, "limit": 1000}, ALWAYS_RIGHT, 1, None, id="terminals, gamma 1"),
        pytest.param({"exits": False, "limit": 8}, ALWAYS_RIGHT, 0.9, None, id="past the time-outs"),
        pytest.param({"exits": False, "limit": 8}, MOSTLY_RIGHT, 1, 8, id="time-outs, gamma 1"),
        pytest.param({"exits": True, "limit": 12, "next_observations": False}, MOSTLY_RIGHT, 0.95, 12, id="both"),
    ],
)
def test_fqe_matches_a_linear_solve(log_options, table, gamma, horizon):
    log = corridor_log(**log_options)
    values = exact_values(log, table, gamma, horizon)
    found = estimate(TablePolicy(table), log, gamma=gamma, horizon=horizon or math.inf)
    assert found == pytest.approx(from_first_states(log, values), abs=0.02 * np.ptp(values))


def test_costs_take_the_place_of_rewards():
    log = corridor_log(exits=True, limit=1000)
    values = exact_values(log, MOSTLY_RIGHT, 0.9, rewards=10.0 * (np.arange(STATES) == 2)[:, None])
    found = estimate(TablePolicy(MOSTLY_RIGHT), log, gamma=0.9, signal="cost", steps=4000)
    assert found == pytest.approx(from_first_states(log, values), abs=0.02 * np.ptp(values))


def test_skewed_rewards_evaluate_to_their_mean():
    log = one_step_log(np.ones(1000), np.zeros(1000, int), np.repeat([100, -100], [800, 200]))
    assert estimate(TablePolicy(np.ones((1, 1))), log) == pytest.approx(60, abs=3)


@pytest.mark.parametrize("episode_end", ["timeout", "terminal"])
def test_an_outcome_paid_at_a_deadline_that_the_observation_does_not_show(episode_end):
    """Six steps left or right, then the final position is paid: 6 for always going right."""
    actions = np.random.default_rng(0).choice(2, (3000, 6), p=[0.3, 0.7])
    after = (2 * actions - 1).cumsum(axis=1)
    log = jo.from_arrays(
        observations=(after - (2 * actions - 1)).ravel(),
        next_observations=after.ravel(),
        actions=actions.ravel(),
        rewards=(after * (np.arange(6) == 5)).ravel(),
        terminated=np.zeros(actions.size),
        time_limit=6,
        episode_end=episode_end,
    )
    assert estimate(AlwaysOne(), log, gamma=0.9) == pytest.approx(6 * 0.9**5, rel=0.02)
    if episode_end == "timeout":
        with pytest.raises(jo.InputError, match="--horizon 6 or less"):
            jo.evaluate(AlwaysOne(), log, horizon=7)


def test_rare_rewards_evaluate_to_their_mean():
    rng = np.random.default_rng(14)
    observations, rewards = rng.normal(size=(20_000, 4)), 100.0 * (rng.random(20_000) < 0.002)
    log = one_step_log(observations, np.ones(20_000, int), rewards)
    assert estimate(AlwaysOne(), log) == pytest.approx(rewards.mean(), rel=0.01)


@pytest.mark.slow
def test_rare_rewards_are_not_played_down_again_at_every_step():
    def relative_estimate(seed):
        rng = np.random.default_rng(seed)
        observations, rewards = rng.normal(size=(20_000, 4)), 100.0 * (rng.random(20_000) < 0.002)
        log = jo.from_arrays(
            observations=observations,
            next_observations=np.roll(observations, -1, axis=0),
            actions=np.ones(20_000, int),
            rewards=rewards,
            terminated=np.zeros(20_000),
            time_limit=20,
        )
        return estimate(AlwaysOne(), log, gamma=1) / (20 * rewards.mean())

    # The fault is a bias. Rounding alone moves a single fit by 2%, so one could not show it to this precision.
    assert np.mean([relative_estimate(seed) for seed in (15, 16, 17)]) == pytest.approx(1, abs=0.03)


def test_refits_resample_whole_groups():
    """Rows repeat within each of 40 groups, so the error of the mean is that of 40 numbers and not of 2,000."""
    means = np.random.default_rng(0).normal(size=40)
    log = one_step_log(np.ones(2000), np.ones(2000, int), means.repeat(50)).replace(groups=np.arange(40).repeat(50))
    options = {"estimators": "fqe", "steps": 600, "fqe": {"hidden": [], "learning_rate": 0.03}}
    trial = jo.evaluate(AlwaysOne(), log, refits=40, **options).trials[0]
    found = trial.estimates["fqe"]
    assert found.value == pytest.approx(means.mean(), abs=0.01)
    assert found.standard_error == pytest.approx(means.std() / 40**0.5, rel=0.25)
    assert (found.high - found.value) / found.standard_error == pytest.approx(2.023, abs=0.001)
    assert trial.primary is None  # Weights exist, so a doubly robust estimate is the one to ask for.


def test_a_resample_draws_each_episode_as_often_as_it_holds_it():
    log = jo.from_arrays(observations=range(6), actions=[0] * 6, rewards=[0] * 6, terminated=[1, 0, 1, 0, 0, 1])
    rows = jax.device_put(log).sample_rows(jax.random.key(0), 50_000, jnp.array([2, 0, 1]))
    assert np.bincount(rows) / 10_000 == pytest.approx([2, 0, 0, 1, 1, 1], abs=0.03)


class AlwaysOne(jo.Policy):
    def act(self, observation, key):
        return jnp.int32(1)


class Jitter(jo.Policy):
    """Uniform within `width` of 6."""

    width: float

    def act(self, observation, key):
        return 6 + self.width * jax.random.uniform(key, (1,), minval=-1, maxval=1)


@pytest.mark.parametrize("width", [0, 3])
def test_a_continuous_policy_is_valued_with_its_randomness(width):
    actions = np.random.default_rng(0).uniform(2, 10, 20_000)
    zeros = np.zeros_like(actions)
    log = jo.from_arrays(
        observations=zeros,
        next_observations=zeros,
        actions=actions,
        rewards=10 - (actions - 6) ** 2,
        terminated=zeros,
        time_limit=5,
    )
    exact = (10 - width**2 / 3) * sum(0.9**time for time in range(5))
    assert estimate(Jitter(width), log, gamma=0.9, steps=None if width else 4000) == pytest.approx(exact, rel=0.02)


class CoinFlip(jo.Policy):
    def act(self, observation, key):
        return jnp.where(jax.random.bernoulli(key, 0.25), 500, 250)


def test_a_discrete_policy_may_give_draws_in_place_of_probabilities():
    actions = np.tile([250, 500], 2000)
    assert estimate(CoinFlip(), one_step_log(np.ones(4000), actions, actions), steps=2000) == pytest.approx(
        312.5, abs=5
    )
