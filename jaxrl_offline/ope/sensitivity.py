"""How much hidden confounding a conclusion survives, in Tan's (2006) marginal sensitivity model."""

import numpy as np

from jaxrl_offline.ope.estimators.base import CheckedResult
from jaxrl_offline.ope.intervals import paired_gain
from jaxrl_offline.ope.problem import OPEProblem
from jaxrl_offline.ope.results import Confounded, Sensitivity
from jaxrl_offline.ope.thresholds import MAX_ODDS_FACTOR

SHOWN_FACTORS = (1.0, 1.05, 1.2, 1.5, 2.0)
BISECTIONS = 16
_MAX_LOG_SCALE = 100


def sensitivity_of(primary: CheckedResult | None, problem: OPEProblem) -> Sensitivity:
    """Find the smallest factor on the odds of the logged actions at which the primary estimate's gain may be 0."""
    if problem.target.table is None:
        return Sensitivity(refused="The analysis is of the odds of discrete actions.")
    if primary is None or problem.dataset.logged_value is None:
        return Sensitivity(refused="There is no comparison with the logged return to overturn.")

    def holds(factor: float) -> bool:
        confounded = _confounded(primary, problem, factor)
        return confounded.low > 0 or confounded.high < 0

    ranges = [_confounded(primary, problem, factor) for factor in SHOWN_FACTORS]
    if holds(MAX_ODDS_FACTOR):
        return Sensitivity(None, ranges)
    low, high = 1.0, float(MAX_ODDS_FACTOR) if holds(1) else 1.0
    for _ in range(BISECTIONS if high > 1 else 0):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if holds(middle) else (low, middle)
    return Sensitivity(low, ranges)


def _confounded(primary: CheckedResult, problem: OPEProblem, factor: float) -> Confounded:
    """Return the range of the gain when each true inverse propensity may lie anywhere within its box.

    Each weighted outcome takes the worst corner of the boxes of its episode so far.
    """
    dataset, result, terms = problem.dataset, primary.result, primary.result.weighted_outcomes
    assert primary.allowances and result.value is not None and result.influence is not None and terms is not None
    logged = np.exp(problem.behaviour.log_propensities)
    least, most = (
        np.exp(np.minimum(dataset.running_sums(np.log(logged + (1 - logged) * odds) * dataset.within), _MAX_LOG_SCALE))
        for odds in (1 / factor, factor)
    )
    shifts = (dataset.sum_by_episode(terms * (np.where(sign * terms > 0, most, least) - 1)) for sign in (-1, 1))
    down, up = (
        paired_gain(result.value + float(shift.mean()), result.influence + shift, primary.allowances, dataset)
        for shift in shifts
    )
    assert down.low is not None and up.high is not None and dataset.logged_value is not None
    lowest, highest = (end - dataset.logged_value for end in dataset.return_range)
    return Confounded(factor, max(down.low, min(lowest, 0)), min(up.high, max(highest, 0)))
