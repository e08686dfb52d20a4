"""Reasons not to believe an FQE estimate. Each check returns its reason, or None."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import time_steps
from jaxrl_offline.learners.fqe import FQE, FQEInputs, FQEState
from jaxrl_offline.ope import rules
from jaxrl_offline.ope.assessment import Assessment
from jaxrl_offline.ope.support import action_text, observation_text
from jaxrl_offline.ope.walks import Walks

MAX_NOT_NEARBY_OVERALL = 0.2
MAX_NOT_NEARBY_AT_ONCE = 0.5
MIN_BACKUPS_PER_HORIZON = 2
MAX_DRIFT = 0.05
MAX_WANDER = 0.04
MAX_WANDER_IN_SPREADS = 0.12
"""Noisy rewards alone move the estimate by a few percent of the returns' spread at this learning rate."""
MAX_SUMMED_ERROR = 0.05
END_ZONE = 0.02
MAX_PINNED = 0.05
MAX_GAP = 0.25
PROBES = 8192


def unlogged_actions(assessment: Assessment) -> str | None:
    """Weighs each step by its discount, so an action counts only as far as the policy reaches it."""
    if assessment.target.relied_on_labels() and (reason := rules.unsupported(assessment)):
        return reason
    walks = assessment.walks
    weights = assessment.evidence.gamma ** walks.time.astype(float) / walks.count
    never = weights[walks.never_logged].sum()
    if never > rules.MAX_UNSUPPORTED:
        return (
            f"The policy relies on actions that were never logged: about {never:.0%} of its episodes take one, "
            f"{_example(assessment, walks.never_logged)}. The log cannot say what follows them."
        )
    by_time = np.bincount(walks.time, weights * walks.not_logged_nearby)
    overall = by_time.sum() / weights.sum()
    if overall > MAX_NOT_NEARBY_OVERALL:
        extent = f"{overall:.0%} of its steps"
    elif by_time.max() > MAX_NOT_NEARBY_AT_ONCE:
        extent = f"step {by_time.argmax()} of most episodes"
    else:
        return None
    return (
        f"The policy relies on actions that were never logged in similar states: at {extent}, "
        f"{_example(assessment, walks.not_logged_nearby)}. The log cannot say what follows them."
    )


def _example(assessment: Assessment, flagged: np.ndarray) -> str:
    step, walks, buffer = int(flagged.argmax()), assessment.walks, assessment.evidence.buffer
    action, seen = action_text(walks, step, buffer, assessment.target), walks.observations[step]
    return f"such as action {action} at the observation {observation_text(seen, buffer.schema)}"


def unsettled(fqe: FQE, readings: dict[int, float], steps: int, horizon: float, spread: float) -> str | None:
    """`readings` are estimates by step, `horizon` is the effective one, and `spread` is that of logged returns."""
    # The first hundred updates go to the regression itself, however short the horizon.
    needed = round(MIN_BACKUPS_PER_HORIZON * horizon / fqe.target_rate) + 100
    if steps < needed:
        return (
            f"FQE has not settled: {steps:,} updates cannot carry rewards back over {horizon:,.0f} steps. "
            "Leave the budget at its default, or raise it with --set steps=N."
        )
    late = [estimate for step, estimate in readings.items() if step >= 0.75 * steps]
    if steps not in readings or len(late) < 2:
        return "FQE's readings are missing from metrics.jsonl, so it cannot be checked. Evaluate into a new folder."
    if max(late) - min(late) > MAX_DRIFT * max(abs(late[-1]), spread):
        return (
            f"FQE has not settled: over its last quarter the estimate moved by {max(late) - min(late):.3g}. "
            f"Try --set steps={4 * steps}, or a lower --gamma or --horizon."
        )
    # The falling learning rate freezes a fit wherever it has wandered to, so the last quarter can look calm.
    second_half = [estimate for step, estimate in readings.items() if step >= steps / 2]
    backups, travelled = fqe.target_rate * steps / 2, abs(late[-1] - readings[min(readings)])
    still_due = travelled * np.exp(-backups / horizon) if backups < fqe.full_horizon else 0
    if np.ptp(second_half) > max(MAX_WANDER * abs(late[-1]), MAX_WANDER_IN_SPREADS * spread) + still_due:
        return (
            f"FQE has not settled: over its second half the estimate wandered by {np.ptp(second_half):.3g}. "
            f"The log does not fix this policy's value over so many steps. Try --horizon {max(horizon / 2, 1):.0f}, "
            "or a policy nearer the logged one."
        )
    return None


def pinned(
    fqe: FQE, state: FQEState, buffer: ReplayBuffer, inputs: FQEInputs, walks: Walks, horizon: float
) -> str | None:
    """Values at an end of the possible range have cause only if the rewards logged there would keep them there."""
    steps, steps_left, usable, length = _probes(fqe, buffer, walks)
    values, backups, ends, width = jax.device_get(
        _probe(
            fqe,
            state,
            buffer,
            inputs,
            walks.observations[steps],
            walks.choices[steps],
            walks.rows[steps],
            steps_left,
            horizon,
        )
    )
    for name, end, outward in (("lowest", ends[0], -1), ("highest", ends[1], 1)):
        at_end = usable & (outward * (values - end) > -END_ZONE * width)
        if width == 0 or at_end.mean() <= MAX_PINNED:
            continue
        # Summed along a walk, Bellman errors give the gap between the values and the logged rewards.
        gaps = outward * (values - backups)[at_end] * length
        noise = gaps.std() / np.sqrt(np.unique(steps[at_end]).size)
        if gaps.mean() - 2 * noise > MAX_GAP * width:
            return (
                f"FQE's values run into the {name} possible return on {at_end.mean():.0%} of the policy's steps, and "
                "the rewards logged there do not bear that out. The fit may have diverged, as happens when a policy "
                "strays far from the log."
            )
    return None


def errors_add_up(
    fqe: FQE, state: FQEState, buffer: ReplayBuffer, inputs: FQEInputs, walks: Walks, added: float, scale: float
) -> str | None:
    """Refuse a fit whose Bellman errors do not cancel along the policy's own path.

    An estimate's error is the discounted sum of the Bellman errors that the policy meets. The loss weighs the log's
    states alike, so errors that are small for it can all have one sign in the few states where the policy stays.

    Args:
        fqe: The settings.
        state: The fit.
        buffer: The log.
        inputs: The policy's actions over it.
        walks: The logged transitions that stand in for the policy's own.
        added: What the estimate has been corrected by already.
        scale: The size of the estimate, or of the spread of logged returns if that is larger.
    """
    steps, steps_left, usable, length = _probes(fqe, buffer, walks)
    rows = walks.rows[steps]
    errors = np.asarray(fqe.bellman_errors(state, buffer.for_learners(), inputs, rows, steps_left))
    terms = usable * errors * length / PROBES * buffer.scaling.reward_unit
    # A row's noise is the same however often the walks pass it.
    total, noise = terms.sum() - added, np.linalg.norm(np.bincount(rows, terms))
    if abs(total) <= max(rules.ALARM * noise, MAX_SUMMED_ERROR * scale):
        return None
    return (
        f"FQE fits badly where the policy goes: its Bellman errors there add up to {total:+.3g}. Try more updates or a "
        "larger network, with --set steps=N or --set learner.hidden=[256,256]."
    )


def _probes(fqe: FQE, buffer: ReplayBuffer, walks: Walks) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Draw steps of the walks by their discount.

    Returns:
        Their positions, the steps left at each, whether each has a Bellman target, and a walk's discounted length.
    """
    weights = fqe.gamma ** walks.time.astype(float)
    steps = np.random.default_rng(0).choice(len(weights), PROBES, p=weights / weights.sum())
    times = time_steps(buffer)[walks.rows[steps]] if fqe.logged_time else walks.time[steps]
    steps_left = np.maximum(fqe.full_horizon - times.astype(np.float32), 1)
    usable = (buffer.has_target[walks.rows[steps]] | (steps_left == 1)) & (times < fqe.full_horizon)
    return steps, steps_left, usable, walks.discounted_length(fqe.gamma)


@jax.jit
def _probe(
    fqe: FQE,
    state: FQEState,
    buffer: ReplayBuffer,
    inputs: FQEInputs,
    observations: Array,
    choices: Array,
    rows: Array,
    steps_left: Array,
    horizon: float,
) -> tuple[Array, Array, tuple[Array, Array], Array]:
    """Values, the Bellman targets of the rows that stand in for them, the range's ends, and a finite width for it."""
    ends = inputs.extremes.return_range(fqe.gamma, steps_left)
    values = fqe.q_values(
        state.target_q, buffer.scaling, inputs, buffer.scaling.standardize(observations), choices, steps_left
    )
    low, high = inputs.extremes.return_range(fqe.gamma, jnp.minimum(fqe.full_horizon, 3 * horizon))
    return jnp.clip(values, *ends), fqe.targets(state, buffer, inputs, rows, steps_left), ends, high - low
