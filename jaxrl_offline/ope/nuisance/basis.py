"""Fixed features of observations and actions, for the linear models: the inputs themselves, and random cosines."""

from collections.abc import Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.pytree import PyTreeNode

BLOCK_ROWS = 2048
MAX_STATE_FEATURES = 128
MAX_PAIR_FEATURES = 1024
MAX_INPUTS = 64
ROWS_PER_FEATURE = 5
OUTLIER = 6
FREQUENCIES = (0.7, 1.5, 3.0)


class Basis(PyTreeNode):
    """A basis is a fixed set of features, drawn once for a log, that all linear models share."""

    scaling: Scaling
    projection: Array
    """The identity, unless there are too many inputs."""
    clock_rate: Array
    """The step number's scale, or 0 if values do not depend on the step number."""
    state_waves: Array
    joint_waves: Array
    """A wave is a column of frequencies, with its phase last."""

    @classmethod
    def of(cls, dataset: OPEDataset) -> Self:
        """Draw as many features as the log's size can bear."""
        buffer, rng, space = dataset.buffer.narrow, np.random.default_rng(0), dataset.buffer.action_space
        blocks = space.size + 1 if isinstance(space, Discrete) else 2
        size = min(
            int(dataset.within.sum()) // (ROWS_PER_FEATURE * blocks), MAX_PAIR_FEATURES // blocks, MAX_STATE_FEATURES
        )
        width = buffer.observation_size
        inputs = min(width, MAX_INPUTS, max(size - 2, 1))
        projection = np.eye(width) if inputs == width else rng.normal(size=(width, inputs)) / np.sqrt(inputs)

        def waves(dimensions: int, spread: float) -> np.ndarray:
            count = max(size - inputs - 2, 0)
            frequencies = rng.normal(size=(dimensions, count)) * rng.choice(FREQUENCIES, count) / np.sqrt(spread)
            return np.vstack([frequencies, rng.uniform(0, 2 * np.pi, count)])

        last_step = dataset.time[dataset.within].max() if dataset.horizon or dataset.timed else 0
        spread = buffer.scaling.width + (last_step > 0)
        joint = waves(inputs + 1 + space.size, spread + space.size)
        arrays = projection, np.float32(3 / last_step if last_step else 0), waves(inputs + 1, spread), joint
        return cls(buffer.scaling, *(jnp.asarray(array, jnp.float32) for array in arrays))

    @jax.jit
    def of_states(self, observations: Array, times: Array) -> Float[Array, "rows features"]:
        """Return the features of observations at their step numbers. The first is the constant 1."""
        inputs = self._inputs(observations, times)
        return jnp.hstack([jnp.ones((len(inputs), 1)), inputs, _cosines(inputs, self.state_waves)])

    def of_rows(self, dataset: OPEDataset, rows: np.ndarray) -> np.ndarray:
        """Return the state features of some rows of the log, in float64."""
        observations, times = dataset.buffer.narrow.observations, dataset.time
        blocks = [self.of_states(observations[block], times[block]) for block, _ in blocks_of(rows)]
        return np.vstack(blocks, dtype=np.float64)[: len(rows)]

    def of_pairs(self, observations: Array, times: Array, actions: Array) -> Float[Array, "rows features"]:
        """Return the state's features, then what the action adds, which is linear in a discrete one's probabilities."""
        states = self.of_states(observations, times)
        if isinstance(self.scaling.action_space, Discrete):
            return jnp.hstack([states, (actions[:, :, None] * states[:, None]).reshape(len(states), -1)])
        joint = jnp.hstack([self._inputs(observations, times), 2 * actions])
        return jnp.hstack([states, actions, actions**2, _cosines(joint, self.joint_waves)])

    def _inputs(self, observations: Array, times: Array) -> Array:
        features = jnp.clip(self.scaling.standardize(observations), -OUTLIER, OUTLIER)
        inputs = jnp.matmul(features, self.projection, precision="highest")
        return jnp.column_stack([inputs, self.clock_rate * times - 1.5 * (self.clock_rate > 0)])


def blocks_of(rows: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """Yield blocks of one size, so that one compilation serves all, and how many rows of each are not padding."""
    for start in range(0, len(rows), BLOCK_ROWS):
        block = rows[start : start + BLOCK_ROWS]
        yield np.resize(block, BLOCK_ROWS), len(block)


def _cosines(inputs: Array, waves: Array) -> Array:
    angles = jnp.matmul(inputs, waves[:-1], precision="highest") + waves[-1]
    return 2 * jnp.cos(angles) / np.sqrt(max(waves.shape[1], 1))
