"""Rank a sweep's settings by a mean over their seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxrl_offline.runs.run import Run
from jaxrl_offline.runs.statistics import SeedMean, mean_over_seeds


@dataclass(frozen=True)
class RankedSetting:
    rank: int | None
    """None if some seed has no value: the others alone would flatter the setting."""
    setting: dict[str, Any]
    trials: list[int]
    value: SeedMean
    diverged: list[int]
    inflated: bool = False
    """True for the winner, which was picked partly for its luck."""


@dataclass(frozen=True)
class Ranking:
    by: str
    settings: list[RankedSetting]
    """Best first."""


def is_sweep(subject: object) -> bool:
    return isinstance(subject, Run) and bool(subject.record.settings.sweep)


def ranking(subject: object, by: str, values: Sequence[float | None], lowest_first: bool = False) -> Ranking | None:
    """`values` go by trial. None unless the subject is a sweep."""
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
    whole = [each for each in settings if not each.value.left_out]
    whole.sort(key=lambda each: each.value.mean or 0, reverse=not lowest_first)
    ranked = [replace(each, rank=rank, inflated=rank == 1 < len(settings)) for rank, each in enumerate(whole, start=1)]
    return Ranking(by, ranked + [each for each in settings if each.value.left_out])
