"""Measure the time and peak memory of `train --learner causal` on Linux, with start-up, compiling and planning."""

import argparse
from pathlib import Path
from statistics import median
from subprocess import DEVNULL, run
from tempfile import TemporaryDirectory

from harness import COMMAND, seconds_and_gigabytes

# The task, offline and online episodes, and seeds. Few of tiger-10's episodes differ, and nearly all of tiger-50's.
CASES = [
    ("tiger-10", 1500, 50, 20),
    ("tiger-10", 15_000, 500, 20),
    ("tiger-50", 512, 32, 2),
    ("tiger-50", 5120, 320, 2),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs=4, metavar=("TASK", "OFFLINE", "ONLINE", "SEEDS"), help="in place of the four")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    cases = [(options.case[0], *map(int, options.case[1:]))] if options.case else CASES

    print("| Task | Offline / online | Seeds | Time | Peak memory |\n|---|---|---|---|---|")
    for task, offline, online, seeds in cases:
        with TemporaryDirectory() as folder:
            line = [*COMMAND, "train", "--learner=causal", f"--env={task}", f"--seeds={seeds}"]
            for seed, (regime, episodes) in enumerate([("offline", offline), ("online", online)]):
                data = Path(folder, f"{regime}.h5")
                flags = [f"--env={task}", f"--regime={regime}", f"--episodes={episodes}", f"--seed={seed}"]
                run([*COMMAND, "collect", *flags, f"--out={data}"], check=True, stdout=DEVNULL, stderr=DEVNULL)
                line.append(f"--data={data}")
            lines = [
                [*line, "--set=learner.latent_states=8", f"--out={folder}/run{repeat}"]
                for repeat in range(options.repeats)
            ]
            seconds, gigabytes = map(median, zip(*map(seconds_and_gigabytes, lines), strict=True))
        print(f"| {task} | {offline:,} / {online:,} | {seeds} | {seconds:.1f} s | {gigabytes:.2f} GB |", flush=True)


if __name__ == "__main__":
    main()
