"""Rank a sweep's settings by one estimator, since different ones err differently."""

from collections import Counter
from operator import attrgetter

from jaxrl_offline.ope.estimators import ESTIMATORS
from jaxrl_offline.ope.results import EvaluatedTrial
from jaxrl_offline.runs.ranking import Ranking, ranking, with_ties, without_ranks

_IN_SAMPLE = " on the training log, which favours the settings that overfit it"
_NO_INTERVALS = "no estimate has an interval, so any of them may be far off"


def estimated_ranking(subject: object, rows: list[EvaluatedTrial], own_data: bool, minimize: bool) -> Ranking | None:
    """Rank by the commonest primary estimator. Without one, only list the most robust one that gave most values."""
    if name := _commonest_primary(rows):
        # Where others have an interval, a value without one has too little behind it.
        values = [None if row.estimates[name].low is None else row.estimates[name].value for row in rows]
    else:
        shipped = sorted(ESTIMATORS.values(), key=attrgetter("last_resort", "markov", "priority"), reverse=True)
        candidates = [each.name for each in shipped if each.name in rows[0].estimates] or list(rows[0].estimates)
        name = max(candidates, key=lambda name: sum(row.estimates[name].value is not None for row in rows))
        values = [row.estimates[name].value for row in rows]
    result = ranking(subject, f"{name} estimate{_IN_SAMPLE * own_data}", values, lowest_first=minimize)
    return result and as_far_as_supported(result, rows)


def as_far_as_supported(result: Ranking, rows: list[EvaluatedTrial]) -> Ranking:
    """Mark the ties that the estimates' intervals leave, or take the ranks away if there are no intervals."""
    if (name := _commonest_primary(rows)) is None:
        return without_ranks(result, _NO_INTERVALS)
    estimates = [row.estimates[name] for row in rows]
    return with_ties(result, [None if e.low is None or e.high is None else (e.high - e.low) / 2 for e in estimates])


def _commonest_primary(rows: list[EvaluatedTrial]) -> str | None:
    primaries = Counter(row.primary for row in rows if row.primary)
    return primaries.most_common(1)[0][0] if primaries else None
