"""What the benchmarks share: a random log, and the time and memory of a command.

It imports no JAX. d3rlpy's environment has none, and a command's peak memory starts from its parent's.
"""

import os
import subprocess
import sys
import time

import numpy as np

ROWS = 100_000
"""The speed benchmarks share a log of this size."""
OBSERVATIONS = 11
ACTIONS = 3
EPISODE_STEPS = 1000
COMMAND = [sys.executable, "-m", "jaxrl_offline"]


def hopper_sized_arrays(steps: int, kind: str = "continuous") -> dict[str, np.ndarray]:
    """Return random transitions with Hopper's shapes. Speed and memory do not depend on their values."""
    rng = np.random.default_rng(0)
    observations = rng.standard_normal((steps + 1, OBSERVATIONS), np.float32)
    ends = np.arange(1, steps + 1) % EPISODE_STEPS == 0
    actions = rng.uniform(-1, 1, (steps, ACTIONS)).astype(np.float32)
    return {
        "observations": observations[:-1],
        "next_observations": observations[1:],
        "actions": actions if kind == "continuous" else actions.argmax(axis=1),
        "rewards": rng.standard_normal(steps, np.float32),
        "terminals": ends,
        "timeouts": np.zeros_like(ends),
    }


def seconds_and_gigabytes(line: list) -> tuple[float, float]:
    """Run a command, and return its wall time and peak resident memory. The units are Linux's."""
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(line, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(map(str, line))}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9
