"""Measure the peak host memory of `train` with default BCQ on Linux, from reading the file to the last checkpoint."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
from harness import COMMAND, hopper_sized_arrays, seconds_and_gigabytes


def write_log(path: Path, rows: int) -> None:
    with h5py.File(path, "w") as file:
        file.update(hopper_sized_arrays(rows))


def peak_gigabytes(data: Path, seeds: int, steps: int) -> float:
    line = [*COMMAND, "train", "--learner", "bcq", "--data", data, "--steps", str(steps)]
    line += ["--seeds", str(seeds), "--set", "checkpoint_every=100", "--out", f"{data}-{seeds}"]
    return seconds_and_gigabytes(line)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--seeds", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()

    columns = ["Transitions", "File", *(f"{seeds} seeds" for seeds in options.seeds)]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with TemporaryDirectory() as folder:
        for rows in options.rows:
            data = Path(folder, f"{rows}.h5")
            with ProcessPoolExecutor(1) as pool:  # Elsewhere, because a child's peak starts from its parent's.
                pool.submit(write_log, data, rows).result()
            peaks = " | ".join(f"{peak_gigabytes(data, seeds, options.steps):.2f} GB" for seeds in options.seeds)
            print(f"| {rows:,} | {data.stat().st_size / 1e6:.0f} MB | {peaks} |", flush=True)


if __name__ == "__main__":
    main()
