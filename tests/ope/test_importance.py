"""Estimators with trajectory weights, against enumeration and against their formulas on padded arrays."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

import jaxrl_offline as jo
from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.ope.estimators.importance_sampling import IS, PDIS, WIS, WPDIS, weighted_per_decision
from jaxrl_offline.ope.nuisance.behaviour import BehaviourModel
from jaxrl_offline.ope.nuisance.weights import TrajectoryWeights
from jaxrl_offline.ope.problem import OPEProblem
from jaxrl_offline.ope.targets.target_policy import TargetPolicy
from jaxrl_offline.runs.run import Objective
from tests.logs import one_step_log
from tests.ope.judging import WEIGHTED, covers, evaluated

lengths_and_seeds = given(st.lists(st.integers(1, 6), min_size=2, max_size=12), st.integers(0, 99))


def dataset_of(lengths, rewards, gamma):
    ends, zeros = np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1), np.zeros(sum(lengths), int)
    log = jo.from_arrays(
        observations=zeros, actions=zeros, rewards=rewards, terminated=ends, truncated=zeros, propensities=zeros + 1.0
    )
    return OPEDataset(log, Objective(gamma, None))


def with_log_ratios(dataset, log_ratios):
    return OPEProblem(BehaviourModel(dataset), TargetPolicy(log_ratios, make_actions=None))


@lengths_and_seeds
def test_the_logging_policy_is_worth_the_mean_return(lengths, seed):
    outcomes, rewards = np.random.default_rng(seed).integers(-3, 4, len(lengths)), np.zeros(sum(lengths))
    rewards[np.cumsum(lengths) - 1] = outcomes
    problem = with_log_ratios(dataset_of(lengths, rewards, 0.9), np.zeros(len(rewards)))
    expected = np.mean(outcomes * 0.9 ** (np.array(lengths) - 1))
    for estimator in (IS(), WIS(), PDIS(), WPDIS()):
        assert estimator.estimate(problem).value == pytest.approx(expected)
    assert (problem.weights.ess, problem.weights.expected_ess) == pytest.approx((len(lengths),) * 2)


def test_the_same_through_evaluate():
    task = jo.known_task("treatment")
    log = task.sample(300)
    trial = evaluated(task.policy("logging"), log, gamma=1)
    for name in ("is", "pdis", "wis", "wpdis"):
        assert trial.estimates[name].value == pytest.approx(log.rewards.sum() / 300, rel=1e-5)


@lengths_and_seeds
def test_wdr_and_its_influence_match_the_padded_formula(lengths, seed):
    rng, count = np.random.default_rng(seed), len(lengths)
    running = np.arange(7) < np.array(lengths)[:, None]
    ratios = np.where(running, rng.lognormal(size=running.shape), 1)
    ratios[0, 0] = 0
    rewards, q, v = rng.normal(size=(3, *running.shape)) * running

    def wdr(copies):
        after = copies[:, None] * ratios.cumprod(axis=1)
        before = np.column_stack([copies, after[:, :-1]])
        return (0.8 ** np.arange(7) * (after / after.sum(0) * (rewards - q) + before / before.sum(0) * v)).sum()

    errors = (rewards + 0.8 * np.roll(v, -1, axis=1) * np.roll(running, -1, axis=1) - q)[running]
    dataset = dataset_of(lengths, rewards[running], 0.8)
    with np.errstate(divide="ignore"):
        weights = TrajectoryWeights(dataset, np.log(ratios[running]))
    found = weighted_per_decision(dataset, weights, errors, v[:, 0])
    assert found.value == pytest.approx(wdr(np.ones(count)))
    slopes = [count * (wdr(1 + 1e-7 * nudge) - found.value) / 1e-7 for nudge in np.eye(count)]
    assert found.influence - found.influence.mean() == pytest.approx(slopes, abs=1e-3)


def test_weights_beyond_float64_are_still_normalised():
    dataset = dataset_of([2000, 2000, 1], np.eye(4001)[1999], 1.0)
    log_ratios = np.ones(4001)
    log_ratios[0] += np.log(3)
    for estimator in (WIS(), WPDIS()):
        assert estimator.estimate(with_log_ratios(dataset, log_ratios)).value == pytest.approx(0.75)


def test_a_log_of_every_history_in_proportion_gives_the_exact_value():
    """Action 0 ends the episode, at the latest after three steps. Step t pays t + action."""
    rows = []
    for actions, _ in product(product((0, 1), repeat=3), range(50)):
        length = (*actions[:2], 0).index(0) + 1
        rows += [(step, actions[step], step + actions[step], step == length - 1) for step in range(length)]
    observations, actions, rewards, ends = np.array(rows).T
    log = jo.from_arrays(
        observations=observations, actions=actions, rewards=rewards, terminated=ends, propensities=[0.5] * len(rows)
    )
    trial = evaluated(lambda seen: [0.2, 0.8], log, gamma=0.5)
    exact = sum(0.4**step * (step + 0.8) for step in range(3))
    for name in ("is", "pdis", "wis", "wpdis", "model"):
        assert trial.estimates[name].value == pytest.approx(exact, rel=1e-5)
    for name in ("dr", "wdr", "marginal_dr"):
        assert trial.estimates[name].value == pytest.approx(exact, rel=0.01)


class Gaussian(jo.DensityPolicy):
    def act(self, observation, key):
        return 0.5 * observation + 0.7 * jax.random.normal(key, (1,))

    def log_density(self, observation, action):
        return jax.scipy.stats.norm.logpdf(action, 0.5 * jnp.asarray(observation), 0.7).sum()


@pytest.mark.parametrize("logged", [True, False])
def test_continuous_actions_are_weighed_by_their_densities(logged):
    seen, actions = np.random.default_rng(0).normal(size=(2, 4000))
    log = one_step_log(seen, actions, -((actions - seen) ** 2), propensities=norm.pdf(actions) if logged else None)
    result = jo.evaluate(Gaussian(), log, estimators=[*WEIGHTED, "marginal_dr", "lstd"])
    assert result.propensities == ("logged" if logged else "gaussian model")
    for name, estimate in result.trials[0].estimates.items():
        if logged or name not in ("is", "pdis", "wis", "wpdis"):
            assert covers(estimate, -(0.25 + 0.49)) and estimate.high - estimate.low < 0.5
        else:
            assert estimate.value == pytest.approx(-(0.25 + 0.49), abs=0.1) and "behaviour model" in estimate.withheld
