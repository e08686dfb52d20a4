"""All that is said of one policy: estimates, the one to go by, its gain over the log, and a bound."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxrl_offline.ope import estimators, rules
from jaxrl_offline.ope.assessment import Assessment
from jaxrl_offline.ope.bernstein import clipped_bernstein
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
    if fqe and fqe.low is not None and (doubt := _doubt_about_fqe(assessment)):
        estimates["fqe"] = Estimate(fqe.value, withheld=doubt)
    if request.own_data:
        estimates = {name: e if e.refused else Estimate(e.value, withheld=_OWN_DATA) for name, e in estimates.items()}

    primary = estimators.primary(estimates, has_weights=assessment.weights is not None)
    chosen, gain = found.get(primary or ""), None
    if primary and evidence.logged_value is not None:
        gain = estimators.gain(chosen, evidence) if chosen else _unpaired_gain(estimates[primary], assessment)
    return {
        "estimates": estimates,
        "primary": primary,
        "overlap": assessment.overlap(),
        "gain": gain,
        "bound": None if request.own_data else _bound(assessment, request),
        "sensitivity": sensitivity(chosen, assessment) if request.sensitivity else None,
    }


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
    if (
        weights is None
        or rules.unsupported(assessment)
        or evidence.logged_value is None
        or rules.overweight(assessment)
    ):
        return None
    worst = (sign * evidence.returns).min() if request.worst_return is None else sign * request.worst_return
    excess = weights.final * (sign * evidence.returns - worst) * (evidence.hidden == 0)
    sizes = np.bincount(evidence.units)
    lowest = worst + clipped_bernstein(
        np.bincount(evidence.units, excess) / sizes, np.random.default_rng(evidence.seed)
    )
    caveats = {
        "the propensities are estimated": not assessment.behaviour.is_logged,
        "the policy's probabilities are estimated from its draws": assessment.target.drawn,
        "the groups differ in size": np.ptp(sizes) > 0,
        "no --worst-return is given, so the worst logged one stands in": request.worst_return is None,
    }
    reason = " and ".join(text for text, applies in caveats.items() if applies)
    if reason and rules.too_little(evidence):
        return None
    return Bound(float(sign * lowest), "approximate" if reason else "guaranteed", reason or None)
