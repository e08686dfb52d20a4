"""An environment may be a user's own code: a factory of Gymnasium environments, or a pure JAX environment.

Each goes by a name, as a Gymnasium id does, which is all that a run records. A `Named` one also carries the code.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from types import CellType, FunctionType
from typing import Any

import gymnasium as gym
import jax
import numpy as np
from gymnasium.wrappers import TimeLimit

from jaxrl_offline.descriptions import name_by_content, named
from jaxrl_offline.envs.jax_env import JaxEnv
from jaxrl_offline.errors import InputError, shortened
from jaxrl_offline.user_code import Named, NotImported, import_module, is_reference, load, trusted


def given_env(env: Any) -> str:
    """Return the name of an environment that the user gave, which `make_env` takes. A `MODULE:NAME` is imported."""
    if isinstance(env, str):
        if isinstance(env, Named) or not is_reference(env):
            return env
        import_module(env.partition(":")[0])
        return env if _is_registered(env) else _checked(env, load(env))
    if pure := JaxEnv.of(env):
        content = [type(pure.env), getattr(pure.env, "__dict__", {}), pure.params, jax.tree.leaves(pure.params)]
        return Named(name_by_content(type(pure.env).__name__, content), pure)
    if isinstance(env, FunctionType) and env.__name__ == "<lambda>":
        return _checked(*_with_its_variables_fixed(env))
    name = named(env) if callable(env) else type(env).__name__
    # Read back from a run, the name of a class must not be taken for the id under which that is registered.
    return _checked(name_by_content(env.__name__, env) if is_reference(name) and _is_registered(name) else name, env)


def stored_env(name: str) -> str:
    """Return what `given_env` does for a run's own environment, whose name must not cause an import or a call."""
    module, colon, _ = name.partition(":")
    if isinstance(name, Named) or not (colon or name.startswith("<")):
        return name
    own = f'The run\'s environment "{shortened(name)}"'
    if not colon:
        raise NotImported(
            f"{own} was given in Python, and is not in its files. Pass it as env=, or name one with --env."
        )
    if module not in sys.modules:
        raise NotImported(
            f"{own} needs a module that a run never imports by itself. If you trust it, pass --import "
            f"{shortened(module)} (in Python, import it first, and pass a factory again as env=)."
        )
    if not is_reference(name) or _is_registered(name):
        return name
    if (code := trusted(name)) is None:
        raise NotImported(
            f"{own} is code that a run never calls by itself. If you trust it, pass --env {shortened(name)} (in "
            "Python, env=)."
        )
    return _checked(name, code)


def jax_env_of(name: str) -> JaxEnv | None:
    """Return the pure JAX environment that a name carries, if it carries one."""
    return name.code if isinstance(name, Named) and isinstance(name.code, JaxEnv) else None


def made_by(factory: Callable[[], gym.Env], max_steps: int | None) -> gym.Env:
    """Call a factory. `max_steps` replaces the environment's time limit, as it would for a Gymnasium id."""
    env = factory()
    if not max_steps:
        return env
    for limit in time_limits_in(env):  # Never lowered, since one may count the frames that a wrapper skips.
        limit._max_episode_steps = max(limit._max_episode_steps, max_steps)
    return TimeLimit(env, max_steps)


def time_limits_in(env: gym.Env) -> Iterator[TimeLimit]:
    """Yield an environment's time limits, from the outermost. Only a registered one has a `spec` that tells them."""
    while isinstance(env, gym.Wrapper):
        if isinstance(env, TimeLimit):
            yield env
        env = env.env


def _with_its_variables_fixed(factory: FunctionType) -> tuple[str, FunctionType]:
    """Return a name and a copy for a lambda, which both keep the values that its variables have now.

    Python looks those up at each call, so the lambdas of one loop would all come to make its last environment.
    """
    code, values = factory.__code__, [cell.cell_contents for cell in factory.__closure__ or ()]
    read = [*values, *map(factory.__globals__.get, code.co_names)]
    settings = [
        value for value in read if isinstance(value, int | float | str | tuple | dict | np.ndarray | np.generic)
    ]
    copy = FunctionType(code, dict(factory.__globals__), None, factory.__defaults__, tuple(map(CellType, values)))
    copy.__kwdefaults__ = factory.__kwdefaults__
    return name_by_content("lambda", [str(named(factory)), *settings]), copy


def _is_registered(reference: str) -> bool:
    """Return whether a `MODULE:NAME` is Gymnasium's own form, with an id whose version may be left out."""
    return any(spec.name == reference.partition(":")[2] for spec in gym.registry.values() if not spec.namespace)


def _checked(name: str, code: Any) -> Named:
    """Return the code under this name, and refuse any that is neither a JAX environment nor a factory."""
    made = code() if callable(code) and not JaxEnv.of(code) else code
    if pure := JaxEnv.of(made):
        return Named(name, pure)
    if not isinstance(made, gym.Env):
        raise InputError(
            f'The environment {shortened(repr(made))} is neither a Gymnasium id, such as "Pendulum-v1", nor a '
            "Gymnasium environment from a function, nor a JAX one with the methods reset, step, observation_space "
            "and action_space."
        )
    if made is not code:
        with closing(made), closing(code()) as second:
            if second.unwrapped is not made.unwrapped:
                return Named(name, code)
    raise InputError(
        f"{shortened(name)} is one environment, but episodes are played side by side in several. Give a function "
        'that makes a new one at each call, such as lambda: gym.make("Pendulum-v1").'
    )
