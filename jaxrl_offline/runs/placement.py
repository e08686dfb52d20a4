"""Where arrays live: trials are split over the local devices, and the buffer is shared by them."""

import math
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

TRIAL_AXIS = "trials"


@dataclass(frozen=True)
class Placement:
    mesh: Mesh
    trials: int
    vectorized: bool
    """Whether a device's trials advance together under vmap. A CPU core is faster with one trial in cache at a time."""

    @classmethod
    def for_trials(cls, trials: int) -> Self:
        """Use the fewest devices that keep the busiest one's share as small as it can be."""
        devices = jax.local_devices()
        per_device = math.ceil(trials / len(devices))
        mesh = Mesh(np.array(devices[: math.ceil(trials / per_device)]), (TRIAL_AXIS,))
        return cls(mesh, trials, vectorized=devices[0].platform != "cpu")

    def describe(self) -> str:
        return f"{self.mesh.size} x {self.mesh.devices.flat[0].device_kind}"

    def split(self, stacked: Any) -> Any:
        """Shard arrays with a leading trial axis, repeating the last trial to fill the devices evenly."""
        rows = np.minimum(np.arange(self.trials + -self.trials % self.mesh.size), self.trials - 1)
        sharding = NamedSharding(self.mesh, PartitionSpec(TRIAL_AXIS))
        return jax.tree.map(lambda array: jax.device_put(np.asarray(array)[rows], sharding), stacked)

    def share(self, tree: Any) -> Any:
        """Give each device the whole of every array."""
        sharding = NamedSharding(self.mesh, PartitionSpec())
        return jax.tree.map(lambda array: jax.device_put(_aligned(array), sharding), tree)

    def gather(self, stacked: Any) -> Any:
        """Copy sharded arrays to the host, without the filler trials."""
        return jax.tree.map(lambda array: array[: self.trials].copy(), jax.device_get(stacked))


def _aligned(array: Any) -> np.ndarray:
    """CPU devices all use one host array in place if it starts on a 64-byte boundary; otherwise each copies it."""
    array = np.asarray(array)
    memory = np.empty(array.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    aligned = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    aligned[...] = array
    return aligned
