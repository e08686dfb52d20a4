"""A table policy looks its observation up among the logged ones."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxrl_offline.data.schema import EMPTY_CELL
from jaxrl_offline.errors import InputError
from jaxrl_offline.policies import LabelledPolicy, takes_rows


class TablePolicy(LabelledPolicy):
    """A table policy holds the action probabilities of each known observation, and one row for all others."""

    observations: Float[Array, "states width"]
    """The known observations, in ascending order, so that a binary search finds them."""
    table: Float[Array, "states labels"]
    elsewhere: Float[Array, " labels"]
    """The probabilities at an observation that the table lacks, before the actions that are not allowed are removed."""

    @takes_rows()
    def probabilities(self, observation: ArrayLike) -> Float[Array, "*batch labels"]:
        """Return the table's row for each observation."""
        rows = jnp.atleast_1d(jnp.asarray(observation, jnp.float32))
        if rows.shape[-1] != self.scaling.width:
            raise InputError(f"The observation has {rows.shape[-1]} features, but the table has {self.scaling.width}.")
        return _look_up(self, rows)


def among_allowed(shares: Array, allowed: Array | None) -> Array:
    """Normalise shares over the allowed actions. If none of those has a share, they are equally likely."""
    weights = (shares + 1e-20) * (1 if allowed is None else allowed)
    return weights / jnp.maximum(weights.sum(axis=-1, keepdims=True), 1e-30)


@jax.jit
def _look_up(policy: TablePolicy, rows: Array) -> Array:
    known, rows = policy.observations, jnp.where(jnp.isnan(rows), EMPTY_CELL, rows)

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) // 2
        first_difference = (known[middle] != rows).argmax(axis=-1, keepdims=True)
        before = jnp.take_along_axis(known[middle] < rows, first_difference, axis=-1)[..., 0]
        return jnp.where(before, jnp.minimum(middle + 1, high), low), jnp.where(before, high, middle)

    low = jnp.zeros(rows.shape[:-1], jnp.int32)
    state, _ = jax.lax.fori_loop(0, len(known).bit_length(), halve, (low, low + len(known) - 1))
    found = (known[state] == rows).all(axis=-1, keepdims=True)
    return jnp.where(found, policy.table[state], among_allowed(policy.elsewhere, policy.scaling.allowed(rows)))
