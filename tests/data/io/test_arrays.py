import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_offline as jo
from jaxrl_offline.data.episodes import episode_returns
from jaxrl_offline.data.spaces import Box
from tests.logs import one_step_log, random_arrays

episode_lists = st.lists(
    st.tuples(st.lists(st.integers(-9, 9), min_size=1, max_size=5), st.sampled_from(["end", "timeout", "both"])),
    min_size=1,
    max_size=6,
)


@given(episode_lists, st.booleans())
def test_no_episode_or_reward_is_lost(episodes, flag_the_last):
    rewards = np.concatenate([rewards for rewards, _ in episodes])
    last_rows = np.cumsum([len(rewards) for rewards, _ in episodes]) - 1
    terminated, truncated = np.zeros((2, len(rewards)), bool)
    for row, (_, ending) in zip(last_rows, episodes, strict=True):
        if flag_the_last or row < last_rows[-1]:
            terminated[row], truncated[row] = ending != "timeout", ending != "end"
    rows = np.arange(len(rewards))

    log = jo.from_arrays(
        observations=rows, actions=rows % 2, rewards=rewards, terminated=terminated, truncated=truncated
    )

    assert log.last_rows.tolist() == last_rows.tolist()
    assert log.terminated.tolist() == terminated.tolist()
    assert episode_returns(log).tolist() == [sum(rewards) for rewards, _ in episodes]
    assert episode_returns(log, 0.5, 2).tolist() == [r[0] + 0.5 * sum(r[1:2]) for r, _ in episodes]
    inside = ~np.isin(rows, last_rows)
    assert log.next_observations[inside, 0].tolist() == (rows[inside] + 1).tolist()
    assert log.has_target.tolist() == (inside | terminated).tolist()


def test_unmarked_time_outs_are_found_from_next_observations():
    arrays = random_arrays()
    del arrays["timeouts"]
    log = jo.load_dataset(arrays)
    assert log.episode_lengths.tolist() == [12] * 10
    assert log.terminated.sum() == 5


def test_a_time_limit_restarts_after_each_termination():
    rows = np.arange(10)
    log = jo.from_arrays(observations=rows, actions=rows % 2, rewards=rows, terminated=rows == 1, time_limit=3)
    assert log.episode_lengths.tolist() == [2, 3, 3, 2]


def test_episode_end_terminal_turns_time_outs_into_terminations():
    assert jo.load_dataset(random_arrays(), episode_end="terminal").terminated.sum() == 10


def test_the_buffer_does_not_share_memory_with_the_callers_arrays():
    arrays = random_arrays("continuous")
    log = jo.load_dataset(arrays)
    for name in ("observations", "actions", "rewards", "next_observations"):
        assert not np.shares_memory(getattr(log, name), arrays[name])


def test_labels_are_kept_and_gaps_between_them_are_not_actions():
    log = one_step_log(np.zeros(3), np.array([500, 0, 250]), np.zeros(3))
    assert log.action_space.labels.tolist() == [0, 250, 500]


def test_whole_numbers_stored_as_floats_are_ambiguous():
    with pytest.raises(jo.InputError, match="--actions discrete or --actions continuous"):
        one_step_log(np.zeros(3), np.array([0.0, 250.0, 500.0]), np.zeros(3))


def test_bounds_are_per_dimension_and_may_be_asymmetric():
    actions = np.array([[2.5, -7.0], [9.5, -1.0]])
    from_data = one_step_log(np.zeros(2), actions, np.zeros(2)).action_space
    assert (from_data.low.tolist(), from_data.high.tolist()) == ([2.5, -7], [9.5, -1])
    stated = one_step_log(np.zeros(2), actions, np.zeros(2), action_bounds=([2, -8], [10, np.inf])).action_space
    assert (stated.low.tolist(), stated.high.tolist()) == ([2, -8], [10, -1])


@given(st.integers(-100, 100), st.integers(0, 50), st.floats(0, 1))
def test_decoding_undoes_encoding(low, width, share):
    box = Box(np.float32([low]), np.float32([low + width]))
    action = np.float32([low + share * width])
    encoded = box.encode(action)
    assert encoded == pytest.approx(2 * share - 1 if width else 0, abs=1e-4)
    assert box.decode(encoded) == pytest.approx(action, abs=1e-4)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("rewards", np.where(np.arange(120) == 7, np.nan, 0), r'"rewards", row 7 .* nan'),
        ("observations", np.full((120, 4), np.inf), r'"observations", row 0, column 0 .* inf'),
        ("rewards", np.full(120, 1e300), "finite in float32"),
        ("rewards", np.zeros(119), '"rewards" has 119 rows, but "observations" has 120'),
        ("rewards", np.zeros((120, 2)), "one number per step"),
        ("rewards", np.zeros(0), "at least one step"),
        ("terminals", np.full(120, 0.5), "must be 0 or 1"),
        ("actions", np.array(["left"] * 120), "not real numbers"),
        ("observations", np.zeros((120, 8, 8)), "Images"),
        ("next_observations", np.zeros((120, 3)), "has 3 columns"),
    ],
)
def test_bad_arrays_are_named(key, value, message):
    with pytest.raises(jo.InputError, match=message):
        jo.load_dataset(random_arrays() | {key: value})


@pytest.mark.parametrize("dtype", [np.float32, int, bool])
def test_one_hot_actions_are_a_choice(dtype):
    chosen = np.array([2, 0, 2, 3])
    log = one_step_log(np.zeros(4), np.eye(4, dtype=dtype)[chosen], np.zeros(4))
    assert (log.actions.tolist(), log.action_space.labels.tolist()) == (chosen.tolist(), [0, 2, 3])
    amounts = one_step_log(np.zeros(4), np.eye(4, dtype=dtype)[chosen], np.zeros(4), action_kind="continuous")
    assert amounts.actions.shape == (4, 4)


def test_flags_that_are_not_one_hot_are_ambiguous():
    with pytest.raises(jo.InputError, match="not one 1 in every row"):
        one_step_log(np.zeros(3), np.float32([[0, 1], [0, 0], [1, 0]]), np.zeros(3))
