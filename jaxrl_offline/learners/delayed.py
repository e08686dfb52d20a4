"""Gradients that are needed only at some steps, such as that of TD3's delayed actor."""

from collections.abc import Callable
from typing import TypeVar

import jax
import optax
from jaxtyping import Array, Bool

Model = TypeVar("Model")


def gradient_if(due: Bool[Array, ""], loss: Callable[[Model], Array], model: Model) -> Model:
    """Return the gradient of `loss` if it is due. Otherwise the result is only a stand-in, and must not be applied.

    Under `vmap`, a plain `lax.cond` computes the gradient at every step and throws it away. This skips it whenever it
    is due in none of the trials.
    """
    return jax.lax.cond(_in_any_trial(due), jax.grad(loss), optax.tree.zeros_like, model)


@jax.custom_batching.custom_vmap
def _in_any_trial(flag: Array) -> Array:
    return flag


@_in_any_trial.def_vmap
def _reduce_over_trials(axis_size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _in_any_trial(flags.any()), False
