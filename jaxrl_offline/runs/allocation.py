"""Which devices, of all hosts, train each group of a sweep. Every host works out the same answer by itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl_offline.platforms import is_accelerator
from jaxrl_offline.runs.placement import TRIAL_AXIS, equal_part


@dataclass(frozen=True)
class Allocation:
    """The devices of one group. They go host by host, and take its trials in order and in equal shares."""

    devices: tuple[jax.Device, ...]
    trials: int

    @property
    def trials_per_device(self) -> int:
        return math.ceil(self.trials / len(self.devices))

    @property
    def local_devices(self) -> list[jax.Device]:
        return [device for device in self.devices if device.process_index == jax.process_index()]

    @property
    def local_trials(self) -> range:
        """The positions in the group of this host's trials."""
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
