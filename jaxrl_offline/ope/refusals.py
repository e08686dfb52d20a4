"""Reasons not to believe an FQE estimate. Each check returns its reason, or None."""

import jax.numpy as jnp
import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.learners.fqe import FQE, FQEInputs, FQEState
from jaxrl_offline.learners.return_range import discounted_steps
from jaxrl_offline.ope.walks import Walks

MAX_NEVER_LOGGED = 0.02
MAX_NOT_NEARBY_OVERALL = 0.2
MAX_NOT_NEARBY_AT_ONCE = 0.5
MIN_BACKUPS_PER_HORIZON = 2
MAX_DRIFT = 0.05
END_ZONE = 0.02
MAX_PINNED = 0.05
MAX_PULL = 0.25


def unlogged_actions(walks: Walks, buffer: ReplayBuffer, gamma: float) -> str | None:
    """Weighs each step by its discount, so an action counts only as far as the policy reaches it."""
    weights = gamma ** walks.time.astype(float) / walks.count
    never = weights[walks.never_logged].sum()
    if never > MAX_NEVER_LOGGED:
        return (
            f"The policy relies on actions that were never logged: about {never:.0%} of its episodes take one, "
            f"{_example(walks, walks.never_logged, buffer)}. The log cannot say what follows them."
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
        f"{_example(walks, walks.not_logged_nearby, buffer)}. The log cannot say what follows them."
    )


def _example(walks: Walks, flagged: np.ndarray, buffer: ReplayBuffer) -> str:
    step, space = flagged.argmax(), buffer.action_space
    place = f"at the observation {_brief(walks.observations[step])}"
    if not isinstance(space, Discrete):
        radius = (space.high - space.low) / 2
        action = space.low + radius + walks.choices[step] * np.where(radius > 0, radius, 1)
        return f"such as {_brief(action)} {place}"
    if walks.choices[step].sum() < 1 - 1e-4:
        return f"for example {place} (the log holds only the actions {_brief(space.labels)})"
    if walks.choices[step].max() == 1:
        return f"such as action {space.labels[walks.choices[step].argmax()]} {place}"
    return f"for example {place}"


def _brief(values: np.ndarray) -> str:
    return "[" + ", ".join(f"{value:.4g}" for value in values[:8]) + (", ...]" if len(values) > 8 else "]")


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
    return None


def pinned(
    fqe: FQE, state: FQEState, buffer: ReplayBuffer, inputs: FQEInputs, walks: Walks, horizon: float
) -> str | None:
    """Values at an end of the possible range have cause only if the rewards logged there would keep them there."""
    batch, steps_left = buffer.batch(jnp.asarray(walks.rows)), fqe.full_horizon - walks.time.astype(np.float32)
    values = np.asarray(
        fqe.q_values(
            state.target_q, buffer, inputs, buffer.scaling.standardize(walks.observations), walks.choices, steps_left
        )
    )
    next_values = fqe.q_values(
        state.target_q, buffer, inputs, batch.next_observations, inputs.next_actions[walks.rows], steps_left - 1
    )
    next_values = jnp.clip(next_values, *inputs.extremes.return_range(fqe.gamma, steps_left - 1))
    backups = np.asarray(batch.backup(fqe.gamma, next_values))

    ends = np.asarray(inputs.extremes.return_range(fqe.gamma, steps_left))
    finite_ends = np.asarray(inputs.extremes.return_range(fqe.gamma, np.minimum(steps_left, 3 * horizon)))
    widths = finite_ends[1] - finite_ends[0]
    if not widths.any():
        return None
    weights = fqe.gamma ** walks.time.astype(float) * np.asarray(batch.has_target | (steps_left == 1))
    for name, end, outward in (("lowest", ends[0], -1), ("highest", ends[1], 1)):
        at_end = outward * (values - end) > -END_ZONE * widths
        if weights[at_end].sum() <= MAX_PINNED * weights.sum():
            continue
        # Summed along a walk, Bellman errors give the gap between the values and the logged rewards.
        errors = outward * (np.clip(values, *ends) - backups)[at_end]
        length = min(weights.sum() / walks.count, float(discounted_steps(fqe.gamma, fqe.full_horizon)))
        pull = np.average(errors, weights=weights[at_end]) * length
        noise = errors.std() / np.sqrt(errors.size) * length
        if pull - 2 * noise > MAX_PULL * widths.max():
            return (
                f"FQE's values run into the {name} possible return on {weights[at_end].sum() / weights.sum():.0%} of "
                "the policy's steps, and the rewards logged there do not bear that out. The fit has diverged, "
                "which usually means that the policy strays too far from the log."
            )
    return None
