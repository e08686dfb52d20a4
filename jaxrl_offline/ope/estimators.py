"""The estimators that need no network, their intervals, and the choice of the one to go by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxrl_offline.ope import rules
from jaxrl_offline.ope.assessment import Assessment
from jaxrl_offline.ope.contradictions import within_possible_values
from jaxrl_offline.ope.evidence import Evidence
from jaxrl_offline.ope.importance import Linearised
from jaxrl_offline.ope.intervals import TAIL
from jaxrl_offline.ope.results import Estimate
from jaxrl_offline.ope.value_fit import NoFit

# Each in the order of preference.
TRAJECTORY = ("wdr", "dr", "wpdis", "wis", "pdis", "is")
DOUBLY_ROBUST, MODEL_FREE = TRAJECTORY[:2], TRAJECTORY[2:]
MARKOV = ("marginal_dr", "model", "lstd")
# How much wider an interval may be, and still be preferred for not needing the Markov assumption.
PRICE_OF_ASSUMING_LESS = 1.5


@dataclass(frozen=True)
class Finding:
    estimate: Estimate
    linearised: Linearised | None = None
    unknown: float = 0.0
    """The share of the policy's episodes about which the log says nothing."""
    ess: float = np.inf
    bias: float = 0.0
    cut_off: float = 0.0
    """The share of the return that time-outs hide from the estimate."""


def finding(name: str, assessment: Assessment, asked_for: bool) -> Finding:
    """`asked_for` says that the user named this estimator."""
    reason = (
        assessment.behaviour.contradiction
        or rules.unsupported(assessment)
        or (
            rules.trajectory_refusal(assessment)
            if name in TRAJECTORY
            else rules.markov_refusal(assessment, name, asked_for)
        )
    )
    if not reason and name in DOUBLY_ROBUST + MARKOV and isinstance(assessment.fit, NoFit):
        reason = str(assessment.fit)
    if reason:
        return Finding(Estimate(refused=reason))
    found = _trajectory_finding(name, assessment) if name in TRAJECTORY else _markov_finding(name, assessment)
    return replace(found, estimate=within_possible_values(found.estimate, assessment.evidence))


def primary(estimates: Mapping[str, Estimate], has_weights: bool) -> str | None:
    widths = {name: e.high - e.low for name, e in estimates.items() if e.low is not None and e.high is not None}
    trajectory, markov = (_first(names, widths) for names in (TRAJECTORY, MARKOV))
    if trajectory and markov:
        return trajectory if widths[trajectory] <= PRICE_OF_ASSUMING_LESS * widths[markov] else markov
    return trajectory or markov or ("fqe" if "fqe" in widths and not has_weights else None)


def gain(found: Finding, evidence: Evidence, shift: np.ndarray | float = 0.0) -> Estimate:
    """Over the logged return. Both come from the same episodes, so their errors are paired. `shift` is by episode."""
    assert found.linearised and evidence.logged_value is not None
    value, influence = found.linearised.value + float(np.mean(shift)), found.linearised.influence + shift
    paired = replace(found.linearised, value=value, influence=influence - evidence.returns)
    found = replace(found, linearised=paired, cut_off=found.cut_off + float(evidence.hidden.mean()))
    low, high = np.subtract(_interval(found, evidence), evidence.logged_value).tolist()
    error = evidence.resampler.standard_error(paired.influence)
    difference = float(np.clip(value, *evidence.possible_values)) - evidence.logged_value
    return Estimate(
        difference, min(low, difference), max(high, difference), interval="approximate", standard_error=error
    )


def logged_estimate(evidence: Evidence) -> Estimate:
    assert evidence.logged_value is not None
    mean = Linearised(evidence.logged_value, evidence.returns, evidence.rewards)
    found = Finding(Estimate(), mean, ess=evidence.buffer.episodes, cut_off=float(evidence.hidden.mean()))
    estimate = _with_interval(found, evidence, rules.too_little(evidence)).estimate
    # The logged mean is a fact, also where time-outs leave it short of any whole return.
    return replace(within_possible_values(estimate, evidence), value=estimate.value, refused=None)


def _trajectory_finding(name: str, assessment: Assessment) -> Finding:
    evidence, weights = assessment.evidence, assessment.weights
    assert weights
    if name in ("is", "wis"):
        linearised = weights.ordinary(normalised=name == "wis")
    elif name in ("pdis", "wpdis"):
        linearised = weights.per_decision(evidence.rewards, 0.0, normalised=name == "wpdis")
    else:
        assert not isinstance(assessment.fit, NoFit)
        linearised = weights.per_decision(assessment.fit.errors, assessment.fit.first_values, normalised=name == "wdr")
    bias = assessment.joint_error[0] if name in DOUBLY_ROBUST else 0
    cut_off = float(weights.shares @ evidence.hidden)
    found = Finding(Estimate(), linearised, assessment.support.share, weights.ess, bias, cut_off)
    return _with_interval(
        found, evidence, rules.too_little(evidence) or rules.trajectory_doubt(assessment, name in DOUBLY_ROBUST)
    )


def _markov_finding(name: str, assessment: Assessment) -> Finding:
    evidence, fit = assessment.evidence, assessment.fit
    assert not isinstance(fit, NoFit)
    value = assessment.marginal.value if name == "marginal_dr" else fit.direct
    if isinstance(value, NoFit):
        return Finding(Estimate(refused=str(value)))
    if assessment.ratios is None:
        return Finding(Estimate(value, withheld="Without densities, nothing checks how well its features fit."))
    if reason := rules.occupancy_refusal(assessment):
        return Finding(Estimate(refused=reason))

    # A model's value moves with each episode as the doubly robust one does, and their gap estimates its bias.
    model = assessment.counted
    unseen = 0 if model is None else model.uncharted_share if name == "marginal_dr" else model.unseen_share
    found = Finding(
        Estimate(),
        replace(assessment.marginal, value=value),
        unknown=max(assessment.support.share, unseen),
        ess=assessment.marginal_ess,
        bias=value - assessment.marginal.value + assessment.joint_error[0],
    )
    return _with_interval(found, evidence, rules.too_little(evidence) or rules.markov_doubt(assessment))


def _with_interval(found: Finding, evidence: Evidence, doubt: str | None) -> Finding:
    assert found.linearised
    if doubt:
        return replace(found, estimate=Estimate(found.linearised.value, withheld=doubt))
    error = evidence.resampler.standard_error(found.linearised.influence)
    estimate = Estimate(
        found.linearised.value, *_interval(found, evidence), interval="approximate", standard_error=error
    )
    return replace(found, estimate=estimate)


def _interval(found: Finding, evidence: Evidence) -> tuple[float, float]:
    """Resampling cannot show outcomes that the sample missed, so each side also allows for those."""
    assert found.linearised
    value, (lowest, highest) = found.linearised.value, evidence.return_range
    room = np.maximum([value - lowest, highest - value], 0)
    missed = -np.log(TAIL) / found.ess * room
    unshown = found.unknown * room + found.cut_off * max(abs(lowest), abs(highest))
    below, above = np.hypot(evidence.resampler.margins(found.linearised.influence), missed) + unshown
    return float(value - below - max(found.bias, 0)), float(value + above - min(found.bias, 0))


def _first(names: Sequence[str], available: Mapping[str, float]) -> str | None:
    return next((name for name in names if name in available), None)
