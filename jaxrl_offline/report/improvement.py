"""This module words the verdict of `improve`."""

from jaxrl_offline.improvement.folder import StoredImprovement
from jaxrl_offline.improvement.search import Improvement
from jaxrl_offline.ope.results import Estimate
from jaxrl_offline.report.evaluation import estimates_table, overlap_lines, propensities_line, sensitivity_lines
from jaxrl_offline.report.tables import objective_text, paragraphs


def held_out_estimates(result: Improvement | StoredImprovement) -> dict[str, Estimate]:
    """Return the test episodes' estimates of the return and of any cost, by the names that reports give them."""
    estimates = {"logging policy": result.baseline, "candidate": result.candidate, "gain": result.gain}
    if cost := result.cost:
        estimates |= {"logged cost": cost.baseline, "candidate's cost": cost.candidate, "change in cost": cost.gain}
    return estimates


def improvement_text(result: Improvement) -> str:
    """Return all that the command `improve` prints: the candidates, the test and the verdict."""
    by = f", by {result.estimator}" if result.estimator else ""
    direction = (
        "A lower return is better, so a negative gain is an improvement."
        if result.minimize
        else "A higher return counts as better. If yours is something to avoid, pass --minimize."
    )
    refused = ", but predict and export refuse it without --force" if result.verdict == "not_better" else ""
    return paragraphs(
        [
            direction,
            "Gains on {validation:,} episodes, of candidates trained on {training:,} others:".format(**result.episodes),
            estimates_table("candidate", result.validation_gains),
            *(f"{name}: {gain.refused}" for name, gain in result.validation_gains.items() if gain.refused),
        ],
        ["Their costs on those episodes:", estimates_table("candidate", result.validation_costs)]
        if result.cost
        else [],
        [
            f"Tested on {result.episodes['test']:,} untouched episodes, {objective_text(result)}{by}: {result.chosen}.",
            estimates_table("", held_out_estimates(result)),
            *overlap_lines(result.overlap),
            propensities_line(result.propensities),
            *sensitivity_lines(result.sensitivity),
        ],
        [
            f"Verdict: {result.verdict}. {result.reason}",
            f"{result.run.path} holds the tested policy{refused}.",
        ],
    )
