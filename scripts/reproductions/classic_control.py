"""Train the shipped configs on the Pendulum and CartPole logs, and set FQE beside the simulator."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

CONFIGS = Path(__file__).parents[2] / "configs"
EXPERIMENTS = {
    "bcq": ("pendulum_v1.1.0.h5", "Pendulum-v1", 4, (0.99, 1)),
    "discrete_bcq": ("cartpole_v1.1.0.h5", "CartPole-v1", 8, (0.99,)),
    "fqi": ("cartpole_v1.1.0.h5", "CartPole-v1", 8, (0.99,)),
    "cql": ("cartpole_v1.1.0.h5", "CartPole-v1", 8, ()),
    "iql": ("cartpole_v1.1.0.h5", "CartPole-v1", 4, ()),
}


def command(*arguments: object) -> dict[str, Any]:
    line = [sys.executable, "-m", "jaxrl_offline", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)


def cell(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with pendulum_v1.1.0.h5 and cartpole_v1.1.0.h5")
    parser.add_argument("--out", type=Path, default=Path("runs/classic_control"))
    parser.add_argument("--learners", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--first-seed", type=int, default=200, help="settings and checks were chosen on lower seeds")
    parser.add_argument("--seeds", type=int, help="default: by the learner")
    parser.add_argument("--steps", type=int, help="of training and of FQE; default: their own")
    parser.add_argument("--episodes", type=int, default=500, help="simulated for each true value")
    options = parser.parse_args()
    steps = ["--set", f"steps={options.steps}"] if options.steps else []

    for learner in options.learners:
        file, env, seeds, gammas = EXPERIMENTS[learner]
        data, run = options.data / file, options.out / learner
        trials = ["--seeds", options.seeds or seeds, "--first-seed", options.first_seed]
        command("train", CONFIGS / f"{learner}.yaml", "--data", data, "--env", env, *trials, *steps, "--out", run)
        played = command("rollout", run, "--episodes", 20)
        mean = " to ".join(cell(played["mean_return"][end]) for end in ("low", "high"))
        print(f"{learner} on {env}, horizon {played['horizon']}: return {cell(played['mean_return']['mean'])} ({mean})")

        for gamma in gammas:
            flags = ["--gamma", gamma, "--estimators", "fqe", "--out", f"{run}-fqe-{gamma}"]
            estimated = command("evaluate", run, "--data", data, *flags, *steps)
            simulated = command("rollout", run, "--episodes", options.episodes, "--gamma", gamma)
            for trial, truth in zip(estimated["trials"], simulated["trials"], strict=True):
                fqe, value = trial["estimates"]["fqe"], truth["mean_discounted_return"]
                verdict = (
                    fqe["refused"] or f"FQE {cell(fqe['value'])}, error {(fqe['value'] - value) / abs(value):+.1%}"
                )
                error = cell(truth["discounted_standard_error"])
                print(
                    f"  gamma {gamma}, seed {trial['seed']}: simulated {cell(value)} +- {error}, {verdict}", flush=True
                )


if __name__ == "__main__":
    main()
