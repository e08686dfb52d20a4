"""Check that a learner follows the protocol, so that a mistake in a user's own is named before anything is written."""

import inspect
import logging
from collections.abc import Iterable
from dataclasses import fields
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.spaces import Box, Discrete
from jaxrl_offline.draws import is_key, seed_key
from jaxrl_offline.errors import InputError, shortened
from jaxrl_offline.learners.base import Learner
from jaxrl_offline.policies import Policy, forget_traces_of_users_policies
from jaxrl_offline.pytree import forget_traces_of_users_code
from jaxrl_offline.settings import validated
from jaxrl_offline.trials.chunk import for_devices

logger = logging.getLogger(__name__)

AnyLearner = TypeVar("AnyLearner", bound=Learner)

_ROW_KEYS = ("step", "trial", "seed", "status")
"""What a row of metrics holds beside the learner's own."""


def checked_learner(learner: AnyLearner) -> AnyLearner:
    """Return the learner with its settings validated, ready for a new run. Refuse one that lacks a required part."""
    if not isinstance(learner, Learner):
        raise InputError(f"Training needs an instance of a learner, such as BCQ(), not {shortened(repr(learner))}.")
    cls = type(learner)
    for method in ("init", "step", "policy"):
        if not cls.defines(method):
            raise InputError(f'"{cls.name}" does not define {method}. Training needs init, step and policy.')
    kinds = getattr(cls, "action_kinds", ())
    if not kinds or not set(kinds) <= {Discrete.kind, Box.kind}:
        raise InputError(
            f'"{cls.name}" does not say which actions it supports. In its class, set action_kinds = ("continuous",), '
            '("discrete",) or ("discrete", "continuous").'
        )
    if any(field.name == "name" for field in fields(cls)):
        raise InputError(f'{cls.__name__} declares "name" as a setting. Leave its type out, or make that a ClassVar.')

    learner = validated(learner, prefix="learner.")
    for name in _traced_settings(learner):
        if not all(isinstance(leaf, int | float | np.number) for leaf in jax.tree.leaves(getattr(learner, name))):
            raise _must_be_static(learner, name, "is not a number")
    _warn_of_unused_losses(cls)
    if learner._runs_users_code():
        forget_traces_of_users_code()
        forget_traces_of_users_policies()
    return learner


def check_pure_functions(learner: Learner, data: Any) -> None:
    """Trace a user's learner once, as training will, and refuse results that training could not use.

    Args:
        learner: Any learner. The shipped ones have tests instead, and are not traced here.
        data: What its `prepared` returned.
    """
    if learner.is_shipped():
        return
    data = for_devices(data)
    _check_arrays(data, f'"{learner.name}": what prepared returns')
    settings = _traced_settings(learner)
    if not (error := _tracing_error(learner, data, settings)):
        return
    if not isinstance(error, InputError) and not _tracing_error(learner, data, []):
        for name in settings:
            if _tracing_error(learner, data, [name]):
                raise _must_be_static(learner, name, "is used as a shape, a count or a condition") from error
    raise error


def _traced_settings(learner: Learner) -> list[str]:
    return list(dict.fromkeys(path[0].name for path, _ in jax.tree.leaves_with_path(learner)))


def _must_be_static(learner: Learner, name: str, cause: str) -> InputError:
    return InputError(
        f'"{learner.name}": the setting "{name}" {cause}, so it cannot be traced. Give it the default '
        f"static({shortened(repr(getattr(learner, name)))}), with static from jaxrl_offline.settings."
    )


def _tracing_error(learner: Learner, data: Any, traced: Iterable[str]) -> Exception | None:
    """Return what goes wrong when the named settings are traced numbers, as a sweep needs them to be."""
    numbers = jax.tree.map(np.float32, {name: getattr(learner, name) for name in traced})
    try:
        jax.eval_shape(lambda numbers, data: _call_each_method(learner.replace(**numbers), data), numbers, data)
    except Exception as error:
        return error
    return None


def _call_each_method(learner: Learner, data: Any) -> None:
    owner, key = f'"{learner.name}"', seed_key(0)
    state = learner.init(key, data, None)
    _check_arrays(state, f"{owner}: the state from init")
    state = jax.tree.map(jnp.asarray, state)

    result = learner.step(key, state, data, None)
    if not isinstance(result, tuple) or len(result) != 2:
        raise InputError(f"{owner}: step must return a pair, the next state and a dictionary of metrics.")
    _check_same_layout(state, result[0], f"{owner}: step")
    _check_metrics(result[1], f"{owner}: step")
    _check_metrics(learner.measure(state, data, None), f"{owner}: measure")
    _check_same_layout(state, learner.finish(state, data, None), f"{owner}: finish")
    if not isinstance(policy := learner.policy(state), Policy):
        raise InputError(
            f"{owner}: policy returns a {type(policy).__name__}. Return an instance of a subclass of "
            "jaxrl_offline.Policy, which holds the networks in its fields and defines act."
        )
    if learner.defines("critic") and isinstance(data, ReplayBuffer):
        batch = data.batch(jnp.arange(2))
        if (shape := jnp.shape(learner.critic(state, batch.observations, batch.actions))) != (2,):
            raise InputError(f"{owner}: critic gives the shape {shape} for 2 rows. It must give one value for each.")


def _warn_of_unused_losses(cls: type[Learner]) -> None:
    """Warn of a loss that overrides none and that nothing calls, as its name is then probably mistaken."""
    known = {name for base in cls.__mro__ if issubclass(base, Learner) and base.is_shipped() for name in vars(base)}
    if not (losses := sorted(name for name in known if name.endswith("_loss"))):
        return
    own = [vars(base) for base in cls.__mro__ if not base.__module__.startswith("jaxrl_offline.")]
    codes = [inspect.unwrap(each).__code__ for members in own for each in members.values() if inspect.isfunction(each)]
    for code in codes:  # It grows by the code of the functions within functions.
        codes += filter(inspect.iscode, code.co_consts)
    used = known.union(*(code.co_names for code in codes))
    for name in {name for members in own for name in members if name.endswith("_loss")} - used:
        logger.warning("%s.%s is never called. The losses to override are: %s.", cls.__name__, name, ", ".join(losses))


def _check_arrays(tree: Any, what: str) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        place = f"{what} holds a {type(leaf).__name__} at {jax.tree_util.keystr(path) or 'its root'}"
        if not isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | int | float):
            raise InputError(
                f"{place}, but it may hold only arrays. Build such objects where they are used, or keep them in a "
                "static field."
            )
        if isinstance(leaf, jax.Array) and is_key(leaf):
            raise InputError(f"{what} holds a random key, which cannot be stored. Each step is given a new key.")


def _check_same_layout(before: Any, after: Any, method: str) -> None:
    _check_arrays(after, f"{method}'s state")
    old, new = (
        {jax.tree_util.keystr(path): f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}" for path, leaf in leaves}
        for leaves in map(jax.tree.leaves_with_path, (before, after))
    )
    rule = "The state must keep the structure, shapes and types that init gives it."
    for place in old | new:
        if old.get(place) != new.get(place):
            raise InputError(
                f"{method} changes state{place} from {old.get(place, 'absent')} to {new.get(place, 'absent')}. {rule}"
            )
    if len({jax.tree.structure(before), jax.tree.structure(after)}) > 1:
        raise InputError(f"{method} changes a container or a static field of the state. {rule}")


def _check_metrics(metrics: Any, method: str) -> None:
    if not isinstance(metrics, dict) or not all(isinstance(name, str) for name in metrics):
        raise InputError(f"{method} must give its metrics as a dictionary of scalars by name, or {{}} for none.")
    for name, value in metrics.items():
        if name in _ROW_KEYS:
            raise InputError(
                f'{method} has a metric named "{name}", which every row of metrics has already. Rename it.'
            )
        if not isinstance(value, jax.Array | np.ndarray | np.number | int | float) or jnp.ndim(value):
            found = f"has the shape {value.shape}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
            raise InputError(f'{method}\'s metric "{name}" {found}. A metric is one number, such as a mean.')
