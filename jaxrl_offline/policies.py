"""Rollouts, evaluation and deployment all call a policy through the protocol that this module defines."""

import os
from collections.abc import Callable, Mapping
from functools import wraps
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_offline.data.io.formats import is_frame, is_table
from jaxrl_offline.data.naming import column_names
from jaxrl_offline.data.observations.parts import Observations, parts_text, rows_by_name, unkeyed, with_images
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import are_text
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.errors import InputError
from jaxrl_offline.pytree import PyTreeNode, annotation

if TYPE_CHECKING:
    from jaxrl_offline.provenance import Provenance

_DECIDING_METHODS = (
    "act",
    "start",
    "observe_first_reward",
    "decide",
    "observe",
    "probabilities",
    "probabilities_given",
    "log_density",
    "q_values",
)
_users_trace_version = 0


def forget_traces_of_users_policies() -> None:
    """Make `jit` read the code of users' own policy classes again.

    It may use a global, or a mutable object, that has changed since `jit` last saw it. The earlier policy would then
    be evaluated in its place, without a word.
    """
    global _users_trace_version
    _users_trace_version += 1


def _in_full_precision(method: Any) -> Callable[..., Any]:
    @wraps(method, updated=())
    def wrapper(policy: Any, *arguments: Any, **keywords: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return method.__get__(policy, type(policy))(*arguments, **keywords)

    return wrapper


class Policy(PyTreeNode):
    """A policy is a pytree that turns raw observations into actions in the user's units.

    A subclass is a frozen dataclass. One without memory only defines `act`, with JAX operations. One that needs an
    episode's history defines `start`, `decide` and `observe`, which pass a memory on from step to step.

    Its methods multiply matrices in full float32, where an accelerator would by default round the factors. So the
    policy that is evaluated on one device is the policy that is deployed on another.
    """

    provenance: "Provenance | None" = annotation(default=None, kw_only=True)
    """For a policy that was taken from a run, the episodes that it has seen and any verdict on it."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in _DECIDING_METHODS:
            owner = next((base for base in cls.__mro__ if name in vars(base)), Policy)
            already_done = owner is not cls and issubclass(owner, Policy)
            if not already_done and callable(method := vars(owner)[name]) and hasattr(method, "__get__"):
                setattr(cls, name, _in_full_precision(method))

    @classmethod
    def _trace_version(cls) -> int:
        return 0 if cls.__module__.startswith("jaxrl_offline.") else _users_trace_version

    def act(self, observation: ArrayLike, key: PRNGKeyArray) -> Array:
        """Return the action for an observation. `key` is the source of any randomness."""
        raise InputError(f"{type(self).__name__} does not define act, so it cannot decide from one observation alone.")

    def start(self, observation: ArrayLike) -> Any:
        """Return the memory at an episode's first observation. By default it is the observation itself."""
        return observation

    def observe_first_reward(self, memory: Any, reward: ArrayLike) -> Any:
        """Return the memory once the reward that came with the first observation, or NaN, is known."""
        return memory

    def decide(self, memory: Any, key: PRNGKeyArray) -> Array:
        """Return the action, given the memory of the episode so far. By default it calls `act`."""
        return self.act(memory, key)

    def observe(self, memory: Any, action: ArrayLike, reward: ArrayLike, observation: ArrayLike) -> Any:
        """Return the memory after an action, and the reward and observation that followed it."""
        return observation


class DiscretePolicy(Policy):
    """A discrete policy states its probabilities, so that evaluation can average over actions exactly.

    A subclass only defines `probabilities`.
    """

    def probabilities(self, observation: ArrayLike) -> Float[Array, "*batch labels"]:
        """Return the probability of each action for an observation, in the order of `action_labels`."""
        raise NotImplementedError

    def probabilities_given(self, memory: Any) -> Float[Array, "*batch labels"]:
        """Return the probability of each action, given the memory of the episode so far."""
        return self.probabilities(memory)

    def action_labels(self, count: int) -> Int[Array, " labels"]:
        """Return the action that each of the `count` probabilities stands for. By default they count from 0."""
        return jnp.arange(count)

    @jax.jit
    def act(self, observation: ArrayLike, key: PRNGKeyArray) -> Int[Array, "*batch"]:
        """Draw an action from the policy's probabilities."""
        probabilities = self.probabilities(observation)
        return self.action_labels(probabilities.shape[-1])[jax.random.categorical(key, jnp.log(probabilities))]


class DensityPolicy(Policy):
    """A density policy is a continuous one that states its density, so that evaluation can weigh logged actions."""

    def log_density(self, observation: ArrayLike, action: ArrayLike) -> Float[Array, ""]:
        """Return the log-density of one action at one observation, both in the user's units."""
        raise NotImplementedError


def as_observed(given: Any, scaling: Scaling) -> Observations | None:
    """Return images, or an environment's dictionary or tuple, as the log holds them. Anything else gives None."""
    if scaling.parts:
        first = given[0] if isinstance(given, list) and given else given
        if is_frame(first) or isinstance(first, str | os.PathLike):
            raise InputError(
                f"The policy takes {parts_text(scaling.parts)}, which a table cannot hold. Pass the arrays in Python, "
                "to jo.predict or the policy's act, or export it."
            )
        return unkeyed(with_images(given, scaling.parts)[0])
    has_text = scaling.schema and any(are_text(column.categories) for column in scaling.schema.columns)
    return rows_by_name(given, column_names(scaling)) if isinstance(given, Mapping | tuple) and not has_text else None


def takes_rows(gives_actions: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Let a method of a policy that has a `scaling` also take an environment's nested observation, or named cells.

    For named cells, actions come back as the log spelled them, which a JAX array cannot do for text.
    """

    def decorate(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def wrapper(policy: Any, observation: Any, *arguments: Any, **keywords: Any) -> Any:
            if (observed := as_observed(observation, policy.scaling)) is not None:
                return method(policy, observed, *arguments, **keywords)
            if not is_table(observation):
                _check_array(policy, observation)
                return method(policy, observation, *arguments, **keywords)
            from jaxrl_offline.data.io.tables.new_rows import observations_of, spelled

            result = method(policy, observations_of(observation, policy.scaling), *arguments, **keywords)
            return spelled(result, policy.scaling.action_space) if gives_actions else result

        return wrapper

    return decorate


class LabelledPolicy(DiscretePolicy):
    """A labelled policy is a learned discrete policy, whose actions are its log's labels."""

    scaling: Scaling

    @takes_rows(gives_actions=True)
    def act(self, observation: ArrayLike, key: PRNGKeyArray) -> Array:  # type: ignore[override]
        """Draw an action. For a dictionary or a frame, it comes back as the log spelled it."""
        return super().act(observation, key)

    def action_labels(self, count: int) -> Int[Array, " labels"]:
        """Return the log's actions as arrays hold them, which for text labels is as codes."""
        assert isinstance(self.scaling.action_space, Discrete)
        return jnp.asarray(self.scaling.action_space.labels)


def _check_array(policy: Any, observation: Any) -> None:
    schema = policy.scaling.schema
    if schema and not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(observation)):
        values = np.atleast_1d(observation)
        if values.dtype.kind not in "biuf":
            raise InputError("An observation with text needs its column names: pass a dictionary or a frame.")
        allowed = policy.scaling.allowed(values)
        if allowed is not None and values.shape[-1] == policy.scaling.width and not allowed.any(axis=-1).all():
            raise InputError("An observation allows none of the logged actions, so the policy has none to give.")
