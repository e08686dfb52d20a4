"""This module decides where arrays live: trials are split over devices, and each device holds the whole buffer."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl_offline.platforms import is_accelerator

logger = logging.getLogger(__name__)

TRIAL_AXIS = "trials"
DEVICE_FILES = Path("/dev")


def equal_part(count: int, most: int) -> int:
    """Return the smallest size that gets through `count` things in as few rounds as `most` at a time would.

    It gives the size of even waves or blocks, and the fewest devices that leave none with a larger share of trials.
    """
    return math.ceil(count / math.ceil(count / most))


@dataclass(frozen=True)
class Placement:
    """A placement spreads the trials that advance together, in equal shares, over some of this host's devices."""

    mesh: Mesh
    trials: int
    accelerator: bool
    vectorized: bool
    """Whether a device's trials advance together under vmap, or in turn."""

    @classmethod
    def for_trials(cls, trials: int, devices: Sequence[jax.Device] | None = None, tiny_steps: bool = False) -> Self:
        """Place trials on the fewest of `devices` that are as fast as all. By default they are all this host's."""
        devices = devices or jax.local_devices()
        devices, accelerator = devices[: equal_part(trials, len(devices))], is_accelerator(devices[0])
        # A CPU core is faster with one trial in its cache, unless starting each kernel costs more than running it.
        vectorized = accelerator or (tiny_steps and trials >= 4 * len(devices))
        return cls(Mesh(np.array(devices), (TRIAL_AXIS,)), trials, accelerator, vectorized)

    @property
    def devices(self) -> list[jax.Device]:
        """Return the devices in use."""
        return list(self.mesh.devices.flat)

    @property
    def trials_per_device(self) -> int:
        """Return how many trials each device holds, counting any fillers."""
        return math.ceil(self.trials / self.mesh.size)

    def map_trials(self, function: Callable[..., Any], stacked: tuple[Any, ...], shared: tuple[Any, ...]) -> Any:
        """Call `function(*stacked, *shared)` for each trial, inside `jit`. `stacked` has a leading trial axis."""

        def on_device(stacked: tuple[Any, ...], shared: tuple[Any, ...]) -> Any:
            def one(trial: tuple[Any, ...]) -> Any:
                return function(*trial, *shared)

            return jax.vmap(one)(stacked) if self.vectorized else jax.lax.map(one, stacked)

        split, whole = PartitionSpec(TRIAL_AXIS), PartitionSpec()
        # Trials never communicate, so there is nothing for check_vma to check.
        sharded = jax.shard_map(on_device, mesh=self.mesh, in_specs=(split, whole), out_specs=split, check_vma=False)
        return sharded(stacked, shared)

    def split(self, stacked: Any) -> Any:
        """Shard arrays with a leading trial axis, repeating the last trial to fill the devices evenly."""
        rows = np.minimum(np.arange(self.trials_per_device * self.mesh.size), self.trials - 1)
        return jax.tree.map(lambda array: jax.device_put(array[rows], self._sharding(TRIAL_AXIS)), stacked)

    def share(self, tree: Any, placed: dict[Any, Any] | None = None) -> Any:
        """Give each device the whole of every array. `placed` remembers them, so that no device gets one twice."""
        known = {} if placed is None else placed

        def put(array: Any) -> jax.Array:
            if id(array) not in known:  # Keeping `array` keeps its id its own.
                known[id(array)] = array, _aligned(array), {}
            _, aligned, copies = known[id(array)]
            copies |= {device: jax.device_put(aligned, device) for device in self.devices if device not in copies}
            shards = [copies[device] for device in self.devices]
            return jax.make_array_from_single_device_arrays(aligned.shape, self._sharding(), shards)

        return jax.tree.map(put, tree)

    def gather(self, stacked: Any) -> Any:
        """Copy sharded arrays to the host, without the filler trials."""
        return jax.tree.map(lambda array: array[: self.trials].copy(), jax.device_get(stacked))

    def split_shapes(self, stacked: Any) -> Any:
        """Describe what `split` would give, so that a program can be compiled before any memory is taken."""
        rows, sharding = self.trials_per_device * self.mesh.size, self._sharding(TRIAL_AXIS)
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), leaf.dtype, sharding=sharding),
            jax.tree.map(jax.typeof, stacked),
        )

    def shared_shapes(self, tree: Any) -> Any:
        """Describe what `share` would give."""
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self._sharding()),
            jax.tree.map(jax.typeof, tree),
        )

    def _sharding(self, *axes: str) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*axes))


@cache
def warn_of_an_idle_gpu() -> None:
    """Warn once if the machine has an NVIDIA GPU that JAX cannot use, unless the user asked for the CPU."""
    chosen = jax.config.values["jax_platforms"] == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if jax.default_backend() == "cpu" and not chosen and (found := next(DEVICE_FILES.glob("nvidia[0-9]*"), None)):
        logger.warning(
            "This machine has an NVIDIA GPU (%s), but JAX cannot use it. Install the extra cuda or cuda12, and check "
            "the driver. To stay on the CPU, set JAX_PLATFORMS=cpu.",
            found,
        )


def _aligned(array: Any) -> np.ndarray:
    """Copy an array to a 64-byte boundary, where all CPU devices can use it in place without copies of their own."""
    array = np.asarray(array)
    memory = np.empty(array.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    aligned = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    aligned[...] = array
    return aligned


@dataclass(frozen=True)
class Allocation:
    """An allocation is one group's devices. They go host by host, and take its trials in order, in equal shares."""

    devices: tuple[jax.Device, ...]
    trials: int

    @property
    def trials_per_device(self) -> int:
        """Return how many trials each device takes. The last may get fewer."""
        return math.ceil(self.trials / len(self.devices))

    @property
    def local_devices(self) -> list[jax.Device]:
        """Return those of the devices that belong to this host."""
        return [device for device in self.devices if device.process_index == jax.process_index()]

    @property
    def local_trials(self) -> range:
        """Return the positions in the group of this host's trials."""
        before = sum(device.process_index < jax.process_index() for device in self.devices)
        start, stop = (self.trials_per_device * count for count in (before, before + len(self.local_devices)))
        return range(self.trials)[start:stop]

    def as_shards(self, local_rows: np.ndarray) -> Any:
        """Present this host's rows as its shards of the group's array, so that orbax writes them from this host.

        Shards must be equal, so rows of zeros may follow the last trial. They stay in the host's memory, as trials
        that run in waves do not fit the devices together.
        """
        if jax.process_count() == 1:
            return local_rows
        devices, first_host = list(self.devices), self.devices[0].process_index
        if devices[-1].process_index == first_host:  # Orbax refuses an array that lies on one host: add an empty shard.
            devices.append(jax.local_devices((first_host + 1) % jax.process_count())[0])

        def shard(index: Any) -> np.ndarray:
            rows = np.zeros((self.trials_per_device, *local_rows.shape[1:]), local_rows.dtype)
            own = local_rows[index[0].start - self.local_trials.start :][: len(rows)]
            rows[: len(own)] = own
            return rows

        mesh = Mesh(np.array(devices), (TRIAL_AXIS,))
        sharding = NamedSharding(mesh, PartitionSpec(TRIAL_AXIS), memory_kind="pinned_host")
        shape = (self.trials_per_device * len(devices), *local_rows.shape[1:])
        return jax.make_array_from_callback(shape, sharding, shard, local_rows.dtype)


def allocate(trials: Sequence[int], costs: Sequence[float], devices: Sequence[jax.Device]) -> list[Allocation]:
    """Give each group the least loaded devices, the heaviest group first.

    Args:
        trials: How many each group has.
        costs: The rough cost of one trial of each group, in any unit.
        devices: Those of all hosts.
    """
    # A CPU core takes trials in turn, so spreading every group thinly balances the cores and costs nothing. An
    # accelerator advances many trials for little more than one, so it should run as few groups as possible.
    widths = _apportioned(trials, costs, len(devices)) if is_accelerator(devices[0]) else [len(devices)] * len(trials)
    loads, allocations = dict.fromkeys(_host_after_host(devices), 0.0), {}
    for group in sorted(range(len(trials)), key=lambda group: -trials[group] * costs[group]):
        chosen = sorted(loads, key=loads.__getitem__)[: equal_part(trials[group], widths[group])]
        chosen.sort(key=lambda device: (device.process_index, device.id))
        allocations[group] = Allocation(tuple(chosen), trials[group])
        for device in chosen:
            loads[device] += allocations[group].trials_per_device * costs[group]
    return [allocations[group] for group in range(len(trials))]


def _apportioned(trials: Sequence[int], costs: Sequence[float], devices: int) -> list[int]:
    """Return how many devices each group gets: its share of the work, rounded down, and then any that are left."""
    work = np.multiply(trials, costs, dtype=float)
    widths = np.clip((devices * work / work.sum()).astype(int), 1, trials)
    while widths.sum() < min(devices, sum(trials)):
        widths[np.where(widths < trials, work / widths, -1).argmax()] += 1
    return widths.tolist()


def _host_after_host(devices: Sequence[jax.Device]) -> list[jax.Device]:
    """Put every host's first device first, so that a small run still shares out its rollouts and checkpoints."""
    by_host: dict[int, list[jax.Device]] = {}
    for device in devices:
        by_host.setdefault(device.process_index, []).append(device)
    return sorted(devices, key=lambda device: (by_host[device.process_index].index(device), device.process_index))
