"""Measure the seed-updates a second of every learner that d3rlpy also has, beside d3rlpy's at the same sizes."""

import argparse
import logging
import os
import statistics
import time
from pathlib import Path

import jax
from d3rlpy_baseline import Workers, installed_python, torch_device
from harness import ROWS, hopper_sized_arrays

import jaxrl_offline as jo

STANDARD = {"hidden": (256, 256), "batch_size": 256, "layer_norm": False}
"""Both sides get these networks. d3rlpy's have no LayerNorm, which is the default of td3_bc here."""
PAPER_BCQ = jo.BCQ(hidden=(400, 300), vae_hidden=(750, 750))
CASES = {
    f"{name} {kind}": (jo.LEARNERS[name](**STANDARD), kind)
    for kind, names in (
        ("continuous", ("bc", "bcq", "cql", "ddpg", "iql", "td3_bc")),
        ("discrete", ("bc", "cql", "discrete_bcq", "dqn", "fqi")),
    )
    for name in names
} | {
    "bcq 64x64": (jo.BCQ(hidden=(64, 64)), "continuous"),
    "bcq paper": (PAPER_BCQ, "continuous"),
    "dqn 64x64": (jo.DQN(hidden=(64, 64), batch_size=32), "discrete"),
}
SLOW = ("bcq continuous", "cql continuous", "bcq paper")
"""One default chunk of these takes far longer than a measurement."""


def timed_training(learner: jo.Learner, data: jo.ReplayBuffer, seeds: int, steps: int, chunk: int) -> float:
    start = time.perf_counter()
    jo.train(learner, data, seeds=seeds, steps=steps, log_every=chunk, progress=False)
    return time.perf_counter() - start


def spread(rates: list[float]) -> str:
    return f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--d3rlpy-venv", type=Path, default=Path(".venv-d3rlpy"), help="created if it is missing")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--cores", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=4, help="length of one measurement")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    cores, seeds = options.cores, options.seeds
    jax.config.update("jax_num_cpu_devices", cores)
    d3rlpy = Workers(installed_python(options.d3rlpy_venv), cores, cores, torch_device(jax.default_backend()))
    logging.getLogger("jaxrl_offline").setLevel(logging.ERROR)

    print(f"jax {jax.__version__} on {jax.device_count()} x {jax.devices()[0].device_kind}, {seeds} seeds")
    print(f"d3rlpy {d3rlpy.version}")
    print(f"Seed-updates a second: median (range) of {options.repeats} interleaved measurements\n")
    theirs = f"d3rlpy, {cores} threads | d3rlpy, {cores} processes"
    print(f"| Case | jaxrl-offline | Compile | {theirs} | Ratio | With bfloat16 |")
    print("|---|---|---|---|---|---|---|")
    for name in options.cases or CASES:
        learner, kind = CASES[name]
        data = jo.load_dataset(hopper_sized_arrays(ROWS, kind))
        chunk = min(learner.chunk_steps, 25) if name in SLOW else learner.chunk_steps
        cold, warm = (timed_training(learner, data, seeds, chunk, chunk) for _ in range(2))
        chunk_seconds = max(timed_training(learner, data, seeds, 2 * chunk, chunk) - warm, warm / 4)
        steps = chunk * max(1, round(options.seconds / chunk_seconds))
        rounding = learner.replace(bfloat16=True)
        timed_training(rounding, data, seeds, chunk, chunk)
        ours, rounded, threads, processes = [], [], [], []
        for _ in range(options.repeats):
            ours.append(seeds * steps / timed_training(learner, data, seeds, steps, chunk))
            rounded.append(seeds * steps / timed_training(rounding, data, seeds, steps, chunk))
            threads.append(d3rlpy.rate(learner, kind, 1, options.seconds))
            processes.append(d3rlpy.rate(learner, kind, cores, options.seconds))
        ratio = statistics.median(ours) / max(statistics.median(threads), statistics.median(processes))
        cells = [name, spread(ours), f"{cold - warm:.1f} s", spread(threads), spread(processes), f"{ratio:.1f}x"]
        cells.append(f"{statistics.median(rounded) / statistics.median(ours) - 1:+.0%}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
