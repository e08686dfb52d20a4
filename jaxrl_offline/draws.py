"""JAX's own random numbers, bit for bit, in code that a CPU runs faster.

There JAX makes each draw a loop of tiny kernels, which takes a third of a small network's step. Written out, the same
Threefry-2x32 (Salmon and others, 2011) is one kernel.
"""

import math

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def row_draws(key: PRNGKeyArray, count: int, rows: ArrayLike) -> Array:
    """As `jax.random.randint` from 0."""
    return jax.random.randint(_inlined(key), (count,), 0, rows)


def normal_draws(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """As `jax.random.normal`, in a kernel of its own. Fused into a network's input, it draws one number at a time."""

    def draw() -> Array:
        return jax.random.normal(_inlined(key), (math.prod(shape),))

    # XLA fuses across an optimisation barrier, but not out of a branch.
    return jax.lax.cond(jax.random.key_data(key)[0] > 0, draw, draw).reshape(shape)


def _inlined(key: PRNGKeyArray) -> PRNGKeyArray:
    is_threefry = jax.random.key_impl(key) == "threefry2x32"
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
    seed=lambda seed: jax.random.key_data(jax.random.key(seed, impl="threefry2x32")),
    split=_split,
    random_bits=_random_bits,
    fold_in=_fold_in,
    name="inlined_threefry",
)
