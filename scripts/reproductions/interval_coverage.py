"""Score every estimator against known values, over many fresh logs. Results are kept, so a repeated command resumes."""

import argparse
import json
import math
from dataclasses import asdict
from functools import cache
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import jaxrl_offline as jo

ESTIMATORS = ["is", "pdis", "wis", "wpdis", "dr", "wdr", "model", "lstd", "marginal_dr"]
POLICIES = ["logging", "near", "halfway", "best", "uniform"]
# Task, episodes, and whether the logs keep their propensities.
CASES = [
    *((task, size, True) for task in ("river", "random", "treatment", "aliased", "dosing") for size in (200, 2000)),
    *((task, 2000, False) for task in ("river", "treatment", "dosing")),
    ("icu-sepsis", 2500, True),
    ("icu-sepsis", 25_000, True),
    ("icu-sepsis", 25_000, False),
]
FEWER_POLICIES = ["near", "best", "spibb"]  # Where each takes long: with estimated propensities, and for FQE.
NEURAL_CASE = ("dosing", 1000, True)
NEURAL = {"estimators": ["fqe"], "refits": 20, "steps": 3000, "fqe": {"hidden": (32, 32), "batch_size": 128}}
LEARNING_SEED = 10**6


@cache
def policies(name: str, size: int) -> dict[str, tuple[jo.Policy, float]]:
    """Return the policies with their true values. On ICU-Sepsis they include SPIBB, learned from a log of its own."""
    task = jo.known_task(name)
    found = {policy: task.policy(policy) for policy in POLICIES}
    if name == "icu-sepsis":
        found["spibb"] = jo.train(jo.SPIBB(gamma=1), task.sample(size, seed=LEARNING_SEED), progress=False).policy()
    return {label: (policy, task.value(policy)) for label, policy in found.items()}


def scored(case: tuple[str, int, bool], seed: int, neural: bool) -> list[dict]:
    name, size, propensities = case
    task = jo.known_task(name)
    log = task.sample(size, seed=seed)
    log = log if propensities else log.replace(propensities=None)
    options = NEURAL if neural else {"estimators": ESTIMATORS, "worst_return": None if name == "random" else 0}
    rows = []
    for label, (policy, truth) in policies(name, size).items():
        if label in FEWER_POLICIES or (propensities and not neural):
            result = jo.evaluate(
                policy, log, gamma=task.gamma, horizon=task.horizon or math.inf, seed=seed, progress=False, **options
            )
            rows.append({"policy": label, "truth": truth} | asdict(result.trials[0]))
    return rows


def logs_of(case: tuple[str, int, bool], seeds: range, neural: bool, folder: Path) -> list[list[dict]]:
    path = folder / f"{'-'.join(map(str, case))}{'-neural' * neural}-from-{seeds.start}.jsonl"
    done = len(path.read_text().splitlines()) if path.exists() else 0
    for seed in seeds[done:]:
        rows = scored(case, seed, neural)
        with path.open("a") as file:
            print(json.dumps(rows), file=file)
    return [json.loads(line) for line in path.read_text().splitlines()[: len(seeds)]]


def estimate_of(row: dict, estimator: str) -> dict:
    return row["estimates"].get(row["primary"] if estimator == "primary" else estimator, {"value": None, "low": None})


def accuracy(rows: list[dict], estimator: str) -> dict[str, float]:
    """Return the bias, error, coverage and width of one policy's estimates over the logs."""
    estimates, truth = [estimate_of(row, estimator) for row in rows], rows[0]["truth"]
    errors = np.array([each["value"] - truth for each in estimates if each["value"] is not None])
    ends = np.array([[each["low"], each["high"]] for each in estimates if each["low"] is not None])
    found = {"valued": len(errors), "given": len(ends)}
    if len(errors):
        found |= {"bias": errors.mean(), "rmse": np.sqrt(np.mean(errors**2))}
    if len(ends):
        found |= {
            "covered": int(((ends[:, 0] <= truth) & (truth <= ends[:, 1])).sum()),
            "width": np.median(np.diff(ends)),
        }
    return found


def selection(logs: list[list[dict]], estimator: str) -> dict[str, float]:
    """Return the rank correlation among the policies that got a value, and the regret of taking the highest."""
    correlations, regrets = [], []
    for rows in logs:
        pairs = [(value, row["truth"]) for row in rows if (value := estimate_of(row, estimator)["value"]) is not None]
        if len(pairs) >= 3 and all(np.ptp(pairs, axis=0) > 1e-6):
            correlations.append(spearmanr(pairs).statistic)
        if pairs:
            regrets.append(max(row["truth"] for row in rows) - max(pairs)[1])
    means = {"rank_correlation": correlations, "regret": regrets}
    return {name: np.mean(values) for name, values in means.items() if values}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/coverage"))
    parser.add_argument("--tasks", nargs="+", help="default: all")
    parser.add_argument("--logs", type=int, help="default: 200, or 50 with --neural")
    parser.add_argument("--first-seed", type=int, default=3000, help="the rules were fixed on seeds below 3000")
    parser.add_argument("--neural", action="store_true", help="FQE with refits, in place of the other estimators")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    seeds = range(options.first_seed, options.first_seed + (options.logs or (50 if options.neural else 200)))

    columns = ["valued", "bias", "rmse", "given", "covered", "width", "rank_correlation", "regret"]
    print(",".join(["task", "episodes", "propensities", "policy", "truth", "estimator", "logs", *columns]))
    for case in [NEURAL_CASE] if options.neural else CASES:
        if options.tasks and case[0] not in options.tasks:
            continue
        logs = logs_of(case, seeds, options.neural, options.out)
        estimators = ["fqe"] if options.neural else ["primary", *ESTIMATORS]
        ranking = {estimator: selection(logs, estimator) for estimator in estimators}
        for rows in zip(*logs, strict=True):
            scores = {estimator: accuracy(rows, estimator) | ranking[estimator] for estimator in estimators}
            bounds = [row["bound"]["value"] for row in rows if row["bound"] and row["bound"]["kind"] == "guaranteed"]
            if bounds:
                gaps = rows[0]["truth"] - np.array(bounds)
                scores["bound"] = {"given": len(gaps), "covered": int((gaps >= 0).sum()), "width": np.median(gaps)}
            for estimator, score in scores.items():
                cells = [*case[:2], "logged" if case[2] else "estimated", rows[0]["policy"], f"{rows[0]['truth']:.4f}"]
                figures = [f"{score[column]:.3g}" if column in score else "" for column in columns]
                print(",".join(map(str, [*cells, estimator, len(rows), *figures])), flush=True)


if __name__ == "__main__":
    main()
