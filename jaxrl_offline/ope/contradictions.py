"""Results that cannot be true, alone or together, are not given as results."""

import math
from collections.abc import Mapping
from dataclasses import replace

from jaxrl_offline.ope.evidence import Evidence
from jaxrl_offline.ope.results import Bound, Estimate

ROUNDING = 1e-4
"""As a share of the size of the numbers compared."""


def within_possible_values(estimate: Estimate, evidence: Evidence) -> Estimate:
    """Clip an estimate to the range of possible returns, or refuse it if its error cannot explain the excess."""
    if estimate.value is None:
        return estimate
    lowest, highest = evidence.possible_values
    low, high = (estimate.value if end is None else end for end in (estimate.low, estimate.high))
    if not math.isfinite(estimate.value) or _apart((low, high), (lowest, highest)):
        return Estimate(
            refused=f"The estimate lies outside {lowest:.4g} to {highest:.4g}, the returns that the logged rewards "
            "allow, so its weights or its model have failed. Use another estimator, or a policy nearer the logged one."
        )
    value, low, high = (min(max(each, lowest), highest) for each in (estimate.value, low, high))
    return (
        replace(estimate, value=value) if estimate.low is None else replace(estimate, value=value, low=low, high=high)
    )


def without_contradictions(
    estimates: Mapping[str, Estimate], bound: Bound | None, higher_is_better: bool
) -> tuple[dict[str, Estimate], Bound | None]:
    """Withhold each interval, and the bound, that has no value in common with another."""
    claims = {name: (e.low, e.high) for name, e in estimates.items() if e.low is not None and e.high is not None}
    if bound:
        claims["the finite-sample bound"] = (bound.value, math.inf) if higher_is_better else (-math.inf, bound.value)
    rivals = {
        name: [other for other, theirs in claims.items() if _apart(ours, theirs)] for name, ours in claims.items()
    }
    checked = dict(estimates)
    for name in estimates:
        if rivals.get(name):
            reason = (
                f"It is contradicted by {', '.join(rivals[name])}, so an assumption fails. Check the propensities, "
                "and that the observation holds all that drove the actions and the rewards."
            )
            checked[name] = Estimate(estimates[name].value, withheld=reason)
    return checked, None if rivals.get("the finite-sample bound") else bound


def _apart(first: tuple[float, float], second: tuple[float, float]) -> bool:
    highest_low, lowest_high = max(first[0], second[0]), min(first[1], second[1])
    return highest_low - lowest_high > ROUNDING * max(abs(highest_low), abs(lowest_high))
