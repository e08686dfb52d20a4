"""The checks that several estimators share. Each returns its reason, or None if it passes.

A refusal says that the log supports no value. A reason for no interval leaves the value, which may then be far off.
"""

import math
from dataclasses import replace

import numpy as np

from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.ope.problem import OPEProblem
from jaxrl_offline.ope.results import Estimate
from jaxrl_offline.ope.thresholds import (
    ALARM,
    CONTRADICTION_ROUNDING,
    MAX_STEP_TAIL_INDEX,
    MAX_TAIL_INDEX,
    MAX_TRUNCATED,
    MAX_UNSUPPORTED,
    MAX_WEIGHT_GAP_FOR_A_VALUE,
    MIN_ESS,
    MIN_ESS_FOR_A_VALUE,
    MIN_TELLING_WEIGHT_GAP,
    MIN_UNITS,
)

HEAVY_TAIL = "The weights have so heavy a tail that the log has probably missed the episodes that matter most."


def coverage_refusal(problem: OPEProblem) -> str | None:
    """Refuse if the logged actions contradict their propensities, or lack what the policy does."""
    return problem.behaviour.contradiction or unsupported_actions(problem)


def unsupported_actions(problem: OPEProblem) -> str | None:
    """Refuse a policy that relies on actions which were never logged where it takes them."""
    support = problem.support
    return support.reason() if support.share > MAX_UNSUPPORTED and not support.maybe_chance else None


def too_little_data(dataset: OPEDataset) -> str | None:
    """Withhold every interval from a log with too few independent units, or with returns that never vary."""
    if (units := dataset.resampler.effective_units) < MIN_UNITS:
        kind = "episode(s)" if dataset.buffer.groups is None else "groups of equal size"
        return f"The log is worth only {units:.0f} {kind}, and an interval needs {MIN_UNITS}."
    if np.ptp(dataset.returns) == 0:
        return "Every logged episode has the same return, so the log does not show how much returns can vary."
    return None


def trajectory_weights_refusal(problem: OPEProblem) -> str | None:
    """Refuse if the weights of whole episodes do not exist, or cannot carry a value."""
    if not problem.has_density:
        return problem.no_weights
    # The last episode may have been cut by the end of logging, which says nothing about the task.
    weights, truncated = problem.weights, problem.dataset.truncated_discounts[:-1]
    if max(truncated.sum() / problem.data.episodes, weights.shares[:-1] @ truncated) > MAX_TRUNCATED:
        shortest = problem.data.episode_lengths[:-1][truncated > 0].min()
        return f"Time-outs hide part of the return, and weights cannot fill it in. Pass --horizon {shortest}."
    if is_too_few(weights.ess, MIN_ESS_FOR_A_VALUE, problem):
        return (
            f"The weights leave an effective sample of {weights.ess:.1f} episodes: the policy is too far from the log."
        )
    if abs(np.log(mean := weights.final.mean())) > MAX_WEIGHT_GAP_FOR_A_VALUE:
        return mean_weight_text(mean, "an episode")
    return None


def unreliable_trajectory_weights(problem: OPEProblem, doubly_robust: bool) -> str | None:
    """Withhold an interval if the weights of whole episodes are too few, biased, heavy-tailed or only estimated."""
    weights = problem.weights
    if is_too_few(ess := min(weights.ess, weights.expected_ess), MIN_ESS, problem):
        return f"Weights like these leave an effective sample of {ess:.0f} episodes; an interval needs {MIN_ESS}."
    if mean_weight_is_off(weights.final - 1, problem):
        return mean_weight_text(weights.final.mean(), "an episode")
    if has_heavy_tail(weights.final, MAX_TAIL_INDEX) or ratios_have_heavy_tail(problem):
        return HEAVY_TAIL
    if not problem.behaviour.is_logged and not doubly_robust:
        return "The error of the behaviour model is not known. Only doubly robust estimators make up for it."
    return large_product_bias(problem)


def large_product_bias(problem: OPEProblem) -> str | None:
    """Withhold an interval if the product bias is significant, and larger than the estimate's standard error."""
    bias, error = problem.product_bias
    if bias and abs(bias) > max(ALARM * error, problem.dataset.resampler.standard_error(problem.marginal_influence)):
        return "The behaviour model and the value model are wrong in the same places. Logged propensities would help."
    return None


def within_possible_values(estimate: Estimate, dataset: OPEDataset) -> Estimate:
    """Clip an estimate to the range of possible returns, or refuse it if its error cannot explain the excess."""
    if estimate.value is None:
        return estimate
    lowest, highest = dataset.possible_values
    low, high = (estimate.value if end is None else end for end in (estimate.low, estimate.high))
    if not math.isfinite(estimate.value) or are_disjoint((low, high), (lowest, highest)):
        return Estimate(
            refused=f"The estimate lies outside {lowest:.4g} to {highest:.4g}, the returns that the logged rewards "
            "allow, so its weights or its model have failed. Use another estimator, or a policy nearer the logged one."
        )
    value, low, high = (min(max(each, lowest), highest) for each in (estimate.value, low, high))
    return (
        replace(estimate, value=value) if estimate.low is None else replace(estimate, value=value, low=low, high=high)
    )


def are_disjoint(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Return whether two intervals have no value in common, by more than rounding."""
    highest_low, lowest_high = max(first[0], second[0]), min(first[1], second[1])
    return highest_low - lowest_high > CONTRADICTION_ROUNDING * max(abs(highest_low), abs(lowest_high))


def is_too_few(ess: float, needed: float, problem: OPEProblem) -> bool:
    """Return whether an effective sample falls short. Half the log is always enough, as its size is checked apart."""
    return ess < min(needed, problem.data.episodes / 2)


def mean_weight_is_off(excess: np.ndarray, problem: OPEProblem) -> bool:
    """Return whether weights do not average 1, given each episode's excess over 1.

    A fitted model's noise raises the mean weight a little, which does no harm. A shortfall is missing behaviour.
    """
    noisy = excess.mean() > 0 and not problem.behaviour.is_logged
    return differs_from_zero(excess, problem.dataset, MAX_WEIGHT_GAP_FOR_A_VALUE if noisy else MIN_TELLING_WEIGHT_GAP)


def mean_weight_text(mean: float, unit: str) -> str:
    """Return the reason that goes with a mean weight other than 1."""
    return (
        f"The mean weight of {unit} is {mean:.3g} and should be 1: the log lacks part of what the policy does, or the "
        "propensities are wrong."
    )


def ratios_have_heavy_tail(problem: OPEProblem) -> bool:
    """Return whether single steps' ratios have a heavy tail, on a sequential log whose observations do not repeat.

    They then mark actions that are rare in some region, and which may lead out of the log.
    """
    within = problem.dataset.within
    sequential = int(within.sum()) > problem.data.episodes
    return sequential and not problem.count_model and has_heavy_tail(problem.ratios[within], MAX_STEP_TAIL_INDEX)


def has_heavy_tail(weights: np.ndarray, limit: float) -> bool:
    """Return whether Hill's estimate of the tail index is above `limit`. From 0.5, the variance is infinite."""
    falling = -np.sort(-weights[weights > 0])
    tail = int(min(len(falling) / 5, 3 * len(falling) ** 0.5))
    return bool(tail and np.log(falling[:tail] / falling[tail]).mean() > limit)


def differs_from_zero(by_episode: np.ndarray, dataset: OPEDataset, tolerance: float) -> bool:
    """Return whether a mean over episodes is further from 0 than `tolerance`, and than chance explains."""
    return abs(by_episode.mean()) > max(ALARM * dataset.resampler.standard_error(by_episode), tolerance)
