import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.data.episodes import check_bellman_targets, deadline, logged_value, time_limit


def timed_out_log(lengths, rewards=None, **options):
    rows = np.arange(sum(lengths))
    return jo.from_arrays(
        observations=rows,
        actions=rows % 2,
        rewards=np.ones(len(rows)) if rewards is None else rewards,
        terminated=rows < 0,
        truncated=np.isin(rows + 1, np.cumsum(lengths)),
        **options,
    )


@pytest.mark.parametrize(("lengths", "limit"), [([4, 4, 4], 4), ([4, 4, 2], 4), ([4, 3, 4], None), ([9], None)])
def test_time_limit(lengths, limit):
    assert time_limit(timed_out_log(lengths)) == limit


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [([4, 4, 4, 2], 4), ([2, 3] + [4] * 9, 4), ([2] * 9 + [3] * 5 + [4] * 3, None), ([4], None)],
)
def test_terminations_that_pile_up_at_one_length_are_a_deadline(lengths, expected):
    assert deadline(timed_out_log(lengths, episode_end="terminal")) == expected
    assert deadline(timed_out_log(lengths)) is None


def test_the_logged_value_is_unknown_past_the_time_outs():
    log = timed_out_log([4, 4, 2])
    assert logged_value(log, 0.5, 3) == 1.75
    assert logged_value(log, 0.99, None) is None


def test_an_outcome_on_time_out_rows_is_not_lost_silently():
    rewards = np.tile([0, 0, 0, 1], 20)
    with pytest.raises(jo.InputError, match=r"--episode-end terminal.*next_obs"):
        check_bellman_targets(timed_out_log([4] * 20, rewards), 0.99)
    check_bellman_targets(timed_out_log([4] * 20, rewards, episode_end="terminal"), 0.99)


def test_rewards_that_drift_through_an_episode_are_no_lost_outcome():
    log = timed_out_log([50] * 40, np.tile(np.linspace(-10, 0, 50), 40))
    check_bellman_targets(log, 0.99)
    with pytest.raises(jo.InputError, match="gamma 1"):
        check_bellman_targets(log, 1)
