"""Peak host memory of `jaxrl-offline train` with default BCQ, from reading the file to the last checkpoint. Linux."""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
from measuring import seconds_and_gigabytes
from synthetic_log import hopper_sized_arrays


def write_log(path: Path, rows: int) -> None:
    with h5py.File(path, "w") as file:
        file.update(hopper_sized_arrays(rows))


def peak_gigabytes(data: Path, seeds: int) -> float:
    line = [sys.executable, "-m", "jaxrl_offline", "train", "--learner", "bcq", "--data", data, "--steps", "300"]
    line += ["--seeds", str(seeds), "--set", "checkpoint_every=100", "--out", f"{data}-{seeds}"]
    return seconds_and_gigabytes(line)[1]


def main() -> None:
    print("| Transitions | File | 2 seeds | 8 seeds |\n|---|---|---|---|")
    with TemporaryDirectory() as folder:
        for rows in (10_000, 1_000_000):
            data = Path(folder, f"{rows}.h5")
            with ProcessPoolExecutor(1) as pool:  # Elsewhere, because a child's peak starts from its parent's.
                pool.submit(write_log, data, rows).result()
            peaks = " | ".join(f"{peak_gigabytes(data, seeds):.2f} GB" for seeds in (2, 8))
            print(f"| {rows:,} | {data.stat().st_size / 1e6:.0f} MB | {peaks} |", flush=True)


if __name__ == "__main__":
    main()
