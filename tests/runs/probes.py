"""Environments whose values can be worked out on paper."""

import gymnasium as gym
import numpy as np


class Drip(gym.Env):
    """Pays 1 at each step, whatever is done. It ends at step `ends_at`, if that is given."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2, start=3)

    def __init__(self, ends_at=None):
        self.ends_at = ends_at

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        return np.zeros(1, np.float32), 1.0, self.time == self.ends_at, False, {}


class Aim(gym.Env):
    """One step. The best action is 10 plus the observation."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Box(8, 14, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.goal, {}

    def step(self, action):
        return self.goal.copy(), -(float(action[0] - 10 - self.goal[0]) ** 2), True, False, {}


class Unseeded(Drip):
    """Ignores its seed, as a link to the outside world would."""

    def step(self, action):
        return np.random.default_rng().random(1, np.float32), *super().step(action)[1:]


class Broken(Drip):
    def step(self, action):
        raise ConnectionError("the simulator is down")


class Gauges(Drip):
    """A small feature, a large one, and a large one that does not move."""

    observation_space = gym.spaces.Box(-2000, 2000, (3,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(3)[0], {}

    def step(self, action):
        return self.np_random.uniform([0, 900, 50], [0.02, 1100, 50]).astype(np.float32), 1.0, False, False, {}


class Still(gym.Env):
    """Has Pendulum's spaces, and always shows the same observation."""

    observation_space = gym.spaces.Box(-8, 8, (3,))
    action_space = gym.spaces.Box(-2, 2, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(3, np.float32), {}

    def step(self, action):
        return np.zeros(3, np.float32), 0.0, False, False, {}


gym.register("Still-v0", Still, max_episode_steps=50)
gym.register("Gauges-v0", Gauges, max_episode_steps=50)
gym.register("Broken-v0", Broken, max_episode_steps=3)
gym.register("Drip-v0", Drip, max_episode_steps=3)
gym.register("OneDrip-v0", Drip, max_episode_steps=3, kwargs={"ends_at": 1})
gym.register("Aim-v0", Aim, max_episode_steps=1)
gym.register("Unseeded-v0", Unseeded, max_episode_steps=100, disable_env_checker=True)
