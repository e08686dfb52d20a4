"""Time and peak memory of `jaxrl-offline train --learner causal`, start-up, compiling and planning included. Linux."""

import sys
from pathlib import Path
from statistics import median
from subprocess import DEVNULL, run
from tempfile import TemporaryDirectory

from measuring import seconds_and_gigabytes

# The task, offline and online episodes, and seeds. Few of tiger-10's episodes differ, and nearly all of tiger-50's.
CASES = [
    ("tiger-10", 1500, 50, 20),
    ("tiger-10", 15_000, 500, 20),
    ("tiger-50", 512, 32, 2),
    ("tiger-50", 5120, 320, 2),
]
COMMAND = [sys.executable, "-m", "jaxrl_offline"]


def main() -> None:
    print("| Task | Offline / online | Seeds | Time | Peak memory |\n|---|---|---|---|---|")
    for task, offline, online, seeds in CASES:
        with TemporaryDirectory() as folder:
            line = [*COMMAND, "train", "--learner=causal", f"--env={task}", f"--seeds={seeds}"]
            for seed, (regime, episodes) in enumerate([("offline", offline), ("online", online)]):
                data = Path(folder, f"{regime}.h5")
                options = [f"--env={task}", f"--regime={regime}", f"--episodes={episodes}", f"--seed={seed}"]
                run([*COMMAND, "collect", *options, f"--out={data}"], check=True, stdout=DEVNULL, stderr=DEVNULL)
                line.append(f"--data={data}")
            lines = [[*line, "--set=learner.latent_states=8", f"--out={folder}/run{repeat}"] for repeat in range(3)]
            seconds, gigabytes = map(median, zip(*map(seconds_and_gigabytes, lines), strict=True))
        print(f"| {task} | {offline:,} / {online:,} | {seeds} | {seconds:.1f} s | {gigabytes:.2f} GB |", flush=True)


if __name__ == "__main__":
    main()
