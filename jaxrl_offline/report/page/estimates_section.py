"""These sections show the estimates that `evaluate` and `improve` left in a folder."""

from collections.abc import Iterator
from dataclasses import replace
from xml.etree.ElementTree import Element

from jaxrl_offline.improvement.folder import StoredImprovement
from jaxrl_offline.ope.ranking import as_far_as_supported
from jaxrl_offline.ope.results import Estimate, EvaluatedTrial, Evaluation, Overlap
from jaxrl_offline.report.evaluation import conclusion, overlap_lines, reasons
from jaxrl_offline.report.improvement import held_out_estimates
from jaxrl_offline.report.page.charts import Point, intervals
from jaxrl_offline.report.page.elements import element, folded, notes, table
from jaxrl_offline.report.page.redaction import redacted, redacted_trial
from jaxrl_offline.report.page.run_section import ranking_table
from jaxrl_offline.report.tables import cell, objective_text


def evaluation_section(result: Evaluation) -> Iterator[Element]:
    """Yield an evaluation's chart, its conclusions, and a table of every estimate."""
    logged = "unknown" if result.logged_value is None else cell(result.logged_value)
    if result.subject:
        yield element("p", f"An evaluation of {result.subject}.")
    yield element("p", f"Mean {result.signal} estimated from a log, {objective_text(result)}. Logged: {logged}.")
    if len(result.trials) == 1:
        (trial,) = result.trials
        shown = {name + " (go by this)" * (name == trial.primary): each for name, each in trial.estimates.items()}
    else:
        shown = {
            f"trial {trial.trial}: {name}": trial.estimates[name] for trial in result.trials if (name := _best(trial))
        }
    yield from _chart(shown, result.logged_value)
    if len(result.trials) > 1:
        yield from notes("Each interval holds for its own trial. The best of several is flattered by the choice.")
    if result.ranking:  # A stored ranking may claim more than its estimates support.
        yield from ranking_table(as_far_as_supported(result.ranking, result.trials))

    yield element("h3", "Conclusions and overlap")
    rows = [[trial.trial, trial.status, conclusion(trial, result), _overlap(trial.overlap)] for trial in result.trials]
    yield table(["trial", "status", "conclusion", "overlap"], rows)
    yield from notes(result.assumption)
    estimates = [
        [trial.trial, name, each.value, each.low, each.high]
        for trial in result.trials
        for name, each in trial.estimates.items()
    ]
    every = table(["trial", "estimator", "value", "low", "high"], estimates)
    yield folded(
        "Every estimate, and why any is missing", every, *notes(*reasons(list(map(redacted_trial, result.trials))))
    )


def improvement_section(result: StoredImprovement) -> Iterator[Element]:
    """Yield the verdict of `improve`, with the held-out estimates that it rests on."""
    yield element(
        "p", element("strong", f"Verdict: {result.verdict}."), f" {redacted(result.reason)}", class_="verdict"
    )
    yield element("p", f"{result.chosen}, on {result.episodes['test']:,} untouched episodes, {objective_text(result)}.")
    tested = {"logging policy": result.baseline, "candidate": result.candidate}
    yield from _chart(tested, result.baseline.value)
    listed = held_out_estimates(result)
    yield table(["", "value", "low", "high"], [[name, e.value, e.low, e.high] for name, e in listed.items()])
    if result.minimize:
        yield from notes("A lower return is better, so a negative gain is an improvement.")
    yield from notes(*_overlap_lines(result.overlap))


def _best(trial: EvaluatedTrial) -> str | None:
    return trial.primary or next((name for name, each in trial.estimates.items() if each.value is not None), None)


def _overlap(overlap: Overlap) -> str | None:
    return " ".join(_overlap_lines(overlap)).removeprefix("Overlap: ") or None


def _overlap_lines(overlap: Overlap) -> list[str]:
    """Describe the overlap without its examples of unsupported actions, which are rows of the log."""
    lines = overlap_lines(replace(overlap, unsupported=[]))
    if (share := round(overlap.unsupported_share or 0, 3)) > 0:
        lines.append(f"Unsupported actions: in about {share:.1%} of episodes.")
    return lines


def _chart(estimates: dict[str, Estimate], logged: float | None) -> list[Element]:
    rows = [(name, Point.of(each.value, each)) for name, each in estimates.items() if each.value is not None]
    title = "Estimates with 95% intervals. A hollow dot has none, and may be far off."
    return [intervals(title, rows, logged)] if rows else notes("The log supports no estimate.")
