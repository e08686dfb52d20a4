"""The gradient of a sum over many rows, taken in blocks that fit a CPU's cache."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxrl_offline.platforms import by_platform

MOST_BLOCKS = 16


def value_and_grad_in_blocks(total: Callable[..., Array], model: Any, rows: tuple[Array, ...]) -> tuple[Array, Any]:
    """`total(model, *rows)` must be a sum over the rows. An accelerator takes them all at once."""
    of_rows = jax.value_and_grad(total)

    def add_block(so_far: Any, block: tuple[Array, ...]) -> tuple[Any, None]:
        return optax.tree.add(so_far, of_rows(model, *block)), None

    def in_blocks() -> Any:
        count = math.gcd(len(rows[0]), MOST_BLOCKS)
        blocks = tuple(array.reshape(count, -1, *array.shape[1:]) for array in rows)
        return jax.lax.scan(add_block, (jnp.zeros(()), optax.tree.zeros_like(model)), blocks)[0]

    return by_platform(cpu=in_blocks, accelerator=lambda: of_rows(model, *rows))
