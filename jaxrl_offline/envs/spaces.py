"""Make a Gymnasium environment, and check that a log or a policy belongs to it."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from jaxrl_offline.data.arrays import with_action_bounds
from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.spaces import Box
from jaxrl_offline.errors import InputError


def make_env(env_id: str, max_steps: int | None = None) -> gym.Env:
    if not isinstance(env_id, str):
        raise InputError('Give the environment by its Gymnasium id, such as "Pendulum-v1". Register your own first.')
    try:
        return gym.make(env_id, max_episode_steps=max_steps)
    except (gym.error.Error, ImportError) as error:
        raise InputError(f'Environment "{env_id}" cannot be made: {error}') from None


def step_limit(env_id: str) -> int:
    with make_env(env_id) as env:
        spec = env.spec
    if not spec or not spec.max_episode_steps:
        raise InputError(f"{env_id} has no time limit, so an episode might never end. Pass a finite --horizon.")
    return spec.max_episode_steps


def adopt_spaces(buffer: ReplayBuffer, env_id: str) -> ReplayBuffer:
    """Check the log against the environment, and take the environment's action bounds."""
    space = _action_space_if_fitting(env_id, buffer.observation_size, buffer.action_space.describe(), buffer.name)
    if isinstance(space, gym.spaces.Box):
        return with_action_bounds(buffer, space.low.ravel(), space.high.ravel(), owner=f"{env_id}'s")
    return buffer


def check_spaces(env_id: str, observation_size: int, actions: dict[str, Any], owner: str) -> None:
    """Refuse an environment that could not take every action of a policy with these spaces."""
    space = _action_space_if_fitting(env_id, observation_size, actions, owner)
    if isinstance(space, gym.spaces.Box):
        low, high = space.low.ravel(), space.high.ravel()
        if (actions["low"] < low - 1e-6 * np.abs(low)).any() or (actions["high"] > high + 1e-6 * np.abs(high)).any():
            raise InputError(
                f"{owner} has actions from {actions['low']} to {actions['high']}, outside {env_id}'s bounds, "
                f"{low.tolist()} to {high.tolist()}. Check that they belong together."
            )


def check_actions(actions: np.ndarray, space: gym.Space) -> None:
    """Refuse a batch of a policy's actions that the environment would misread."""
    whole = actions.dtype.kind in "biu"
    if isinstance(space, gym.spaces.Discrete):
        fits = whole and actions[0].size == 1 and all(space.contains(int(label)) for label in np.unique(actions))
    else:
        fits = whole != isinstance(space, gym.spaces.Box) and actions[0].size == math.prod(space.shape or ())
    if not fits or not np.isfinite(actions).all():
        raise InputError(
            f"A policy gave actions such as {np.unique(actions)[-3:]}, which are not finite ones of {space}."
        )


def _action_space_if_fitting(env_id: str, observation_size: int, actions: dict[str, Any], owner: str) -> gym.Space:
    with make_env(env_id) as env:
        observations, space = env.observation_space, env.action_space

    def mismatch(theirs: str, ours: str) -> InputError:
        return InputError(f"{env_id} has {theirs}, but {owner} has {ours}. Check that they belong together.")

    if observations.shape is None or math.prod(observations.shape) != observation_size:
        raise mismatch(f"observations of shape {observations.shape}", f"{observation_size} features")
    if actions["kind"] == Box.kind:
        if not isinstance(space, gym.spaces.Box) or space.low.size != len(actions["low"]):
            raise mismatch(f"the actions {space}", f"{len(actions['low'])} continuous action column(s)")
    elif not isinstance(space, gym.spaces.Discrete):
        raise mismatch(f"the actions {space}", "discrete ones")
    elif strays := [label for label in actions["labels"] if not space.contains(label)]:
        raise mismatch(f"the actions {space}", f"the action {strays[0]}")
    return space
