"""The built-in tasks against their published values, and planning and queries in their true models."""

from dataclasses import replace

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import jaxrl_offline as jo
from jaxrl_offline.causal import planning
from jaxrl_offline.causal.planning import PlanningHorizon
from jaxrl_offline.envs.task_env import ENV_IDS
from tests.causal import exact
from tests.logs import assert_same_log

DOOR, TIGER = jo.TASKS["door"], jo.TASKS["tiger-10"]

# The returns of uniform actions, of the best agent that sees the state, and of each expert in turn.
RETURNS = {
    "door": [0.5, 1, 0.78, 1, 0, 0.5, 0.48, 0.68],
    "tiger-10": [-45.499, 10, -16.105, -45.499, 10, -100],
    "tiger-50": [-1516.67, 500, -765, -1516.67, 472.5, -4752.5, -77.5, -4202.5],
    "gridworld": [0.0011, 2.1985, 1.9151],
    "sloppy-dark-room": [0.0116, 7.5016, 6.9351],
    "hidden-treasures": [0.4487, 3.4810, 3.1847],
}


@pytest.mark.parametrize("name", jo.TASKS)
def test_a_task_has_its_known_returns_and_passes_check_env(name):
    task = jo.TASKS[name]
    uniform = np.full(task.transition.shape[:2], 1 / task.transition.shape[1])
    experts = [exact.mean_return(task, table) for table in task.experts.values()]
    found = [exact.mean_return(task, uniform), exact.seeing_optimum(task), *experts]
    assert found == pytest.approx(RETURNS[name], rel=2e-5, abs=6e-5)
    check_env(gym.make(ENV_IDS[name]).unwrapped, skip_render_check=True)


@pytest.mark.parametrize(("name", "optimum"), [("door", 0.6), ("tiger-10", 6.10769)])
def test_planning_in_the_true_model_is_optimal(name, optimum):
    task = jo.TASKS[name]
    policy = jo.plan(task.model(), task.time_limit)
    assert policy.plan.action_values(policy.start(0)).max() == pytest.approx(optimum, abs=1e-5)
    played = jo.model_value(task.model(), policy, horizon=task.time_limit, episodes=20_000)
    assert played.value == pytest.approx(optimum, abs=3 * played.standard_error)


def test_the_actor_critic_takes_over_where_backups_cost_too_much(monkeypatch):
    monkeypatch.setattr(planning, "MAX_POINT_BASED_MULTIPLICATIONS", 0)
    model = TIGER.model()
    plan = planning.make_plan(jax.random.key(0), model, 1.0, PlanningHorizon(10, 10), "auto", 3000)
    assert isinstance(plan, planning.BeliefActor)
    assert jo.model_value(model, jo.BeliefPolicy(model, plan), horizon=10, episodes=20_000).value > 5.5


def test_beliefs_and_interventions_follow_bayes_rule():
    model = TIGER.model("perfect_good")
    belief = model.update(model.start(0, -1), action=0, reward=-1, observation=0)
    left = 0.85**2 / (0.85**2 + 0.15**2)
    np.testing.assert_allclose(belief, [[left, 0, 0, 1 - left, 0, 0]], atol=1e-6)
    np.testing.assert_allclose(model.expected_rewards(belief), [-1, 10 - 110 * left, -100 + 110 * left], rtol=1e-5)
    outcomes = np.asarray(model.outcomes(belief))
    np.testing.assert_allclose(outcomes.sum(axis=(1, 2, 3)), 1, atol=1e-6)
    assert outcomes[0, 0, 1, 0] == pytest.approx(0.85 * left + 0.15 * (1 - left))
    assert outcomes[2, :, 2, 1] == pytest.approx([left / 2] * 2)
    # An observation that the model never held tells nothing.
    np.testing.assert_allclose(model.update(belief, 0, -1, 7), belief, atol=1e-6)


@pytest.mark.parametrize("source", ["tables", "gymnasium"])
def test_drawn_episodes_have_their_exact_frequencies(source):
    task = replace(TIGER, time_limit=2)
    if source == "tables":
        log = task.sample(3000, "noisy_good")
    else:
        log = jo.collect("tiger-10", "noisy_good", episodes=3000, time_limit=2)
    assert log.offline.all() and (log.first_rewards == -1).all() and log.propensities is None
    steps = list(zip(log.actions, log.rewards, log.next_observations[:, 0], strict=True))
    drawn = [(log.observations[a, 0], *steps[a:b]) for a, b in zip(log.first_rows, log.last_rows + 1, strict=True)]
    probabilities = exact.episode_probabilities(task, "noisy_good")
    assert set(drawn) <= set(probabilities)
    for episode, probability in probabilities.items():
        assert drawn.count(episode) == pytest.approx(3000 * probability, abs=1 + 4 * np.sqrt(3000 * probability))


def test_js_divergence_equals_enumeration():
    task = replace(TIGER, time_limit=2)
    other = replace(
        task, observation=np.repeat([[0.6, 0.4], [0.3, 0.7]], 3, axis=0), reward=[-1, -100, 10, -1, -100, 5]
    )
    ours, theirs = exact.episode_probabilities(task), exact.episode_probabilities(other)
    expected = sum(
        p * np.log(2 * p / (ours.get(episode, 0) + theirs.get(episode, 0))) / 2
        for side in (ours, theirs)
        for episode, p in side.items()
    )
    assert jo.js_divergence(task.model(), other.model(), horizon=2) == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize("name", ["log.h5", "log.csv", "log-v0"])
def test_collected_regimes_and_first_rewards_read_back(name, tmp_path):
    log = jo.collect("hidden-treasures", regime="offline", episodes=30, out=tmp_path / name)
    read = jo.load_dataset(tmp_path / name, categorical="obs")
    assert_same_log(read, log)
    assert read.offline.all() and set(read.first_rewards) == {0, 1}


def test_an_expert_cannot_log_online_and_other_policies_do_by_default():
    with pytest.raises(jo.InputError, match="its episodes are offline"):
        jo.collect("door", "perfect_good", regime="online", episodes=1)
    with pytest.raises(jo.InputError, match='Did you mean "perfect_good"'):
        jo.collect("door", "perfect_god", episodes=1)
    assert not jo.collect("door", "random", episodes=2).offline.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": [0.5, 0.4, 0, 0]}, "sum to 1"),
        ({"start": [0, 0, 1, 0]}, "terminal state"),
        ({"transition": np.ones((4, 4))}, r"needs \(4, any, 4\)"),
        ({"reward": [0, 0, 0, np.nan]}, "not finite"),
        ({"experts": {"mine": [[2, -1]] * 4}}, r'"mine" at \[0\]'),
        ({"time_limit": 0}, "at least 1"),
    ],
)
def test_bad_tables_are_refused(change, message):
    with pytest.raises(jo.InputError, match=message):
        replace(DOOR, **change)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda model: jo.plan(DOOR, 1), r"The model is a Task.*\.model\(\)"),
        (lambda model: jo.plan(model, 1, planner="exact"), '"planner" is'),
        (lambda model: jo.js_divergence(model, DOOR, horizon=1), "The model is a Task"),
        (lambda model: jo.model_value(model, "noisy_good", horizon=1), "The policy is a str"),
        (lambda model: jo.model_value(model, None, horizon=None), '"horizon" is None'),
        (lambda model: jo.sample_episodes(model, episodes=0, horizon=1), '"episodes" is 0'),
        (lambda model: jo.beliefs(model, {"obs": [0]}), "a causal run's policy"),
        (lambda model: jo.beliefs(model, {"obs": [0]}, colums={}), 'Did you mean "columns"'),
    ],
)
def test_a_bad_argument_is_refused_by_name(query, message):
    with pytest.raises(jo.InputError, match=message):
        query(DOOR.model())
