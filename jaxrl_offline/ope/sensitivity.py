"""How much hidden confounding a conclusion survives, in Tan's (2006) marginal sensitivity model."""

import numpy as np

from jaxrl_offline.ope.assessment import Assessment
from jaxrl_offline.ope.estimators import Finding, gain
from jaxrl_offline.ope.results import Confounded, Sensitivity

SHOWN_FACTORS = (1.0, 1.05, 1.2, 1.5, 2.0)
MAX_FACTOR = 100
BISECTIONS = 16
_MAX_LOG_SCALE = 100


def sensitivity(found: Finding | None, assessment: Assessment) -> Sensitivity:
    """`found` is the primary estimate."""
    if assessment.target.table is None:
        return Sensitivity(refused="The analysis is of the odds of discrete actions.")
    if found is None or assessment.evidence.logged_value is None:
        return Sensitivity(refused="There is no comparison with the logged return to overturn.")

    def holds(factor: float) -> bool:
        confounded = _confounded(found, assessment, factor)
        return confounded.low > 0 or confounded.high < 0

    ranges = [_confounded(found, assessment, factor) for factor in SHOWN_FACTORS]
    if holds(MAX_FACTOR):
        return Sensitivity(None, ranges)
    low, high = 1.0, float(MAX_FACTOR) if holds(1) else 1.0
    for _ in range(BISECTIONS if high > 1 else 0):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if holds(middle) else (low, middle)
    return Sensitivity(low, ranges)


def _confounded(found: Finding, assessment: Assessment, factor: float) -> Confounded:
    """Each true inverse propensity lies within a box, and each term takes the worst corner of its episode's so far."""
    assert found.linearised
    evidence, terms = assessment.evidence, found.linearised.terms
    logged = np.exp(assessment.behaviour.log_propensities)
    least, most = (
        np.exp(
            np.minimum(evidence.running_sums(np.log(logged + (1 - logged) * odds) * evidence.within), _MAX_LOG_SCALE)
        )
        for odds in (1 / factor, factor)
    )
    down, up = (evidence.by_episode(terms * (np.where(sign * terms > 0, most, least) - 1)) for sign in (-1, 1))
    low, high = gain(found, evidence, down).low, gain(found, evidence, up).high
    assert low is not None and high is not None and evidence.logged_value is not None
    lowest, highest = (end - evidence.logged_value for end in evidence.return_range)
    return Confounded(factor, max(low, min(lowest, 0)), min(high, max(highest, 0)))
