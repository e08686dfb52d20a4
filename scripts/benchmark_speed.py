"""BCQ's seed-updates a second, beside d3rlpy's with the same sizes, batch and number of candidates."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jax
from synthetic_log import hopper_sized_arrays

import jaxrl_offline as jo

D3RLPY_VERSION = "2.8.1"
ROWS = 100_000
SIZES = {
    "64x64": {"hidden": (64, 64), "vae_hidden": (64, 64)},
    "paper": {"hidden": (400, 300), "vae_hidden": (750, 750)},
}


def timed_training(learner: jo.BCQ, data: jo.ReplayBuffer, seeds: int, steps: int) -> float:
    start = time.perf_counter()
    jo.train(learner, data, seeds=seeds, steps=steps, progress=False)
    return time.perf_counter() - start


def d3rlpy_rate(
    python: Path, learner: jo.BCQ, processes: int, threads: int, seconds: float, more: dict | None = None
) -> float:
    job = {name: getattr(learner, name) for name in ("hidden", "vae_hidden", "batch_size", "target_candidates")}
    job |= {"version": D3RLPY_VERSION, "rows": ROWS, "threads": threads, "seconds": seconds} | (more or {})
    job["device"] = "cuda:0" if jax.default_backend() == "gpu" else "cpu:0"
    line = [python, Path(__file__).with_name("benchmark_d3rlpy_worker.py"), json.dumps(job)]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    workers = [subprocess.Popen(line, env=environment, text=True, **pipes) for _ in range(processes)]
    for worker in workers:
        if worker.stdout.readline() != "ready\n":
            sys.exit(f"d3rlpy failed:\n{worker.communicate()[1]}")
    for worker in workers:
        print("go", file=worker.stdin, flush=True)
    return sum(float(worker.communicate()[0]) for worker in workers)


def d3rlpy_python(venv: Path) -> Path:
    python = venv / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([python, "-m", "pip", "install", f"d3rlpy=={D3RLPY_VERSION}"], check=True)
    return python


def spread(rates: list[float]) -> str:
    return f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--d3rlpy-venv", type=Path, default=Path(".venv-d3rlpy"), help="created if it is missing")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--cores", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=10, help="length of one measurement")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    python, cores, seeds = d3rlpy_python(options.d3rlpy_venv), options.cores, options.seeds
    jax.config.update("jax_num_cpu_devices", cores)
    data = jo.load_dataset(hopper_sized_arrays(ROWS))

    print(f"jax {jax.__version__} on {jax.device_count()} x {jax.devices()[0].device_kind}, {seeds} seeds")
    print(f"Seed-updates a second: median (range) of {options.repeats} interleaved measurements\n")
    print(f"| Sizes | jaxrl-offline | Compile | d3rlpy, {cores} threads | d3rlpy, {cores} processes | Ratio |")
    print("|---|---|---|---|---|---|")
    for name, sizes in SIZES.items():
        learner = jo.BCQ(**sizes)
        cold, warm = (timed_training(learner, data, seeds, learner.chunk_steps) for _ in range(2))
        steps = learner.chunk_steps * max(1, round(options.seconds / warm))
        ours, threads, processes = [], [], []
        for _ in range(options.repeats):
            ours.append(seeds * steps / timed_training(learner, data, seeds, steps))
            threads.append(d3rlpy_rate(python, learner, 1, cores, options.seconds))
            processes.append(d3rlpy_rate(python, learner, cores, 1, options.seconds))
        ratio = statistics.median(ours) / max(statistics.median(threads), statistics.median(processes))
        cells = [name, spread(ours), f"{cold - warm:.1f} s", spread(threads), spread(processes), f"{ratio:.1f}x"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
