"""This module lays out a sweep's ranking, for both the terminal and the HTML page."""

from typing import Any

from jaxrl_offline.report.tables import table
from jaxrl_offline.runs.ranking import RankedSetting, Ranking


def ranking_rows(ranking: Ranking) -> tuple[list[str], list[list[Any]]]:
    """Return the header and the rows of a ranking's table, with one row for each setting."""
    header = ["rank", *ranking.settings[0].setting, "trials", "mean", "low", "high", "note"]
    rows = [
        [
            each.rank,
            *map(str, each.setting.values()),
            _span(each.trials),
            each.value.mean,
            each.value.low,
            each.value.high,
        ]
        for each in ranking.settings
    ]
    return header, [[*row, _note(each)] for row, each in zip(rows, ranking.settings, strict=True)]


def ranking_notes(ranking: Ranking) -> list[str]:
    """Return a ranking's title, and then its caveats."""
    notes = [f"Settings by mean {ranking.by}. Intervals are 95% over seeds, and cover training randomness only."]
    if ranking.withheld:
        return [*notes, f"No winner, and no ranks: {ranking.withheld}."]
    if any(each.tied for each in ranking.settings):
        notes.append("No winner: the tied settings differ by less than their errors from seeds and episodes together.")
    if any(each.inflated for each in ranking.settings):
        notes.append("The first mean is inflated by selection. Measure it again, with new seeds and episodes.")
    if any(each.rank is None for each in ranking.settings):
        notes.append("A setting is not ranked if one of its seeds has no value to go by.")
    return notes


def ranking_lines(ranking: Ranking | None) -> list[str]:
    """Return a ranking as text, or no lines if the run is not a sweep."""
    if ranking is None:
        return []
    title, *notes = ranking_notes(ranking)
    return [title, table(*ranking_rows(ranking)), *notes]


def _span(trials: list[int]) -> str:
    return str(trials[0]) if len(trials) == 1 else f"{trials[0]}-{trials[-1]}"


def _note(setting: RankedSetting) -> str:
    counts = {"diverged": len(setting.diverged), "left out": len(setting.value.left_out)}
    marks = ["inflated"] * setting.inflated + ["tied"] * setting.tied
    return ", ".join(marks + [f"{count} {what}" for what, count in counts.items() if count])
