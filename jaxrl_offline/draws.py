"""This module draws random numbers that follow from a seed alone, and are the same on every device.

They are JAX's own Threefry-2x32 numbers (Salmon and others, 2011), bit for bit. On a CPU JAX makes each draw a loop of
tiny kernels, which takes a third of a small network's step, so there the generator is written out as one kernel.
"""

import math

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray

from jaxrl_offline.platforms import by_platform

GENERATOR = "threefry2x32"
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def seed_key(seed: ArrayLike) -> PRNGKeyArray:
    """Make a seed's key, whatever JAX's default generator is.

    Under `vmap`, the generator `rbg` draws every trial's numbers from the first trial's key.
    """
    return jax.random.key(seed, impl=GENERATOR)


def is_key(array: ArrayLike) -> bool:
    """Return whether an array holds JAX's typed random keys."""
    return jax.dtypes.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)


def row_draws(key: PRNGKeyArray, count: int, rows: ArrayLike) -> Array:
    """Draw `count` row numbers below `rows`, as `jax.random.randint` does."""
    return by_platform(
        cpu=lambda: jax.random.randint(_inlined(key), (count,), 0, rows),
        accelerator=lambda: jax.random.randint(key, (count,), 0, rows),
    )


def normal_draws(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """Draw standard normal numbers, as `jax.random.normal` does."""

    def draw() -> Array:
        return jax.random.normal(_inlined(key), (math.prod(shape),))

    def in_its_own_kernel() -> Array:
        # Fused into a network's input, a CPU draws one number at a time. XLA fuses across an optimisation barrier,
        # but not out of a branch.
        return jax.lax.cond(jax.random.key_data(key)[0] > 0, draw, draw).reshape(shape)

    return by_platform(cpu=in_its_own_kernel, accelerator=lambda: jax.random.normal(key, shape))


def _inlined(key: PRNGKeyArray) -> PRNGKeyArray:
    is_threefry = jax.random.key_impl(key) == GENERATOR
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=_INLINED) if is_threefry else key


@jax.jit
def _hashed(key: Array, counters: Array) -> tuple[Array, Array]:
    words = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    left, right = jnp.broadcast_to(words[0], counters.shape), counters + words[1]
    for block in range(1, 6):
        for bits in _ROTATIONS[(block - 1) % 2]:
            left += right
            right = ((right << bits) | (right >> (32 - bits))) ^ left
        left, right = left + words[block % 3], right + words[(block + 1) % 3] + block
    return left, right


def _counters(shape: tuple[int, ...]) -> Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32)


def _split(key: Array, shape: tuple[int, ...]) -> Array:
    return jnp.stack(_hashed(key, _counters(shape)), axis=-1).reshape(*shape, 2)


def _fold_in(key: Array, data: ArrayLike) -> Array:
    return jnp.stack(_hashed(key, jnp.asarray(data, jnp.uint32)))


def _random_bits(key: Array, width: int, shape: tuple[int, ...]) -> Array:
    left, right = _hashed(key, _counters(shape))
    bits = (left.astype(jnp.uint64) << 32) | right if width == 64 else (left ^ right).astype(f"uint{width}")
    return bits.reshape(shape)


_INLINED = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jax.random.key_data(seed_key(seed)),
    split=_split,
    random_bits=_random_bits,
    fold_in=_fold_in,
    name="inlined_threefry",
)
