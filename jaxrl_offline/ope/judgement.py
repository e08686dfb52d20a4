"""All that is said of one policy: estimates, the one to go by, its gain over the log, and a bound."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxrl_offline.ope import estimators, rules
from jaxrl_offline.ope.assessment import Assessment
from jaxrl_offline.ope.bernstein import clipped_bernstein
from jaxrl_offline.ope.contradictions import within_possible_values, without_contradictions
from jaxrl_offline.ope.results import Bound, Estimate
from jaxrl_offline.ope.sensitivity import sensitivity

_OWN_DATA = "The policy was trained on episodes of this log, so this is no independent test. Use held-out episodes."


@dataclass(frozen=True)
class Request:
    names: Sequence[str]
    named_by_user: bool = False
    own_data: bool = False
    sensitivity: bool = False
    worst_return: float | None = None
    higher_is_better: bool = True


def judge(assessment: Assessment, request: Request, fqe: Estimate | None = None) -> dict[str, Any]:
    """The fields of an `EvaluatedTrial`."""
    evidence = assessment.evidence
    found = {
        name: estimators.finding(name, assessment, request.named_by_user) for name in request.names if name != "fqe"
    }
    estimates = {name: found[name].estimate if name in found else fqe or Estimate() for name in request.names}
    if "lstd" in estimates:
        estimates["lstd"] = _unless_columns_know_more(estimates["lstd"], assessment)
    if fqe:
        estimates["fqe"] = _checked_fqe(fqe, assessment)
    if request.own_data:
        estimates = {name: e if e.refused else Estimate(e.value, withheld=_OWN_DATA) for name, e in estimates.items()}
    bound = None if request.own_data else _bound(assessment, request)
    estimates, bound = without_contradictions(estimates, bound, request.higher_is_better)

    primary = estimators.primary(estimates, has_weights=assessment.weights is not None)
    chosen, gain = found.get(primary or ""), None
    if primary and evidence.logged_value is not None:
        gain = estimators.gain(chosen, evidence) if chosen else _unpaired_gain(estimates[primary], assessment)
    return {
        "estimates": estimates,
        "primary": primary,
        "overlap": assessment.overlap(),
        "gain": gain,
        "bound": bound,
        "sensitivity": sensitivity(chosen, assessment) if request.sensitivity else None,
    }


def _checked_fqe(fqe: Estimate, assessment: Assessment) -> Estimate:
    if fqe.low is not None and (doubt := _doubt_about_fqe(assessment)):
        fqe = Estimate(fqe.value, withheld=doubt)
    return within_possible_values(_unless_columns_know_more(fqe, assessment), assessment.evidence)


def _unless_columns_know_more(direct: Estimate, assessment: Assessment) -> Estimate:
    """Refuse a model's value of probability columns if the doubly robust estimate contradicts it.

    Where observations do not repeat, nothing else shows that the columns depend on more than the observation.
    """
    if direct.value is None or assessment.target.by_state:
        return direct
    robust = estimators.finding("wdr", assessment, asked_for=False).estimate
    if robust.value is None or robust.low is None or robust.high is None:
        return direct
    margin = (robust.high - robust.low) / 2
    if robust.low - margin <= direct.value <= robust.high + margin:
        return direct
    return Estimate(
        refused=f"The model's value is far outside the interval of wdr, {robust.low:.3g} to {robust.high:.3g}. The "
        "policy may act on more than the observation. Use wdr, or add the columns that it acts on to the observation."
    )


def _doubt_about_fqe(assessment: Assessment) -> str | None:
    """Refits share the log's blind spots, so where weights exist their checks apply to FQE too."""
    if doubt := rules.too_little(assessment.evidence) or rules.unsupported(assessment):
        return doubt
    if assessment.weights is None:
        return None
    robust = estimators.finding("marginal_dr", assessment, asked_for=False).estimate
    return robust.refused or robust.withheld


def _unpaired_gain(estimate: Estimate, assessment: Assessment) -> Estimate | None:
    """With the two margins added, which holds however their errors are related."""
    logged = estimators.logged_estimate(assessment.evidence)
    ours, theirs = (estimate.value, estimate.low, estimate.high), (logged.value, logged.high, logged.low)
    value, low, high = np.subtract(np.array(ours, float), np.array(theirs, float)).tolist()
    return replace(estimate, value=value, low=low, high=high, standard_error=None)


def _bound(assessment: Assessment, request: Request) -> Bound | None:
    """Each weight times the return's excess over the worst is at least 0, and what the log lacks counts as 0."""
    evidence, weights, sign = assessment.evidence, assessment.weights, 1 if request.higher_is_better else -1
    sizes = np.bincount(evidence.units)
    caveats = {
        "the propensities are estimated": not assessment.behaviour.is_logged,
        "the policy's probabilities are estimated from its draws": assessment.target.drawn,
        "the groups differ in size": np.ptp(sizes) > 0,
        "no --worst-return is given, so the worst logged one stands in": request.worst_return is None,
    }
    reason = " and ".join(text for text, applies in caveats.items() if applies)
    if weights is None or evidence.logged_value is None or not rules.weights_bear_a_bound(assessment, not reason):
        return None
    worst = (sign * evidence.returns).min() if request.worst_return is None else sign * request.worst_return
    excess = weights.final * (sign * evidence.returns - worst) * (evidence.hidden == 0)
    lowest = worst + clipped_bernstein(
        np.bincount(evidence.units, excess) / sizes, np.random.default_rng(evidence.seed)
    )
    if lowest > max(sign * end for end in evidence.possible_values):
        return None
    return Bound(float(sign * lowest), "approximate" if reason else "guaranteed", reason or None)
