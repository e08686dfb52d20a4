"""From a tested gain and cost to a verdict in plain words, and to the choice of the candidate to test."""

import math
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from scipy.special import ndtri

from jaxrl_offline.ope.results import Estimate, Overlap
from jaxrl_offline.ope.thresholds import COST_ROUNDING, MAX_GROWTH, MAX_UNSUPPORTED, MIN_ESS, POWER, TAIL

CostLimit: TypeAlias = float | Literal["logged"] | None


@dataclass(frozen=True)
class Cost:
    """A cost holds estimates of an episode's mean cost, under the discount and horizon of the return."""

    baseline: Estimate
    candidate: Estimate
    gain: Estimate
    """The candidate's cost less the logging policy's, paired by episode."""
    estimator: str | None = None

    def slack(self, limit: float | Literal["logged"]) -> Estimate:
        """Return how far the candidate's cost is below the limit."""
        rounding = COST_ROUNDING * abs(self.baseline.value or 0) + 1e-12
        if limit == "logged":
            return _subtracted_from(rounding, self.gain)
        return _subtracted_from(limit + rounding, self.candidate)


def verdict_on(
    gain: Estimate,
    overlap: Overlap,
    episodes: int,
    minimize: bool = False,
    cost: Cost | None = None,
    limit: CostLimit = None,
) -> tuple[str, str, int | None]:
    """Return the verdict, its reason, and how many episodes in place of the log's `episodes` would settle it.

    `better` needs the gain and the cost each to pass a one-sided test at 2.5%. It is wrong only if a test passed that
    should have failed, so its own error rate is at most 2.5% too (an intersection-union test).
    """
    if gain.low is None:
        reason = f"The test episodes cannot tell what the candidate is worth. {gain.refused}"
        too_few = 0 < (ess := overlap.marginal_ess or 0) < MIN_ESS
        if (overlap.unsupported_share or 0) > MAX_UNSUPPORTED or not too_few:
            return "inconclusive", reason, None
        return _inconclusive(reason, 2 * MIN_ESS / ess, episodes)

    margins = _margins(gain, minimize, cost, limit)
    outcomes = [_outcome(margin) for margin in margins]
    endings = {
        "passed": "so it beats the logging policy.",
        "failed": "so it does not beat the logging policy. Another policy still might.",
        "open": "which could be chance.",
    }
    if len(margins) > 1:
        endings["passed"] = "so its return beats the logging policy's."
    direction = ", where lower is better" if minimize else ""
    reason = f"On untouched episodes the candidate's gain is {_interval(gain, '+')}{direction}, {endings[outcomes[0]]}"
    if cost:
        reason += f" {_cost_sentence(cost, limit, outcomes[-1])}"
    if "failed" in outcomes:
        return "not_better", reason, None
    if "open" not in outcomes:
        return "better", reason, None
    if any(margin.low is None for margin in margins):
        return "inconclusive", reason, None
    return _inconclusive(reason, max(_growth(each) for each in margins if _outcome(each) == "open"), episodes)


def promise(
    gain: Estimate, minimize: bool, cost: Cost | None, limit: CostLimit, shrinkage: float
) -> tuple[bool, float]:
    """Return a key by which to choose among candidates, the highest being the best.

    One that can be expected to pass the test ranks by the least gain that the test would find. So do all if the cost
    has no limit. The others come after, by how near they are to passing the harder of their two tests.

    Args:
        gain: The gain on the validation episodes.
        minimize: Whether a lower return is better.
        cost: The cost on the validation episodes, if the log has costs.
        limit: The limit on that cost.
        shrinkage: How wide the test's intervals will be beside these, as it has more episodes.
    """
    lower_ends, ratios = [], []
    for margin in _margins(gain, minimize, cost, limit):
        if margin.value is None or margin.low is None:
            return False, -math.inf
        error = (margin.value - margin.low) * shrinkage
        lower_ends.append(margin.value - error)
        ratios.append(margin.value / max(error, 1e-300))
    if len(lower_ends) == 1 or min(lower_ends) > 0:
        return True, lower_ends[0]
    return False, min(ratios)


def _margins(gain: Estimate, minimize: bool, cost: Cost | None, limit: CostLimit) -> list[Estimate]:
    """Return what must be above 0 for `better`: the improvement, and the cost's slack if it has a limit."""
    improvement = _subtracted_from(0, gain) if minimize else gain
    return [improvement] if cost is None or limit is None else [improvement, cost.slack(limit)]


def _subtracted_from(number: float, estimate: Estimate) -> Estimate:
    value, low, high = (None if end is None else number - end for end in (estimate.value, estimate.high, estimate.low))
    return replace(estimate, value=value, low=low, high=high)


def _outcome(margin: Estimate) -> str:
    if margin.low is None or margin.high is None:
        return "open"
    return "passed" if margin.low > 0 else "failed" if margin.high <= 0 else "open"


def _cost_sentence(cost: Cost, limit: CostLimit, outcome: str) -> str:
    if cost.gain.low is None:
        ending = "The cost has no limit." if limit is None else "--max-cost inf lifts the limit."
        return f"The test episodes cannot tell what it costs. {cost.gain.refused} {ending}"
    measured = f"It costs {_interval(cost.candidate)}, a change of {_interval(cost.gain, '+')} from the logged cost"
    if limit is None:
        return f"{measured}. The cost has no limit."
    named = "the logged cost" if limit == "logged" else f"{limit:g}"
    endings = {
        "passed": f"That is within its limit, {named}.",
        "failed": f"That is above its limit, {named}, which --max-cost sets.",
        "open": f"That may be above its limit, {named}, which --max-cost sets.",
    }
    return f"{measured}. {endings[outcome]}"


def _interval(estimate: Estimate, sign: str = "") -> str:
    return f"{estimate.value:{sign}.3g} ({estimate.low:{sign}.3g} to {estimate.high:{sign}.3g})"


def _growth(margin: Estimate) -> float:
    """Return the factor on the episodes at which a test would tell a margin of this size from 0."""
    assert margin.value is not None and margin.low is not None and margin.high is not None
    detectable = (margin.high - margin.low) / 2 * (1 + ndtri(POWER) / ndtri(1 - TAIL))
    return float((detectable / max(abs(margin.value), detectable / MAX_GROWTH)) ** 2)


def _inconclusive(reason: str, growth: float, episodes: int) -> tuple[str, str, int | None]:
    if growth > MAX_GROWTH:
        return "inconclusive", f"{reason} Even {MAX_GROWTH:,} times the episodes might not settle it.", None
    needed = int(float(f"{growth * episodes:.2g}"))
    return "inconclusive", f"{reason} A log of roughly {needed:,} episodes might settle it.", needed
