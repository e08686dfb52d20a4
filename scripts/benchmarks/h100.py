"""XLA's compiler for an NVIDIA H100, on a machine with no GPU, and readings of what it compiles.

It needs the packages `jax-cuda13-plugin`, at the version of `jaxlib`, and `nvidia-cuda-nvcc`, with JAX_PLATFORMS
set to cpu. Nothing can be run or autotuned, so a real card may choose other tiles and kernels. A program with a
host callback does not compile at all, as there is no GPU backend to call back from.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import jax
from jax.experimental import topologies

MEMORY = 84_929_347_584
_CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": MEMORY,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{major: 9}",
}
_TARGET = {
    "platform_name": '"CUDA"',
    "device_description_str": '"NVIDIA H100 80GB HBM3"',
    "runtime_version": "{major: 13, minor: 0}",
    "dnn_version_info": "{major: 9, minor: 12}",
}

# These only name memory, or direct other computations.
_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "while", "conditional", "call"}
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


@cache
def devices() -> list[jax.Device]:
    """Return one H100, for which programs can be compiled but not run."""

    def as_text(fields: dict[str, object]) -> str:
        return " ".join(f"{name}: {value}" for name, value in fields.items())

    target = as_text(_TARGET | {"gpu_device_info": f"{{{as_text(_CARD)}}}"})
    return topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1").devices


@dataclass(frozen=True)
class Instruction:
    opcode: str
    attributes: str
    bytes_moved: int
    """The sizes of its operands and result."""

    @property
    def is_kernel(self) -> bool:
        return self.opcode not in _NO_KERNEL and not self.opcode.endswith("-done")

    @property
    def trip_count(self) -> int | None:
        """Of a loop, if the compiler knows it. Otherwise the host must read the condition at every trip."""
        found = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.attributes)
        return int(found[1]) if found else None

    @property
    def bodies(self) -> list[str]:
        """The computations that a loop, a branch or a call runs."""
        if self.opcode not in ("while", "conditional", "call"):
            return []
        named = re.findall(r"(?:body|to_apply|_computations?)=(\{[^}]*\}|\S+)", self.attributes)
        return re.findall(r"%([\w.-]+)", " ".join(named))


class Program:
    """The optimised HLO of a compiled function."""

    def __init__(self, compiled: jax.stages.Compiled) -> None:
        self._computations: dict[str, list[Instruction]] = {}
        for entry, name, body in re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", compiled.as_text(), re.M | re.S):
            parsed = [_INSTRUCTION.match(line).groups() for line in body.splitlines() if " = " in line]
            sizes = {result: _size_in_bytes(shape) for result, shape, *_ in parsed}
            self._computations[name] = [
                Instruction(
                    opcode, rest, sizes[result] + sum(sizes[each] for each in re.findall(r"%([\w.-]+)", inputs))
                )
                for result, _, opcode, inputs, rest in parsed
            ]
            if entry:
                self.entry = self._computations[name]

    def inside(self, instruction: Instruction) -> Iterator[Instruction]:
        """Yield everything in a loop or a branch, at any depth."""
        for body in instruction.bodies:
            for inner in self._computations[body]:
                yield inner
                yield from self.inside(inner)

    def step_loop(self, length: int) -> Instruction:
        """Return a training chunk's loop over its `length` steps."""
        (loop,) = (each for each in self.entry if each.opcode == "while" and each.trip_count == length)
        return loop

    def work_of(self, instruction: Instruction) -> tuple[float, float]:
        """Return the kernels and bytes of one trip of a loop, or of a branch whose sides are taken equally often."""
        kernels = moved = 0.0
        for body in instruction.bodies:
            for inner in self._computations[body]:
                own = (1, inner.bytes_moved) if inner.is_kernel else self.work_of(inner)
                weight = (inner.trip_count or 1) / len(instruction.bodies)
                kernels, moved = kernels + weight * own[0], moved + weight * own[1]
        return kernels, moved


def _size_in_bytes(shape: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(int(size) for size in sizes.split(",") if size)
        for bits, sizes in _ARRAY.findall(shape)
    )
