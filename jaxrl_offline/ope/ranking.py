"""Rank a sweep's settings by one estimator, since different ones err differently."""

from collections import Counter

from jaxrl_offline.ope.estimators import MARKOV, TRAJECTORY
from jaxrl_offline.ope.results import EvaluatedTrial
from jaxrl_offline.runs.ranking import Ranking, ranking

_IN_SAMPLE = " on the training log, which favours the settings that overfit it"


def estimated_ranking(subject: object, rows: list[EvaluatedTrial], own_data: bool, signal: str) -> Ranking | None:
    """By the commonest primary estimator, or else by the most robust of those that gave the most values."""
    if primaries := Counter(row.primary for row in rows if row.primary):
        name = primaries.most_common(1)[0][0]
        # Where others have an interval, a value without one has too little behind it.
        values = [None if row.estimates[name].low is None else row.estimates[name].value for row in rows]
    else:
        candidates = [name for name in ("fqe", *MARKOV, *TRAJECTORY) if name in rows[0].estimates]
        name = max(candidates, key=lambda name: sum(row.estimates[name].value is not None for row in rows))
        values = [row.estimates[name].value for row in rows]
    return ranking(subject, f"{name} estimate{_IN_SAMPLE * own_data}", values, lowest_first=signal == "cost")
