"""Time what a run costs besides its updates: starting, with and without compiled programs kept, logging and saving."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import jax
import numpy as np
from harness import COMMAND, ROWS, hopper_sized_arrays

import jaxrl_offline as jo
from jaxrl_offline.runs.checkpoints import Checkpoints
from jaxrl_offline.trials.batch import DataSource

CONFIGS = Path(__file__).parents[2] / "configs"


def seconds_to_first_update(learner: str, log: Path, out: Path, cache: Path) -> float:
    line = [*COMMAND, "train", CONFIGS / f"{learner}.yaml", "--data", log, "--set", "log_every=1", "--out", out]
    environment, start = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}, time.perf_counter()
    with subprocess.Popen(line, env=environment, stderr=subprocess.DEVNULL) as process:
        while not (out / "metrics.jsonl").exists():
            if process.poll() is not None:
                sys.exit(f"Failed: {' '.join(map(str, line))}")
            time.sleep(0.02)
        process.kill()
    return time.perf_counter() - start


def share_outside_updates(learner: str, log: Path, out: Path, seeds: int, steps: int) -> tuple[float, float]:
    """Return the share of a run's time that goes on other things than updates, and the run's length.

    Checkpoints are made to block, so that none of their cost hides in the background.
    """
    advance, save, spans = DataSource.advance, Checkpoints.save, []

    def timed(*arguments: Any) -> Any:
        start, result = time.perf_counter(), jax.block_until_ready(advance(*arguments))
        spans.append((start, time.perf_counter()))
        return result

    def blocking(checkpoints: Checkpoints, step: int, arrays: Any, keep: int, *seal: Any) -> None:
        save(checkpoints, step, arrays, keep, *seal)
        checkpoints.finish(keep)

    with patch.object(DataSource, "advance", timed), patch.object(Checkpoints, "save", blocking):
        jo.train(jo.LEARNERS[learner](hidden=(64, 64)), log, seeds=seeds, steps=steps, out=out, progress=False)
    seconds = time.perf_counter() - spans[0][1]  # The first chunk compiles.
    return 1 - sum(end - start for start, end in spans[1:]) / seconds, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learner", default="bcq", help="one with a shipped config, for continuous actions")
    parser.add_argument("--seeds", type=int, default=8, help="of the run whose logging and saving are timed")
    parser.add_argument("--steps", type=int, default=20_000, help="of that run")
    parser.add_argument("--repeats", type=int, default=3, help="of the start")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", os.cpu_count())
    with TemporaryDirectory() as name:
        folder, log = Path(name), Path(name, "log.npz")
        np.savez(log, **hopper_sized_arrays(ROWS))
        pairs = [
            [
                seconds_to_first_update(options.learner, log, folder / f"run-{at}-{turn}", folder / f"cache-{at}")
                for turn in range(2)
            ]
            for at in range(options.repeats)
        ]
        first, repeated = map(statistics.median, zip(*pairs, strict=True))
        print(f"To the first update: {first:.1f} s, and {repeated:.1f} s when repeated ({repeated / first:.0%}).")
        share, seconds = share_outside_updates(options.learner, log, folder / "run", options.seeds, options.steps)
        print(f"Logging and checkpoints: {share:.1%} of a {seconds:.0f} s run.")


if __name__ == "__main__":
    main()
