"""This module words an evaluation: what was estimated, each trial's estimates, and what they rest on."""

from collections import defaultdict
from collections.abc import Mapping

from jaxrl_offline.ope.results import Estimate, EvaluatedTrial, Evaluation, Overlap, Sensitivity
from jaxrl_offline.report.ranking import ranking_lines
from jaxrl_offline.report.tables import cell, objective_text, paragraphs, seed_mean_line, table

_TIME_OUTS = {
    "none": "Every episode terminates.",
    "at the horizon": "Time-outs cut off nothing that counts.",
    "continued": "The values include what would have followed the time-outs.",
}


def evaluation_text(result: Evaluation) -> str:
    """Return all that the command `evaluate` prints."""
    logged = (
        "unknown, as time-outs cut its episodes short" if result.logged_value is None else cell(result.logged_value)
    )
    heading = [
        f"Mean {result.signal} from the first states of {result.episodes:,} episodes, {objective_text(result)}."
        + " Lower is better." * result.lower_is_better,
        f"{_TIME_OUTS[result.time_outs]} Logging policy: {logged}.",
    ]
    notes = [propensities_line(result.propensities)] if result.propensities else []
    if any(trial.primary for trial in result.trials):
        notes.append(f"Intervals are 95% and resample {result.resampled}.")
        if len(result.trials) > 1:
            notes.append("Each holds for its own trial. The best of several is flattered by the choice.")
    means = [
        seed_mean_line(f"Mean {name} estimate", mean)
        for name, mean in result.mean_estimates.items()
        if len(result.trials) > 1 and mean.mean is not None and name in {"fqe", *(row.primary for row in result.trials)}
    ]
    return paragraphs(
        heading,
        *(_trial_lines(trial, result) for trial in result.trials),
        reasons(result.trials),
        means,
        ranking_lines(result.ranking),
        [*notes, result.assumption],
    )


def estimates_table(title: str, estimates: Mapping[str, Estimate]) -> str:
    """Return a table of named estimates and their intervals, with `title` over the names."""
    rows = [[name, each.value, each.low, each.high, each.interval or "withheld"] for name, each in estimates.items()]
    return table([title, "value", "low", "high", "interval"], rows)


def propensities_line(source: str) -> str:
    """Return a sentence on whether the propensities were logged or estimated."""
    if source == "logged":
        return "Propensities are the log's own."
    return f"The log has no propensities, so they are estimated from its other episodes ({source})."


def overlap_lines(overlap: Overlap) -> list[str]:
    """Return lines on how well the log covers the target policy, with examples of unsupported actions."""
    parts = []
    if overlap.ess is not None:
        parts += [f"effective sample {overlap.ess:,.0f} episodes", f"mean weight {cell(overlap.mean_weight)}"]
        parts.append(f"largest weight {overlap.largest_share:.1%} of all")
    if overlap.marginal_ess is not None:
        parts.append(f"with occupancy weights {overlap.marginal_ess:,.0f} episodes")
    if overlap.action_distance is not None:
        parts.append(f"distance from logged actions {overlap.action_distance:.1%} of half their range")
    lines = [f"Overlap: {'; '.join(parts)}."] if parts else []
    if overlap.unsupported and (overlap.unsupported_share or 0) >= 0.0005:
        places = "; ".join(f"{place.action} at {place.observation}" for place in overlap.unsupported[:3])
        lines.append(f"Unsupported actions: in about {overlap.unsupported_share:.1%} of episodes, such as {places}.")
    return lines


def sensitivity_lines(sensitivity: Sensitivity | None) -> list[str]:
    """Return lines on how much hidden confounding would overturn the conclusion, if that was asked."""
    if sensitivity is None:
        return []
    if sensitivity.refused:
        return [f"Hidden confounding: not analysed. {sensitivity.refused}"]
    if sensitivity.overturned_at == 1:
        return ["Hidden confounding: even without any, there is no conclusion to overturn."]
    limit = "any factor tried" if sensitivity.overturned_at is None else f"a factor of {sensitivity.overturned_at:.3f}"
    return [
        f"Hidden confounding: the conclusion survives if it shifts each action's odds by no more than {limit}.",
        table(["odds factor", "lowest gain", "highest gain"], [list(vars(row).values()) for row in sensitivity.ranges]),
    ]


def _trial_lines(trial: EvaluatedTrial, result: Evaluation) -> list[str]:
    step = "" if trial.step is None else f", step {trial.step:,}"
    lines = [] if trial.seed is None else [f"Trial {trial.trial} (seed {trial.seed}{step})"]
    if trial.status == "diverged":
        lines.append("Its values diverged in training.")
    if given := {name: estimate for name, estimate in trial.estimates.items() if not estimate.refused}:
        lines.append(estimates_table("estimator", given))
    lines.append(conclusion(trial, result))
    if bound := trial.bound:
        side = "At most" if result.lower_is_better else "At least"
        lines.append(
            f"{side} {cell(bound.value)} at 97.5%: {bound.kind}{f', as {bound.reason}' if bound.reason else ''}."
        )
    return lines + overlap_lines(trial.overlap) + sensitivity_lines(trial.sensitivity)


def conclusion(trial: EvaluatedTrial, result: Evaluation) -> str:
    """Return which estimator to go by and how the policy compares with the log's, or why neither can be said."""
    if result.same_data_as_training:
        return "No conclusion: the policy was trained on episodes of this log, which flatters it."
    if not trial.primary:
        return "No conclusion: no shipped estimator has an interval to go by."
    if not (gain := trial.gain) or gain.low is None or gain.high is None:
        return f"Go by {trial.primary}."
    side = "it is higher" if gain.low > 0 else "it is lower" if gain.high < 0 else "the log cannot tell"
    difference = f"{gain.value:+.3g} ({gain.low:+.3g} to {gain.high:+.3g})"
    return f"Go by {trial.primary}. Difference from the logging policy: {difference}, so {side}."


def reasons(trials: list[EvaluatedTrial]) -> list[str]:
    """Return each reason for a missing value or interval once, with the trials and estimators that it applies to."""
    found: dict[tuple[str, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        for name, estimate in trial.estimates.items():
            if reason := estimate.refused or estimate.withheld:
                found["No value" if estimate.refused else "No interval", reason][name].append(trial.trial)
    lines = []
    for (kind, reason), names in found.items():
        numbers = sorted({number for numbers in names.values() for number in numbers})
        where = "" if len(numbers) == len(trials) else f" in trial {', '.join(map(str, numbers))}"
        lines.append(f"{kind} for {', '.join(names)}{where}: {reason}")
    return lines
