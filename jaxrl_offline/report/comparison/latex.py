"""This module writes a comparison as a LaTeX table, in which users' text stays text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jaxrl_offline.comparison.grouping import printable
from jaxrl_offline.comparison.results import ComparedTask, Comparison, Statistic, TaskResult
from jaxrl_offline.report.comparison.text import INTERVALS_NOTE, decimals, number, source_text, task_text, unit_text

_ESCAPES = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    # In braces, so that the line break before a row does not take them for its options.
    | {letter: f"{{{letter}}}" for letter in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def comparison_latex(result: Comparison, scores: bool = False) -> str:
    """Return a `tabular` with each task's returns and the interquartile mean. Comments above it hold the notes.

    Args:
        result: A comparison.
        scores: Whether to give each task's normalised scores, if it has those, in place of its returns.
    """
    names = [method.name for method in result.methods]
    lines = [["", *map(escaped, names), "Logged"]]
    for task in result.tasks:
        own = {each.method: each for each in result.results if each.task == task.name}
        lines.append(_task_line(task if scores else replace(task, references=None), own, names))
    if result.unit:
        digits = decimals(method.iqm.value for method in result.methods)
        cells = [_iqm_cell(method.iqm, digits) for method in result.methods]
        lines.append([escaped(f"IQM {unit_text(result)}"), *cells, "--"])
    if all(task.logged_return is None for task in result.tasks):
        lines = [line[:-1] for line in lines]

    # The longer side goes down the page. A rule sets the logged returns or the means apart from the rows above.
    last_is_apart = bool(result.unit)
    if len(lines[0]) > len(lines):
        lines, last_is_apart = [list(column) for column in zip(*lines, strict=True)], len(lines[0]) > len(names) + 1
    header, *rows = (" & ".join(line) + r" \\" for line in lines)
    rows[-1:-1] = [r"\midrule"] * last_is_apart
    comments = [
        r"It needs \usepackage{booktabs}.",
        f"Each task has the mean {result.unit if scores and result.unit else 'return'} {source_text(result)}, with "
        "the margin of its Student-t interval over seeds. A dagger marks diverged trials.",
        f"Seeds on a task: {' or '.join(map(str, sorted({len(each.trials) for each in result.results})))}.",
        *result.notes,
        INTERVALS_NOTE,
    ]
    table = [rf"\begin{{tabular}}{{l{'r' * (len(lines[0]) - 1)}}}", r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*(f"% {printable(line)}" for line in comments), *table, r"\bottomrule", r"\end{tabular}", ""])


def escaped(text: str) -> str:
    """Return LaTeX that prints this text, and runs none of it."""
    return text.translate(_ESCAPES)


def _task_line(task: ComparedTask, results: Mapping[str, TaskResult], methods: Sequence[str]) -> list[str]:
    logged = None if task.logged_return is None else task.score(task.logged_return)
    digits = decimals([logged, *(task.score(each.mean.value) for each in results.values() if each.mean.value)])

    def cell(result: TaskResult) -> str:
        if (mean := result.mean).value is None:
            return f"{result.count('failed')} of {len(result.trials)} failed"
        value = task.score(mean.value)
        margin = "" if mean.high is None else rf" \pm {_digits(abs(task.score(mean.high) - value), digits)}"
        dagger = r"^\dagger" if result.count("diverged") else ""
        return f"${_digits(value, digits)}{margin}{dagger}$"

    cells = [cell(results[method]) if method in results else "--" for method in methods]
    return [escaped(task.name if task.references else task_text(task)), *cells, _math(logged, digits)]


def _iqm_cell(iqm: Statistic, digits: int) -> str:
    if iqm.low is None or iqm.high is None:
        return _math(iqm.value, digits)
    return f"{_math(iqm.value, digits)} $[{_digits(iqm.low, digits)}, {_digits(iqm.high, digits)}]$"


def _math(value: float | None, digits: int) -> str:
    return "--" if value is None else f"${_digits(value, digits)}$"


def _digits(value: float, digits: int) -> str:
    return number(value, digits).replace(",", "{,}")
