"""Measure the time and peak memory of `inspect` on large CSV files on Linux, start-up included."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.csv
from harness import COMMAND, seconds_and_gigabytes

FEATURES = 20
EPISODE_STEPS = 50
BLOCK_ROWS = 500_000
CASES = {
    "1,000,000": [EPISODE_STEPS] * 20_000,
    "10,000,000": [EPISODE_STEPS] * 200_000,
    "600,000: one episode of 100,000 steps, and 100,000 of 5": [100_000] + [5] * 100_000,
}


def write_log(path: Path, lengths: list[int]) -> None:
    """Write episodes of these lengths with their rows in random order, and every digit of a float64."""
    rng = np.random.default_rng(0)
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    steps = np.arange(len(episodes)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    order = rng.permutation(len(episodes))
    with path.open("wb") as file:
        for start in range(0, len(order), BLOCK_ROWS):
            rows = order[start : start + BLOCK_ROWS]
            columns = {"episode": episodes[rows], "step": steps[rows]}
            columns |= {f"obs_{index}": rng.normal(size=len(rows)) for index in range(FEATURES)}
            columns |= {"action": rng.integers(4, size=len(rows)), "reward": rng.normal(size=len(rows))}
            pa.csv.write_csv(pa.table(columns), file, pa.csv.WriteOptions(include_header=not start))


def measure(data: Path) -> tuple[float, float]:
    line = [*COMMAND, "inspect", data, "--actions=discrete", "--episode-end=terminal"]
    return seconds_and_gigabytes(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, help=f"one log of so many episodes of {EPISODE_STEPS} steps")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    count = options.episodes
    cases = {f"{count * EPISODE_STEPS:,}": [EPISODE_STEPS] * count} if count else CASES

    print("| Rows | File | Time | Peak memory |\n|---|---|---|---|")
    with TemporaryDirectory() as folder:
        for name, lengths in cases.items():
            data = Path(folder, "log.csv")
            with ProcessPoolExecutor(1) as pool:  # Elsewhere, because a child's peak starts from its parent's.
                pool.submit(write_log, data, lengths).result()
            seconds, gigabytes = map(median, zip(*(measure(data) for _ in range(options.repeats)), strict=True))
            print(f"| {name} | {data.stat().st_size / 1e9:.2f} GB | {seconds:.1f} s | {gigabytes:.2f} GB |", flush=True)


if __name__ == "__main__":
    main()
