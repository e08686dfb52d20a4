"""JS divergence and return against the number of online episodes, for the three causal estimators at their defaults.

Every seed has a fresh log, and all logs of one estimator are fitted at once. Online actions are uniform. With --loop,
only the first ones are, and each estimator's agent collects the next (Gasse et al., 2023).
"""

import argparse
import os
import time
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(os.cpu_count()))

from causal_curves import ESTIMATORS, log_seed, publish, scores

import jaxrl_offline as jo

LOOP_EPSILON = 0.5


@dataclass(frozen=True)
class Study:
    experts: tuple[str, ...]
    offline: int
    online: tuple[int, ...]
    seeds: int = 20
    test_episodes: int = 2000


STUDIES = {
    "door": Study(tuple(jo.TASKS["door"].experts), 512, (4, 16, 128), test_episodes=10_000),
    "tiger-10": Study(("noisy_good", "perfect_good"), 1500, (10, 50, 400), test_episodes=10_000),
    "tiger-50": Study(("noisy_good",), 512, (4, 32)),
    "gridworld": Study(("expert",), 400, (32, 128, 384), seeds=5),
    "sloppy-dark-room": Study(("expert",), 400, (32, 128, 384), seeds=5),
    "hidden-treasures": Study(("expert",), 700, (16, 64, 256), seeds=5),
}
LOOPS = {
    "door": Study(("noisy_good", "strong_bad_bias"), 200, (20, 40, 100), test_episodes=10_000),
    "tiger-10": Study(("noisy_good",), 1500, (200, 400, 1000), test_episodes=10_000),
}


def fit_and_score(task: jo.Task, study: Study, estimator: str, logs: dict[tuple, list]) -> tuple[list, list[dict]]:
    """`logs` are keyed by expert, seed and number of online episodes."""
    learner = jo.Causal(estimator=estimator, horizon=task.time_limit)
    policies = jo.train_on_each(learner, list(logs.values()))
    return policies, [
        {"expert": expert, "seed": seed, "online": online, "estimator": estimator}
        | scores(task, policy, study.test_episodes, seed)
        for (expert, seed, online), policy in zip(logs, policies, strict=True)
    ]


def uniform_logs(task: jo.Task, study: Study, seeds: range) -> dict[tuple, list]:
    return {
        (expert, seed, online): [
            task.sample(study.offline, expert, seed=log_seed(seed, 0)),
            task.sample(online, seed=log_seed(seed, 1)),
        ]
        for expert, seed, online in product(study.experts, seeds, study.online)
    }


def curves(task: jo.Task, study: Study, seeds: range, estimator: str) -> list[dict]:
    # Logs that are fitted together are padded to the largest. Only small ones gain more from compiling once.
    batches = [study.online] if task.time_limit * max(study.online) <= 4000 else [(count,) for count in study.online]
    logs = (uniform_logs(task, replace(study, online=counts), seeds) for counts in batches)
    return [row for batch in logs for row in fit_and_score(task, study, estimator, batch)[1]]


def loop(task: jo.Task, study: Study, seeds: range, estimator: str) -> list[dict]:
    logs = uniform_logs(task, replace(study, online=study.online[:1]), seeds)
    policies, rows = fit_and_score(task, study, estimator, logs)
    for part, online in enumerate(study.online[1:], start=2):
        logs = {
            (expert, seed, online): [
                *parts,
                task.sample(online - so_far, policy, epsilon=LOOP_EPSILON, seed=log_seed(seed, part)),
            ]
            for ((expert, seed, so_far), parts), policy in zip(logs.items(), policies, strict=True)
        }
        policies, new_rows = fit_and_score(task, study, estimator, logs)
        rows += new_rows
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=STUDIES)
    parser.add_argument("--loop", action="store_true", help=f"for {' and '.join(LOOPS)}")
    parser.add_argument("--offline", type=int)
    parser.add_argument("--online", type=int, nargs="+")
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--first-seed", type=int, default=0, help="the defaults were tuned on seeds from 1000")
    parser.add_argument("--out", type=Path, default=Path("runs/causal"))
    arguments = parser.parse_args()
    if arguments.loop and arguments.task not in LOOPS:
        parser.error(f"--loop is for {' and '.join(LOOPS)}.")
    changes = {name: value for name in ("offline", "online", "seeds") if (value := getattr(arguments, name))}
    study = replace((LOOPS if arguments.loop else STUDIES)[arguments.task], **changes)

    start, seeds = time.perf_counter(), range(arguments.first_seed, arguments.first_seed + study.seeds)
    run = loop if arguments.loop else curves
    rows = [row for estimator in ESTIMATORS for row in run(jo.TASKS[arguments.task], study, seeds, estimator)]
    name = arguments.task + "-loop" * arguments.loop
    publish(rows, f"{name}: {study.offline:,} offline episodes, {study.seeds} seeds", arguments.out / name)
    print(f"\n{time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
