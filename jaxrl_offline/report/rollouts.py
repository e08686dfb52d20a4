"""This module words simulated returns, alone or beside FQE's estimates."""

from dataclasses import dataclass

from jaxrl_offline.envs.rollouts import Rollout
from jaxrl_offline.ope.results import EvaluatedTrial, Evaluation
from jaxrl_offline.report.ranking import ranking_lines
from jaxrl_offline.report.tables import objective_text, paragraphs, seed_mean_line, table


@dataclass(frozen=True)
class DemoResult:
    """The demo's result holds the same policies' estimated and simulated values, at one discount and horizon."""

    evaluation: Evaluation
    rollout: Rollout


def rollout_text(result: Rollout) -> str:
    """Return all that the command `rollout` prints."""
    columns = {
        "trial": "trial",
        "seed": "seed",
        "step": "step",
        "status": "status",
        "return": "mean_return",
        "standard error": "standard_error",
        "discounted": "mean_discounted_return",
        "its standard error": "discounted_standard_error",
    }
    for title, name in (("critic's estimate", "critic_estimate"), ("D4RL score", "normalized_score")):
        if any(getattr(row, name) is not None for row in result.trials):
            columns[title] = name
    means = {
        "Mean return": result.mean_return,
        "Mean discounted return": result.mean_discounted_return,
        "Mean D4RL score": result.normalized_score,
    }
    return paragraphs(
        [f"{result.env}, {result.episodes:,} episodes a seed, {objective_text(result)}"]
        + ["Lower is better."] * result.minimize,
        [table(list(columns), [[getattr(row, name) for name in columns.values()] for row in result.trials])],
        [seed_mean_line(label, mean) for label, mean in means.items() if mean],
        ranking_lines(result.ranking),
    )


def demo_text(result: DemoResult) -> str:
    """Return the demo's table of each seed's logged, estimated and simulated value."""
    evaluation, rollout = result.evaluation, result.rollout
    rows = [
        [estimated.seed, evaluation.logged_value, _fqe_cell(estimated), simulated.mean_discounted_return]
        for estimated, simulated in zip(evaluation.trials, rollout.trials, strict=True)
    ]
    assert rollout.mean_discounted_return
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
