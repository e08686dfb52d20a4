"""Values of policies as text, each under its discount and horizon."""

from dataclasses import dataclass

from jaxrl_offline.ope.results import EvaluatedTrial, Evaluation
from jaxrl_offline.report.tables import cell, seed_mean_line, table
from jaxrl_offline.runs.rollouts import Rollout


@dataclass(frozen=True)
class Comparison:
    """The same policies, estimated and simulated at one discount and horizon."""

    evaluation: Evaluation
    rollout: Rollout


def rollout_text(result: Rollout) -> str:
    header = ["trial", "seed", "status", "return", "discounted", "standard error"]
    rows = [
        [row.trial, row.seed, row.status, row.mean_return, row.mean_discounted_return, row.discounted_standard_error]
        for row in result.trials
    ]
    return _paragraphs(
        [f"{result.env}, {result.episodes:,} episodes a seed, {_objective(result)}"],
        [table(header, rows)],
        [
            seed_mean_line("Mean return", result.mean_return),
            seed_mean_line("Mean discounted return", result.mean_discounted_return),
        ],
    )


def evaluation_text(result: Evaluation) -> str:
    rows = [[row.trial, row.seed, row.status, _fqe_cell(row)] for row in result.trials]
    logged = (
        "unknown, as time-outs cut its episodes short" if result.logged_value is None else cell(result.logged_value)
    )
    cautions = ["FQE has no interval here: its error from limited data and from fitting is not measured."]
    if result.same_data_as_training:
        cautions.append("The policies were trained on this same log, which can flatter them. Prefer a held-out log.")
    return _paragraphs(
        [f"Estimated {result.signal} from the log's first states, {_objective(result)}"],
        [table(["trial", "seed", "status", "FQE"], rows)],
        _refusals(result),
        [seed_mean_line("Mean FQE estimate", result.mean_estimates["fqe"]), f"Logging policy: {logged}."],
        cautions,
    )


def comparison_text(result: Comparison) -> str:
    evaluation, rollout = result.evaluation, result.rollout
    rows = [
        [estimated.seed, evaluation.logged_value, _fqe_cell(estimated), simulated.mean_discounted_return]
        for estimated, simulated in zip(evaluation.trials, rollout.trials, strict=True)
    ]
    return _paragraphs(
        [f"{rollout.env}, {_objective(rollout)}"],
        [table(["seed", "logged return", "FQE estimate", "simulated value"], rows)],
        _refusals(evaluation),
        [
            seed_mean_line("Mean FQE estimate", evaluation.mean_estimates["fqe"]),
            seed_mean_line("Mean simulated value", rollout.mean_discounted_return),
        ],
    )


def _objective(result: Rollout | Evaluation) -> str:
    return f"gamma {result.gamma:g}, horizon {result.horizon or 'infinite'}"


def _fqe_cell(trial: EvaluatedTrial) -> float | str | None:
    estimate = trial.estimates["fqe"]
    return "refused" if estimate.refused else estimate.value


def _refusals(result: Evaluation) -> list[str]:
    return [f"Trial {row.trial}: {reason}" for row in result.trials if (reason := row.estimates["fqe"].refused)]


def _paragraphs(*paragraphs: list[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)
