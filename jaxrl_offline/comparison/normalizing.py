"""Normalising gives each task the two returns that score 0 and 100, so that different tasks can be pooled."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

from jaxrl_offline.comparison.results import ComparedTask
from jaxrl_offline.envs.rollouts import d4rl_references
from jaxrl_offline.errors import InputError, shortened, suggest

References: TypeAlias = Mapping[str, tuple[float, float]]
Normalize: TypeAlias = Literal["min-max"] | References | None

NOT_POOLED = "The tasks' returns are in different units, and are not pooled."


class Normalization(NamedTuple):
    """A normalisation is the tasks with their references, the name of the resulting score, and notes that state it."""

    tasks: list[ComparedTask]
    unit: str | None
    notes: list[str]


def normalization(
    tasks: Sequence[ComparedTask], returns: Mapping[str, Sequence[float]], normalize: Normalize
) -> Normalization:
    """Choose every task's references, or none.

    Args:
        tasks: The tasks.
        returns: By the task's name, the returns of all its trials.
        normalize: As in `compare`.
    """
    if isinstance(normalize, str):
        source = "They are the worst and the best trial compared, so the scores change with the choice of runs."
        return _stated(tasks, [_extremes(task, returns[task.name]) for task in tasks], "min-max score", source)

    given = normalize or {}
    known = {name for task in tasks for name in (task.name, task.env)}
    if strays := [name for name in given if name not in known]:
        raise InputError(
            f'References are given for "{shortened(strays[0])}", no task here. {suggest(strays[0], known)}'
        )
    references = [_given_or_d4rl(task, given) for task in tasks]
    if not (lacking := [task.name for task, own in zip(tasks, references, strict=True) if own is None]):
        return _stated(tasks, references, "normalised score" if given else "D4RL score")
    if given:
        raise InputError(f'{lacking[0]} has no references. Add --reference "{lacking[0]}=ZERO,HUNDRED".')
    if len(tasks) == 1:
        return Normalization(list(tasks), "return", [])
    way_out = "Pass --reference TASK=ZERO,HUNDRED for each such task, or --normalize min-max."
    return Normalization(list(tasks), None, [f"{NOT_POOLED} {'; '.join(lacking)}: no reference returns. {way_out}"])


def _given_or_d4rl(task: ComparedTask, given: References) -> tuple[float, float] | None:
    if (own := given.get(task.name) or given.get(task.env)) is None:
        return None if task.minimize else d4rl_references(task.env, task.horizon)
    zero, hundred = own
    if zero == hundred or (hundred < zero) != task.minimize:
        raise InputError(
            f"The references of {task.name} are {zero:g} and {hundred:g}. The second scores 100, so it must be the "
            f"better return, which here is the {'lower' if task.minimize else 'higher'}."
        )
    return zero, hundred


def _extremes(task: ComparedTask, returns: Sequence[float]) -> tuple[float, float]:
    if len(set(returns)) < 2:
        raise InputError(
            f"{task.name} has no two different returns, so min-max cannot scale it. Pass --reference for each task."
        )
    return (max(returns), min(returns)) if task.minimize else (min(returns), max(returns))


def _stated(
    tasks: Sequence[ComparedTask], references: Sequence[tuple[float, float] | None], unit: str, source: str = ""
) -> Normalization:
    scaled = [replace(task, references=own) for task, own in zip(tasks, references, strict=True)]
    ends = "; ".join("{} {:.6g} and {:.6g}".format(task.name, *task.references or ()) for task in scaled)
    return Normalization(scaled, unit, [f"The {unit} is 0 and 100 at these returns: {ends}. {source}".strip()])
