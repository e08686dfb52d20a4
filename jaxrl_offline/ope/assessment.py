"""One policy on one log: its weights, support and models, each worked out once and only if it is needed."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxrl_offline.data.spaces import Box
from jaxrl_offline.learners.return_range import effective_horizon
from jaxrl_offline.ope.behaviour import Behaviour
from jaxrl_offline.ope.counted import CountedModel
from jaxrl_offline.ope.evidence import Evidence
from jaxrl_offline.ope.importance import Linearised, TrajectoryWeights
from jaxrl_offline.ope.joint_error import joint_error
from jaxrl_offline.ope.linear import linear_fit
from jaxrl_offline.ope.results import Overlap
from jaxrl_offline.ope.support import Support, counted_support, history_support, walked_support
from jaxrl_offline.ope.target import Target
from jaxrl_offline.ope.value_fit import NoFit, ValueFit
from jaxrl_offline.ope.walks import Walks, walk

_MAX_LOG_RATIO = 100


@dataclass(frozen=True)
class Assessment:
    behaviour: Behaviour
    target: Target

    @property
    def evidence(self) -> Evidence:
        return self.behaviour.evidence

    @cached_property
    def weights(self) -> TrajectoryWeights | None:
        return None if self._log_ratios is None else TrajectoryWeights(self.evidence, self._log_ratios)

    @cached_property
    def ratios(self) -> np.ndarray | None:
        """By row, the policy's probability of the logged action over the logging policy's."""
        return None if self._log_ratios is None else np.exp(np.minimum(self._log_ratios, _MAX_LOG_RATIO))

    @cached_property
    def counted(self) -> CountedModel | None:
        countable = self.evidence.cells and self.target.by_state
        return CountedModel(self.evidence, self.target.table) if countable and self.target.table is not None else None

    @cached_property
    def walks(self) -> Walks:
        evidence = self.evidence
        horizon = evidence.horizon or math.inf
        reach = min(horizon, 3 * effective_horizon(evidence.gamma, horizon, evidence.buffer))
        return walk(evidence.buffer, evidence.neighbours, self.target.choices, reach)

    @cached_property
    def support(self) -> Support:
        found, weights, errors = self._sought_support(), self.weights, self.evidence.resampler.standard_error
        if not (weights and self.behaviour.is_logged) or self.target.relied_on_labels():
            return found
        # True weights average 1 less the unsupported share, which bounds how much can have been found rightly.
        shortfall, margin = 1 - weights.final.mean(), 3 * errors(weights.final)
        if shortfall > -margin - 1e-4 and found.share > shortfall + margin:
            found = replace(found, share=max(float(shortfall + margin), 0))
        lacking = self.evidence.by_episode(self.evidence.discounts * (1 - self.ratios))  # type: ignore[operator]
        return replace(found, maybe_chance=not found.proven and lacking.mean() <= 3 * errors(lacking))

    def _sought_support(self) -> Support:
        sequential = self.evidence.buffer.steps > self.evidence.buffer.episodes
        if self.target.uses_history and sequential and self.weights:
            return history_support(self.evidence, self.target, self.weights)
        try:
            if self.counted:
                return counted_support(self.evidence, self.counted, self.target)
        except NoFit:
            pass
        return walked_support(self.evidence, self.walks, self.target)

    @cached_property
    def fit(self) -> ValueFit | NoFit:
        if self.evidence.bellman_refusal:
            return NoFit(self.evidence.bellman_refusal)
        try:
            if self.counted:
                return self.counted.fit()
            return linear_fit(self.evidence, self.behaviour.basis, self.target, self.ratios)
        except NoFit as reason:
            return reason

    @cached_property
    def marginal(self) -> Linearised:
        """Doubly robust with occupancy weights (Kallus and Uehara, 2020)."""
        assert isinstance(self.fit, ValueFit) and self.ratios is not None
        terms = self.ratios * self.fit.corrections
        influence = self.fit.first_values + self.evidence.by_episode(terms)
        return Linearised(float(influence.mean()), influence, terms)

    @cached_property
    def marginal_ess(self) -> float:
        """In episodes: all of them, for the logging policy itself."""
        assert isinstance(self.fit, ValueFit) and self.ratios is not None
        weights = self.fit.occupancy * self.ratios
        if not weights.any():
            return 0.0
        # Discounting shrinks the weights without adding episodes, so it is divided out.
        usual = min(self.fit.occupancy.sum() / np.count_nonzero(self.fit.occupancy), 1)
        return self.evidence.buffer.episodes * min(float(usual * weights.sum() / (weights @ weights)), 1)

    @cached_property
    def joint_error(self) -> tuple[float, float]:
        """The doubly robust estimates' bias from a wrong behaviour model, and its standard error."""
        if not self.behaviour.is_fitted or isinstance(self.fit, NoFit) or self.ratios is None:
            return 0.0, 0.0
        return joint_error(self.evidence, self.fit, self.ratios)

    def overlap(self) -> Overlap:
        weights, continuous = self.weights, isinstance(self.evidence.buffer.action_space, Box)
        markov = weights and not self.target.uses_history and isinstance(self.fit, ValueFit)
        return Overlap(
            ess=weights.ess if weights else None,
            mean_weight=float(weights.final.mean()) if weights else None,
            largest_share=float(weights.shares.max()) if weights else None,
            marginal_ess=self.marginal_ess if markov else None,
            unsupported_share=self.support.share,
            unsupported=self.support.places,
            action_distance=float(self.walks.action_gaps.mean()) if continuous else None,
        )

    @cached_property
    def _log_ratios(self) -> np.ndarray | None:
        logged = self.target.log_probabilities
        return None if logged is None else logged - self.behaviour.log_propensities
