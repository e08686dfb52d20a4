"""The tabular learners, against value iteration and against answers worked out on paper."""

import jax
import numpy as np
import pytest

import jaxrl_offline as jo
from tests.corridor import STATES, corridor_log, value_iteration
from tests.logs import one_step_log, random_log


def probabilities(learner, log, observations, steps=100):
    return np.asarray(jo.train(learner, log, steps=steps).policy().probabilities(np.array(observations, np.float32)))


def test_planning_is_value_iteration_in_the_counted_model():
    log = corridor_log(exits=True, limit=20, episodes=300)
    run, q = jo.train(jo.ModelBased(gamma=0.9), log, steps=300), value_iteration(log, 0.9, 300)
    state = run.state()
    values = state.values * state.scaling.reward_unit
    assert values == pytest.approx(q.max(axis=1)[state.observations.argmax(axis=1)], rel=1e-4)
    np.testing.assert_array_equal(run.policy().probabilities(np.eye(STATES)), np.eye(2)[q.argmax(axis=1)])


@pytest.mark.parametrize(
    ("learner", "expected"),
    [
        (jo.ModelBased(), [0, 0, 1, 0]),
        (jo.ModelBased(penalty=1.5), [0, 1, 0, 0]),
        (jo.BCQL(threshold=0), [0, 0, 1, 0]),
        (jo.BCQL(threshold=0.3), [0, 1, 0, 0]),
        (jo.BCQL(threshold=1), [1, 0, 0, 0]),
        (jo.SPIBB(rare_visits=29), [0, 0.95, 0.05, 0]),
        (jo.SPIBB(rare_visits=30), [0.65, 0.3, 0.05, 0]),
        (jo.MBS(rare_visits=20), [0, 1, 0, 0]),
    ],
)
def test_each_rule_of_choice(learner, expected):
    """In state 0 the actions were seen 65, 30, 5 and 0 times. Every reward is negative, so unseen must not mean 0."""
    actions = np.repeat([0, 1, 2, 3], [65, 30, 5, 10])
    log = one_step_log(actions == 3, actions, np.array([-3, -2, -1.5, -4])[actions])
    assert probabilities(learner, log, [0]) == pytest.approx(expected)


def test_mbs_avoids_a_rare_state_that_bcql_trusts():
    """Action 1 leads to one of ten states, each seen five times, which pay 2. Action 0 pays 1 at once."""
    rows = [(0, 0, 1, 1)] * 50 + [row for visit in range(50) for row in ((0, 1, 0, 0), (1 + visit % 10, 0, 2, 1))]
    observations, actions, rewards, ends = np.array(rows).T
    log = jo.from_arrays(observations=observations, actions=actions, rewards=rewards, terminated=ends)
    assert [probabilities(learner, log, [0]).argmax() for learner in (jo.MBS(), jo.BCQL())] == [0, 1]


def test_undiscounted_a_free_loop_is_not_taken_for_the_goal():
    ends = np.tile([0, 1], 30)
    log = jo.from_arrays(observations=0 * ends, actions=ends, rewards=ends + 0.0, terminated=ends)
    assert probabilities(jo.ModelBased(gamma=1), log, [0]).argmax() == 1


def test_every_state_is_found_and_memory_follows_the_transitions():
    rng = np.random.default_rng(0)
    states = np.unique(rng.integers(-30, 30, (40_000, 3)), axis=0)
    best = rng.integers(2, size=len(states))
    actions = np.tile([0, 1], len(states))
    log = one_step_log(states.repeat(2, axis=0), actions, actions == best.repeat(2))
    prepared = jo.BCQL().prepared(log)
    assert sum(np.asarray(array).nbytes for array in jax.tree.leaves(prepared)) < 100 * log.steps
    found = probabilities(jo.BCQL(), log, [*states, [0.5, 0, 0], [99, 0, 0], [-99, 0, 0]], steps=1)
    np.testing.assert_array_equal(found, [*np.eye(2)[best], *[[0.5, 0.5]] * 3])


def test_observations_that_never_repeat_are_refused():
    with pytest.raises(jo.InputError, match="Bin the numeric features"):
        jo.train(jo.SPIBB(), random_log())
