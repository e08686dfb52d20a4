"""Results that a change to the code must not move. `stored_runs/golden.json` holds what they were."""

import json
from pathlib import Path

import jax
import numpy as np

import jaxrl_offline as jo
from tests.commands import command

STORED = Path(__file__).parent / "stored_runs" / "format_3" / "commands"
COMMANDS = json.loads((STORED / "commands.json").read_text())
RUNS = [name for name, line in COMMANDS.items() if line.startswith("train")]
UNTRAINED = ["lstd", "model", "is", "pdis", "wis", "wpdis", "dr", "wdr", "marginal_dr"]
CASES = [
    f"{task} {policy} {propensities}"
    for task, policy in [("river", "near"), ("treatment", "halfway"), ("aliased", "near"), ("dosing", "near")]
    for propensities in ("logged", "fitted")
]


def choices(name):
    """What the last trial of a run in the current folder does on the first rows of its log."""
    run = jo.restore(name)
    policy, rows = run.policy(len(run.trials) - 1), jo.load_dataset(run.record.data.path).observations[:6]
    if isinstance(policy, jo.BeliefPolicy):
        return np.array([policy.model.expected_rewards(policy.start(row).belief) for row in rows]).tolist()
    if hasattr(policy, "q_values"):
        return np.hstack([policy.probabilities(rows), policy.q_values(rows)]).tolist()
    if isinstance(policy, jo.DiscretePolicy):
        return np.asarray(policy.probabilities(rows)).tolist()
    return np.asarray(policy.act(rows, jax.random.key(0))).tolist()


def resumed(name, steps=10):
    """Extend a run in the current folder by the command that made it, and return its new metrics and choices."""
    result = command(*COMMANDS[name].replace("--steps 6", f"--steps {steps}").split())
    assert result.returncode == 0, result.stderr
    return {"metrics": [row for row in jo.restore(name).metrics if row["step"] == steps], "choices": choices(name)}


def estimates(case):
    """Every estimate that involves no training, with its interval, and the figures that go with the primary one."""
    name, policy, propensities = case.split()
    task = jo.known_task(name)
    log = task.sample(600, seed=15)
    log = log if propensities == "logged" else log.replace(propensities=None)
    options = {"gamma": task.gamma, "horizon": task.horizon, "estimators": UNTRAINED, "sensitivity": True}
    (trial,) = jo.evaluate(task.policy(policy), log, progress=False, **options).trials
    found = {name: [each.value, each.low, each.high] for name, each in trial.estimates.items()}
    gain = trial.gain and [trial.gain.value, trial.gain.low, trial.gain.high]
    return {"primary": trial.primary, "numbers": found | {"gain": gain or [], "ess": [trial.overlap.ess]}}
