"""The OPE problem: one target policy on one log, with the nuisance estimates that all estimators share."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.spaces import Box
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners.return_range import effective_horizon
from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.ope.neighbours import NeighbourRollouts, neighbour_rollouts
from jaxrl_offline.ope.nuisance.behaviour import BehaviourModel
from jaxrl_offline.ope.nuisance.counted import CountedModel
from jaxrl_offline.ope.nuisance.linear import linear_fit
from jaxrl_offline.ope.nuisance.value_fit import ValueFit, product_bias
from jaxrl_offline.ope.nuisance.weights import TrajectoryWeights
from jaxrl_offline.ope.results import Overlap, Refusal
from jaxrl_offline.ope.support import Support, counted_support, history_support, neighbour_support
from jaxrl_offline.ope.targets.target_policy import TargetPolicy
from jaxrl_offline.ope.thresholds import ALARM

_NO_DENSITY = "The policy states no density of its continuous actions, so they cannot be weighed."
_NO_BEHAVIOUR_MODEL = "The log has no propensities, and they cannot be estimated from images. Log them, or use fqe."
_NO_FEATURES = "This estimator fits values to fixed features, which cannot describe images. Use fqe, or wpdis."
_MAX_LOG_RATIO = 100


@dataclass(frozen=True, eq=False, repr=False)
class OPEProblem:
    """An OPE problem asks what one policy is worth, given one log, a discount and a horizon.

    An `Estimator` reads it as NumPy arrays in the user's units and sign, with one entry for each row of the log or for
    each episode. They are read-only, because all estimators share them. A nuisance model is fitted when it is first
    read, and an episode's entries always come from a fit to other episodes. If the log cannot give an array that an
    estimator reads, that estimator is refused with the reason.
    """

    behaviour: BehaviourModel
    target: TargetPolicy

    # The log

    @property
    def data(self) -> ReplayBuffer:
        """Return the log itself, for its observations and actions. Do not change its arrays."""
        return self.dataset.buffer

    @property
    def gamma(self) -> float:
        """Return the discount."""
        return self.dataset.gamma

    @property
    def horizon(self) -> int | None:
        """Return the number of steps that a return covers, or None if it is infinite."""
        return self.dataset.horizon

    @property
    def episode(self) -> Int[np.ndarray, " rows"]:
        """Return the number of each row's episode."""
        return _read_only(self.dataset.episode)

    @property
    def time(self) -> Int[np.ndarray, " rows"]:
        """Return each row's step t within its episode, from 0."""
        return _read_only(self.dataset.time)

    @property
    def rewards(self) -> Float[np.ndarray, " rows"]:
        """Return each row's reward, or its cost if that is the signal being evaluated."""
        return _read_only(self.dataset.rewards)

    @property
    def discounts(self) -> Float[np.ndarray, " rows"]:
        """Return gamma^t for each row, and 0 for a row past the horizon."""
        return _read_only(self.dataset.discounts)

    @property
    def returns(self) -> Float[np.ndarray, " episodes"]:
        """Return each episode's discounted return up to the horizon."""
        return _read_only(self.dataset.returns)

    def sum_by_episode(self, by_row: ArrayLike) -> Float[np.ndarray, " episodes"]:
        """Add up one number for each row to one for each episode."""
        if (shape := np.shape(by_row)) != (self.data.steps,):
            raise InputError(
                f"sum_by_episode needs one number for each of the log's {self.data.steps:,} rows, and got an array of "
                f"shape {shape}."
            )
        return self.dataset.sum_by_episode(np.asarray(by_row, np.float64))

    # Importance weights

    @property
    def has_density(self) -> bool:
        """Return whether both policies give the probability of an action, so that there are importance weights."""
        return self.no_weights is None

    @property
    def no_weights(self) -> str | None:
        """Return why there are no importance weights, or None if there are."""
        if self.target.log_probabilities is None:
            return _NO_DENSITY
        return _NO_BEHAVIOUR_MODEL if self.data.frames and self.behaviour.is_fitted else None

    @cached_property
    def ratios(self) -> Float[np.ndarray, " rows"]:
        """Return the target policy's probability of each logged action over the behaviour policy's."""
        return _read_only(np.exp(np.minimum(self._log_ratios, _MAX_LOG_RATIO)))

    @property
    def cumulative_weights(self) -> Float[np.ndarray, " rows"]:
        """Return the product of the ratios from each row's first step up to and including its own."""
        return _read_only(self.weights.by_row)

    @property
    def episode_weights(self) -> Float[np.ndarray, " episodes"]:
        """Return the product of each episode's ratios up to the horizon."""
        return _read_only(self.weights.final)

    @cached_property
    def weights(self) -> TrajectoryWeights:
        """Return the trajectory weights with their logarithms and effective sample size."""
        return TrajectoryWeights(self.dataset, self._log_ratios)

    # The value model: counts where observations repeat, and otherwise linear in features

    @property
    def q_values(self) -> Float[np.ndarray, " rows"]:
        """Return the target policy's Q(s, a) at each logged observation and action."""
        return _read_only(self.value_fit.q_values)

    @cached_property
    def state_values(self) -> Float[np.ndarray, " rows"]:
        """Return the target policy's V(s) at each logged observation, and 0 for a row that does not count."""
        # The Bellman error of the row before holds this row's discounted value.
        onward = np.roll(self.bellman_errors - self.rewards + self.q_values, 1)
        values = np.divide(onward, self.gamma, out=np.zeros_like(onward), where=(self.discounts > 0) & (self.time > 0))
        values[self.data.first_rows] = self.first_values
        return _read_only(values)

    @property
    def first_values(self) -> Float[np.ndarray, " episodes"]:
        """Return the target policy's V(s) at each episode's first observation."""
        return _read_only(self.value_fit.first_values)

    @property
    def bellman_errors(self) -> Float[np.ndarray, " rows"]:
        """Return r + gamma V(s') - Q(s, a) for each row."""
        return _read_only(self.value_fit.errors)

    @cached_property
    def occupancy_weights(self) -> Float[np.ndarray, " rows"]:
        """Return the target policy's discounted visits to each row's observation and action, over the log's visits."""
        return _read_only(self.ratios * self.value_fit.occupancy)

    @property
    def value_fit(self) -> ValueFit:
        """Return the fit that the value model's arrays come from."""
        if isinstance(self._value_fit, Refusal):
            raise self._value_fit
        return self._value_fit

    @cached_property
    def count_model(self) -> CountedModel | None:
        """Return the count model, or None unless actions are discrete and observations repeat."""
        countable = self.dataset.cells and self.target.by_state
        return CountedModel(self.dataset, self.target.table) if countable and self.target.table is not None else None

    @property
    def has_value_model(self) -> bool:
        """Return whether a value model applies to these observations. Of images, only those that repeat have one."""
        return self.data.frames is None or self.count_model is not None

    # What diagnostics and intervals read

    @property
    def dataset(self) -> OPEDataset:
        """Return the part of the problem that does not depend on the target policy."""
        return self.behaviour.dataset

    @cached_property
    def marginal_terms(self) -> Float[np.ndarray, " rows"]:
        """Return each row's Bellman error times its occupancy weight."""
        return _read_only(self.ratios * self.value_fit.corrections)

    @cached_property
    def marginal_influence(self) -> Float[np.ndarray, " episodes"]:
        """Return the efficient influence function under the Markov assumption (Kallus and Uehara, 2020)."""
        return _read_only(self.first_values + self.sum_by_episode(self.marginal_terms))

    @cached_property
    def marginal_ess(self) -> float:
        """Return the occupancy weights' effective sample in episodes. For the behaviour policy it is all of them."""
        weights, occupancy = self.occupancy_weights, self.value_fit.occupancy
        if not weights.any():
            return 0.0
        # Discounting shrinks the weights without adding episodes, so it is divided out.
        usual = min(occupancy.sum() / np.count_nonzero(occupancy), 1)
        return self.data.episodes * min(float(usual * weights.sum() / (weights @ weights)), 1)

    @cached_property
    def product_bias(self) -> tuple[float, float]:
        """Return the bias that a wrong behaviour model leaves in doubly robust estimates, and its standard error."""
        if not self.behaviour.is_fitted or isinstance(self._value_fit, Refusal) or not self.has_density:
            return 0.0, 0.0
        return product_bias(self.dataset, self.value_fit, self.ratios)

    @cached_property
    def rollouts(self) -> NeighbourRollouts:
        """Return rollouts of the target policy from neighbour to neighbour in the log."""
        horizon = self.horizon or math.inf
        reach = min(horizon, 3 * effective_horizon(self.gamma, horizon, self.data))
        return neighbour_rollouts(self.data.narrow, self.dataset.neighbours, *self.target.actions, reach)

    @cached_property
    def support(self) -> Support:
        """Return how much of the target policy's behaviour the log does not show."""
        found, standard_error = self._searched_support(), self.dataset.resampler.standard_error
        if not (self.has_density and self.behaviour.is_logged) or self.target.relied_on_labels():
            return found
        # True weights average 1 less the unsupported share, which bounds how much can have been found rightly.
        shortfall, margin = 1 - self.episode_weights.mean(), ALARM * standard_error(self.episode_weights)
        if shortfall > -margin - 1e-4 and found.share > shortfall + margin:
            found = replace(found, share=max(float(shortfall + margin), 0))
        lacking = self.sum_by_episode(self.discounts * (1 - self.ratios))
        return replace(found, maybe_chance=not found.proven and lacking.mean() <= ALARM * standard_error(lacking))

    def overlap(self) -> Overlap:
        """Return the diagnostics of overlap that a result reports."""
        weights, continuous = self.weights if self.has_density else None, isinstance(self.data.action_space, Box)
        markov = weights and not self.target.uses_history and isinstance(self._value_fit, ValueFit)
        return Overlap(
            ess=weights.ess if weights else None,
            mean_weight=float(weights.final.mean()) if weights else None,
            largest_share=float(weights.shares.max()) if weights else None,
            marginal_ess=self.marginal_ess if markov else None,
            unsupported_share=self.support.share,
            unsupported=self.support.places,
            action_distance=float(self.rollouts.action_gaps.mean()) if continuous else None,
        )

    @property
    def _log_ratios(self) -> np.ndarray:
        if self.no_weights or self.target.log_probabilities is None:
            raise Refusal(self.no_weights)
        return self.target.log_probabilities - self.behaviour.log_propensities

    @cached_property
    def _value_fit(self) -> ValueFit | Refusal:
        """Fit the value model. A refusal is kept too, so that a fit that fails is not tried again."""
        if self.dataset.bellman_refusal:
            return Refusal(self.dataset.bellman_refusal)
        if not self.has_value_model:
            return Refusal(_NO_FEATURES)
        try:
            if self.count_model:
                return self.count_model.fit()
            ratios = self.ratios if self.has_density else None
            return linear_fit(self.dataset, self.behaviour.basis, self.target, ratios)
        except Refusal as reason:
            return reason

    def _searched_support(self) -> Support:
        sequential = self.data.steps > self.data.episodes
        if self.target.uses_history and sequential and self.has_density:
            return history_support(self.dataset, self.target, self.weights)
        try:
            if self.count_model:
                return counted_support(self.dataset, self.count_model, self.target)
        except Refusal:
            pass
        return neighbour_support(self.dataset, self.rollouts, self.target)


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
