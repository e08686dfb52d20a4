"""What one trial costs, worked out from shapes alone."""

import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.draws import seed_key
from jaxrl_offline.learners import Learner

_USABLE_MEMORY = 0.8
_TINY_STEP = 8e6
"""The batch size times the bytes of a state. DQN at 64x64 reaches it with a batch of 100."""


def state_shapes(learner: Learner, buffer: ReplayBuffer, inputs: Any = None) -> Any:
    return jax.eval_shape(learner.init, seed_key(0), buffer.for_learners(), inputs)


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree) if hasattr(leaf, "shape"))


def step_operations(learner: Learner, buffer: ReplayBuffer, inputs: Any = None) -> Iterator[JaxprEqn]:
    """Those in a loop or a branch count once."""
    state = state_shapes(learner, buffer, inputs)
    return _operations(jax.make_jaxpr(learner.step)(seed_key(0), state, buffer.for_learners(), inputs).jaxpr)


def has_tiny_steps(learner: Learner, buffer: ReplayBuffer, stacked_inputs: Any) -> bool:
    batch_size, inputs = getattr(learner, "batch_size", None), jax.tree.map(lambda array: array[0], stacked_inputs)
    return batch_size is not None and batch_size * size_in_bytes(state_shapes(learner, buffer, inputs)) < _TINY_STEP


def device_memory() -> int | None:
    """In bytes. None for a CPU, which works in the host's memory on one trial at a time."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def trials_that_fit(learner: Learner, buffer: ReplayBuffer, stacked_inputs: Any, shares: int) -> int | None:
    """How many all the devices can advance at once, in one of `shares` equal parts of their memory. None if any.

    It errs low, by taking every array that a step makes as alive together.
    """
    if (memory := device_memory()) is None:
        return None
    inputs = jax.tree.map(lambda array: array[0], stacked_inputs)
    working = [variable.aval for each in step_operations(learner, buffer, inputs) for variable in each.outvars]
    needed = size_in_bytes((state_shapes(learner, buffer, inputs), inputs, working))
    free = _USABLE_MEMORY * memory - size_in_bytes(buffer.for_learners())
    return jax.device_count() * max(1, int(free / shares / needed))


def _operations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for operation in jaxpr.eqns:
        inner = list(jaxprs_in_params(operation.params))
        yield from [each for part in inner for each in _operations(part)] if inner else [operation]
