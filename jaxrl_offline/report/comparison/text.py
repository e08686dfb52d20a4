"""This module lays out a comparison's tables, which the terminal, the HTML page and LaTeX share."""

import math
from collections.abc import Iterable

from jaxrl_offline.comparison.results import ComparedTask, Comparison, Statistic, TaskResult, lower_is_better
from jaxrl_offline.report.tables import columns, paragraphs

Table = tuple[list[str], list[list[str]]]

INTERVALS_NOTE = (
    "Intervals are 95%, and cover training randomness only. Those of the interquartile mean (IQM) and of probabilities "
    "come from resampling seeds within each task, and are too narrow with fewer than about 10 seeds a task. One of no "
    "width is no certainty: the seeds just did not overlap. The best of several methods is inflated by selection."
)


def comparison_text(result: Comparison) -> str:
    """Return all that the command `compare` prints."""
    parts = [[f"{title}:", columns([header, *rows], justify="left")] for title, (header, rows) in titled_tables(result)]
    return paragraphs(*parts, [*result.notes, INTERVALS_NOTE])


def titled_tables(result: Comparison) -> list[tuple[str, Table]]:
    """Return the table of returns, and those of the statistics that this comparison has."""
    tables = [(f"Mean return {source_text(result)}, ± its Student-t interval over (n) seeds", returns_table(result))]
    if result.unit:
        digits = decimals(each.iqm.value for each in result.methods)
        rows = [[each.name, *_statistic_cells(each.iqm, digits)] for each in result.methods]
        tables.append((f"Interquartile mean {unit_text(result)}", (["method", "IQM", "low", "high", ""], rows)))
    if result.improvements:
        rows = [
            [pair.method, pair.other, str(pair.tasks), *_statistic_cells(pair.probability, digits=2)]
            for pair in result.improvements
        ]
        title = "Probability that a trial of one method does better than a trial of another"
        tables.append((title, (["method", "other", "tasks", "probability", "low", "high", ""], rows)))
    return tables


def source_text(result: Comparison) -> str:
    """Return where the trials' returns come from."""
    return f"over {result.episodes:,} episodes a trial" if result.episodes else "in the last rollout of training"


def returns_table(result: Comparison) -> Table:
    """Return a row for each method and one for the log, and a column for each task."""
    cells: dict[tuple[str | None, str], str] = {}
    for task in result.tasks:
        own = [each for each in result.results if each.task == task.name]
        digits = decimals([task.logged_return, *(each.mean.value for each in own)])
        cells |= {(each.method, task.name): _return_cell(each, digits) for each in own}
        cells[None, task.name] = number(task.logged_return, digits)
    names: list[str | None] = [method.name for method in result.methods]
    names += [None] * any(task.logged_return is not None for task in result.tasks)
    rows = [[name or "(logged)", *(cells.get((name, task.name), "-") for task in result.tasks)] for name in names]
    return ["method", *map(task_text, result.tasks)], rows


def iqms_by_title(result: Comparison) -> dict[str, dict[str, Statistic]]:
    """Return the methods' interquartile means over all tasks, or those on each task if the tasks are not pooled."""
    if result.unit:
        return {f"IQM {unit_text(result)}": {method.name: method.iqm for method in result.methods}}
    return {
        f"IQM return in {task_text(task)}": {each.method: each.iqm for each in result.results if each.task == task.name}
        for task in result.tasks
    }


def task_text(task: ComparedTask) -> str:
    """Return a task's name, and its direction if that is not the usual one."""
    return task.name + " (lower is better)" * task.minimize


def unit_text(result: Comparison) -> str:
    """Return what the scores over all tasks measure, and their direction if that is not the usual one."""
    return f"{result.unit}" + " (lower is better)" * lower_is_better(result.tasks)


def decimals(values: Iterable[float | None]) -> int:
    """Return the decimal places that give the largest of a column's values at least three digits."""
    largest = max((abs(value) for value in values if value), default=1)
    return max(0, 2 - math.floor(math.log10(largest)))


def number(value: float | None, digits: int) -> str:
    """Return a value to so many decimal places, or a dash for None."""
    return "-" if value is None else f"{value:z,.{digits}f}"


def _return_cell(result: TaskResult, digits: int) -> str:
    mean, seeds = result.mean, len(result.trials)
    if mean.value is None:
        return f"{result.count('failed')} of {seeds} failed"
    margin = "" if mean.high is None else f" ± {number(mean.high - mean.value, digits)}"
    diverged = f", {count} diverged" if (count := result.count("diverged")) else ""
    return f"{number(mean.value, digits)}{margin} ({seeds}{diverged})"


def _statistic_cells(statistic: Statistic, digits: int) -> list[str]:
    return [
        *(number(each, digits) for each in (statistic.value, statistic.low, statistic.high)),
        statistic.reason or "",
    ]
