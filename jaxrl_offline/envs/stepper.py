"""Rollouts, collection and online agents all step their Gymnasium environments through a `Stepper`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import jax
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import create_empty_array

from jaxrl_offline.data.observations.parts import Observations, take
from jaxrl_offline.data.structured import FlatObservations
from jaxrl_offline.envs.task_env import first_reward
from jaxrl_offline.errors import InputError


class Stepper:
    """A stepper advances several environments together, and gives their observations as a log holds them.

    The caller starts each episode, with a seed of its own choice, so that no result depends on how episodes are
    batched. An environment stands idle until then, and again once its episode has ended. The caller closes them.
    """

    observations: Observations
    """Each environment's latest observation. A reset or a step replaces this array, and never changes it."""
    playing: np.ndarray
    """For each environment, whether its episode is under way. It is replaced in the same way."""

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        flat = FlatObservations(envs[0].observation_space)
        space = flat.space
        # A plain array's columns are in order already, and batching casts it, so it takes the quicker way.
        is_plain = isinstance(envs[0].observation_space, gym.spaces.Box) and not flat.has_images
        flatten = np.ravel if is_plain else flat.flatten
        makers = [partial(_Slot, env, flatten, space) for env in envs]
        self._vector = SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.DISABLED)
        self._slots: list[Any] = self._vector.envs
        self._ended: np.ndarray | None = None
        self.observations = _copied(self._vector.reset(options={"idle": True})[0])
        self.playing = np.zeros(len(envs), bool)

    def reset(self, seeds: Mapping[int, int | None]) -> None:
        """Start an episode in each of these environments, by index. With None, its generator goes on unseeded."""
        chosen = np.zeros_like(self.playing)
        chosen[list(seeds)] = True
        rows, _ = self._vector.reset(seed=list(map(seeds.get, range(len(chosen)))), options={"reset_mask": chosen})
        self.observations, self.playing = _copied(rows), self.playing | chosen
        if self._ended is not None and not (self._ended & ~chosen).any():
            self._ended = None

    def step(self, actions: Sequence[Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Take one action in each environment that is playing, and return the rewards, terminations and truncations.

        An idle environment ignores its action, keeps its observation and earns 0.
        """
        if self._ended is not None:  # Gymnasium steps a batch only once all its ended episodes have been reset.
            self._vector.reset(options={"reset_mask": self._ended, "idle": True})
        taken = [action if playing else None for action, playing in zip(actions, self.playing.tolist(), strict=True)]
        rows, rewards, terminated, truncated, _ = self._vector.step(taken)
        self.observations, self._ended = _copied(rows), None
        if np.count_nonzero(ended := terminated | truncated):
            self._ended, self.playing = ended, self.playing & ~ended
        return rewards, terminated, truncated

    def abandon(self, index: int) -> None:
        """Leave an environment's episode unfinished, so that it stands idle until its next reset."""
        self.playing = self.playing & (np.arange(len(self.playing)) != index)

    def raw_observation(self, index: int) -> Any:
        """Return an environment's latest observation as it gave it, which may be nested."""
        return self._slots[index].observation

    def first_rewards(self) -> np.ndarray:
        """Return the reward that came with each environment's latest reset, which is NaN except in a `Task`."""
        return np.array([slot.first_reward for slot in self._slots])


class _Slot(gym.Env):
    """This adapts an environment to a batch: it can stand idle, and its observations are flat.

    Its `info` is dropped, as batching that is slow, and fails if its types change between steps.
    """

    def __init__(self, env: gym.Env, flatten: Callable[[Any], Observations], space: gym.Space) -> None:
        self.observation_space, self.action_space = space, env.action_space
        self.observation: Any = None
        self.first_reward = np.nan
        self._env, self._flatten, self._row = env, flatten, take(create_empty_array(space), 0)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if not (options and options.get("idle")):
            self.observation, info = _checked(self._env.reset(seed=seed), 2)
            self._row, self.first_reward = self._flatten(self.observation), first_reward(self._env, info)
        return self._row, {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if action is None:
            return self._row, 0.0, False, False, {}
        self.observation, reward, terminated, truncated, _ = _checked(self._env.step(action), 5)
        self._row = self._flatten(self.observation)
        return self._row, reward, terminated, truncated, {}


def _checked(result: Any, length: int) -> Any:
    if not (isinstance(result, tuple | list) and len(result) == length and isinstance(result[-1], Mapping | None)):
        raise InputError(
            "The environment must follow Gymnasium's interface, not the older Gym's: reset returns (observation, "
            "info), and step (observation, reward, terminated, truncated, info)."
        )
    return result


def _copied(observations: Observations) -> Observations:
    return observations.copy() if isinstance(observations, np.ndarray) else jax.tree.map(np.copy, observations)


def env_actions(actions: np.ndarray, space: gym.Space) -> Sequence[Any]:
    """Turn a batch of flat actions into what environments take: plain integers, or arrays of the space's shape."""
    if isinstance(space, gym.spaces.Discrete):
        return actions.ravel().tolist()
    return list(actions.reshape(-1, *space.shape or ()))
