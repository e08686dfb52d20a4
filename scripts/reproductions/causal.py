"""Plot JS divergence and return against the number of online episodes, for the three causal estimators.

Every seed has a fresh log, and all logs of one estimator are fitted at once. Online actions are uniform. With --loop,
only the first ones are, and each estimator's agent collects the next (Gasse et al., 2023).
"""

import argparse
import json
import os
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxrl_offline as jo
from jaxrl_offline.runs.ranking import mean_over_seeds

LOOP_EPSILON = 0.5
ESTIMATORS = ("augmented", "no_obs", "naive")
MEASURES = {"js": "JS divergence (nats)", "return": "Return"}


@dataclass(frozen=True)
class Study:
    """A study names the offline experts, the numbers of offline and online episodes, and how many seeds to run."""

    experts: tuple[str, ...]
    offline: int
    online: tuple[int, ...]
    seeds: int = 20
    test_episodes: int = 2000
    latent_states: int | None = None
    """By default each log chooses its own."""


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


def log_seed(seed: int, part: int) -> int:
    """Return a seed for one part of one seed's log, so that each has its own random numbers."""
    return 1000 * seed + part


def scores(task: jo.Task, policy: jo.BeliefPolicy, episodes: int, seed: int) -> dict[str, float]:
    truth, options = task.model(), {"horizon": task.time_limit, "episodes": episodes, "seed": log_seed(seed, 900)}
    return {
        "js": jo.js_divergence(truth, policy.model, **options),
        "return": jo.model_value(truth, policy, **options).value,
        "states": policy.model.tables.start.shape[-1],
    }


def fit_and_score(task: jo.Task, study: Study, estimator: str, logs: dict[tuple, list]) -> tuple[list, list[dict]]:
    """Return a policy and a row of scores for each log. The logs are keyed by expert, seed and online episodes."""
    learner = jo.Causal(estimator=estimator, horizon=task.time_limit, latent_states=study.latent_states)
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
    """Score the estimator at each number of online episodes, all of them played with uniform actions."""
    # Logs that are fitted together are padded to the largest. Only small ones gain more from compiling once.
    batches = [study.online] if task.time_limit * max(study.online) <= 4000 else [(count,) for count in study.online]
    logs = (uniform_logs(task, replace(study, online=counts), seeds) for counts in batches)
    return [row for batch in logs for row in fit_and_score(task, study, estimator, batch)[1]]


def loop(task: jo.Task, study: Study, seeds: range, estimator: str) -> list[dict]:
    """Score the estimator at each number of online episodes, as its own policy collects the next ones."""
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


def mean_and_margin(values: list[float | None]) -> tuple[float | None, float]:
    """Return the mean over seeds, and half the width of its 95% interval."""
    over = mean_over_seeds(values)
    return over.mean, np.nan if over.high is None else over.high - over.mean


def publish(rows: list[dict], title: str, stem: Path) -> None:
    """Save each seed's scores and the plot, and print the means."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".json").write_text(json.dumps(rows))
    groups = defaultdict(list)
    for row in rows:
        groups[row["expert"], row["estimator"], row["online"]].append(row)
    experts, estimators, counts = (list(dict.fromkeys(keys)) for keys in zip(*groups, strict=True))

    print(f"{title}\n\n| Expert | Online | Estimator | JS | Return | Latent states: seeds |\n{'|---' * 6}|")
    figure = Figure(figsize=(max(2.6 * len(experts), 4.5) + 0.6, 5), layout="constrained")
    figure.suptitle(title, fontsize=10)
    axes = figure.subplots(2, len(experts), sharex=True, sharey="row", squeeze=False)
    for column, expert in enumerate(experts):
        for estimator in estimators:
            cells = [groups[expert, estimator, online] for online in counts]
            curves = [[mean_and_margin([row[name] for row in cell]) for cell in cells] for name in MEASURES]
            for plot, curve in zip(axes[:, column], curves, strict=True):
                means, margins = np.transpose(curve)
                plot.plot(counts, means, marker=".", label=estimator)
                plot.fill_between(counts, means - margins, means + margins, alpha=0.2)
            for online, cell, js, value in zip(counts, cells, *curves, strict=True):
                sizes = dict(sorted(Counter(row["states"] for row in cell).items()))
                figures = "{:.4f} ± {:.4f} | {:.3f} ± {:.3f}".format(*js, *value)
                print(f"| {expert} | {online} | {estimator} | {figures} | {sizes} |")
        axes[0, column].set_title(expert, fontsize=10)
        axes[1, column].set(xscale="log", xlabel="Online episodes")
        axes[1, column].set_xticks(counts, map(str, counts))
        axes[1, column].minorticks_off()
    for plot, label in zip(axes[:, 0], MEASURES.values(), strict=True):
        plot.set_ylabel(label)
    axes[0, 0].set_ylim(bottom=0)
    axes[0, 0].legend()
    figure.savefig(stem.with_suffix(".png"), dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=STUDIES)
    parser.add_argument("--loop", action="store_true", help=f"for {' and '.join(LOOPS)}")
    parser.add_argument("--offline", type=int)
    parser.add_argument("--online", type=int, nargs="+")
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--latent-states", type=int, help="by default chosen for each log")
    parser.add_argument("--estimators", nargs="+", choices=ESTIMATORS, default=ESTIMATORS)
    parser.add_argument("--first-seed", type=int, default=0, help="the defaults were tuned on seeds from 1000")
    parser.add_argument("--out", type=Path, default=Path("runs/causal"))
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", os.cpu_count())
    if arguments.loop and arguments.task not in LOOPS:
        parser.error(f"--loop is for {' and '.join(LOOPS)}.")
    changes = {
        name: value for name in ("offline", "online", "seeds", "latent_states") if (value := getattr(arguments, name))
    }
    study = replace((LOOPS if arguments.loop else STUDIES)[arguments.task], **changes)

    start, seeds = time.perf_counter(), range(arguments.first_seed, arguments.first_seed + study.seeds)
    run = loop if arguments.loop else curves
    rows = [row for estimator in arguments.estimators for row in run(jo.TASKS[arguments.task], study, seeds, estimator)]
    name = arguments.task + "-loop" * arguments.loop
    publish(rows, f"{name}: {study.offline:,} offline episodes, {study.seeds} seeds", arguments.out / name)
    print(f"\n{time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
