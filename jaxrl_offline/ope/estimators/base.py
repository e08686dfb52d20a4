"""The estimator protocol, and the checks and the interval that every estimator's result goes through."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from jax.typing import ArrayLike

from jaxrl_offline.errors import InputError, shortened
from jaxrl_offline.ope import diagnostics
from jaxrl_offline.ope.intervals import Allowances, influence_interval, refit_interval
from jaxrl_offline.ope.problem import OPEProblem
from jaxrl_offline.ope.results import Estimate, Refusal


@dataclass(frozen=True)
class EstimatorResult:
    """An estimator's result is a value with its influence function, or else the reason for giving no value."""

    value: float | None = None
    influence: np.ndarray | None = None
    """One number for each episode, which varies from episode to episode as the estimate's error does.

    If the value is a mean over episodes, these are the terms of that mean, and `mean_of` makes the result. In general,
    giving episode i the weight 1 + e must move the value by e * (influence[i] - mean(influence)) / episodes.
    """
    refused: str | None = None
    """Why there is no value."""
    withheld: str | None = None
    """Why the value is to have no interval."""
    refits: Sequence[float] = ()
    """In place of an influence function, the values that the same method gives on bootstrap resamples of the log."""
    weighted_outcomes: np.ndarray | None = None
    """Each row's term of the influence function that an importance weight multiplies, for the sensitivity analysis."""

    @classmethod
    def mean_of(cls, by_episode: ArrayLike) -> Self:
        """Return the result whose value is the mean of one number for each episode."""
        terms = np.asarray(by_episode, np.float64)
        return cls(float(terms.mean()), terms)


@dataclass(frozen=True)
class CheckedResult:
    """A checked result is the estimate that is reported, with what a paired comparison needs if it has an interval."""

    estimate: Estimate
    result: EstimatorResult = EstimatorResult()
    allowances: Allowances | None = None
    """None unless the interval came from an influence function."""


class Estimator:
    """An estimator turns an `OPEProblem` into the value of its policy. A subclass need only define `estimate`.

    ```python
    class ClippedIS(jo.Estimator):
        assumptions = "Weights above 10 are rare."

        def estimate(self, problem):
            weights = np.minimum(problem.cumulative_weights, 10)
            return jo.EstimatorResult.mean_of(problem.sum_by_episode(weights * problem.discounts * problem.rewards))
    ```

    This class is for estimators that weigh whole histories. It refuses them, or withholds their interval, where those
    weights fail. For one that takes the observation for the whole state, subclass `MarkovEstimator`.

    A user's estimator is never the primary one, so no gain or ranking rests on it. If its interval and a shipped
    estimator's exclude each other, both are withheld. So it can take a conclusion away, but never make or change one.
    """

    name: str
    """The name in results. It is never inherited: by default it is the class's name in lower case."""
    assumptions: str = ""
    """What the estimator assumes beyond no hidden confounding, in whole sentences, which results repeat."""
    doubly_robust: ClassVar[bool] = False
    """True if a value model makes up for errors in the propensities. Only then may those be estimated ones."""
    markov: ClassVar[bool] = False
    """True if the estimator takes the observation for the whole state."""
    priority: ClassVar[int] = 0
    """Among shipped estimators that make the same assumptions and have an interval, the highest is the primary."""
    last_resort: ClassVar[bool] = False
    """True if the estimator is primary only where the policy states no density, so that no other can be."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" not in vars(cls):
            cls.name = cls.__name__.lower()

    def estimate(self, problem: OPEProblem) -> EstimatorResult:
        """Estimate the mean return of the problem's policy.

        Args:
            problem: The log and the nuisance estimates, as arrays. `refusal` has passed it.

        Returns:
            The value with one influence value for each episode, or `EstimatorResult(refused=reason)`.
        """
        raise InputError(f"{type(self).__name__} does not define estimate(self, problem).")

    def refusal(self, problem: OPEProblem) -> str | None:
        """Return why the log supports no value, or None. An override should start from `super().refusal(problem)`."""
        return diagnostics.coverage_refusal(problem) or diagnostics.trajectory_weights_refusal(problem)

    def reason_for_no_interval(self, problem: OPEProblem) -> str | None:
        """Return why an interval could not be trusted, or None."""
        return diagnostics.unreliable_trajectory_weights(problem, self.doubly_robust)

    def allowances(self, problem: OPEProblem, value: float) -> Allowances:
        """Return what the interval must allow for, beyond the noise that the influence function shows."""
        return Allowances(
            ess=problem.weights.ess,
            unsupported_share=problem.support.share,
            truncated_share=float(problem.weights.shares @ problem.dataset.truncated_discounts),
            bias=problem.product_bias[0] if self.doubly_robust else 0,
        )

    @classmethod
    def asked_for(cls) -> Self:
        """Return the instance for a user who names this estimator, where it is not just one of the defaults."""
        return cls()

    @classmethod
    def is_shipped(cls) -> bool:
        """Return whether the class is part of this package, and not a user's own."""
        return cls.__module__.startswith("jaxrl_offline.")

    def run(self, problem: OPEProblem) -> CheckedResult:
        """Check the problem, estimate, and give the value its interval. Every estimator takes these same steps."""
        try:
            result = EstimatorResult(refused=reason) if (reason := self.refusal(problem)) else self.estimate(problem)
            checked = self._with_interval(result if self.is_shipped() else self._validated(result, problem), problem)
        except Refusal as refusal:
            return CheckedResult(Estimate(refused=str(refusal)))
        return replace(checked, estimate=diagnostics.within_possible_values(checked.estimate, problem.dataset))

    def _with_interval(self, result: EstimatorResult, problem: OPEProblem) -> CheckedResult:
        value, dataset = result.value, problem.dataset
        if value is None:
            return CheckedResult(Estimate(refused=result.refused))
        if reason := result.withheld or diagnostics.too_little_data(dataset) or self.reason_for_no_interval(problem):
            return CheckedResult(Estimate(value, withheld=reason))
        if result.influence is None:
            return CheckedResult(refit_interval(value, result.refits, dataset))
        allowances = self.allowances(problem, value)
        return CheckedResult(influence_interval(value, result.influence, allowances, dataset), result, allowances)

    def _validated(self, result: Any, problem: OPEProblem) -> EstimatorResult:
        """Return a user's result in plain numbers and text, or say what is wrong with it."""
        if not isinstance(result, EstimatorResult):
            raise InputError(
                f'The estimator "{self.name}" returned {type(result).__name__}. Return jo.EstimatorResult(value, '
                "influence), jo.EstimatorResult.mean_of(by_episode) or jo.EstimatorResult(refused=reason)."
            )
        if result.refused:
            return EstimatorResult(refused=str(result.refused))
        influence, episodes = result.influence, problem.data.episodes
        if influence is not None:
            wanted = f"one for each of the {episodes:,} episodes, as problem.sum_by_episode gives"
            influence = self._finite(influence, (episodes,), "influence", wanted)
        refits = self._finite(result.refits, (np.size(result.refits),), "refits", "a list of numbers").tolist()
        value = float(self._finite(result.value, (), "value", "one number"))
        withheld = str(result.withheld) if result.withheld else None
        if influence is None and len(refits) < 2:
            withheld = withheld or "The estimator gives no influence values."
        return EstimatorResult(value, influence, withheld=withheld, refits=refits)

    def _finite(self, given: Any, shape: tuple[int, ...], part: str, wanted: str) -> np.ndarray:
        array, place = np.asarray(given), f'The estimator "{self.name}" gave'
        if array.dtype.kind not in "biuf":
            raise InputError(f"{place} {shortened(repr(given))} as its {part}. Give numbers: {wanted}.")
        if array.shape != shape:
            raise InputError(f"{place} its {part} as an array of shape {array.shape}. Give {wanted}.")
        if count := np.count_nonzero(~np.isfinite(array)):
            raise InputError(
                f"{place} {count:,} NaN or infinite number(s) in its {part}. Where it can give no value, return "
                "jo.EstimatorResult(refused=reason)."
            )
        return array.astype(np.float64)
