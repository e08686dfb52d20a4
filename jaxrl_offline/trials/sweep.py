"""A sweep lists a run's trials: each combination of the swept settings, with each seed."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import jax
import numpy as np

from jaxrl_offline.errors import InputError, check_known
from jaxrl_offline.learners import Learner
from jaxrl_offline.settings import MAX_TRIALS, settings_of, validated
from jaxrl_offline.trials.chunk import TrainState, Trials
from jaxrl_offline.trials.config import RUN_KEYS, RunSettings

MAX_GROUPS = 64

Resolved: TypeAlias = list[dict[str, Any]] | None
"""For each combination of a sweep, the values that `Learner.resolved` chose, of the settings in which those differ."""


def checked_grid(
    learner: Learner, grid: Mapping[str, Any], seeds: int, stored_order: Sequence[str] = ()
) -> dict[str, list[Any]]:
    """Check a sweep, and return it with its names unprefixed and its values as a run stores them.

    The order of the names decides how trials are numbered. It is that of the learner's fields, unless the run's folder
    already holds a `stored_order`.
    """
    own = settings_of(learner)
    given = {f"learner.{key.removeprefix('learner.')}": values for key, values in grid.items()}
    if len(given) < len(grid):
        raise InputError("The sweep names one setting twice.")
    if strays := [key for key in grid if key in ("learner", "learner.name", "data")]:
        raise InputError(f'"{strays[0]}" cannot be swept within one run. In Python, train_study trains a run for each.')
    if strays := [key for key in grid if key in (*RUN_KEYS, "name")]:
        raise InputError(f'"{strays[0]}" cannot be swept. Only "learner", "data" and the settings of a learner can.')
    check_known(given, [f"learner.{name}" for name in own])
    for key, values in given.items():
        if not isinstance(values, list | tuple | np.ndarray) or not len(values):
            raise InputError(f'The sweep of "{key}" is {values!r}. Give a list of values, such as [0.001,0.003].')
    if (trials := seeds * math.prod(map(len, given.values()))) > MAX_TRIALS:
        raise InputError(f"The sweep has {trials:,} trials; the limit is {MAX_TRIALS:,}.")

    checked = {}
    for name in (name for name in dict.fromkeys([*stored_order, *own]) if f"learner.{name}" in given):
        values = checked[name] = [settings_of(varied(learner, {name: v}))[name] for v in given[f"learner.{name}"]]
        if len(set(map(str, values))) < len(values):
            raise InputError(f'The sweep of "learner.{name}" holds a value twice.')
    return checked


def varied(learner: Learner, changes: Mapping[str, Any]) -> Learner:
    """Return the learner with some settings changed and validated."""
    return validated(learner.replace(**changes), prefix="learner.")


def combinations(learner: Learner, grid: Mapping[str, Sequence[Any]] | None) -> list[Learner]:
    """Return the learner with each combination of the swept values. The last name varies fastest."""
    if not grid:
        return [learner]
    return [varied(learner, dict(zip(grid, values, strict=True))) for values in itertools.product(*grid.values())]


@dataclass(frozen=True)
class Sweep:
    """A sweep is a run's trials, setting by setting and then seed by seed. A plain run is a sweep of one setting."""

    groups: list[list[Learner]]
    """The settings in one group differ only in numbers, so they share a compilation."""
    seeds: list[int]

    @classmethod
    def of(cls, learner: Learner, settings: RunSettings, resolved: Resolved = None) -> Self:
        """Return the trials that a learner and a run's settings describe."""
        learners = combinations(learner, settings.sweep)
        if resolved:
            learners = [varied(each, chosen) for each, chosen in zip(learners, resolved, strict=True)]
        groups = defaultdict(list)
        for each in learners:
            groups[jax.tree.structure(each)].append(each)
        if len(groups) > MAX_GROUPS:
            raise InputError(f"The sweep needs {len(groups):,} compilations; the limit is {MAX_GROUPS}.")
        return cls(list(groups.values()), settings.seed_values)

    @property
    def trials(self) -> list[tuple[Learner, int]]:
        """Return each trial's learner and seed."""
        return [(learner, seed) for group in self.groups for learner in group for seed in self.seeds]

    def stacked(self, group: int, inputs: Any = None) -> Trials:
        """Return one group's trials, with the numeric settings as arrays so that they are not compiled in."""
        learners = self.groups[group]
        stacked = jax.tree.map(lambda *values: np.repeat(np.array(values, np.float32), len(self.seeds)), *learners)
        return Trials(stacked, np.tile(np.array(self.seeds, np.int32), len(learners)), inputs)  # type: ignore[arg-type]

    def joined(self, parts: Sequence[TrainState]) -> TrainState:
        """Join the groups' train states into the run's. With several groups, `state` is a list of their states."""
        if len(parts) == 1:
            return parts[0]
        return TrainState([part.state for part in parts], np.concatenate([part.failed_at for part in parts]))

    def parts(self, progress: TrainState) -> list[TrainState]:
        """Split the run's train state into one for each group, which undoes `joined`."""
        if len(self.groups) == 1:
            return [progress]
        ends = np.cumsum([len(group) * len(self.seeds) for group in self.groups])
        return list(map(TrainState, progress.state, np.split(progress.failed_at, ends[:-1])))

    def state_of(self, progress: TrainState, trial: int) -> Any:
        """Return one trial's state, on a device."""
        for part in self.parts(progress):
            if trial < len(part.failed_at):
                break
            trial -= len(part.failed_at)
        return jax.tree.map(lambda array: jax.numpy.asarray(array[trial]), part.state)

    def template(self, states: Sequence[Any]) -> TrainState:
        """Return the shapes of a checkpoint, from those of one trial's state in each group."""

        def stack(group: list[Learner], state: Any) -> TrainState:
            count = len(group) * len(self.seeds)
            shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype), state)
            return TrainState(shapes, np.zeros(count, np.int32))

        return self.joined(list(map(stack, self.groups, states)))
