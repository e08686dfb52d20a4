"""Where arrays live: trials are split over the devices of all hosts, and the buffer is shared by them."""

import logging
import math
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl_offline.runs.hosts import on_every_host

logger = logging.getLogger(__name__)

TRIAL_AXIS = "trials"
DEVICE_FILES = Path("/dev")


@dataclass(frozen=True)
class Placement:
    mesh: Mesh
    trials: int
    accelerator: bool
    vectorized: bool
    """Whether a device's trials advance together under vmap, or in turn."""

    @classmethod
    def for_trials(cls, trials: int, tiny_steps: bool = False) -> Self:
        """Use the fewest devices that keep the busiest one's share as small as it can be, but leave out no host."""
        devices = jax.devices()
        if jax.process_count() == 1:
            devices = devices[: math.ceil(trials / math.ceil(trials / len(devices)))]
        accelerator = devices[0].platform != "cpu"
        # A CPU core is faster with one trial in its cache, unless starting each kernel costs more than running it.
        vectorized = accelerator or (tiny_steps and trials >= 4 * len(devices))
        return cls(Mesh(np.array(devices), (TRIAL_AXIS,)), trials, accelerator, vectorized)

    def describe(self) -> str:
        hosts = f" of {jax.process_count()} hosts" if jax.process_count() > 1 else ""
        return f"{self.mesh.size} x {self.mesh.devices.flat[0].device_kind}{hosts}"

    def split(self, stacked: Any) -> Any:
        """Shard arrays with a leading trial axis, repeating the last trial to fill the devices evenly."""
        rows = np.minimum(np.arange(self.trials + -self.trials % self.mesh.size), self.trials - 1)
        return jax.tree.map(lambda array: self._put(np.asarray(array)[rows], PartitionSpec(TRIAL_AXIS)), stacked)

    def share(self, tree: Any, placed: dict[Any, Any] | None = None) -> Any:
        """Give each device the whole of every array. `placed` remembers them, so that no array is copied twice."""
        known = {} if placed is None else placed

        def put(array: Any) -> jax.Array:
            if (key := (id(array), self.mesh)) not in known:
                known[key] = array, self._put(_aligned(array), PartitionSpec())  # Keeping `array` keeps its id its own.
            return known[key][1]

        return jax.tree.map(put, tree)

    def gather(self, stacked: Any) -> Any:
        """Copy sharded arrays to the host, without the filler trials."""
        return jax.tree.map(lambda array: array[: self.trials].copy(), on_every_host(stacked))

    def _put(self, array: np.ndarray, spec: PartitionSpec) -> jax.Array:
        sharding = NamedSharding(self.mesh, spec)
        if jax.process_count() == 1:
            return jax.device_put(array, sharding)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


@cache
def warn_of_an_idle_gpu() -> None:
    """Once, and not if the user asked for the CPU."""
    chosen = jax.config.values["jax_platforms"] == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if jax.default_backend() == "cpu" and not chosen and (found := next(DEVICE_FILES.glob("nvidia[0-9]*"), None)):
        logger.warning(
            "This machine has an NVIDIA GPU (%s), but JAX cannot use it. Install the extra cuda or cuda12, and check "
            "the driver. To stay on the CPU, set JAX_PLATFORMS=cpu.",
            found,
        )


def _aligned(array: Any) -> np.ndarray:
    """CPU devices all use one host array in place if it starts on a 64-byte boundary; otherwise each copies it."""
    array = np.asarray(array)
    memory = np.empty(array.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    aligned = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    aligned[...] = array
    return aligned
