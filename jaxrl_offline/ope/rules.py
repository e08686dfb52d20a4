"""When the data cannot support an estimate (a refusal) or its interval (a doubt). A rule gives its reason, or None."""

import numpy as np

from jaxrl_offline.ope.assessment import Assessment
from jaxrl_offline.ope.evidence import Evidence
from jaxrl_offline.ope.value_fit import ValueFit

MAX_UNSUPPORTED = 0.02
MAX_HIDDEN = 0.01
MIN_UNITS = 20
MIN_ESS_FOR_A_VALUE = 10
MIN_ESS = 100
MIN_MARGINAL_ESS = 50
MAX_WEIGHT_GAP_FOR_A_VALUE = 0.3
MIN_TELLING_GAP = 0.02
MAX_TAIL_INDEX = 0.7
MAX_OCCUPANCY_TAIL_INDEX = 0.5
MAX_STEP_TAIL_INDEX = 0.2
ALARM = 3.0
"""In standard errors."""
MAX_REMEMBERED_WEIGHT = 5

_HEAVY_TAIL = "The weights have so heavy a tail that the log has probably missed the episodes that matter most."
_NO_DENSITY = "The policy states no density of its continuous actions, so they cannot be weighed."


def unsupported(assessment: Assessment) -> str | None:
    support = assessment.support
    return support.reason() if support.share > MAX_UNSUPPORTED and not support.maybe_chance else None


def too_little(evidence: Evidence) -> str | None:
    if (units := evidence.resampler.effective_units) < MIN_UNITS:
        kind = "episode(s)" if evidence.buffer.groups is None else "groups of equal size"
        return f"The log is worth only {units:.0f} {kind}, and an interval needs {MIN_UNITS}."
    if np.ptp(evidence.returns) == 0:
        return "Every logged episode has the same return, so the log does not show how much returns can vary."
    return None


def trajectory_refusal(assessment: Assessment) -> str | None:
    evidence, weights = assessment.evidence, assessment.weights
    if weights is None:
        return _NO_DENSITY
    if max(evidence.hidden[:-1].sum() / len(evidence.hidden), weights.shares[:-1] @ evidence.hidden[:-1]) > MAX_HIDDEN:
        shortest = evidence.buffer.episode_lengths[:-1][evidence.hidden[:-1] > 0].min()
        return f"Time-outs hide part of the return, and weights cannot fill it in. Pass --horizon {shortest}."
    if weights.ess < min(MIN_ESS_FOR_A_VALUE, evidence.buffer.episodes / 2):
        return (
            f"The weights leave an effective sample of {weights.ess:.1f} episodes: the policy is too far from the log."
        )
    if abs(np.log(mean := weights.final.mean())) > MAX_WEIGHT_GAP_FOR_A_VALUE:
        return _mean_weight(mean)
    return None


def trajectory_doubt(assessment: Assessment, doubly_robust: bool) -> str | None:
    evidence, weights = assessment.evidence, assessment.weights
    assert weights
    if (ess := min(weights.ess, weights.expected_ess)) < min(MIN_ESS, evidence.buffer.episodes / 2):
        return f"Weights like these leave an effective sample of {ess:.0f} episodes; an interval needs {MIN_ESS}."
    if _weights_are_off(weights.final - 1, assessment):
        return _mean_weight(weights.final.mean())
    if _has_heavy_tail(weights.final, MAX_TAIL_INDEX) or _strays(assessment):
        return _HEAVY_TAIL
    if not assessment.behaviour.is_logged and not doubly_robust:
        return "The error of the behaviour model is not known. Only doubly robust estimators make up for it."
    return _both_models_err(assessment)


def markov_refusal(assessment: Assessment, name: str, asked_for: bool) -> str | None:
    if reason := history_refusal(assessment):
        return reason
    if name == "model" and not assessment.counted:
        return "The count model needs discrete actions, and observations that repeat."
    if assessment.ratios is None and not (name == "lstd" and asked_for):
        return _NO_DENSITY
    return None


def history_refusal(assessment: Assessment) -> str | None:
    if assessment.target.uses_history:
        return (
            "The policy holds a belief or acts on more than the observation, and a Markov model cannot follow that. "
            "Use wdr, or add the columns that it acts on to the observation."
        )
    return None


def occupancy_refusal(assessment: Assessment) -> str | None:
    if assessment.counted and (share := assessment.counted.uncharted_share) > MAX_UNSUPPORTED:
        return (
            f"About {share:.0%} of the policy's episodes reach observations that the log shows only after time-outs. "
            "Use a shorter --horizon."
        )
    if assessment.ratios is not None and (ess := assessment.marginal_ess) < min(
        MIN_ESS_FOR_A_VALUE, len(assessment.evidence.returns) / 2
    ):
        return f"Occupancy weights leave an effective sample of {ess:.1f} episodes: the policy is too far from the log."
    return None


def markov_doubt(assessment: Assessment) -> str | None:
    evidence, fit, ratios, weights = assessment.evidence, assessment.fit, assessment.ratios, assessment.weights
    assert isinstance(fit, ValueFit) and ratios is not None and weights
    if (ess := assessment.marginal_ess) < min(MIN_MARGINAL_ESS, evidence.buffer.episodes / 2):
        return (
            f"Occupancy weights leave an effective sample of {ess:.0f} episodes; an interval needs {MIN_MARGINAL_ESS}."
        )
    # Ratios from counts fall short by just the pairs that chance left unseen, which the support has dealt with.
    if assessment.behaviour.source != "counts" and _weights_are_off(
        evidence.by_episode(fit.occupancy * (ratios - 1)), assessment
    ):
        return _mean_weight(fit.occupancy @ ratios / fit.occupancy.sum(), "of a step")
    if not assessment.counted and evidence.hidden[:-1].sum() > MAX_HIDDEN * len(evidence.hidden):
        return "The value rests on what linear features say beyond the time-outs, which the log cannot check."
    if _strays(assessment) or (
        not assessment.counted and _has_heavy_tail(fit.occupancy * ratios, MAX_OCCUPANCY_TAIL_INDEX)
    ):
        return _HEAVY_TAIL
    # If the observation is the whole state, how an episode got there says nothing about its next Bellman error.
    for past in (ratios, weights.by_row):
        surprise = np.where(evidence.time > 0, np.roll(np.minimum(past, MAX_REMEMBERED_WEIGHT), 1) - 1, 0)
        if _differs_from_zero(
            evidence.by_episode(surprise * assessment.marginal.terms), evidence, 1e-4 * np.ptp(evidence.returns)
        ):
            return "Earlier actions predict the model's errors: the observation is not the whole state, or fits badly."
    return _both_models_err(assessment)


def weights_bear_a_bound(assessment: Assessment, guaranteed: bool) -> bool:
    """Return whether the trajectory weights pass the checks that a finite-sample bound needs.

    A guaranteed bound allows for any lack of overlap, so its weights need only be right. An approximate one has no
    theorem behind it, so they must pass all that an interval asks.
    """
    weights, behaviour = assessment.weights, assessment.behaviour
    if weights is None or behaviour.is_fitted or behaviour.contradiction or unsupported(assessment):
        return False
    if not guaranteed:
        return not (
            too_little(assessment.evidence)
            or trajectory_refusal(assessment)
            or trajectory_doubt(assessment, doubly_robust=True)
        )
    # Without overlap the mean weight falls short of 1 even if every propensity is right.
    telling = weights.final.mean() > 1 or min(weights.ess, weights.expected_ess) >= MIN_ESS
    return not (telling and _weights_are_off(weights.final - 1, assessment))


def _both_models_err(assessment: Assessment) -> str | None:
    bias, error = assessment.joint_error
    if bias and abs(bias) > max(
        ALARM * error, assessment.evidence.resampler.standard_error(assessment.marginal.influence)
    ):
        return "The behaviour model and the value model are wrong in the same places. Logged propensities would help."
    return None


def _weights_are_off(excess: np.ndarray, assessment: Assessment) -> bool:
    """A fitted model's noise raises the mean weight a little, which does no harm. A shortfall is missing behaviour."""
    noisy = excess.mean() > 0 and not assessment.behaviour.is_logged
    return _differs_from_zero(excess, assessment.evidence, MAX_WEIGHT_GAP_FOR_A_VALUE if noisy else MIN_TELLING_GAP)


def _strays(assessment: Assessment) -> bool:
    """Among features, ratios with a tail mark actions that are rare in some region, and may lead out of the log."""
    evidence, ratios = assessment.evidence, assessment.ratios
    assert ratios is not None
    sequential = int(evidence.within.sum()) > evidence.buffer.episodes
    return sequential and not assessment.counted and _has_heavy_tail(ratios[evidence.within], MAX_STEP_TAIL_INDEX)


def _has_heavy_tail(weights: np.ndarray, limit: float) -> bool:
    """By Hill's estimate of the tail index. From 0.5, weights have no finite variance."""
    falling = -np.sort(-weights[weights > 0])
    tail = int(min(len(falling) / 5, 3 * len(falling) ** 0.5))
    return bool(tail and np.log(falling[:tail] / falling[tail]).mean() > limit)


def _differs_from_zero(by_episode: np.ndarray, evidence: Evidence, tolerance: float) -> bool:
    return abs(by_episode.mean()) > max(ALARM * evidence.resampler.standard_error(by_episode), tolerance)


def _mean_weight(mean: float, of: str = "of an episode") -> str:
    return (
        f"The mean weight {of} is {mean:.3g} and should be 1: the log lacks part of what the policy does, or the "
        "propensities are wrong."
    )
