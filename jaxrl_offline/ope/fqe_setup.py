"""What FQE needs before it starts: a budget that follows the horizon, and each trial's inputs."""

import math

import jax
import numpy as np
from scipy.signal import lfilter

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import deadline, time_steps
from jaxrl_offline.data.limits import size_text, usable_memory
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners.fqe import FQE, FQEInputs
from jaxrl_offline.learners.return_range import RewardExtremes, discounted_steps
from jaxrl_offline.ope.target import Choices
from jaxrl_offline.ope.walks import Walks

MIN_STEPS = 10_000
MAX_DEFAULT_STEPS = 2_000_000
BACKUPS_PER_HORIZON = 6


def with_clock(fqe: FQE, buffer: ReplayBuffer) -> FQE:
    """Where what happens depends on the step number, a transition holds only for the step it was logged at."""
    if not (deadline(buffer) if fqe.logged_time is None else fqe.logged_time):
        return fqe.replace(logged_time=False)
    longest = int(buffer.episode_lengths.max())
    if fqe.full_horizon > longest and not buffer.terminated[buffer.last_rows[buffer.episode_lengths == longest]].all():
        raise InputError(
            f"{buffer.name}: rewards depend on the step number, and the log shows nothing after {longest} steps. "
            f"Pass --horizon {longest} or less."
        )
    return fqe.replace(logged_time=True, horizon=int(min(fqe.full_horizon, longest)))


def effective_horizon(gamma: float, horizon: float, buffer: ReplayBuffer) -> float:
    """About how many steps a reward must be carried back."""
    steps = float(discounted_steps(gamma, horizon))
    if buffer.terminated[buffer.last_rows[:-1]].all() and buffer.terminated.any():
        # A better policy may outlast every logged episode. The budget's margin and the settling check cover that.
        return min(steps, float(buffer.episode_lengths.max()))
    if math.isfinite(steps) or not buffer.terminated.any():
        return steps
    return max(buffer.episode_lengths.max(), 2 / buffer.terminated.mean())


def error_repeats(fqe: FQE, buffer: ReplayBuffer, walks: Walks) -> float:
    """Return how many times a Bellman error that is the same everywhere enters the value.

    That is the policy's discounted number of steps. But the error is measured on the log, where one made only at the
    end of each episode looks the same, so the count is no more than the log's.
    """
    ends_early = buffer.terminated & (time_steps(buffer) + 1 < fqe.full_horizon)
    logged = float(discounted_steps(fqe.gamma * (1 - ends_early.mean()), fqe.full_horizon))
    return min(logged, walks.discounted_length(fqe.gamma))


def default_budget(fqe: FQE, buffer: ReplayBuffer) -> int:
    """The target network carries values back one step in about 1 / `target_rate` updates."""
    horizon = effective_horizon(fqe.gamma, fqe.full_horizon, buffer)
    steps = max(MIN_STEPS, 1000 * math.ceil(BACKUPS_PER_HORIZON * horizon / fqe.target_rate / 1000))
    if steps > MAX_DEFAULT_STEPS:
        raise InputError(
            f"An effective horizon of {horizon:,.0f} steps needs {steps:,} FQE updates; the default budget stops at "
            f"{MAX_DEFAULT_STEPS:,}. Lower --gamma or --horizon, or pass --set steps={steps}."
        )
    return steps


def check_inputs_fit_memory(buffer: ReplayBuffer, trials: int) -> None:
    size, limit = 4 * trials * buffer.steps * buffer.action_space.size, usable_memory() // 8
    if size > limit:
        raise InputError(
            f"The actions of {trials} policies and refits over {buffer.steps:,} rows take {size_text(size)}; the "
            f"limit is an eighth of this machine's memory, or of its job's or container's: {size_text(limit)}. "
            "Evaluate fewer of them at a time."
        )


def fqe_inputs(fqe: FQE, buffer: ReplayBuffer, choices: Choices) -> FQEInputs:
    returns = _logged_returns_to_go(fqe, buffer) / buffer.scaling.reward_unit
    return FQEInputs(
        next_actions=choices.next_actions,
        first_actions=choices.first_actions,
        extremes=RewardExtremes.of(buffer),
        value_offset=jax.numpy.float32(returns.mean()),
        value_scale=jax.numpy.float32(max(returns.std(), 1)),
    )


def _logged_returns_to_go(fqe: FQE, buffer: ReplayBuffer) -> np.ndarray:
    """Rough values of the logging policy, which only set the network's units."""
    # One geometric discount stands in for gamma and the horizon together.
    gamma = 1 - 1 / float(discounted_steps(fqe.gamma, fqe.full_horizon))
    through_the_log = np.append(lfilter([1], [1, -gamma], buffer.rewards[::-1].astype(np.float64))[::-1], 0)
    after_a_time_out = buffer.rewards.mean(dtype=np.float64) / (1 - gamma * (1 - buffer.terminated.mean()))
    tails = np.where(buffer.terminated[buffer.last_rows], 0, after_a_time_out)
    corrections = np.repeat(tails - through_the_log[buffer.last_rows + 1], buffer.episode_lengths)
    rows_left = np.repeat(buffer.episode_lengths, buffer.episode_lengths) - time_steps(buffer)
    return through_the_log[:-1] + gamma**rows_left * corrections
