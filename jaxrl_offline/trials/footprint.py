"""This module measures what trials cost: the size of their states, and the memory of their compiled programs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.stages import Compiled, Lowered

from jaxrl_offline.data.limits import check_fits_memory, memory_limit, size_text, usable_memory
from jaxrl_offline.draws import seed_key
from jaxrl_offline.errors import InputError, OutOfMemory
from jaxrl_offline.learners import Learner
from jaxrl_offline.platforms import is_forced
from jaxrl_offline.trials.chunk import Trials, finish_trials, for_devices, init_trials, train_chunk
from jaxrl_offline.trials.placement import Placement, equal_part

HEADROOM = 1.2
"""A trial is given this many times what the compiler reports, because the device's free memory fragments."""
USE_LESS = "Use a smaller learner.batch_size or learner.hidden, or fewer trials at once."
_TINY_STEP = 8e6
"""The batch size times the bytes of a state. DQN at 64x64 reaches it with a batch of 100."""


def state_shapes(learner: Learner, data: Any, inputs: Any = None) -> Any:
    """Return the shapes of one trial's state, without computing it."""
    return jax.eval_shape(learner.init, seed_key(0), for_devices(data), inputs)


def size_in_bytes(tree: Any) -> int:
    """Return the total size of a pytree's arrays, which may be only shapes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree) if hasattr(leaf, "shape"))


def operations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield a program's innermost operations. Those in a loop or a branch count once."""
    for operation in jaxpr.eqns:
        inner = list(jaxprs_in_params(operation.params))
        yield from [each for part in inner for each in operations(part)] if inner else [operation]


def has_tiny_steps(learner: Learner, state: Any) -> bool:
    """Return whether a CPU spends longer starting a step's kernels than running them. `state` may be only shapes."""
    batch_size = getattr(learner, "batch_size", None)
    return batch_size is not None and batch_size * size_in_bytes(state) < _TINY_STEP


def device_memory(device: jax.Device) -> int | None:
    """Return an accelerator's free bytes, or None for a CPU, which works on one trial at a time."""
    if device.platform == "cpu":
        return memory_limit() // jax.local_device_count() if is_forced() else None
    stats = device.memory_stats()  # JAX's "platform" allocator keeps none.
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats else None


def compiled_programs(trials: Trials, data: Any, placement: Placement, length: int) -> dict[str, Compiled]:
    """Compile everything that training runs on the devices, from shapes alone. Training reuses these compilations."""
    return {name: program.compile() for name, program in _lowered_programs(trials, data, placement, length)}


def check_states_fit_host(shapes: Any) -> None:
    """Refuse trials whose states the host could not hold, with the copies that a checkpoint takes."""
    try:
        check_fits_memory(size_in_bytes(shapes), "The trials' states take", "Use fewer trials, smaller networks")
    except InputError as error:
        raise OutOfMemory(str(error)) from None


def check_chunk_fits_host(trials: Trials, data: Any, placement: Placement, length: int) -> None:
    """Refuse a chunk that needs more memory than a CPU's process has, as Linux would grant it and then kill the run."""
    chunk = next(each for name, each in _lowered_programs(trials, data, placement, length) if name == "chunk")
    needed = len(placement.devices) * _working_bytes(chunk.compile())
    if needed > usable_memory():
        raise OutOfMemory(
            f"A step of {placement.trials} trial(s) takes {size_text(needed)} of memory, and this process may use "
            f"{size_text(usable_memory())}. {USE_LESS}"
        )


def bytes_per_trial(trials: Trials, data: Any, placement: Placement, length: int) -> float:
    """Return what one trial needs of a device, beside the log, in the hungriest of its programs."""
    working = max(map(_working_bytes, compiled_programs(trials, data, placement, length).values()))
    # Arguments are counted by their shapes, as the compiler's analysis leaves out those that a program does not read,
    # and cannot tell the log from the rest.
    return working / placement.trials_per_device + size_in_bytes(trials) / len(trials.seed)


def wave_placement(
    trials: Trials, data: Any, devices: Sequence[jax.Device], length: int, memory: int, groups: int = 1
) -> Placement:
    """Place the largest equal waves of trials that fit the devices.

    Args:
        trials: All that are to run. Only their shapes are read.
        data: The prepared log, of which each device holds a copy.
        devices: The accelerators to use.
        length: The steps in a chunk.
        memory: The free bytes of each device.
        groups: How many groups of a sweep must share that memory.
    """
    log, count = size_in_bytes(for_devices(data)), len(trials.seed)
    per_device = math.ceil(count / len(devices))
    while True:
        placement = Placement.for_trials(equal_part(count, per_device * len(devices)), devices)
        try:
            needed = bytes_per_trial(trials, data, placement, length)
        except jax.errors.JaxRuntimeError as error:
            # A TPU's compiler, and a GPU's autotuner, give up on a program that is far too large.
            if "RESOURCE_EXHAUSTED" not in str(error) or placement.trials_per_device == 1:
                raise
            per_device = placement.trials_per_device // 2
            continue
        if placement.trials_per_device == 1 and log + needed > memory:
            raise OutOfMemory(
                f"The log and one trial take {size_text(log + needed)} of a device, of which the log {size_text(log)}, "
                f"but {size_text(memory)} are free. Use a smaller batch, network or log, or a larger "
                "device. On a GPU, XLA_PYTHON_CLIENT_MEM_FRACTION=0.95 lets JAX take more of its memory."
            )
        per_device = max(1, int((memory - log) / groups / (HEADROOM * needed)))
        if per_device >= placement.trials_per_device:
            return placement


def _lowered_programs(trials: Trials, data: Any, placement: Placement, length: int) -> Iterator[tuple[str, Lowered]]:
    trials, data = placement.split_shapes(trials), placement.shared_shapes(for_devices(data))
    yield "init", (init := init_trials.lower(trials, data, placement=placement))
    progress, step = placement.split_shapes(init.out_info), np.int32(0)
    yield "chunk", train_chunk.lower(progress, trials, data, step, step, placement=placement, length=length)
    if trials.learner.defines("finish"):
        yield "finish", finish_trials.lower(progress, trials, data, placement=placement)


def _working_bytes(program: Compiled) -> int:
    """Return the memory of a program's results and temporaries. A donated state is the result's own memory."""
    memory = program.memory_analysis()
    assert memory is not None
    return int(memory.output_size_in_bytes + memory.temp_size_in_bytes)
