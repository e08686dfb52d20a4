"""Where a run stands after `train`."""

from dataclasses import asdict
from typing import Any

from jaxrl_offline.report.tables import table
from jaxrl_offline.runs.metrics import measures_in
from jaxrl_offline.runs.run import Run


def training_summary(run: Run) -> dict[str, Any]:
    latest = {row["trial"]: measures_in(row) for row in run.metrics}
    trials = [asdict(trial) | {"metrics": latest.get(trial.trial, {})} for trial in run.trials]
    return {
        "run": str(run.path),
        "learner": run.learner.name,
        "step": run.step,
        "sweep": run.record.settings.sweep,
        "trials": trials,
    }


def _advice(settings: dict[str, Any]) -> str:
    if settings["name"] == "causal":
        return "The {estimator} model has {latent_states} latent states. Its policy is for horizon {horizon}.".format(
            **settings
        )
    return "A learner's own figures can flatter it. Use evaluate or rollout to learn what a policy is worth."


def _divergence(summary: dict[str, Any]) -> list[str]:
    unit = "trial" if summary["sweep"] else "seed"
    seeds = ", ".join(str(trial[unit]) for trial in summary["trials"] if trial["status"] == "diverged")
    line = (
        f"{summary['learner']} has diverged on {unit} {seeds}: its values lie outside the range that the rewards allow."
    )
    return [line] if seeds else []


def training_text(summary: dict[str, Any]) -> str:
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
            _advice(trials[0]["settings"]),
        ]
    )
