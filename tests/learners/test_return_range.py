import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_offline as jo
from jaxrl_offline.learners.return_range import RewardExtremes

rewards = st.integers(-5, 5)


def return_range(ongoing, terminal, gamma, steps):
    flags = np.array([False] * len(ongoing) + [True] * len(terminal))
    log = jo.from_arrays(
        observations=flags, actions=flags, rewards=ongoing + terminal, terminated=flags, truncated=~flags
    )
    return [float(end * log.scaling.reward_unit) for end in RewardExtremes.of(log).return_range(gamma, steps)]


@given(
    st.lists(rewards, min_size=1, max_size=3),
    st.lists(rewards, max_size=3),
    st.sampled_from([0, 0.5, 0.9, 1]),
    st.integers(0, 5),
)
def test_the_range_matches_enumeration(ongoing, terminal, gamma, steps):
    episodes = list(itertools.product(ongoing, repeat=steps))
    episodes += [episode for length in range(steps) for episode in itertools.product(*[ongoing] * length, terminal)]
    returns = [sum(gamma**time * reward for time, reward in enumerate(episode)) for episode in episodes]
    assert return_range(ongoing, terminal, gamma, steps) == pytest.approx([min(returns), max(returns)], abs=1e-4)


@pytest.mark.parametrize(
    ("ongoing", "terminal", "gamma", "expected"),
    [
        ([0], [0, 1], 1, [0, 1]),
        ([1], [1], 0.9, [1, 10]),
        ([-1], [], 0.5, [-2, -2]),
        ([-1], [3], 1, [-math.inf, 3]),
        ([], [-100, 100], 0.99, [-100, 100]),
    ],
)
def test_infinite_horizons(ongoing, terminal, gamma, expected):
    assert return_range(ongoing, terminal, gamma, math.inf) == pytest.approx(expected, rel=1e-5)
