import gymnasium as gym
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_offline.envs.stepper import Stepper


class Countdown(gym.Env):
    """Its seed is its episode's length. It refuses to step outside an episode, and its `info` cannot be batched."""

    observation_space = gym.spaces.Box(0, 9, (1,), np.uint8)
    action_space = gym.spaces.Discrete(10)
    left = 0

    def reset(self, *, seed=None, options=None):
        self.left = seed
        return np.array([self.left]), {}

    def step(self, action):
        assert self.left > 0
        self.left -= 1
        return np.array([self.left]), action, self.left == 0, False, {"ragged": np.zeros(self.left)}


@given(st.lists(st.dictionaries(st.integers(0, 2), st.integers(1, 3)), max_size=12))
def test_an_environment_moves_only_between_its_reset_and_its_end(moves):
    """Each move resets some environments, or if it names none, takes a step."""
    stepper, left = Stepper([Countdown() for _ in range(3)]), np.zeros(3, int)
    for seeds in [*moves, {}, {}]:
        earlier, copy = stepper.observations, stepper.observations.copy()
        if seeds:
            stepper.reset(seeds)
            left[list(seeds)] = list(seeds.values())
        else:
            rewards, terminated, _ = stepper.step([7, 8, 9])
            assert (rewards.tolist(), terminated.tolist()) == (((left > 0) * [7, 8, 9]).tolist(), (left == 1).tolist())
            left -= left > 0
        assert (stepper.observations.ravel().tolist(), stepper.playing.tolist()) == (left.tolist(), (left > 0).tolist())
        np.testing.assert_array_equal(earlier, copy)
