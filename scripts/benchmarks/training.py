"""Print how training speed grows with the seeds, on whatever devices JAX has.

It needs no network, the checkout need not be installed, and it keeps to a time limit.
"""

import argparse
import logging
import math
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[2]))

import jax
from d3rlpy_baseline import Workers, torch_device
from workloads import Workload, workload

import jaxrl_offline as jo
from jaxrl_offline.training.loop import fit
from jaxrl_offline.trials.config import RunSettings

LEARNERS = ("bcq", "iql", "td3_bc", "fqe", "causal")
UNEVEN = ("td3_bc", "causal")
"""These learners' steps hold a branch or a loop, so their FLOPs are not counted."""
SEEDS = (1, 8, 64, 256)
D3RLPY_SECONDS = 70
"""This much time is set aside for all of d3rlpy's measurements."""


class Measurement(NamedTuple):
    seeds: int
    rate: float
    """This counts seed-updates a second."""
    compile_seconds: float
    peak_bytes: float
    flops: float
    """This counts the FLOPs of matrix products in a second."""


class Enough(Exception):
    """This stops a run once it has been timed for long enough."""


def matrix_product(seconds: float) -> Iterator[tuple[str, str, float]]:
    """Yield the platform, the devices, and the FLOP/s of a large product on all of them at once."""
    width, devices, best = 2048 if jax.default_backend() == "cpu" else 8192, jax.local_devices(), 0.0
    matrices, square = [jax.numpy.ones((width, width), device=each) for each in devices], jax.jit(lambda a: a @ a)
    jax.block_until_ready([square(matrix) for matrix in matrices])
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not best:
        jax.block_until_ready([square(matrix) for matrix in matrices for _ in range(3)])
        best = max(best, 3 * len(devices) * 2 * width**3 / (time.perf_counter() - start))
    yield jax.default_backend(), f"{len(devices)} x {devices[0].device_kind}", best


def flops_of_a_step(work: Workload) -> int:
    """Count the FLOPs of a step's matrix products, with any loop or branch taken once."""
    total = 0
    for operation in work.step_operations():
        if operation.primitive.name == "dot_general":
            (summed, _), _ = operation.params["dimension_numbers"]
            depth = math.prod(operation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * depth * operation.outvars[0].aval.size
    return total


def timed_chunks(work: Workload, seeds: int, chunk: int, seconds: float) -> tuple[float, float]:
    """Train in the loop that `train` and `evaluate` use. Return the seconds of a chunk, and those before the first."""
    times = [time.perf_counter()]

    def note_the_time(rows: list[Any]) -> None:
        times.append(time.perf_counter())
        if times[-1] - times[1] > seconds:
            raise Enough

    settings = RunSettings(seeds, steps=10**9, log_every=chunk, checkpoint_every=10**9)
    with suppress(Enough):
        fit(work.learner, work.log, settings, inputs=work.stacked_inputs(seeds), listeners=[note_the_time])
    chunk_seconds = (times[-1] - times[1]) / (len(times) - 2)
    return chunk_seconds, times[1] - times[0] - chunk_seconds


def training(name: str, seed_counts: list[int], seconds: float) -> Iterator[Measurement]:
    """Measure ever more seeds, so that the process's peak memory is always the latest measurement's."""
    work = workload(name)
    flops, rate = flops_of_a_step(work), math.inf
    for seeds in seed_counts:
        # A CPU would take minutes over a whole chunk of many seeds. An even length keeps td3_bc's mix of steps.
        affordable = rate * seconds / seeds if jax.default_backend() == "cpu" else math.inf
        chunk = max(2, int(min(work.learner.chunk_steps, affordable / 2)) // 2 * 2)
        chunk_seconds, compile_seconds = timed_chunks(work, seeds, chunk, seconds)
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", resident)
        rate = seeds * chunk / chunk_seconds
        yield Measurement(seeds, rate, compile_seconds, peak, rate * flops)


def d3rlpy_rates(python: Path, platform: str, names: list[str], seconds: float) -> Iterator[tuple[str, str, float]]:
    """Yield d3rlpy's version, a learner, and its updates a second in the better of one and many processes."""
    cores = os.cpu_count() or 1
    processes = 1 if platform == "gpu" else min(cores, 8)
    workers = Workers(python, processes, cores, torch_device(platform))
    for name in names:
        # d3rlpy's FQE calls the policy in every update, so it gets the cheapest kind: one small network.
        fqe = {"fqe": {"hidden": jo.FQE().hidden, "batch_size": jo.FQE().batch_size}} if name == "fqe" else {}
        learner = jo.TD3BC(hidden=(64, 64)) if fqe else jo.LEARNERS[name]()
        rates = [workers.rate(learner, "continuous", count, seconds, **fqe) for count in {1, processes}]
        yield workers.version, name, max(rates)


def _send_results(pipe: Any, function: Callable[..., Iterator[Any]], arguments: tuple[Any, ...]) -> None:
    jax.config.update("jax_num_cpu_devices", os.cpu_count())
    jax.config.update("jax_enable_compilation_cache", False)
    logging.getLogger("jaxrl_offline").setLevel(logging.ERROR)  # Values diverge on random logs, which is no matter.
    for result in function(*arguments):
        pipe.send(result)


def in_a_new_process(deadline: float, function: Callable[..., Iterator[Any]], *arguments: Any) -> Iterator[Any]:
    """Yield what the function does until the deadline. It has its own peak memory, and the accelerator to itself."""
    context = multiprocessing.get_context("spawn")
    results, pipe = context.Pipe(duplex=False)
    process = context.Process(target=_send_results, args=(pipe, function, arguments))
    process.start()
    pipe.close()
    with suppress(EOFError):
        while results.poll(max(deadline - time.monotonic(), 0)):
            yield results.recv()
    process.kill()
    process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("learners", nargs="*", metavar="LEARNER", help=f"by default {', '.join(LEARNERS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, help="the numbers of seeds, in ascending order")
    parser.add_argument("--seconds", type=float, default=3, help="the length of one measurement")
    parser.add_argument("--minutes", type=float, default=7.7, help="the time limit")
    parser.add_argument("--d3rlpy-venv", type=Path, default=Path(".venv-d3rlpy"), help="used if it exists")
    options = parser.parse_args()
    names, deadline = options.learners or LEARNERS, time.monotonic() + 60 * options.minutes

    ((platform, devices, peak_flops),) = in_a_new_process(deadline, matrix_product, options.seconds)
    path = ", on the accelerator's code path" if os.environ.get("JAXRL_OFFLINE_AS_ACCELERATOR") == "1" else ""
    print(f"jax {jax.__version__} on {devices}{path}. A large matrix product: {peak_flops / 1e9:,.0f} GFLOP/s.")
    python, peers = Path(sys.executable) if find_spec("d3rlpy") else options.d3rlpy_venv / "bin" / "python", []
    if python.exists():
        limit, shared = min(deadline, time.monotonic() + D3RLPY_SECONDS), [name for name in names if name != "causal"]
        peers = list(in_a_new_process(limit, d3rlpy_rates, python, platform, shared, options.seconds))
    theirs = {name: rate for _, name, rate in peers}
    rates = ", ".join(f"{name} {rate:,.0f}" for name, rate in theirs.items())
    print(f"d3rlpy {peers[0][0]}, updates a second: {rates}." if peers else "d3rlpy is not measured.")

    print("\n| Learner | Seeds | Seed-updates a second | Against one seed at a time | Against d3rlpy ", end="")
    print(f"| Compile | Peak memory | FLOP/s |\n{'|---' * 8}|", flush=True)
    for done, name in enumerate(names):
        # Each may take up to twice an equal share of the time left, as the later ones are the quicker.
        limit = time.monotonic() + (deadline - time.monotonic()) * min(1, 2 / (len(names) - done + 1))
        measured: list[Measurement] = []
        for row in in_a_new_process(limit, training, name, options.seeds, options.seconds):
            measured.append(row)
            cells = [f"`{name}`", str(row.seeds), f"{row.rate:,.0f}", f"{row.rate / measured[0].rate:.1f}x"]
            cells += [f"{row.rate / theirs[name]:.1f}x" if name in theirs else "", f"{row.compile_seconds:.1f} s"]
            cells += [f"{row.peak_bytes / 1e9:.2f} GB", "" if name in UNEVEN else f"{row.flops / peak_flops:.0%}"]
            print(f"| {' | '.join(cells)} |", flush=True)
        for seeds in options.seeds[len(measured) :]:
            print(f"| `{name}` | {seeds} | {'out of time' if time.monotonic() >= limit else 'failed'} |{' |' * 5}")


if __name__ == "__main__":
    main()
