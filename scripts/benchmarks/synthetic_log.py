"""Random transitions with Hopper's shapes. Speed and memory do not depend on their values."""

import numpy as np

ROWS = 100_000
"""The size of the log that the speed benchmarks share."""
OBSERVATIONS = 11
ACTIONS = 3
EPISODE_STEPS = 1000


def hopper_sized_arrays(steps: int, kind: str = "continuous") -> dict[str, np.ndarray]:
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
