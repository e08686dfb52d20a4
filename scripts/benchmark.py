"""How BCQ's speed grows with its seeds, on whatever device JAX has. It needs no network, and keeps to a time limit."""

import argparse
import logging
import math
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
from benchmark_speed import CASES
from d3rlpy_baseline import ROWS, Workers, torch_device
from synthetic_log import hopper_sized_arrays

import jaxrl_offline as jo
from jaxrl_offline.runs.footprint import step_operations

SEEDS = (1, 8, 64, 256)
SIZES = ("bcq 64x64", "bcq paper")
SECONDS = 6
D3RLPY_RESERVE = 60


class Enough(Exception):
    pass


def matrix_product() -> tuple[str, str, float]:
    """The platform, the devices, and the FLOP/s of a large product on all of them at once."""
    width, devices, best = 2048 if jax.default_backend() == "cpu" else 8192, jax.local_devices(), 0.0
    matrices, square = [jax.numpy.ones((width, width), device=each) for each in devices], jax.jit(lambda a: a @ a)
    for _ in range(10):
        start = time.perf_counter()
        jax.block_until_ready([square(matrix) for matrix in matrices for _ in range(3)])
        best = max(best, 3 * len(devices) * 2 * width**3 / (time.perf_counter() - start))
    return jax.default_backend(), f"{len(devices)} x {devices[0].device_kind}", best


def flops_of_a_step(learner: jo.Learner, data: jo.ReplayBuffer) -> int:
    """Of its matrix products alone."""
    total = 0
    for operation in step_operations(learner, data):
        if operation.primitive.name == "dot_general":
            (summed, _), _ = operation.params["dimension_numbers"]
            depth = math.prod(operation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * depth * operation.outvars[0].aval.size
    return total


def training(size: str, seeds: int, peak_flops: float) -> tuple[float, float, float, float]:
    """Seed-updates a second, seconds to compile, peak bytes, and the share of `peak_flops`."""
    learner, data = CASES[size][0], jo.load_dataset(hopper_sized_arrays(ROWS))
    flops = flops_of_a_step(learner, data)
    chunk = max(1, min(learner.chunk_steps, int(peak_flops / flops / seeds)))
    times = [time.perf_counter()]

    def note_the_time(row: dict[str, Any]) -> None:
        if row["trial"] == 0:
            times.append(time.perf_counter())
            if times[-1] - times[1] > SECONDS:
                raise Enough

    with suppress(Enough):
        endless = {"steps": 10**9, "checkpoint_every": 10**9}
        jo.train(learner, data, seeds=seeds, log_every=chunk, callback=note_the_time, progress=False, **endless)
    chunk_seconds = (times[-1] - times[1]) / (len(times) - 2)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    memory = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", resident)
    rate = seeds * chunk / chunk_seconds
    return rate, times[1] - times[0] - chunk_seconds, memory, rate * flops / peak_flops


def set_up_process() -> None:
    jax.config.update("jax_num_cpu_devices", os.cpu_count())
    jax.config.update("jax_enable_compilation_cache", False)
    logging.getLogger("jaxrl_offline.runs.divergence").setLevel(logging.ERROR)


def in_a_new_process(seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """So that each has its own peak memory, and the accelerator to itself."""
    with multiprocessing.get_context("spawn").Pool(1, set_up_process) as pool:
        result = pool.apply_async(function, arguments).get(max(seconds, 0))
        pool.close()
        pool.join()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=7.5, help="the time limit")
    parser.add_argument("--d3rlpy-venv", type=Path, default=Path(".venv-d3rlpy"), help="used if it exists")
    options = parser.parse_args()
    python = Path(sys.executable) if find_spec("d3rlpy") else options.d3rlpy_venv / "bin" / "python"
    deadline = time.monotonic() + 60 * options.minutes - D3RLPY_RESERVE * python.exists()

    platform, devices, peak_flops = in_a_new_process(deadline - time.monotonic(), matrix_product)
    print(f"jax {jax.__version__} on {devices}. A large matrix product: {peak_flops / 1e9:,.0f} GFLOP/s.\n")
    print(
        f"| Sizes | Seeds | Seed-updates a second | Against one seed | Compile | Peak memory | FLOP/s |\n{'|---' * 7}|"
    )
    rates: dict[str, list[float]] = {size: [] for size in SIZES}
    for size, seeds in ((size, seeds) for size in SIZES for seeds in SEEDS):
        try:
            left = deadline - time.monotonic()
            rate, compiling, memory, share = in_a_new_process(left, training, size, seeds, peak_flops)
        except multiprocessing.TimeoutError:
            print(f"| {size} | {seeds} | out of time | | | | |")
        except jo.InputError as error:
            print(f"| {size} | {seeds} | {error} | | | | |")
        else:
            rates[size].append(rate)
            figures = f"{rate:,.0f} | {rate / rates[size][0]:.1f}x | {compiling:.1f} s | {memory / 1e9:.2f} GB"
            print(f"| {size} | {seeds} | {figures} | {share:.0%} |", flush=True)

    if not python.exists():
        print("\nd3rlpy is not installed, so it is not measured.")
        return
    cores, device = os.cpu_count() or 1, torch_device(platform)
    processes = 1 if platform == "gpu" else min(cores, 8)
    d3rlpy = Workers(python, processes, cores, device)
    print()
    for size in SIZES:
        best = max(d3rlpy.rate(*CASES[size], count, SECONDS) for count in {1, processes})
        print(
            f"d3rlpy, {size}, on {device}: {best:,.0f} updates a second with the better of 1 and {processes} processes."
        )


if __name__ == "__main__":
    main()
