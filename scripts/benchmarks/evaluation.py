"""Time the estimators that need no network on ICU-Sepsis, and FQE beside d3rlpy's."""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
from d3rlpy_baseline import Workers, installed_python, torch_device
from harness import ROWS, hopper_sized_arrays, seconds_and_gigabytes
from speed import PAPER_BCQ

import jaxrl_offline as jo

ESTIMATORS = "lstd,model,is,pdis,wis,wpdis,dr,wdr,marginal_dr"
# A near policy, because a refused estimator takes no time.
EVALUATE_NEAR = """
import sys, jaxrl_offline as jo
result = jo.evaluate(jo.known_task("icu-sepsis").policy("near"), sys.argv[1], gamma=1, estimators=sys.argv[2])
lacking = [name for name, estimate in result.trials[0].estimates.items() if estimate.low is None]
sys.exit(f"No interval for {lacking}." if lacking else 0)
"""


def time_estimators(folder: Path, sizes: list[int], repeats: int) -> None:
    task = jo.known_task("icu-sepsis")
    print("| Episodes | Rows | Time | Peak memory |\n|---|---|---|---|")
    for episodes in sizes:
        log = task.sample(episodes)
        names = ("observations", "actions", "rewards", "next_observations", "terminated", "propensities")
        np.savez(folder / "log.npz", **{name: getattr(log, name) for name in names})
        line = [sys.executable, "-c", EVALUATE_NEAR, folder / "log.npz", ESTIMATORS]
        runs = [seconds_and_gigabytes(line) for _ in range(repeats)]
        seconds, gigabytes = map(statistics.median, zip(*runs, strict=True))
        print(f"| {episodes:,} | {log.steps:,} | {seconds:.1f} s | {gigabytes:.2f} GB |", flush=True)


def time_fqe(python: Path, rows: int, updates: int, repeats: int) -> None:
    """Time our whole `evaluate` call, with its compiling and checks, and a sample of d3rlpy's updates."""
    data, learner, fqe = jo.load_dataset(hopper_sized_arrays(rows)), PAPER_BCQ, jo.FQE()
    policy = jo.train(learner, data, steps=1, progress=False).policy()
    start = time.perf_counter()
    result = jo.evaluate(policy, data, estimators="fqe", steps=updates, progress=False)
    ours = time.perf_counter() - start
    if "relies on" in (result.trials[0].estimates["fqe"].refused or ""):
        sys.exit("FQE was refused before it was fitted, so its time means nothing.")

    job = {"rows": rows, "fqe": {"hidden": fqe.hidden, "batch_size": fqe.batch_size}}
    job["target_candidates"] = learner.acting_candidates  # d3rlpy has one setting for both.
    d3rlpy = Workers(python, 1, os.cpu_count() or 1, torch_device(jax.default_backend()))
    rates = [d3rlpy.rate(learner, "continuous", 1, 20, **job) for _ in range(repeats)]
    theirs = updates / max(rates)
    print(f"\nFQE, {updates:,} updates: {ours:.0f} s. d3rlpy at its best of {np.round(rates, 2)} a second: ", end="")
    print(f"{theirs:,.0f} s, {theirs / ours:.0f} times as long.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--d3rlpy-venv", type=Path, default=Path(".venv-d3rlpy"), help="created if it is missing")
    parser.add_argument("--episodes", type=int, nargs="+", default=[25_000, 250_000], help="of ICU-Sepsis")
    parser.add_argument("--rows", type=int, default=ROWS, help="of FQE's log")
    parser.add_argument("--updates", type=int, default=20_000, help="of FQE")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    with TemporaryDirectory() as folder:
        time_estimators(Path(folder), options.episodes, options.repeats)
    time_fqe(installed_python(options.d3rlpy_venv), options.rows, options.updates, options.repeats)


if __name__ == "__main__":
    main()
