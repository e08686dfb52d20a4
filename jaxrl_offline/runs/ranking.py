"""Rank a sweep's settings by a mean over their seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from jaxrl_offline.runs.run import Run


@dataclass(frozen=True)
class SeedMean:
    """This is a mean over seeds with its 95% Student-t interval, which covers training randomness only."""

    mean: float | None
    low: float | None
    high: float | None
    seeds: int
    left_out: list[int]
    """Trials with no value, because they failed or their estimate was refused."""


def mean_over_seeds(values_by_trial: list[float | None]) -> SeedMean:
    """Return the mean of the trials that have a value, with its interval."""
    values = np.array([value for value in values_by_trial if value is not None])
    left_out = [trial for trial, value in enumerate(values_by_trial) if value is None]
    if len(values) < 2:
        return SeedMean(float(values[0]) if len(values) else None, None, None, len(values), left_out)
    mean, half_width = float(values.mean()), float(student_margin(values))
    return SeedMean(mean, mean - half_width, mean + half_width, len(values), left_out)


def student_margin(values: Float[np.ndarray, "seeds ..."]) -> np.ndarray:
    """Return half the width of the 95% Student-t interval of the mean over the first axis."""
    return stdtrit(len(values) - 1, 0.975) * values.std(axis=0, ddof=1) / np.sqrt(len(values))


@dataclass(frozen=True)
class RankedSetting:
    """A ranked setting is one combination of a sweep, with its mean over seeds and its place."""

    rank: int | None
    """None if some seed has no value, as the others alone would flatter the setting, or if nothing can be ranked."""
    setting: dict[str, Any]
    trials: list[int]
    value: SeedMean
    diverged: list[int]
    inflated: bool = False
    """True for the first, which was picked partly for its luck."""
    tied: bool = False
    """True for each setting whose interval overlaps the first's, and then for the first too."""


@dataclass(frozen=True)
class Ranking:
    """A ranking orders a sweep's settings by the measure that `by` names."""

    by: str
    settings: list[RankedSetting]
    """Best first."""
    withheld: str | None = None
    """Why no setting has a rank. They are then in the sweep's order."""


def is_sweep(subject: object) -> bool:
    """Return whether the subject is a run that sweeps some setting."""
    return isinstance(subject, Run) and bool(subject.record.settings.sweep)


def ranking(subject: object, by: str, values: Sequence[float | None], lowest_first: bool = False) -> Ranking | None:
    """Rank a sweep's settings, given a value for each trial. Return None unless the subject is a sweep.

    A run that was trained to minimise ranks lowest first anyway.
    """
    if not isinstance(subject, Run) or not (grid := subject.record.settings.sweep):
        return None
    trials, seeds, settings = subject.trials, subject.record.settings.seeds, []
    for first in range(0, len(trials), seeds):
        own, mean = trials[first : first + seeds], mean_over_seeds(list(values[first : first + seeds]))
        settings.append(
            RankedSetting(
                rank=None,
                setting={name: own[0].settings[name] for name in grid},
                trials=[trial.trial for trial in own],
                value=replace(mean, left_out=[first + index for index in mean.left_out]),
                diverged=[trial.trial for trial in own if trial.status == "diverged"],
            )
        )
    lowest_first = lowest_first or subject.record.data.options.minimize
    whole = [each for each in settings if not each.value.left_out]
    whole.sort(key=lambda each: each.value.mean or 0, reverse=not lowest_first)
    ranked = [replace(each, rank=rank, inflated=rank == 1 < len(settings)) for rank, each in enumerate(whole, start=1)]
    return Ranking(by + " (lowest first)" * lowest_first, ranked + [each for each in settings if each.value.left_out])


def with_ties(result: Ranking, margins: Sequence[float | None]) -> Ranking:
    """Mark the settings that cannot be told from the first.

    Args:
        result: A ranking.
        margins: By trial, the half-width of its value's own 95% interval, or None if that is unknown. All seeds are
            measured on the same episodes, so this error does not average out over them.
    """

    def margin(setting: RankedSetting) -> float:
        own = fmean(math.inf if (each := margins[trial]) is None else each for trial in setting.trials)
        return math.hypot(own, 0 if setting.value.low is None else (setting.value.mean or 0) - setting.value.low)

    first, *others = result.settings
    tied = [
        each.rank is not None and abs((first.value.mean or 0) - (each.value.mean or 0)) <= margin(first) + margin(each)
        for each in others
    ]
    flags = zip(result.settings, [any(tied), *tied], strict=True)
    return replace(result, settings=[replace(each, tied=flag) for each, flag in flags])


def without_ranks(result: Ranking, reason: str) -> Ranking:
    """Keep the means, but name no winner, not even by the order."""
    in_order = sorted(result.settings, key=lambda each: each.trials)
    return Ranking(result.by, [replace(each, rank=None, inflated=False, tied=False) for each in in_order], reason)
