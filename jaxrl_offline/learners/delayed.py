"""Updates that are taken only at some steps, such as TD3's delayed update of the actor."""

from collections.abc import Callable
from typing import TypeVar

import jax
import optax
from jaxtyping import Array, Bool

State = TypeVar("State")


def updated_if(due: Bool[Array, ""], update: Callable[[], State], current: State) -> State:
    """Return `update()` if it is due, and `current` otherwise.

    Under `vmap`, a plain `lax.cond` computes the update at every step and throws it away. This skips it whenever it
    is due in none of the trials.
    """
    return jax.lax.cond(_in_any_trial(due), lambda: optax.tree.where(due, update(), current), lambda: current)


@jax.custom_batching.custom_vmap
def _in_any_trial(flag: Array) -> Array:
    return flag


@_in_any_trial.def_vmap
def _reduce_over_trials(axis_size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _in_any_trial(flags.any()), False
