"""The count model, LSTD and occupancy weights, against linear solves and known tasks."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl_offline as jo
from jaxrl_offline.tabular.chain import Chain
from jaxrl_offline.tabular.counts import Transitions
from tests.corridor import corridor_log, exact_values, from_first_states
from tests.logs import one_step_log
from tests.ope.judging import MARKOV, WEIGHTED, covers, evaluated, on_task

MOSTLY_RIGHT = np.array([[0.1, 0.9], [0.0, 1.0], [0.3, 0.7], [0.5, 0.5], [0.2, 0.8]])


@settings(max_examples=20)
@given(st.integers(1, 8), st.sampled_from([0.0, 0.9, 1.0]), st.integers(0, 99))
def test_a_chain_matches_dense_algebra(states, gamma, seed):
    rng = np.random.default_rng(seed)
    moves, policy = rng.dirichlet(np.ones(states + 1), (states, 3)), rng.dirichlet(np.ones(3), states)
    rewards, start = rng.normal(size=(states, 3)), rng.dirichlet(np.ones(states))
    state, action, arrival = np.nonzero(moves)
    counts = Transitions(states, state, action, arrival).counted(rewards[state, action], 7 * moves.ravel())
    chain, step = Chain(counts, policy.ravel()), gamma * np.einsum("sa,sat->st", policy, moves[..., :-1])
    inverse = np.linalg.inv(np.eye(states) - step)
    assert chain.values(gamma) == pytest.approx(inverse @ (policy * rewards).sum(axis=1), abs=1e-6)
    assert chain.occupancy(start, gamma, None)[0] == pytest.approx(start @ inverse, abs=1e-6)
    assert chain.occupancy(start, gamma, 3)[2] == pytest.approx(start @ step @ step)


@pytest.mark.parametrize(
    ("log_options", "gamma", "horizon"),
    [
        ({"exits": True, "limit": 1000}, 1, None),
        ({"exits": False, "limit": 8}, 0.9, None),
        ({"exits": False, "limit": 8}, 1, 8),
        ({"exits": False, "limit": 8, "next_observations": False}, 0.95, 30),
    ],
)
def test_the_model_is_the_linear_solve_and_the_others_agree(log_options, gamma, horizon):
    log = corridor_log(**log_options, episodes=600)
    exact = from_first_states(log, exact_values(log, MOSTLY_RIGHT, gamma, horizon))
    estimates = evaluated(lambda seen: seen @ MOSTLY_RIGHT, log, gamma=gamma, horizon=horizon or math.inf).estimates
    assert (estimates["model"].value, estimates["lstd"].value) == pytest.approx((exact, exact), rel=1e-5)
    assert estimates["marginal_dr"].value == pytest.approx(exact, abs=estimates["marginal_dr"].standard_error / 3)
    if log_options["exits"] or horizon == 8:
        near = np.tile([0.3, 0.7], (5, 1))
        found = evaluated(lambda seen: seen @ near, log, gamma=gamma, horizon=horizon or math.inf).estimates["wdr"]
        assert covers(found, from_first_states(log, exact_values(log, near, gamma, horizon)))
    else:
        assert all("Pass --horizon 8" in estimates[name].refused for name in WEIGHTED)


def test_time_outs_without_a_next_observation_do_not_make_endings_look_likelier():
    """Each step pays 1 and is the last one time in four, so the value is 4. Logging stops after two steps."""
    episodes = [[1]] * 4 + [[0, 1]] * 3 + [[0, 0]] * 9
    ends = np.concatenate(episodes * 10)
    log = jo.from_arrays(observations=0 * ends, actions=0 * ends, rewards=ends * 0 + 1, terminated=ends, time_limit=2)
    assert evaluated("uniform", log, gamma=1, horizon=math.inf).estimates["model"].value == pytest.approx(4)


def test_states_seen_only_after_time_outs_are_not_guessed_at():
    steps, rng = np.tile(np.arange(4), 300), np.random.default_rng(0)
    log = jo.from_arrays(
        observations=steps,
        next_observations=steps + 1,
        actions=0 * steps,
        rewards=rng.normal(size=1200),
        terminated=0 * steps,
        time_limit=4,
    )
    assert all(each.refused for each in evaluated("uniform", log, gamma=0.9, horizon=math.inf).estimates.values())
    assert evaluated("uniform", log, gamma=0.9).primary


def test_an_outcome_paid_at_a_deadline():
    actions = np.random.default_rng(0).choice(2, (3000, 4))
    after = (2 * actions - 1).cumsum(axis=1)
    log = jo.from_arrays(
        observations=(after - (2 * actions - 1)).ravel(),
        actions=actions.ravel(),
        rewards=(after * (np.arange(4) == 3)).ravel(),
        terminated=np.tile([0, 0, 0, 1], 3000),
    )
    estimates = evaluated(lambda _: [0.25, 0.75], log, gamma=0.9).estimates
    assert [estimates[name].value for name in MARKOV] == pytest.approx([2 * 0.9**3] * 3, abs=0.003)


def test_an_unseen_pair_widens_the_models_interval_by_the_whole_range():
    """In 5% of the rows the state is new each time, and the policy's action was not the logged one."""
    rare = np.arange(2000) < 100
    rewards = np.random.default_rng(0).integers(2, size=2000)
    states, ends = np.where(rare, np.arange(2000) + 1, 0), np.ones(2000)
    log = jo.from_arrays(observations=states, actions=rare * 1, rewards=rewards, terminated=ends)
    estimates = evaluated(lambda _: 0, log).estimates
    widths = {name: estimates[name].high - estimates[name].low for name in ("model", "marginal_dr")}
    assert widths["model"] - widths["marginal_dr"] == pytest.approx(0.05, abs=0.005)


def test_a_policy_that_never_ends_is_refused_at_gamma_1():
    ends = np.concatenate([[0, 0, 1]] + [[1]] * 100 + [[0, 1]] * 100)
    log = jo.from_arrays(observations=0 * ends, actions=ends, rewards=1 + 0 * ends, terminated=ends)
    trial = evaluated(lambda _: 0, log, gamma=1)
    assert "do not end" in trial.estimates["model"].refused and trial.primary is None


def test_with_aliased_states_the_model_is_caught_and_weights_are_right():
    task = jo.known_task("aliased")
    trial = on_task("aliased", "best", task.sample(2000))
    assert task.value("best") == pytest.approx(0.9)
    assert trial.primary == "wdr" and all(covers(trial.estimates[name], 0.9) for name in WEIGHTED)
    for name in MARKOV:
        assert trial.estimates[name].value == pytest.approx(0.5, abs=0.05)
        assert "not the whole state" in trial.estimates[name].withheld


def test_a_far_policy_is_left_to_occupancy_weights():
    task = jo.known_task("river")
    trial = on_task("river", "best", task.sample(1000))
    assert trial.primary == "marginal_dr" and covers(trial.estimates["marginal_dr"], task.value("best"))
    assert all("too far from the log" in trial.estimates[name].refused for name in WEIGHTED)


def test_lstd_is_exact_where_values_are_linear():
    """x' = x / 2 + a and the reward is x, so always taking 1 is worth (x + 9) / 0.55 at gamma 0.9."""
    rng = np.random.default_rng(0)
    actions, path = rng.integers(2, size=(500, 8)), [rng.uniform(0, 2, 500)]
    for column in actions.T:
        path.append(path[-1] / 2 + column)
    seen, after = np.array(path[:-1]).T.ravel(), np.array(path[1:]).T.ravel()
    log = jo.from_arrays(
        observations=seen,
        next_observations=after,
        actions=actions.ravel(),
        rewards=seen,
        terminated=0 * seen,
        time_limit=8,
    )
    estimates = evaluated(lambda _: 1, log, gamma=0.9, horizon=math.inf).estimates
    exact = (path[0].mean() + 9) / 0.55
    assert [estimates[name].value for name in ("lstd", "marginal_dr")] == pytest.approx([exact] * 2, rel=0.01)
    assert "observations that repeat" in estimates["model"].refused


def test_features_and_a_behaviour_model():
    task = jo.known_task("dosing")
    log = task.sample(1000)
    result = jo.evaluate(task.policy("halfway"), log.replace(propensities=None), gamma=1, estimators=WEIGHTED + MARKOV)
    trial, truth = result.trials[0], task.sample(20_000, "halfway", seed=1).rewards.mean() * 5
    assert result.propensities == "logistic model" and trial.overlap.mean_weight == pytest.approx(1, abs=0.15)
    assert covers(trial.estimates[trial.primary], truth) and trial.gain.low > 0.5


@pytest.mark.parametrize("slanted", [False, True])
def test_a_logger_that_follows_a_threshold_does_not_make_a_useless_action_look_good(slanted):
    """The reward jumps where the logger changes its mind. A tree can follow an upright line, but not a slanted one."""
    rng = np.random.default_rng(2)
    seen = rng.normal(size=(3000, 2))
    high = abs(seen[:, 0] + slanted * seen[:, 1]) > 1
    log = one_step_log(seen, (rng.random(3000) < np.where(high, 0.9, 0.1)) * 1, rng.normal(3 * high, 0.3))
    trial = evaluated(lambda _: 1, log)
    assert "same places" in trial.estimates["wdr"].withheld if slanted else covers(trial.gain, 0)
