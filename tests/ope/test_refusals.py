import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.ope.estimators.fqe import FQEFit, not_converged, unlogged_actions
from tests.corridor import STATES, TablePolicy, corridor_log
from tests.logs import one_step_log
from tests.ope.judging import problem_of


class Linear(jo.Policy):
    slope: float
    intercept: float

    def act(self, observation, key):
        return self.slope * observation + self.intercept


class Sign(jo.Policy):
    sign: int

    def act(self, observation, key):
        return (self.sign * observation[0] > 0).astype(jnp.int32)


def refusal(policy, log, **options):
    result = jo.evaluate(policy, log, estimators="fqe", **options).trials[0].estimates["fqe"]
    assert result.value is None
    return result.refused


def support(policy, log, gamma=0.9):
    return unlogged_actions(problem_of(policy, log, gamma))


def test_an_action_absent_from_the_log():
    policy = TablePolicy(np.tile([0.45, 0.5, 0.05], (STATES, 1)))
    assert "such as action 2 at" in refusal(policy, corridor_log(exits=True, limit=20))


def test_an_action_absent_from_one_state_matters_only_if_the_policy_takes_it():
    log = corridor_log(exits=True, limit=20, behaviour=np.array([0.5, 0.5, 0.5, 1, 0.5]))
    assert support(TablePolicy(np.eye(2)[[0, 1, 1, 1, 0]]), log) is None
    assert "action 0 at the observation [0, 0, 0, 1, 0]" in refusal(TablePolicy(np.eye(2)[[1, 1, 1, 0, 1]]), log)


def test_among_many_actions_one_absent_by_chance_is_not_held_against_the_policy():
    states, always_0 = np.repeat(np.arange(100), 30), Sign(0)
    at_random = np.random.default_rng(0).integers(34, size=3000)
    assert support(always_0, one_step_log(states, at_random, np.zeros(3000))) is None
    assert "never logged:" in support(always_0, one_step_log(states, states % 34, np.zeros(3000)))


def test_an_unlogged_action_matters_only_where_the_policy_goes():
    """From state 0, action 1 leads to state 1, where only action 0 was logged. Action 0 ends the episode."""
    log = jo.from_arrays(
        observations=np.eye(2)[[0, 0, 1] * 50],
        actions=[0, 1, 0] * 50,
        rewards=np.zeros(150),
        terminated=[1, 0, 1] * 50,
        truncated=np.zeros(150),
    )
    assert support(TablePolicy(np.eye(2)[[0, 1]]), log) is None
    assert "never logged" in support(TablePolicy(np.eye(2)[[1, 1]]), log)


def test_continuous_actions_far_from_the_logged_ones():
    rng = np.random.default_rng(0)
    observations = rng.uniform(-1, 1, 3000)
    log = one_step_log(observations, observations + rng.normal(0, 0.05, 3000), np.zeros(3000))
    assert support(Linear(1, 0.03), log) is None
    assert "never logged in similar states" in refusal(Linear(-1, 0), log)
    assert "such as action [5]" in refusal(Linear(0, 5), log)


def test_discrete_actions_logged_only_elsewhere():
    observations = np.random.default_rng(0).normal(size=3000)
    log = one_step_log(observations, (observations > 0).astype(int), np.zeros(3000))
    assert support(Sign(1), log) is None
    assert "never logged in similar states" in refusal(Sign(-1), log)


@pytest.mark.parametrize("options", [{"steps": 1000}, {"steps": 11_000, "fqe": {"decay_steps": 10**6}}])
def test_a_fit_that_has_not_converged(options):
    policy, log = TablePolicy(np.eye(2)[[1] * STATES]), corridor_log(exits=False, limit=8)
    assert "has not converged" in refusal(policy, log, gamma=0.99, horizon=math.inf, **options)


@pytest.mark.parametrize(
    ("horizon", "estimates", "spread", "refused"),
    [
        (200, [45, 80, 85, 80, 80], 15, True),
        (200, [45, 80, 85, 84, 84], 15, False),
        (200, [45, 80, 85, 80, 80], 60, False),
        (None, [0, 78, 95, 99, 100], 15, False),
    ],
    ids=["wandering", "settled", "noisy rewards", "a geometric approach"],
)
def test_an_estimate_that_wandered_before_it_froze(horizon, estimates, spread, refused):
    readings = dict(zip([1, 7500, 15_000, 22_500, 30_000], estimates, strict=True))
    reason = not_converged(jo.FQE(gamma=0.99, horizon=horizon), readings, 30_000, 100, spread)
    assert "wandered by 5" in reason if refused else reason is None


def test_a_fit_that_turns_non_finite():
    policy, log = TablePolicy(np.eye(2)[[1] * STATES]), corridor_log(exits=False, limit=8)
    assert "non-finite" in refusal(policy, log, steps=500, fqe={"learning_rate": 1e30})


@pytest.mark.parametrize(
    ("action", "value", "reason"),
    [(1, 10, None), (0, 0, None), (0, 10, "highest possible"), (1, -3, "lowest possible"), (0, 5, None)],
)
def test_values_at_an_end_of_the_range_need_rewards_to_match(action, value, reason):
    """One state, in which the reward is the action: at gamma 0.9, returns lie in [0, 10]."""
    actions, zeros = np.tile([0, 1], 50), np.zeros(100)
    log = jo.from_arrays(
        observations=zeros + 1, next_observations=zeros + 1, actions=actions, rewards=actions, terminated=zeros
    )
    fqe = jo.FQE(gamma=0.9, hidden=())
    problem = problem_of(TablePolicy(np.eye(2)[[action]]), log, 0.9)
    inputs = fqe.inputs(log, *problem.target.actions)
    inputs = inputs.replace(value_offset=value / log.scaling.reward_unit)
    state = jax.tree.map(jnp.zeros_like, fqe.init(jax.random.key(0), log, inputs))
    found = FQEFit(fqe, log, inputs, state, 2000, {1500: value, 2000: value}).refusal(problem)
    assert found is None if reason is None else reason in found


def test_a_fit_that_diverges():
    """A line cannot fit the chain 1, 2, 4, 4, ... when the log seldom reaches 4, and its slope grows without end."""
    episodes = [[1, 2, 4]] * 500 + [[1, 2, 4, 4, 4]] * 10
    observations = np.concatenate([states[:-1] for states in episodes])
    log = jo.from_arrays(
        observations=observations,
        next_observations=np.concatenate([states[1:] for states in episodes]),
        actions=np.zeros(len(observations), int),
        rewards=observations == 2,
        terminated=np.zeros(len(observations)),
    )
    always = Sign(0)
    assert "run into the highest possible return" in refusal(always, log, gamma=0.9, fqe={"hidden": []})
    assert jo.evaluate(always, log, gamma=0.9).trials[0].estimates["fqe"].value == pytest.approx(0.9, abs=0.05)


def test_errors_that_cancel_over_the_log_but_not_where_the_policy_goes():
    """The reward is -a^2, so the action 0 is worth 0. A line through the log says -1/3."""
    actions = np.random.default_rng(0).uniform(-1, 1, 3000)
    log, options = one_step_log(np.arange(3000) / 3000, actions, -(actions**2)), {"estimators": "fqe", "steps": 1500}
    assert "add up to +0.3" in refusal(Linear(0, 0), log, steps=1500, fqe={"hidden": []})
    assert jo.evaluate(Linear(0, 0), log, **options).trials[0].estimates["fqe"].value == pytest.approx(0, abs=0.01)


def test_the_budget_follows_the_effective_horizon():
    log = corridor_log(exits=False, limit=8, episodes=5)
    slow = jo.FQE(gamma=0.999).steps_needed(log)
    assert slow == pytest.approx(10 * jo.FQE(gamma=0.99).steps_needed(log), rel=0.05)
    assert jo.FQE(gamma=1, horizon=1000).steps_needed(log) == pytest.approx(slow, rel=0.01)
    with pytest.raises(jo.InputError, match="Lower --gamma"):
        jo.FQE(gamma=0.999999).steps_needed(log)
