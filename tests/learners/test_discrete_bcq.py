import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_offline as jo
from jaxrl_offline.learners.discrete_bcq import mask_unlikely
from tests.corridor import STATES, corridor_log, value_iteration
from tests.logs import one_step_log


@given(st.lists(st.integers(1, 20), min_size=4, max_size=4), st.sampled_from([0, 0.31, 0.77, 1]))
def test_the_mask_keeps_likely_actions_and_always_the_likeliest(counts, threshold):
    ratios = np.array(counts) / max(counts)
    kept = np.isfinite(mask_unlikely(np.full(4, -1e30), np.log(np.float32(counts)), threshold))
    assert kept.tolist() == ((ratios > threshold) | (ratios == 1)).tolist()


@pytest.mark.parametrize(("threshold", "label"), [(0, 500), (0.3, 250), (1, -5)])
def test_the_threshold_trades_reward_against_likelihood(threshold, label):
    actions = np.repeat([-5, 250, 500], [600, 350, 50])
    learner = jo.DiscreteBCQ(hidden=(16,), threshold=threshold, learning_rate=3e-3)
    run = jo.train(learner, one_step_log(np.zeros(1000), actions, actions - 1000), steps=1500)
    assert run.policy().act(np.zeros(1), jax.random.key(0)) == label
    mixed = learner.replace(follow_log=0.5).policy(run.state()).probabilities(np.zeros(1))
    assert mixed == pytest.approx((np.array([0.6, 0.35, 0.05]) + (np.unique(actions) == label)) / 2, abs=0.03)


def test_without_a_threshold_it_approaches_value_iteration():
    log = corridor_log(exits=True, limit=8)
    learner = jo.DiscreteBCQ(hidden=(32, 32), gamma=0.8, threshold=0, batch_size=512, target_rate=0.02)
    exact = value_iteration(log, 0.8, 200)
    learned = jo.train(learner, log, steps=5000).policy().q_values(np.eye(STATES))
    np.testing.assert_allclose(learned, exact, atol=0.03 * np.ptp(exact))
