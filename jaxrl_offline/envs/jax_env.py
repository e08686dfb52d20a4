"""A pure JAX environment has the interface of gymnax, whose functions take a key, a state and parameters."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl_offline.draws import seed_key
from jaxrl_offline.errors import InputError, shortened

_LIMIT = "max_steps_in_episode"


class Transition(NamedTuple):
    """A transition is what one step of a JAX environment gives."""

    observation: Any
    state: Any
    reward: Array
    terminated: Array
    truncated: Array
    is_unclear: Array
    """Whether the time limit ended the episode in a way that hides its last observation, and any termination."""


@dataclass(frozen=True, eq=False)
class JaxEnv:
    """This is a user's pure JAX environment with its parameters."""

    env: Any
    params: Any
    programs: dict[Any, Callable[..., Any]] = field(default_factory=dict)
    """What has been compiled for it. Kept here, the programs are freed with it."""

    @classmethod
    def of(cls, given: Any) -> Self | None:
        """Recognise an environment, alone or paired with parameters as by `gymnax.make`. Anything else gives None."""
        is_pair = isinstance(given, tuple) and len(given) == 2
        env = given[0] if is_pair else given
        methods = ("reset", "step", "observation_space", "action_space")
        if isinstance(env, type) or not all(callable(getattr(env, name, None)) for name in methods):
            return None
        return cls(env, given[1] if is_pair else getattr(env, "default_params", None))

    @property
    def time_limit(self) -> int | None:
        """Return the most steps that the parameters give an episode, if they say."""
        limit = getattr(self.params, _LIMIT, None)
        return None if limit is None else int(limit)

    @property
    def spaces(self) -> tuple[gym.Space, gym.Space]:
        """Return the spaces of observations and of actions, as Gymnasium's."""
        with jax.ensure_compile_time_eval():  # Bounds are often JAX arrays, and this is also read while tracing.
            return _as_space(self.env.observation_space(self.params)), _as_space(self.env.action_space(self.params))

    def lasting(self, steps: int | None) -> "JaxEnv":
        """Return the environment with room for this many steps. A limit is never lowered, as dynamics may read it."""
        if not steps or steps <= (self.time_limit or steps):
            return self
        if hasattr(self.params, "_replace"):
            return JaxEnv(self.env, self.params._replace(**{_LIMIT: steps}))
        return JaxEnv(self.env, dataclasses.replace(self.params, **{_LIMIT: steps}))

    def reset(self, key: PRNGKeyArray) -> tuple[Any, Any]:
        """Return an episode's first observation and state."""
        match self.env.reset(key, self.params):
            case observation, state:
                return observation, state
        raise InputError(f"The reset of {type(self.env).__name__} must return (observation, state).")

    def step(self, key: PRNGKeyArray, state: Any, action: Array, time: Array) -> Transition:
        """Take an episode's step number `time`, counting from 0. At an end, the state may be another episode's."""
        match self.env.step(key, state, action, self.params):
            case observation, state, reward, terminated, truncated, info:
                if isinstance(info, Mapping):
                    observation = info.get("final_observation", observation)
                is_unclear = jnp.bool(False)
            case observation, state, reward, done, _:  # As in gymnax before version 1.
                at_the_limit = time + 1 >= self.time_limit if self.time_limit else False
                is_unclear = truncated = jnp.logical_and(done, at_the_limit)
                terminated = jnp.logical_and(done, ~truncated)
            case _:
                raise InputError(
                    f"The step of {type(self.env).__name__} must return (observation, state, reward, terminated, "
                    "truncated, info), or the same with one flag for both ends."
                )
        flags = (jnp.asarray(flag, bool).reshape(()) for flag in (terminated, truncated, is_unclear))
        return Transition(observation, state, jnp.asarray(reward, jnp.float32).reshape(()), *flags)

    def as_gymnasium(self, max_steps: int | None) -> gym.Env:
        """Return a Gymnasium environment that takes the same steps, one call at a time."""
        env, limit = _StepByStep(self.lasting(max_steps)), max_steps or self.time_limit
        return gym.wrappers.TimeLimit(env, limit) if limit else env


class _StepByStep(gym.Env):
    """This runs a JAX environment for callers that act between its steps, as `collect` and online agents do."""

    def __init__(self, env: JaxEnv) -> None:
        self.observation_space, self.action_space = env.spaces
        self._reset = jax.jit(lambda seed: env.reset(seed_key(seed)))
        self._step = jax.jit(lambda seed, *arguments: env.step(seed_key(seed), *arguments))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        (observation, self._state), self._time = self._reset(self._next_seed()), 0
        return jax.device_get(observation), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self._step(self._next_seed(), self._state, np.asarray(action), self._time)
        self._state, self._time = step.state, self._time + 1
        if step.is_unclear:
            raise InputError(
                "The environment has one flag for terminations and time-outs, and a log must tell them apart. Have "
                "its step return terminated and truncated, as gymnax does from version 1."
            )
        return jax.device_get(step.observation), float(step.reward), bool(step.terminated), bool(step.truncated), {}

    def _next_seed(self) -> np.uint32:
        return self.np_random.integers(2**32, dtype=np.uint32)


def _as_space(space: Any) -> gym.Space:
    """Return Gymnasium's counterpart of a space of gymnax, which is known by its attributes."""
    if isinstance(space, gym.Space):
        return space
    if isinstance(parts := getattr(space, "spaces", None), Mapping):
        return gym.spaces.Dict({key: _as_space(part) for key, part in parts.items()})
    if parts is not None:
        return gym.spaces.Tuple(map(_as_space, parts))
    if hasattr(space, "n"):
        return gym.spaces.Discrete(int(space.n))
    if not all(hasattr(space, name) for name in ("low", "high", "shape")):
        raise InputError(f"The space {shortened(repr(space))} needs either n, or low, high and shape.")
    shape = tuple(map(int, np.atleast_1d(space.shape)))
    dtype: Any = np.uint8 if getattr(space, "dtype", None) == np.uint8 else np.float32
    low, high = (np.broadcast_to(bound, shape).astype(dtype) for bound in (space.low, space.high))
    return gym.spaces.Box(low, high, shape, dtype)
