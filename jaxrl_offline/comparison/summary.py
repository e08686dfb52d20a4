"""The summary turns measured trials into a comparison: each task's returns, and the statistics over all tasks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from statistics import fmean

import numpy as np

from jaxrl_offline.comparison.bootstrap import (
    MIN_SEEDS,
    interquartile_mean,
    performance_profile,
    probability_of_improvement,
    too_few_seeds,
)
from jaxrl_offline.comparison.grouping import grouped
from jaxrl_offline.comparison.measuring import MeasuredTrial
from jaxrl_offline.comparison.normalizing import NOT_POOLED, Normalize, normalization
from jaxrl_offline.comparison.results import (
    ComparedMethod,
    ComparedTask,
    Comparison,
    Curve,
    MethodPair,
    Statistic,
    TaskResult,
    lower_is_better,
)
from jaxrl_offline.errors import InputError, shortened, suggest
from jaxrl_offline.runs.ranking import mean_over_seeds, student_margin

MAX_METHODS = 12
"""The most methods that a figure shows, and the most of which every pair is compared."""
_FAILED = "No value: {} of {} trial(s) failed, and the rest alone would mislead."


def summary(
    trials: Sequence[MeasuredTrial], episodes: int, normalize: Normalize = None, baseline: str | None = None
) -> Comparison:
    """Return the comparison of these trials. The arguments are those of `compare`."""
    groups = grouped(trials)
    results = {
        method: {task: _task_result(method, task, seeds) for task, seeds in by_task.items()}
        for method, by_task in groups.trials.items()
    }
    returns: dict[str, list[float]] = defaultdict(list)
    for by_task in results.values():
        for task, result in by_task.items():
            returns[task] += _returns(result)
    tasks, unit, notes = normalization(groups.tasks, returns, normalize)

    methods = [ComparedMethod(name, groups.settings[name], *_pooled(own, tasks, unit)) for name, own in results.items()]
    methods = _best_first(methods, results, tasks)
    names = [method.name for method in methods]
    in_order = [result for name in names for result in results[name].values()]
    improvements = [_pair(results[one], results[other], tasks) for one, other in _pairs(names, baseline)]
    notes += [*_trouble(in_order), *groups.notes, *_gaps(in_order, tasks)]
    if at_best := [method.name for method in methods if method.settings.get("step") == "best"]:
        notes.append(f"{shortened(', '.join(at_best))}: each trial is at its best step of training, not its last.")
    if not episodes:
        notes.append("Returns are those of the rollouts during training, which flatter a setting chosen by them.")
    if baseline is None and len(names) > MAX_METHODS:
        notes.append(f"With over {MAX_METHODS} methods, only the first is set against the others. See --baseline.")
    return Comparison(episodes, unit, tasks, methods, in_order, [pair for pair in improvements if pair], notes)


def learning_curve(seeds: Sequence[Mapping[int, float]]) -> Curve | None:
    """Return the mean over seeds with its Student-t band, at the steps where every seed has a value.

    So a curve ends where a seed failed, and never goes on with only the seeds that survived.
    """
    if not (steps := sorted(set(seeds[0]).intersection(*seeds[1:]))):
        return None
    values = np.array([[seed[step] for step in steps] for seed in seeds])
    mean = values.mean(axis=0)
    if len(seeds) < MIN_SEEDS:
        return Curve(list(steps), mean.tolist(), None, None)
    margin = student_margin(values)
    return Curve(list(steps), mean.tolist(), (mean - margin).tolist(), (mean + margin).tolist())


def _task_result(method: str, task: str, seeds: Sequence[MeasuredTrial]) -> TaskResult:
    trials = sorted((each.result for each in seeds), key=lambda trial: trial.seed or 0)
    returns = [trial.mean_return for trial in trials if trial.mean_return is not None]
    if failed := len(trials) - len(returns):
        mean = iqm = Statistic(None, reason=_FAILED.format(failed, len(trials)))
    else:
        iqm, over, few = interquartile_mean([returns]), mean_over_seeds(list(returns)), too_few_seeds([returns])
        mean = Statistic(over.mean, reason=few) if few else Statistic(over.mean, over.low, over.high)
    return TaskResult(method, task, mean, iqm, trials, learning_curve([each.curve for each in seeds]))


def _returns(result: TaskResult) -> list[float]:
    return [trial.mean_return for trial in result.trials if trial.mean_return is not None]


def _failures(results: Sequence[TaskResult]) -> Statistic | None:
    """Return the statistic of results that hold a failed trial, or None if they hold none."""
    failed, trials = sum(each.count("failed") for each in results), sum(len(each.trials) for each in results)
    return Statistic(None, reason=_FAILED.format(failed, trials)) if failed else None


def _pooled(
    results: Mapping[str, TaskResult], tasks: Sequence[ComparedTask], unit: str | None
) -> tuple[Statistic, Curve | None]:
    """Return one method's interquartile mean and performance profile over all tasks."""
    if unit is None:
        return Statistic(None, reason=NOT_POOLED), None
    if len(results) < len(tasks):
        reason = f"No value: it has {len(results)} of the {len(tasks)} tasks. Train the rest, or compare fewer tasks."
        return Statistic(None, reason=reason), None
    if failures := _failures(list(results.values())):
        return failures, None
    scores = [[task.score(value) for value in _returns(results[task.name])] for task in tasks]
    return interquartile_mean(scores), performance_profile(scores, lower_is_better(tasks))


def _best_first(
    methods: Sequence[ComparedMethod], results: Mapping[str, Mapping[str, TaskResult]], tasks: Sequence[ComparedTask]
) -> list[ComparedMethod]:
    """Order methods by their interquartile mean, and those without one by their mean rank within the tasks."""
    ranks = defaultdict(list)
    for task in tasks:
        sign = 1 if task.minimize else -1
        means = {name: own[task.name].mean.value for name, own in results.items() if task.name in own}
        losses = np.array([np.inf if mean is None else sign * mean for mean in means.values()])
        for name, rank in zip(means, np.searchsorted(np.sort(losses), losses) / len(losses), strict=True):
            ranks[name].append(rank)
    sign = 1 if lower_is_better(tasks) else -1
    return sorted(
        methods, key=lambda each: (np.inf if each.iqm.value is None else sign * each.iqm.value, fmean(ranks[each.name]))
    )


def _pairs(names: Sequence[str], baseline: str | None) -> list[tuple[str, str]]:
    if baseline is None:
        return list(combinations(names, 2)) if len(names) <= MAX_METHODS else [(names[0], each) for each in names[1:]]
    if baseline not in names:
        raise InputError(f'The baseline "{shortened(baseline)}" is not among the methods. {suggest(baseline, names)}')
    return [(name, baseline) for name in names if name != baseline]


def _pair(
    ours: Mapping[str, TaskResult], theirs: Mapping[str, TaskResult], tasks: Sequence[ComparedTask]
) -> MethodPair | None:
    """Return the probability of improvement on the tasks that two methods share, or None if they share none."""
    if not (shared := [task for task in tasks if task.name in ours and task.name in theirs]):
        return None

    def gains(results: Mapping[str, TaskResult]) -> list[list[float]]:
        return [[-value if task.minimize else value for value in _returns(results[task.name])] for task in shared]

    failures = _failures([results[task.name] for results in (ours, theirs) for task in shared])
    probability = failures or probability_of_improvement(gains(ours), gains(theirs))
    return MethodPair(ours[shared[0].name].method, theirs[shared[0].name].method, len(shared), probability)


def _trouble(results: Sequence[TaskResult]) -> Iterator[str]:
    """Yield a sentence for each result with failed or diverged trials."""
    consequences = {
        "failed": "turned non-finite, so it has no value there. --step last-good plays the last finite weights.",
        "diverged": "diverged. They count with the returns that they earned.",
    }
    for result in results:
        for status, consequence in consequences.items():
            if seeds := [str(trial.seed) for trial in result.trials if trial.status == status]:
                which = f"{len(seeds)} of {len(result.trials)} trial(s) (seed {shortened(', '.join(seeds))})"
                yield f"{result.method} on {result.task}: {which} {consequence}"


def _gaps(results: Sequence[TaskResult], tasks: Sequence[ComparedTask]) -> Iterator[str]:
    """Yield a sentence for each kind of thing that the tables and figures lack."""
    if few := [result for result in results if len(result.trials) < MIN_SEEDS]:
        yield (
            f"An interval takes {MIN_SEEDS} seeds on every task that it covers, and these have fewer: "
            f"{shortened('; '.join(dict.fromkeys(result.method for result in few)))}. Train more seeds."
        )
    if unknown := [task.name for task in tasks if task.log and task.logged_return is None]:
        yield (
            f"No logged return for {shortened('; '.join(unknown))}: the log's episodes are cut short or are not those "
            "of this environment and horizon, or no run recorded it."
        )
