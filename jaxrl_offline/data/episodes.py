"""Facts about a log's episodes: returns, the time limit, and whether Bellman methods can use them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.hashing import row_hashes
from jaxrl_offline.data.outcomes import chance_of_repeats, repeats_text
from jaxrl_offline.data.stray_rows import rows_follow
from jaxrl_offline.errors import InputError

PLURALS = {"propensity": "propensities", "regime": "regimes", "first_reward": "first_rewards"}
"""What arrays call the optional columns."""


def optional_columns(buffer: ReplayBuffer) -> dict[str, np.ndarray]:
    """Those that the log has, by role, with a value for each row."""
    columns = {} if buffer.propensities is None else {"propensity": buffer.propensities}
    if buffer.offline is not None:
        columns["regime"] = np.repeat(np.where(buffer.offline, "offline", "online"), buffer.episode_lengths)
    if buffer.first_rewards is not None:
        columns["first_reward"] = np.repeat(buffer.first_rewards, buffer.episode_lengths)
    return columns


def time_steps(buffer: ReplayBuffer) -> np.ndarray:
    """Each row's position in its episode, from 0."""
    return np.arange(buffer.steps) - np.repeat(buffer.first_rows, buffer.episode_lengths)


def episode_returns(buffer: ReplayBuffer, gamma: float = 1.0, horizon: int | None = None) -> np.ndarray:
    steps = time_steps(buffer)
    discounts = np.where(steps < (horizon or np.inf), float(gamma) ** steps, 0)
    return np.add.reduceat(discounts * buffer.rewards, buffer.first_rows)


def unexplained_repeats(buffer: ReplayBuffer) -> Iterator[tuple[float, str]]:
    """Yield a chance and a question if the rewards or costs look like repeated outcomes, and no option says."""
    ends = np.zeros(buffer.steps, bool)
    ends[buffer.last_rows] = True
    for option in ("rewards", "costs"):
        values, stated = getattr(buffer, option), getattr(buffer.options, option)
        if values is not None and not stated and (chance := chance_of_repeats(values, ends)) is not None:
            yield chance, repeats_text(values, ends, option)


def time_limit(buffer: ReplayBuffer) -> int | None:
    """The one length at which the log's time-outs fall, if there is one."""
    lengths = buffer.episode_lengths
    timed_out = ~buffer.terminated[buffer.last_rows]
    timed_out[-1] = False  # The last episode may have been cut by the end of logging.
    limit = int(lengths.max())
    return limit if timed_out.any() and (lengths[timed_out] == limit).all() else None


def logged_value(buffer: ReplayBuffer, gamma: float, horizon: int | None) -> float | None:
    """The logging policy's mean return, or None if time-outs hide more than 1% of the discounted horizon."""
    lengths = buffer.episode_lengths
    hidden = gamma ** lengths.astype(float) > 0.01
    complete = buffer.terminated[buffer.last_rows] | (lengths >= (horizon or np.inf)) | ~hidden
    if not complete[:-1].all() or not complete.any():
        return None
    return float(episode_returns(buffer, gamma, horizon)[complete].mean())


def bellman_weights(buffer: ReplayBuffer) -> np.ndarray:
    """How much each row counts in a model. Those without a target all went on, so endings are thinned to match."""
    times, ongoing = time_steps(buffer), ~buffer.terminated
    lost = np.bincount(times, ~buffer.has_target) / np.maximum(np.bincount(times, ongoing), 1)
    return np.where(ongoing, buffer.has_target, 1 - lost[times])


def check_first_states(buffer: ReplayBuffer) -> None:
    """Refuse a log whose rows are out of order. It can train a learner, but does not show where episodes start."""
    inside = np.delete(np.arange(buffer.steps), buffer.last_rows)
    jumps = ~rows_follow(buffer.observations, buffer.next_observations)[inside]
    mostly_cut_off = time_limit(buffer) is None and 2 * (~buffer.terminated[buffer.last_rows[:-1]]).sum() > buffer.steps
    if jumps.sum() > 0.2 * jumps.size or mostly_cut_off:
        raise InputError(
            f"{buffer.name}: many rows do not lead to the row after them, so the episodes' first states are unknown. "
            "Store each episode's rows together and in order, not shuffled."
        )


def check_bellman_targets(buffer: ReplayBuffer, gamma: float, horizon: int | None = None) -> None:
    """Refuse a log on which bootstrapping would give a wrong answer."""
    if gamma == 1 and horizon is None and not buffer.terminated.any():
        raise InputError(
            f"{buffer.name} has no episode that terminates, so returns at gamma 1 have no end. "
            "Use a gamma below 1, or evaluate at a finite --horizon."
        )
    if horizon != 1 and _rewards_stand_out(buffer, ~buffer.has_target):
        raise InputError(
            f"{buffer.name}: the rewards on time-out rows are unlike the rest, and these rows have no next "
            "observation, so Bellman updates would lose the outcome. If the episodes really end there, pass "
            "--episode-end terminal; otherwise add next_obs to the log."
        )


def deadline(buffer: ReplayBuffer) -> int | None:
    """The episode length at which the clock itself acts, by ending every episode or by paying an outcome."""
    lengths, terminated = buffer.episode_lengths, buffer.terminated[buffer.last_rows]
    longest = int(lengths.max())
    full = lengths == longest
    if longest == 1 or full.sum() < 2:
        return None
    # Lengths left to chance seldom tie at their maximum, let alone outnumber the length just below.
    if terminated[full].all() and (full[:-1].all() or full.sum() >= 5 + 3 * (lengths == longest - 1).sum()):
        return longest
    if time_limit(buffer) and _rewards_stand_out(buffer, (time_steps(buffer) == longest - 1) & ~buffer.terminated):
        return longest
    return None


def _rewards_stand_out(buffer: ReplayBuffer, marked: np.ndarray) -> bool:
    """Whether the rewards on the `marked` rows, which end episodes, differ systematically from the rest."""
    rows = np.flatnonzero(marked)
    if rows.size in (0, buffer.steps):
        return bool(rows.size)
    rewards = buffer.rewards.astype(np.float64)
    chosen, rest = rewards[rows], rewards[~marked]
    margin = np.ptp(rest)
    if chosen.max() > rest.max() + margin or chosen.min() < rest.min() - margin:
        return True

    # Rewards often drift through an episode, so the fair comparison is with the rows just before.
    before = rewards[rows[time_steps(buffer)[rows] > 0] - 1]
    reference = before if before.size else rest
    if min(chosen.size, reference.size) < 5:
        return False
    centre = np.median(reference)
    for ours, theirs in ((chosen, reference), (np.abs(chosen - centre), np.abs(reference - centre))):
        gap = abs(ours.mean() - theirs.mean())
        error = np.sqrt(ours.var(ddof=1) / ours.size + theirs.var(ddof=1) / theirs.size)
        if gap > 5 * error and gap > 0.5 * rest.std():
            return True
    return False


# Visits to the average state, from which counting beats fitting a function. Labels have no order to fit along.
MIN_VISITS_OF_AMOUNTS = 20
MIN_VISITS_OF_LABELS = 3


@dataclass(frozen=True)
class States:
    observations: np.ndarray
    """By state."""
    current: np.ndarray
    following: np.ndarray
    """By row. A terminated row repeats its own state."""

    @classmethod
    def of(cls, buffer: ReplayBuffer) -> Self:
        # Adding 0 turns -0.0 into 0.0, so that equal observations have equal bits.
        now, then = (row_hashes([rows + np.float32(0)]) for rows in (buffer.observations, buffer.next_observations))
        hashes = np.concatenate([now, np.where(buffer.terminated, now, then)])
        _, examples, positions = np.unique(hashes, return_index=True, return_inverse=True)
        rows, is_next = examples % buffer.steps, examples >= buffer.steps
        observations = np.where(is_next[:, None], buffer.next_observations[rows], buffer.observations[rows])
        return cls(observations, positions[: buffer.steps], positions[buffer.steps :])

    @property
    def count(self) -> int:
        return len(self.observations)


def are_labels(buffer: ReplayBuffer) -> bool:
    """Whether every column is categorical, or the observation is one whole number, such as a state's id."""
    if buffer.schema and all(column.categories for column in buffer.schema.observations):
        return True
    return buffer.scaling.width == 1 and not (buffer.observations % 1).any()


def are_countable(buffer: ReplayBuffer, states: float) -> bool:
    return buffer.steps >= states * (MIN_VISITS_OF_LABELS if are_labels(buffer) else MIN_VISITS_OF_AMOUNTS)
