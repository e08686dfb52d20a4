"""Count how often `improve` says better, and how often wrongly, over fresh logs of tasks with known values."""

import argparse
from collections import Counter

import numpy as np

import jaxrl_offline as jo


def almost_best(task_name: str) -> np.ndarray:
    """Return a policy that explores enough for candidates to differ from it, yet that few of them can beat."""
    tables = jo.known_task(task_name).tables
    return 0.9 * tables["best"] + 0.1 * tables["logging"]


# Task, logging policy, episodes, logs.
CASES = {
    "optimal": ("river", "best", 500, 200),
    "almost-optimal": ("river", "almost best", 200, 200),
    "small": ("treatment", "logging", 200, 200),
    "aliased": ("aliased", "halfway", 1000, 200),
    "sepsis-optimal": ("icu-sepsis", "best", 2500, 20),
    "sepsis": ("icu-sepsis", "logging", 50_000, 20),
    "features-optimal": ("dosing", "best", 1000, 10),
    "features": ("dosing", "logging", 1000, 10),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--logs", type=int, help="default: by the case")
    options = parser.parse_args()

    print("| Task | Logged by | Episodes | Logs | better | wrongly | not_better | Logged value | Mean true value |")
    print("|---|---|---|---|---|---|---|---|---|")
    for name, logged_by, episodes, logs in (CASES[case] for case in options.cases):
        task = jo.known_task(name)
        logging = almost_best(name) if logged_by == "almost best" else logged_by
        baseline, verdicts, values = task.value(logging), Counter(), []
        for seed in range(options.first_seed, options.first_seed + (options.logs or logs)):
            result = jo.improve(task.sample(episodes, logging, seed=seed), gamma=task.gamma, seed=seed, progress=False)
            values.append(task.value(result.run.policy()))
            verdicts[result.verdict] += 1
            verdicts["wrongly"] += result.verdict == "better" and values[-1] <= baseline
        counts = [verdicts[key] for key in ("better", "wrongly", "not_better")]
        cells = [name, logged_by, f"{episodes:,}", len(values), *counts, f"{baseline:.3f}", f"{np.mean(values):.3f}"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
