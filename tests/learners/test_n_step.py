"""n-step targets, set beside sums that are written out row by row."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl_offline as jo
from jaxrl_offline.data.buffer import COLUMNS, GrowingBuffer
from tests.logs import random_arrays, random_log

ROWS = 24


@jax.jit(static_argnums=3)
def targets_of(log, rows, gamma, n_step):
    """The value of a state is its number, so a target shows which state it bootstraps from."""
    batch = log.batch(rows, n_step)
    return batch.backup(gamma, batch.next_observations[:, 0]), batch.has_target


def unscaled(log):
    return log.replace(
        scaling=log.scaling.replace(observation_mean=np.zeros(1), observation_std=np.ones(1), reward_unit=1.0)
    )


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.sampled_from([2, 5]), st.sampled_from([0.0, 0.5, 0.9, 1.0]), st.booleans())
def test_a_target_sums_its_own_episodes_rewards_at_the_users_discount(seed, n_step, gamma, knows_last_state):
    rng = np.random.default_rng(seed)
    ends = np.isin(np.arange(ROWS), [*rng.choice(ROWS - 1, 4, replace=False), ROWS - 1])
    terminated, rewards, states = ends & (rng.random(ROWS) < 0.5), rng.normal(size=ROWS), np.arange(ROWS, dtype=float)
    # Each episode starts where the last one stopped, so only the log's own ends can stop a sum.
    following = {"next_observations": states + 1} if knows_last_state else {}
    arrays = {"observations": states, "actions": np.arange(ROWS) % 2, "rewards": rewards, **following}
    log = unscaled(jo.from_arrays(**arrays, terminated=terminated, truncated=ends & ~terminated))
    found, has_target = targets_of(log, np.arange(ROWS), gamma, n_step)

    usable = ~ends | terminated | knows_last_state
    assert has_target.tolist() == usable.tolist()
    for first in np.flatnonzero(usable):
        last = first
        while last - first + 1 < n_step and not ends[last] and usable[last + 1]:
            last += 1
        expected = sum(gamma**k * reward for k, reward in enumerate(rewards[first : last + 1]))
        expected += 0 if terminated[last] else gamma ** (last - first + 1) * (last + 1)
        assert found[first] == pytest.approx(expected, abs=1e-4)


def test_a_growing_buffer_stops_at_a_reset_and_at_its_newest_row():
    states = np.array([0, 1, 2, 7, 8, 9], np.float32)
    ones, never = np.ones(6), np.zeros(6, bool)
    log = jo.from_arrays(
        observations=states, actions=ones, rewards=ones, terminated=never, next_observations=states + 1
    )
    columns = {name: getattr(log, name) for name in COLUMNS}
    # Row 4 is the newest. Row 5 is older, although it seems to follow.
    buffer = GrowingBuffer(**columns, has_target=~never, episode_bounds=None, scaling=log.scaling, added=11)
    assert buffer.batch(np.arange(6), n_step=4).steps.tolist() == [3, 2, 1, 2, 1, 1]


@pytest.mark.parametrize(("n_step", "expected"), [(1, [0, 0, 0, 1]), (3, [0, 0.25, 0.5, 1])])
def test_one_round_of_fqi_sees_n_steps_ahead(n_step, expected):
    position = np.tile(np.arange(4), 50)
    actions, last = np.random.default_rng(0).integers(2, size=200), position == 3
    log = jo.from_arrays(observations=np.eye(4)[position], actions=actions, rewards=1.0 * last, terminated=last)
    learner = jo.FQI(gamma=0.5, hidden=(16,), rounds=1, steps_per_round=500, learning_rate=0.01, n_step=n_step)
    q_values = jo.train(learner, log, progress=False).policy().q_values(np.eye(4))
    np.testing.assert_allclose(q_values, np.column_stack([expected] * 2), atol=0.02)


def test_shuffled_rows_are_refused():
    order = np.random.default_rng(0).permutation(120)
    shuffled = jo.load_dataset({name: array[order] for name, array in random_arrays().items()})
    with pytest.raises(jo.InputError, match="do not lead to the row after them"):
        jo.train(jo.DQN(n_step=3), shuffled)


def test_a_column_of_next_values_is_not_broadcast():
    with pytest.raises(AssertionError, match="dimension"):
        random_log().batch(np.arange(8)).backup(0.9, np.zeros((8, 1)))
