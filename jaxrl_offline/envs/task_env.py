"""A `TaskEnv` runs a task as a Gymnasium environment. Importing this module registers the built-in tasks."""

from typing import Any

import gymnasium as gym
import numpy as np

from jaxrl_offline.envs.tasks.confounded import TASKS
from jaxrl_offline.envs.tasks.pomdp import ENTRY_POINT, Task

ENV_IDS = {name: f"jaxrl_offline/{name.title().replace('-', '')}-v0" for name in TASKS}


class TaskEnv(gym.Env):
    """This is the Gymnasium environment of a `Task`, or of the built-in task with the given name.

    `info["state"]` is the hidden state, and a reset's `info["reward"]` is what the first state emits.
    """

    def __init__(self, task: Task | str) -> None:
        self.task = TASKS[task] if isinstance(task, str) else task
        self.observation_space = gym.spaces.Discrete(self.task.observation.shape[1])
        self.action_space = gym.spaces.Discrete(self.task.transition.shape[1])
        self.state = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        """Draw a first state, and return its observation."""
        super().reset(seed=seed)
        observation, reward = self._arrive(self.task.start)
        return observation, {"state": self.state, "reward": reward}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        """Draw the next state, and return what it emits. Gymnasium's own wrapper enforces the time limit."""
        if not self.action_space.contains(action):
            raise gym.error.InvalidAction(f"{action!r} is not an action of {self.action_space}.")
        observation, reward = self._arrive(self.task.transition[self.state, action])
        return observation, reward, bool(self.task.terminal[self.state]), False, {"state": self.state}

    def _arrive(self, probabilities: np.ndarray) -> tuple[int, float]:
        self.state = self._draw(probabilities)
        return self._draw(self.task.observation[self.state]), float(self.task.reward[self.state])

    def _draw(self, probabilities: np.ndarray) -> int:
        return int(self.np_random.choice(len(probabilities), p=probabilities))


class Expert:
    """An expert is a policy function that ignores its observation, and acts on the environment's hidden state."""

    def __init__(self, env: TaskEnv, name: str) -> None:
        self._env, self._table = env, env.task.expert(name)

    def __call__(self, observation: int) -> np.ndarray:
        return self._table[self._env.state]


def first_reward(env: gym.Env, reset_info: dict[str, Any]) -> float:
    """Return the reward that came with a task's reset. Other environments, whose `info` is their own, give NaN."""
    return reset_info["reward"] if isinstance(env.unwrapped, TaskEnv) else np.nan


for _name, _id in ENV_IDS.items():
    gym.register(_id, ENTRY_POINT, max_episode_steps=TASKS[_name].time_limit, kwargs={"task": _name})
