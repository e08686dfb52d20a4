"""The estimators that weigh whole histories, and so need no Markov assumption.

They take the refusals and the interval of `Estimator` as they are.
"""

import numpy as np

from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.ope.estimators.base import Estimator, EstimatorResult
from jaxrl_offline.ope.nuisance.weights import TrajectoryWeights
from jaxrl_offline.ope.problem import OPEProblem


class IS(Estimator):
    """Importance sampling weighs each episode's return by the product of all its ratios."""

    priority = 1

    def estimate(self, problem: OPEProblem) -> EstimatorResult:
        """Return the mean of the episodes' weights times their returns."""
        outcomes = problem.episode_weights * problem.returns
        return _of_whole_episodes(problem.dataset, float(outcomes.mean()), outcomes)


class PDIS(Estimator):
    """Per-decision importance sampling weighs each reward by the ratios up to it (Precup, Sutton and Singh, 2000)."""

    priority = 2

    def estimate(self, problem: OPEProblem) -> EstimatorResult:
        """Return the mean over episodes of the sum of their weighted, discounted rewards."""
        return per_decision(problem.dataset, problem.weights, problem.rewards)


class WIS(Estimator):
    """Weighted importance sampling is importance sampling with weights that are scaled to average 1."""

    priority = 3

    def estimate(self, problem: OPEProblem) -> EstimatorResult:
        """Return the weighted average of the episodes' returns."""
        weights = problem.data.episodes * problem.weights.shares
        value = float(np.mean(weights * problem.returns))
        return _of_whole_episodes(problem.dataset, value, weights * (problem.returns - value))


class WPDIS(Estimator):
    """Weighted per-decision importance sampling scales the weights of each step to average 1."""

    priority = 4

    def estimate(self, problem: OPEProblem) -> EstimatorResult:
        """Return the sum over steps of the weighted average of the discounted rewards."""
        return weighted_per_decision(problem.dataset, problem.weights, problem.rewards)


class DR(Estimator):
    """The doubly robust estimator corrects a model's value by its weighted Bellman errors (Jiang and Li, 2016)."""

    doubly_robust = True
    priority = 5

    def estimate(self, problem: OPEProblem) -> EstimatorResult:
        """Return the mean over episodes of the first value plus the weighted, discounted Bellman errors."""
        return per_decision(problem.dataset, problem.weights, problem.bellman_errors, problem.first_values)


class WDR(Estimator):
    """The weighted doubly robust estimator scales each step's weights to average 1 (Thomas and Brunskill, 2016)."""

    doubly_robust = True
    priority = 6

    def estimate(self, problem: OPEProblem) -> EstimatorResult:
        """Return the mean first value plus each step's weighted average of the discounted Bellman errors."""
        return weighted_per_decision(problem.dataset, problem.weights, problem.bellman_errors, problem.first_values)


def per_decision(
    dataset: OPEDataset, weights: TrajectoryWeights, outcomes: np.ndarray, baseline: np.ndarray | float = 0.0
) -> EstimatorResult:
    """Add the discounted, weighted outcomes of each episode's rows to its baseline, and average over episodes."""
    terms = weights.by_row * (dataset.discounts * outcomes)
    influence = baseline + dataset.sum_by_episode(terms)
    return EstimatorResult(float(influence.mean()), influence, weighted_outcomes=terms)


def weighted_per_decision(
    dataset: OPEDataset, weights: TrajectoryWeights, outcomes: np.ndarray, baseline: np.ndarray | float = 0.0
) -> EstimatorResult:
    """Add each step's weighted mean of the discounted outcomes to the mean baseline.

    An episode that has ended keeps its weight in every later mean, with an outcome of 0. The sums are of logarithms,
    as the weights of long episodes overflow.
    """
    outcomes, lengths, episodes = dataset.discounts * outcomes, dataset.buffer.episode_lengths, dataset.buffer.episodes
    running, ended = np.full((2, lengths.max() + 1), -np.inf)
    np.logaddexp.at(running, dataset.time, weights.logs)
    np.logaddexp.at(ended, lengths, weights.final_logs)
    log_totals = np.logaddexp(running, np.logaddexp.accumulate(ended))
    shares = np.exp(weights.logs - log_totals[dataset.time])
    means = np.bincount(dataset.time, shares * outcomes, len(log_totals))
    terms = episodes * shares * (outcomes - means[dataset.time])
    influence = baseline + dataset.sum_by_episode(terms)
    # After its end, an episode's outcome of 0 still pulls on each later mean.
    for sign in (1, -1):
        with np.errstate(divide="ignore"):
            later = np.logaddexp.accumulate((np.log(np.maximum(sign * means, 0)) - log_totals)[::-1])[::-1]
        influence -= sign * episodes * np.exp(weights.final_logs + later[lengths])
    return EstimatorResult(float(np.mean(baseline) + means.sum()), influence, weighted_outcomes=terms)


def _of_whole_episodes(dataset: OPEDataset, value: float, influence: np.ndarray) -> EstimatorResult:
    """Return a result whose weighted outcomes all fall on the episodes' last rows."""
    terms = np.zeros(dataset.buffer.steps)
    terms[dataset.buffer.last_rows] = influence
    return EstimatorResult(value, influence, weighted_outcomes=terms)
