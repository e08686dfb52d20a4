"""Convolutions as matrix products of patches, because inside a loop XLA takes their gradients slowly on a CPU."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_offline.platforms import by_platform


def fast_convolutions() -> AbstractContextManager[None]:
    """Return a context in which each plain two-dimensional `nn.Conv` is a matrix product on a CPU."""

    def intercept(call: Callable[..., Any], arguments: Any, keywords: Any, context: Any) -> Any:
        if isinstance(layer := context.module, nn.Conv) and layer.conv_general_dilated is None:
            object.__setattr__(layer, "conv_general_dilated", _convolve)  # The layer is a copy, made for one `apply`.
        return call(*arguments, **keywords)

    return nn.intercept_methods(intercept)


def _convolve(maps: Array, kernel: Array, strides: Sequence[int], padding: Any, **options: Any) -> Array:
    usual = partial(jax.lax.conv_general_dilated, maps, kernel, strides, padding, **options)
    if kernel.ndim != 4 or {*options["lhs_dilation"], *options["rhs_dilation"], options["feature_group_count"]} != {1}:
        return usual()
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(maps.shape[1:3], kernel.shape[:2], strides, padding)
    return by_platform(cpu=partial(_by_patches, maps, kernel, strides, padding), accelerator=usual)


def _by_patches(
    maps: Float[Array, "batch height width inputs"],
    kernel: Float[Array, "rows columns inputs outputs"],
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> Array:
    """Fold each stride's block of pixels into the channels, and multiply the shifted copies of that by the kernel."""
    (down, across), (before, after) = strides, zip(*padding, strict=True)
    height, width = (
        (maps.shape[1 + axis] + before[axis] + after[axis] - kernel.shape[axis]) // strides[axis] + 1 for axis in (0, 1)
    )
    rows, columns = -(-kernel.shape[0] // down), -(-kernel.shape[1] // across)

    def folded(array: Array, start: Sequence[int], tall: int, wide: int) -> Array:
        ends = tall * down - start[0] - array.shape[1], wide * across - start[1] - array.shape[2]
        edges = [(0, 0, 0), (start[0], ends[0], 0), (start[1], ends[1], 0), (0, 0, 0)]
        blocks = jax.lax.pad(array, jnp.zeros((), array.dtype), edges)
        blocks = blocks.reshape(array.shape[0], tall, down, wide, across, array.shape[3]).swapaxes(2, 3)
        return blocks.reshape(array.shape[0], tall, wide, down * across * array.shape[3])

    blocks = folded(maps, before, height + rows - 1, width + columns - 1)
    shifted = [blocks[:, row : row + height, at : at + width] for row in range(rows) for at in range(columns)]
    weights = folded(jnp.moveaxis(kernel, -1, 0), (0, 0), rows, columns).reshape(kernel.shape[-1], -1)
    return jnp.concatenate(shifted, axis=-1) @ weights.T
