"""This section sets methods side by side, by the interquartile mean of their scores (Agarwal and others, 2021)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from jaxrl_offline.envs.rollouts import Rollout
from jaxrl_offline.report.page.charts import Point, intervals
from jaxrl_offline.report.page.elements import element, notes, table
from jaxrl_offline.report.tables import setting_text
from jaxrl_offline.runs.ranking import MIN_BOOTSTRAP_SEEDS, interquartile_mean
from jaxrl_offline.runs.run import Run


class Task(NamedTuple):
    """A task is an environment, a horizon and a training log. Raw returns compare only within one."""

    env: str
    horizon: int
    log: str


@dataclass
class Method:
    """A method is a learner with one setting and one budget. Only its normalised scores may span several tasks."""

    settings: dict[str, Any]
    unit: str
    scores: dict[Task, dict[int | None, float | None]] = field(default_factory=lambda: defaultdict(dict))
    """The scores by task and seed, so that a trial in two runs counts once. None if it failed."""


def comparison_section(played: Sequence[tuple[Run, Rollout]]) -> Iterator[Element]:
    """Yield a chart and a table for each group of methods that were run on the very same tasks."""
    tables: dict[tuple[str, frozenset[Task]], list[Method]] = defaultdict(list)
    for method in _methods(played):
        tables[method.unit, frozenset(method.scores)].append(method)
    for (unit, tasks), methods in tables.items():
        rows, points = [], []
        for method in methods:
            strata = [[score for score in seeds.values() if score is not None] for seeds in method.scores.values()]
            trials, kept = sum(map(len, method.scores.values())), sum(map(len, strata))
            label, summary = _label(method, methods), interquartile_mean(strata) if kept == trials else None
            rows.append([label, *(summary or [None] * 3), trials, trials - kept])
            points += [(label, Point(*summary))] if summary else []
        names = "; ".join(sorted(f"{task.env} at horizon {task.horizon:,}, {task.log}" for task in tasks))
        yield element("h3", names)
        if points:
            yield intervals(f"Interquartile mean {unit}", points)
        yield table(["method", unit, "low", "high", "trials", "non-finite"], rows)
    yield from notes(
        f"Intervals are 95%, from resampling seeds within each task. They need {MIN_BOOTSTRAP_SEEDS} seeds a task, and "
        "are too narrow with fewer than about 10 trials. The best of several is inflated by selection. A method "
        "with a non-finite trial has no figure."
    )


def _methods(played: Sequence[tuple[Run, Rollout]]) -> list[Method]:
    methods: dict[Any, Method] = {}
    for run, result in played:
        minimize = run.record.data.options.minimize
        log = "logged while training" if run.record.online else f"log {run.record.data.fingerprint[:8]}"
        task = Task(result.env, result.horizon, log + ", lower is better" * minimize)
        normalized = any(trial.normalized_score is not None for trial in result.trials)
        for trial in result.trials:
            settings = trial.settings | {"steps": run.step} | (run.record.online or {})
            method = Method(settings, "D4RL score" if normalized else "return")
            method = methods.setdefault((str(settings), minimize, None if normalized else task), method)
            method.scores[task][trial.seed] = trial.normalized_score if normalized else trial.mean_return
    return list(methods.values())


def _label(method: Method, among: list[Method]) -> str:
    """Return a method's name, with the settings that tell it from others of its learner."""
    own = method.settings
    kin = [other.settings for other in among if other.settings["name"] == own["name"]]
    telling = {name: value for name, value in own.items() if any(other.get(name) != value for other in kin)}
    return f"{own['name']} {setting_text(telling)}".strip()
