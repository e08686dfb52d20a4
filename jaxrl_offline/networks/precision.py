"""A matrix product whose factors are rounded to bfloat16 and summed in float32, in its gradient too."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def _rounded_dot(left: Array, right: Array) -> Array:
    return jnp.dot(left.astype(jnp.bfloat16), right.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


@jax.custom_vjp
def bfloat16_product(rows: Float[Array, "*batch inputs"], kernel: Float[Array, "inputs outputs"]) -> Array:
    """Return `rows @ kernel` in float32, from factors that are rounded to bfloat16."""
    return _rounded_dot(rows, kernel)


def _forward(rows: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return _rounded_dot(rows, kernel), (rows, kernel)


def _backward(factors: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    """JAX's own rule would multiply in float32, and then round the gradients."""
    rows, kernel = factors
    inputs, outputs = kernel.shape
    return _rounded_dot(cotangent, kernel.T), _rounded_dot(rows.reshape(-1, inputs).T, cotangent.reshape(-1, outputs))


bfloat16_product.defvjp(_forward, _backward)
