"""Grouping decides which trials are seeds of one method on one task, and names the methods and the tasks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath
from typing import Any, TypeVar

from jaxrl_offline.comparison.measuring import MeasuredTrial, TaskKey
from jaxrl_offline.comparison.results import ComparedTask

T = TypeVar("T")


@dataclass(frozen=True)
class Groups:
    """Groups are a comparison's trials, by method and then by task, with each seed once."""

    tasks: list[ComparedTask]
    trials: dict[str, dict[str, list[MeasuredTrial]]]
    settings: dict[str, dict[str, Any]]
    """For each method, the settings that all its trials share."""
    notes: list[str]


def grouped(trials: Sequence[MeasuredTrial]) -> Groups:
    """Sort trials into methods and tasks. Of two with the same method, task and seed, the first is kept."""
    trials = _with_online_runs_beside_the_log(trials)
    tasks = _tasks(trials)
    groups = Groups(list(tasks.values()), {}, {}, [])
    for name, members in _methods(trials):
        while name in groups.trials:  # A user's name for one run may be what another's settings spell.
            name += "'"
        by_task = {task.name: [each for each in members if each.task == key] for key, task in tasks.items()}
        seeds = {task: _by(own, lambda each: each.result.seed).values() for task, own in by_task.items() if own}
        groups.trials[name] = {task: [first for first, *_ in copies] for task, copies in seeds.items()}
        if repeated := [copies for own in seeds.values() for copies in own if len(copies) > 1]:
            groups.notes.append(_repeat_note(name, repeated))
        if per_task := _differing(members):
            groups.notes.append(f"{name} has other settings on each task: {', '.join(per_task)}.")
        groups.settings[name] = {key: value for key, value in members[0].settings.items() if key not in per_task}
    return groups


def printable(text: str) -> str:
    """Return a user's text on one line, and without the characters that would command a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text).strip()


def _with_online_runs_beside_the_log(trials: Sequence[MeasuredTrial]) -> list[MeasuredTrial]:
    """Move the runs that have no log to the task of those that have one, if their environment has just one such."""
    logs = _by({each.task for each in trials if each.task.log}, lambda task: task._replace(log=""))
    return [replace(each, task=own[0]) if len(own := logs.get(each.task, [])) == 1 else each for each in trials]


def _tasks(trials: Sequence[MeasuredTrial]) -> dict[TaskKey, ComparedTask]:
    by_task = dict(sorted(_by(trials, lambda each: each.task).items()))
    paths = {key: min((each.log_path for each in own if each.log_path), default="") for key, own in by_task.items()}
    spellings: list[Callable[[TaskKey], str]] = [
        lambda key: PurePath(paths[key]).stem,
        lambda key: paths[key],
        lambda key: f"log {key.log[:8]}",
    ]

    def name_of(key: TaskKey) -> str:
        """Return the environment's id, with what tells the task from others in that environment."""
        kin = [other for other in by_task if other.env == key.env]
        logs = {other.log: other for other in kin if other.log}
        spell = next(
            (each for each in spellings if len({printable(each(log)) for log in logs.values()} - {""}) == len(logs)),
            lambda key: f"log {key.log}",
        )
        parts = {
            "log": spell(logs[key.log]) if key.log else "online",
            "horizon": f"horizon {key.horizon}",
            "minimize": "minimised" if key.minimize else "maximised",
        }
        telling = [text for part, text in parts.items() if len({getattr(other, part) for other in kin}) > 1]
        return printable(", ".join([key.env, *telling]))

    tasks = {}
    for key, own in by_task.items():
        logged = next((each.logged_return for each in own if each.logged_return is not None), None)
        tasks[key] = ComparedTask(name_of(key), key.env, key.horizon, key.log or None, key.minimize, logged)
    return tasks


def _methods(trials: Sequence[MeasuredTrial]) -> Iterator[tuple[str, list[MeasuredTrial]]]:
    """Yield each method's name and trials.

    A setting splits a learner into several methods if it varies within some task. One that only varies between tasks
    does not, because papers tune a method for each task.
    """
    for name, kin in _by(trials, lambda each: each.name).items():
        by_task = _by(kin, lambda each: each.task).values()
        telling = list(dict.fromkeys(key for own in by_task for key in _differing(own)))
        methods = list(_by(kin, partial(_values, telling)).values())
        named = _worth_naming(telling, [own[0] for own in methods])
        for own in methods:
            settings = ", ".join(f"{key}={own[0].settings[key]}" for key in named if key in own[0].settings)
            yield printable(f"{name} {settings}"), own


def _worth_naming(keys: Sequence[str], methods: Sequence[MeasuredTrial]) -> list[str]:
    """Return the settings for the methods' names. One that only some have, such as exploration, has to be needed."""

    def distinct(named: Sequence[str]) -> int:
        return len({_values(named, method) for method in methods})

    named = [key for key in keys if all(key in method.settings for method in methods)]
    for key in keys:
        named += [key] * (distinct([*named, key]) > distinct(named))
    return named


def _values(keys: Sequence[str], trial: MeasuredTrial) -> str:
    return str([(key, trial.settings[key]) for key in keys if key in trial.settings])


def _differing(trials: Sequence[MeasuredTrial]) -> list[str]:
    """Return the names of the settings that are not the same in all these trials."""
    first, absent = trials[0].settings, object()
    others = [each.settings for each in trials if each.settings != first]
    keys = dict.fromkeys(key for settings in (first, *others) for key in settings)
    return [key for key in keys if any(other.get(key, absent) != first.get(key, absent) for other in others)]


def _repeat_note(method: str, repeated: list[list[MeasuredTrial]]) -> str:
    note = f"{method}: {len(repeated):,} seed(s) were given more than once, and count once."
    for first, *others in repeated:
        for other in others:
            if (other.result.status, other.result.mean_return) != (first.result.status, first.result.mean_return):
                return printable(
                    f"{note} The copies differ, and the first is used: seed {first.result.seed} is "
                    f"{_outcome(first)}, but {_outcome(other)}. Name the runs to keep them apart."
                )
    return note


def _outcome(trial: MeasuredTrial) -> str:
    result = trial.result
    value = "" if result.mean_return is None else f" at {result.mean_return:.6g}"
    return f"{result.status}{value} in {result.run or 'a run without a folder'}"


def _by(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
