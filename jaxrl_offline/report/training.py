"""This module says where a run stands after `train` or `online`."""

import shlex
from collections import Counter
from dataclasses import asdict
from typing import Any, Protocol, runtime_checkable

from jaxrl_offline.learners import Learner
from jaxrl_offline.report.tables import table
from jaxrl_offline.runs.metrics import measures_in
from jaxrl_offline.runs.run import Run


@runtime_checkable
class Summarized(Protocol):
    """A learner may have its own last word on a run, such as the size of the model that it chose."""

    def summary(self) -> str:
        """Return the line that ends the output of `train`."""


def training_summary(run: Run) -> dict[str, Any]:
    """Return the JSON of the command `train`: each trial's settings, status and latest metrics."""
    latest = {row["trial"]: measures_in(row) for row in run.metrics}
    trials = [asdict(trial) | {"metrics": latest.get(trial.trial, {})} for trial in run.trials]
    return {
        "run": str(run.path),
        "learner": run.learner.name,
        "step": run.step,
        "sweep": run.record.settings.sweep,
        "trials": trials,
    }


def _closing_line(learner: Learner) -> str:
    if isinstance(learner, Summarized):
        return learner.summary()
    return "A learner's own figures can flatter it. Use evaluate or rollout to learn what a policy is worth."


def _divergence(summary: dict[str, Any]) -> list[str]:
    unit = "trial" if summary["sweep"] else "seed"
    seeds = ", ".join(str(trial[unit]) for trial in summary["trials"] if trial["status"] == "diverged")
    line = (
        f"{summary['learner']} has diverged on {unit} {seeds}: its values lie outside the range that the rewards allow."
    )
    return [line] if seeds else []


def training_text(run: Run) -> str:
    """Return a table of the trials' latest metrics, with a warning if any have diverged."""
    summary = training_summary(run)
    trials = summary["trials"]
    names = list(dict.fromkeys(name for trial in trials for name in trial["metrics"]))
    swept = list(summary["sweep"] or ())
    rows = [
        [
            trial["trial"],
            *(str(trial["settings"][name]) for name in swept),
            trial["seed"],
            trial["status"],
            *map(trial["metrics"].get, names),
        ]
        for trial in trials
    ]
    return "\n\n".join(
        [
            "{run}: {learner} at step {step:,}".format(**summary),
            table(["trial", *swept, "seed", "status", *names], rows),
            *_divergence(summary),
            _closing_line(run.learner_of(0)),
        ]
    )


def study_text(summary: dict[str, Any]) -> str:
    """Return a table of a study's runs from their `training_summary`, with how many trials have each status."""
    statuses = ["ok", "diverged", "failed"]
    rows = []
    for run in summary["runs"]:
        counts = Counter(trial["status"] for trial in run["trials"])
        rows.append([run["run"], f"{run['step']:,}", *(counts[status] for status in statuses)])
    return "\n\n".join(
        [
            table(["run", "step", *statuses], rows),
            f"To set them side by side, run: jaxrl-offline compare {shlex.quote(summary['study'])}",
        ]
    )
