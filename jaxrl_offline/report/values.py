"""Simulated values as text, alone or beside FQE's."""

from dataclasses import dataclass

from jaxrl_offline.ope.results import EvaluatedTrial, Evaluation
from jaxrl_offline.report.tables import objective_text, paragraphs, seed_mean_line, table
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
    return paragraphs(
        [f"{result.env}, {result.episodes:,} episodes a seed, {objective_text(result)}"],
        [table(header, rows)],
        [
            seed_mean_line("Mean return", result.mean_return),
            seed_mean_line("Mean discounted return", result.mean_discounted_return),
        ],
    )


def comparison_text(result: Comparison) -> str:
    evaluation, rollout = result.evaluation, result.rollout
    rows = [
        [estimated.seed, evaluation.logged_value, _fqe_cell(estimated), simulated.mean_discounted_return]
        for estimated, simulated in zip(evaluation.trials, rollout.trials, strict=True)
    ]
    return paragraphs(
        [f"{rollout.env}, {objective_text(rollout)}"],
        [table(["seed", "logged return", "FQE estimate", "simulated value"], rows)],
        _refusals(evaluation),
        [
            seed_mean_line("Mean FQE estimate", evaluation.mean_estimates["fqe"]),
            seed_mean_line("Mean simulated value", rollout.mean_discounted_return),
        ],
    )


def _fqe_cell(trial: EvaluatedTrial) -> float | str | None:
    estimate = trial.estimates["fqe"]
    return "refused" if estimate.refused else estimate.value


def _refusals(result: Evaluation) -> list[str]:
    return [f"Trial {row.trial}: {reason}" for row in result.trials if (reason := row.estimates["fqe"].refused)]
