"""How a log holds images: each frame once, as bytes, with a short summary by which rows are compared."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrl_offline.data.hashing import row_hashes
from jaxrl_offline.data.observations.parts import Observations, Parts, by_key, images_in, take, to_columns, vectors_in
from jaxrl_offline.data.spaces import HostOrDevice
from jaxrl_offline.pytree import PyTreeNode

PROJECTIONS = 16
"""A summary holds this many random projections of an observation's pixels, after its columns."""
_BLOCK_NUMBERS = 2**21


class Frames(PyTreeNode):
    """This is what a log with images holds in place of next observations, most of which are another row's own."""

    next_rows: HostOrDevice
    """For each row, the row that holds its next observation, or -1 - i if that is the i-th of `others`."""
    others: Observations
    """The next observations that no row holds, such as each episode's last. There is always at least one."""
    summaries: HostOrDevice
    next_summaries: HostOrDevice
    """By row, the result of `summarize` for the observation and for the next one."""

    @classmethod
    def of(
        cls,
        observations: Observations,
        summaries: np.ndarray,
        next_summaries: np.ndarray,
        next_at: Callable[[np.ndarray], Observations],
    ) -> Self:
        """Find each next observation among the rows, or else keep it. `next_at` gives those of some rows."""
        hashes, first_rows = np.unique(row_hashes([summaries]), return_index=True)
        next_rows = first_rows[np.searchsorted(hashes, row_hashes([next_summaries])).clip(max=len(hashes) - 1)]
        held = np.ones(len(summaries), bool)
        for rows in _blocks(observations):
            pairs = zip(
                jax.tree.leaves(take(observations, next_rows[rows])), jax.tree.leaves(next_at(rows)), strict=True
            )
            for candidates, wanted in pairs:
                held[rows] &= (candidates == wanted).reshape(len(rows), -1).all(axis=1)
        held[-1] = False  # JAX cannot index an empty array.
        next_rows[~held] = -1 - np.arange((~held).sum())
        return cls(next_rows.astype(np.int32), next_at(np.flatnonzero(~held)), summaries, next_summaries)

    def following(self, observations: Observations, rows: np.ndarray | Array) -> Observations:
        """Return the next observations of some rows, on the host or inside a compiled step."""
        if isinstance(rows, jax.Array):
            places = jnp.take(self.next_rows, rows, mode="clip")

            def chosen(own: HostOrDevice, others: HostOrDevice) -> Array:
                either = jnp.take(others, -1 - places, 0, mode="clip"), jnp.take(own, places, 0, mode="clip")
                return jnp.where((places < 0).reshape(*places.shape, *[1] * (own.ndim - 1)), *either)

            return jax.tree.map(chosen, observations, self.others)

        at = np.asarray(self.next_rows)[rows]

        def filled(own: np.ndarray, others: np.ndarray) -> np.ndarray:
            found = np.asarray(np.take(own, np.maximum(at, 0), axis=0))
            found[at < 0] = others[-1 - at[at < 0]]
            return found

        return jax.tree.map(filled, observations, self.others)


def summarize(observations: Observations, parts: Parts) -> np.ndarray:
    """Return a short row for each observation: its columns, and then `PROJECTIONS` weighted sums of its pixels.

    Equal observations have equal summaries, others all but never do, and distances are roughly kept. The sums are of
    whole numbers, so they are the same on every machine, which the fingerprints of stored runs rely on.
    """
    arrays, images = by_key(observations), images_in(parts)
    count, pixels = len(arrays[images[0].key]), sum(part.size for part in images)
    noise = hashlib.shake_128().digest(pixels * PROJECTIONS)
    weights, sums = np.frombuffer(noise, np.int8).reshape(pixels, -1).astype(np.float64), []
    for rows in _blocks(observations):
        block = [arrays[part.key][rows].reshape(len(rows), -1) for part in images]
        sums.append(np.hstack(block, dtype=np.float64) @ weights)
    return np.hstack([to_columns(arrays, vectors_in(parts), (count,)), np.vstack(sums) + 0], dtype=np.float32)


def _blocks(observations: Observations) -> Iterator[np.ndarray]:
    """Yield the numbers of all rows, a few at a time, so that no copy of all the frames is ever made."""
    arrays = jax.tree.leaves(observations)
    count, size = len(arrays[0]), max(1, _BLOCK_NUMBERS // sum(array[0].size for array in arrays))
    return (np.arange(first, min(first + size, count)) for first in range(0, count, size))
