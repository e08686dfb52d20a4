import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_offline as jo
from tests.logs import assert_same_log, random_log

LOG = random_log()


def episodes_in(log):
    return {rows.tobytes() for rows in np.split(np.column_stack([log.observations, log.rewards]), log.first_rows[1:])}


@given(st.integers(1, 9), st.integers(0, 1000))
def test_each_episode_goes_whole_to_one_part_with_that_parts_own_scaling(tenths, seed):
    first, second = LOG.split(tenths / 10, seed)
    assert (first.episodes, second.episodes) == (tenths, 10 - tenths)
    assert episodes_in(first) | episodes_in(second) == episodes_in(LOG)
    np.testing.assert_allclose(first.scaling.observation_mean, first.observations.mean(axis=0), atol=1e-6)


def test_groups_stay_together_and_the_seed_fixes_the_split():
    grouped = LOG.replace(groups=np.arange(10) % 5)
    first, second = grouped.split(0.4)
    assert (len(set(first.groups)), first.episodes) == (2, 4)
    assert set(first.groups).isdisjoint(second.groups)
    assert_same_log(grouped.split(0.4, seed=0)[0], first)
    assert len({tuple(grouped.split(0.4, seed)[0].groups) for seed in range(10)}) > 3


@pytest.mark.parametrize(("share", "cause"), [(0.01, "10 episode.* leaves a part empty"), (80, '"share" is 80')])
def test_a_share_that_gives_no_two_parts_is_refused(share, cause):
    with pytest.raises(jo.InputError, match=cause):
        LOG.split(share)
