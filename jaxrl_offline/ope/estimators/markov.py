"""The estimators that take the observation for the whole state, and so can weigh steps in place of histories."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jaxrl_offline.ope import diagnostics
from jaxrl_offline.ope.estimators.base import Estimator, EstimatorResult
from jaxrl_offline.ope.estimators.importance_sampling import WDR
from jaxrl_offline.ope.intervals import Allowances
from jaxrl_offline.ope.problem import OPEProblem
from jaxrl_offline.ope.results import Refusal
from jaxrl_offline.ope.thresholds import (
    MAX_GAP_FROM_WDR,
    MAX_OCCUPANCY_TAIL_INDEX,
    MAX_REMEMBERED_WEIGHT,
    MAX_TRUNCATED,
    MAX_UNSUPPORTED,
    MIN_ESS_FOR_A_VALUE,
    MIN_MARGINAL_ESS,
    MIN_MARKOV_VIOLATION,
)

_UNCHECKED = "Without densities, nothing checks how well its features fit."


class MarkovEstimator(Estimator):
    """A Markov estimator takes the observation for the whole state. A subclass defines `estimate`.

    It is checked by the occupancy weights in place of the weights of whole episodes, and by a test of the Markov
    assumption. Its interval also allows for its gap from the doubly robust estimate, which measures a model's bias.
    """

    assumptions = "The estimator takes the observation for the whole state."
    markov = True

    def refusal(self, problem: OPEProblem) -> str | None:
        """Return why the log supports no value from a Markov model, or None."""
        return (
            diagnostics.coverage_refusal(problem)
            or history_refusal(problem)
            or self.model_refusal(problem)
            or _occupancy_refusal(problem)
        )

    def model_refusal(self, problem: OPEProblem) -> str | None:
        """Return why this estimator's own model does not apply, or None. It comes before the weights' refusals."""
        return None

    def reason_for_no_interval(self, problem: OPEProblem) -> str | None:
        """Return how the occupancy weights or the Markov assumption fail, or None."""
        if not problem.has_density:
            return _UNCHECKED
        return _unreliable_occupancy_weights(problem) or _not_markov(problem) or diagnostics.large_product_bias(problem)

    def allowances(self, problem: OPEProblem, value: float) -> Allowances:
        """Return allowances that take the value's gap from the doubly robust estimate for its bias."""
        uncharted = problem.count_model.uncharted_share if problem.count_model else 0
        return Allowances(
            ess=problem.marginal_ess,
            unsupported_share=max(problem.support.share, uncharted),
            bias=value - float(problem.marginal_influence.mean()) + problem.product_bias[0],
        )


class MarginalDR(MarkovEstimator):
    """This doubly robust estimator weighs Bellman errors by the occupancy ratio (Kallus and Uehara, 2020)."""

    name = "marginal_dr"
    doubly_robust = True
    priority = 3

    def model_refusal(self, problem: OPEProblem) -> str | None:
        """Refuse a policy that states no density."""
        return problem.no_weights

    def estimate(self, problem: OPEProblem) -> EstimatorResult:
        """Return the mean over episodes of the first value plus the occupancy-weighted Bellman errors."""
        return replace(EstimatorResult.mean_of(problem.marginal_influence), weighted_outcomes=problem.marginal_terms)


class _DirectMethod(MarkovEstimator):
    """The direct method reads the policy's value off the value model."""

    def model_refusal(self, problem: OPEProblem) -> str | None:
        return str(direct) if isinstance(direct := problem.value_fit.direct, Refusal) else None

    def estimate(self, problem: OPEProblem) -> EstimatorResult:
        value = problem.value_fit.direct
        assert not isinstance(value, Refusal)
        if reason := unobserved_inputs_refusal(problem, value):
            return EstimatorResult(refused=reason)
        if not problem.has_density:
            return EstimatorResult(value, withheld=_UNCHECKED)
        # A model's value moves with each episode as the doubly robust one does.
        return replace(MarginalDR().estimate(problem), value=value)

    def allowances(self, problem: OPEProblem, value: float) -> Allowances:
        # No weights make up for the pairs that the counts happen to lack.
        unseen = problem.count_model.unseen_share if problem.count_model else 0
        return replace(super().allowances(problem, value), unsupported_share=max(problem.support.share, unseen))


class CountModel(_DirectMethod):
    """This estimator gives the policy's exact value in the MDP that the log's counts estimate."""

    name = "model"
    priority = 2

    def model_refusal(self, problem: OPEProblem) -> str | None:
        """Refuse a log that cannot be counted, or whose counts give this policy no value."""
        if not problem.count_model:
            return "The count model needs discrete actions, and observations that repeat."
        return super().model_refusal(problem)


@dataclass(frozen=True)
class LSTD(_DirectMethod):
    """Least-squares temporal difference learning fits a linear Q (Bradtke and Barto, 1996).

    Where observations repeat, each has its own feature, and the value is the count model's.
    """

    priority = 1

    needs_density: bool = True
    """True to refuse a policy without a density. Its value would have no check, so only a user's request gets it."""

    @classmethod
    def asked_for(cls) -> Self:
        """Return the instance that also values a policy without a density."""
        return cls(needs_density=False)

    def model_refusal(self, problem: OPEProblem) -> str | None:
        """Refuse a policy without a density, unless the user named this estimator."""
        return problem.no_weights if self.needs_density and not problem.has_density else super().model_refusal(problem)


def history_refusal(problem: OPEProblem) -> str | None:
    """Refuse a policy that is known to act on more than the observation."""
    if problem.target.uses_history:
        return (
            "The policy holds a belief or acts on more than the observation, and a Markov model cannot follow that. "
            "Use wdr, or add the columns that it acts on to the observation."
        )
    return None


def unobserved_inputs_refusal(problem: OPEProblem, value: float) -> str | None:
    """Refuse a model's value of probability columns if the weighted doubly robust estimate contradicts it.

    Where observations do not repeat, nothing else shows that the columns depend on more than the observation.
    """
    if problem.target.by_state:
        return None
    robust = WDR().run(problem).estimate
    if robust.low is None or robust.high is None:
        return None
    margin = MAX_GAP_FROM_WDR * (robust.high - robust.low)
    if robust.low - margin <= np.clip(value, *problem.dataset.possible_values) <= robust.high + margin:
        return None
    return (
        f"The model's value is far outside the interval of wdr, {robust.low:.3g} to {robust.high:.3g}. The policy may "
        "act on more than the observation. Use wdr, or add the columns that it acts on to the observation."
    )


def _occupancy_refusal(problem: OPEProblem) -> str | None:
    """Refuse if the occupancy weights are too few for a value, or the policy goes where the log has no rows."""
    if not problem.has_density:
        return None
    ess = problem.marginal_ess  # First, so that a value model that cannot be fitted gives its own reason.
    if problem.count_model and (share := problem.count_model.uncharted_share) > MAX_UNSUPPORTED:
        return (
            f"About {share:.0%} of the policy's episodes reach observations that the log shows only after time-outs. "
            "Use a shorter --horizon."
        )
    if diagnostics.is_too_few(ess, MIN_ESS_FOR_A_VALUE, problem):
        return f"Occupancy weights leave an effective sample of {ess:.1f} episodes: the policy is too far from the log."
    return None


def _unreliable_occupancy_weights(problem: OPEProblem) -> str | None:
    occupancy, ratios, linear = problem.value_fit.occupancy, problem.ratios, not problem.count_model
    if diagnostics.is_too_few(ess := problem.marginal_ess, MIN_MARGINAL_ESS, problem):
        return (
            f"Occupancy weights leave an effective sample of {ess:.0f} episodes; an interval needs {MIN_MARGINAL_ESS}."
        )
    # Ratios from counts fall short by just the pairs that chance left unseen, which the support has dealt with.
    excess = problem.sum_by_episode(occupancy * (ratios - 1))
    if problem.behaviour.source != "counts" and diagnostics.mean_weight_is_off(excess, problem):
        return diagnostics.mean_weight_text(occupancy @ ratios / occupancy.sum(), "a step")
    if linear and problem.dataset.truncated_discounts[:-1].sum() > MAX_TRUNCATED * problem.data.episodes:
        return "The value rests on what linear features say beyond the time-outs, which the log cannot check."
    if diagnostics.ratios_have_heavy_tail(problem) or (
        linear and diagnostics.has_heavy_tail(problem.occupancy_weights, MAX_OCCUPANCY_TAIL_INDEX)
    ):
        return diagnostics.HEAVY_TAIL
    return None


def _not_markov(problem: OPEProblem) -> str | None:
    """Test the Markov assumption: how an episode reached a state must say nothing about its next Bellman error."""
    for past in (problem.ratios, problem.cumulative_weights):
        surprise = np.where(problem.time > 0, np.roll(np.minimum(past, MAX_REMEMBERED_WEIGHT), 1) - 1, 0)
        covariance = problem.sum_by_episode(surprise * problem.marginal_terms)
        if diagnostics.differs_from_zero(covariance, problem.dataset, MIN_MARKOV_VIOLATION * np.ptp(problem.returns)):
            return "Earlier actions predict the model's errors: the observation is not the whole state, or fits badly."
    return None
