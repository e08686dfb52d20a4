"""These functions make a Gymnasium environment, and check that a log or a policy fits its spaces."""

import math

import gymnasium as gym
import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.io.arrays import with_action_bounds
from jaxrl_offline.data.names import folded, listed, numbered
from jaxrl_offline.data.naming import column_names, schema_for
from jaxrl_offline.data.observations.parts import are_alike, check_width, parts_text
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import Schema, are_text
from jaxrl_offline.data.spaces import ActionSpace, Box, Discrete
from jaxrl_offline.data.structured import FlatObservations, action_kind
from jaxrl_offline.envs.task_env import ENV_IDS
from jaxrl_offline.envs.users_envs import jax_env_of, made_by, time_limits_in
from jaxrl_offline.errors import InputError
from jaxrl_offline.user_code import Named


def make_env(env_id: str, max_steps: int | None = None) -> gym.Env:
    """Make the environment with this name from `given_env` or `stored_env`. `max_steps` replaces its time limit."""
    if pure := jax_env_of(env_id):
        return pure.as_gymnasium(max_steps)
    if isinstance(env_id, Named):
        return made_by(env_id.code, max_steps)
    if env_id.count(":") > 1:
        raise InputError('Give the environment by its Gymnasium id, such as "Pendulum-v1", or as MODULE:NAME.')
    try:
        return gym.make(ENV_IDS.get(env_id.lower().replace("_", "-"), env_id), max_episode_steps=max_steps)
    except (gym.error.Error, ImportError) as error:
        raise InputError(f'Environment "{env_id}" cannot be made: {error}') from None


def time_limit_of(env_id: str) -> int | None:
    """Return the most steps that the environment gives an episode, or None if it has no limit."""
    with make_env(env_id) as env:
        limit = next(time_limits_in(env), None)
    return limit._max_episode_steps if limit else None


def step_limit(env_id: str) -> int:
    """Return the environment's time limit, and refuse an environment that has none."""
    if not (limit := time_limit_of(env_id)):
        raise InputError(f"{env_id} has no time limit, so an episode might never end. Pass a finite --horizon.")
    return limit


def action_space_of(env: gym.Env) -> ActionSpace:
    """Return the environment's action space as a log describes it: labels, or flat bounds."""
    space = env.action_space
    if action_kind(space) == Discrete.kind:
        assert isinstance(space, gym.spaces.Discrete)
        return Discrete.of(tuple(range(space.start, space.start + space.n)))
    assert isinstance(space, gym.spaces.Box)
    return Box(space.low.ravel().astype(np.float32), space.high.ravel().astype(np.float32))


def observation_schema(env: gym.Env) -> tuple[int, Schema | None]:
    """Return how many numbers an observation holds, and what they stand for."""
    flat = FlatObservations(env.observation_space)
    if flat.has_images:
        raise InputError(
            f"The environment's observations hold {parts_text(flat.parts)}, and online agents cannot learn from "
            "images. Log episodes with collect, and train on them, with --init to go on from a run."
        )
    check_width(flat.parts)
    actions = numbered("action", math.prod(env.action_space.shape or ()))
    return len(flat.names), schema_for(flat.names, flat.categories, actions)


def adopt_spaces(buffer: ReplayBuffer, env_id: str) -> ReplayBuffer:
    """Check the log against the environment, and take the environment's action bounds."""
    space = _action_space_if_fitting(env_id, buffer.scaling, buffer.name)
    if isinstance(space, gym.spaces.Box):
        return with_action_bounds(buffer, space.low.ravel(), space.high.ravel(), owner=f"{env_id}'s")
    return buffer


def check_spaces(env_id: str, scaling: Scaling, owner: str) -> None:
    """Refuse an environment that could not take every action of a policy with these spaces."""
    space, actions = _action_space_if_fitting(env_id, scaling, owner), scaling.action_space.describe()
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


def _action_space_if_fitting(env_id: str, scaling: Scaling, owner: str) -> gym.Space:
    with make_env(env_id) as env:
        observations, space = env.observation_space, env.action_space
    flat = FlatObservations(observations)
    names, actions, schema = flat.names, scaling.action_space.describe(), scaling.schema

    def mismatch(theirs: str, ours: str) -> InputError:
        return InputError(f"{env_id} has {theirs}, but {owner} has {ours}. Check that they belong together.")

    if flat.has_images or scaling.parts:
        if not are_alike(flat.parts, scaling.parts):
            raise mismatch(parts_text(flat.parts), parts_text(scaling.parts))
    elif len(names) != scaling.width:
        raise mismatch(f"observations of shape {observations.shape or (len(names),)}", f"{scaling.width} features")
    if schema and (schema.allowed or any(are_text(column.categories) for column in schema.columns)):
        raise mismatch("observations that are plain numbers", "text categories or allowed columns")
    if schema and not schema.ordered and list(map(folded, names)) != list(map(folded, column_names(scaling))):
        raise InputError(
            f"{owner} has its columns in alphabetical order ({listed(column_names(scaling))}), which need not be "
            f"{env_id}'s. When training, list them in the environment's order: --column obs=A,B and --column action=."
        )
    if actions["kind"] == Box.kind:
        if not isinstance(space, gym.spaces.Box) or space.low.size != len(actions["low"]):
            raise mismatch(f"the actions {space}", f"{len(actions['low'])} continuous action column(s)")
    elif not isinstance(space, gym.spaces.Discrete):
        raise mismatch(f"the actions {space}", "discrete ones")
    elif strays := [label for label in actions["labels"] if not (isinstance(label, int) and space.contains(label))]:
        raise mismatch(f"the actions {space}", f"the action {strays[0]}")
    return space
