"""What a log's episodes show: their returns and time limit, whether Bellman methods can use them, and their states."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer, observations_seen
from jaxrl_offline.data.hashing import row_hashes
from jaxrl_offline.data.observations.parts import Observations
from jaxrl_offline.data.outcomes import chance_of_repeats, repeats_text
from jaxrl_offline.errors import InputError

PLURALS = {"propensity": "propensities", "regime": "regimes", "first_reward": "first_rewards"}
"""Files of arrays use these names for the optional columns."""


MIN_VISITS_NUMERIC = 20
"""With this many visits to the average state, counting beats fitting a function of numeric features."""
MIN_VISITS_CATEGORICAL = 3
"""Categorical states need fewer visits, because they have no order along which a function could generalise."""


def time_steps(buffer: ReplayBuffer) -> np.ndarray:
    """Return each row's position in its episode, from 0."""
    return np.arange(buffer.steps) - np.repeat(buffer.first_rows, buffer.episode_lengths)


def episode_returns(buffer: ReplayBuffer, gamma: float = 1.0, horizon: int | None = None) -> np.ndarray:
    """Return each episode's discounted return over its first `horizon` steps."""
    steps = time_steps(buffer)
    discounts = np.where(steps < (horizon or np.inf), float(gamma) ** steps, 0)
    return np.add.reduceat(discounts * buffer.rewards, buffer.first_rows)


def logged_value(buffer: ReplayBuffer, gamma: float, horizon: int | None) -> float | None:
    """Return the behaviour policy's mean return, or None if time-outs cut off over 1% of the discounted horizon."""
    lengths = buffer.episode_lengths
    tail_matters = gamma ** lengths.astype(float) > 0.01
    complete = buffer.terminated[buffer.last_rows] | (lengths >= (horizon or np.inf)) | ~tail_matters
    if not complete[:-1].all() or not complete.any():
        return None
    return float(episode_returns(buffer, gamma, horizon)[complete].mean())


def time_limit(buffer: ReplayBuffer) -> int | None:
    """Return the one episode length at which the log's time-outs fall, or None if there is none."""
    lengths = buffer.episode_lengths
    timed_out = ~buffer.terminated[buffer.last_rows]
    timed_out[-1] = False  # The last episode may have been cut by the end of logging.
    limit = int(lengths.max())
    return limit if timed_out.any() and (lengths[timed_out] == limit).all() else None


def deadline(buffer: ReplayBuffer) -> int | None:
    """Return the episode length at which the clock itself ends every episode or pays an outcome, or None."""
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


def rows_follow(observations: np.ndarray, next_observations: np.ndarray) -> np.ndarray:
    """Return, for each row but the last, whether its next observation is the following row's."""
    follow = (next_observations[:-1] == observations[1:]).all(axis=1)
    rows = np.flatnonzero(~follow)  # Usually few, and the tolerant comparison is slow.
    with np.errstate(over="ignore"):  # A difference beyond float32 is rightly not close.
        close = np.isclose(next_observations[rows], observations[rows + 1], 1e-4, 1e-6, equal_nan=True)
    follow[rows] = close.all(axis=1)
    return follow


def optional_columns(buffer: ReplayBuffer) -> dict[str, np.ndarray]:
    """Return the propensities, regimes and first rewards that the log has, by role, with a value for each row."""
    columns = {} if buffer.propensities is None else {"propensity": buffer.propensities}
    if buffer.offline is not None:
        columns["regime"] = np.repeat(np.where(buffer.offline, "offline", "online"), buffer.episode_lengths)
    if buffer.first_rewards is not None:
        columns["first_reward"] = np.repeat(buffer.first_rewards, buffer.episode_lengths)
    return columns


def unexplained_repeats(buffer: ReplayBuffer) -> Iterator[tuple[float, str]]:
    """Yield a chance and a question if the rewards or costs look like repeated outcomes, and no option says."""
    ends = np.zeros(buffer.steps, bool)
    ends[buffer.last_rows] = True
    for option in ("rewards", "costs"):
        values, stated = getattr(buffer, option), getattr(buffer.options, option)
        if values is not None and not stated and (chance := chance_of_repeats(values, ends)) is not None:
            yield chance, repeats_text(values, ends, option)


def check_first_states(buffer: ReplayBuffer) -> None:
    """Refuse a log whose rows are out of order. It can train a learner, but does not show where episodes start."""
    inside = np.delete(np.arange(buffer.steps), buffer.last_rows)
    jumps = ~rows_follow(buffer.narrow.observations, buffer.narrow.next_observations)[inside]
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


def bellman_weights(buffer: ReplayBuffer) -> np.ndarray:
    """Return each row's weight in a model of the transitions.

    A time-out with no next observation has no Bellman target. Dropping such rows would make termination look too
    likely, since none of them terminated, so the terminations at the same time step are weighted down to match.
    """
    times, ongoing = time_steps(buffer), ~buffer.terminated
    lost = np.bincount(times, ~buffer.has_target) / np.maximum(np.bincount(times, ongoing), 1)
    return np.where(ongoing, buffer.has_target, 1 - lost[times])


@dataclass(frozen=True)
class States:
    """The states of a log are its distinct observations, numbered from 0."""

    observations: Observations
    """This holds the observation of each state."""
    current: np.ndarray
    """This holds each row's state."""
    following: np.ndarray
    """This holds each row's next state. A terminated row repeats its own."""

    @classmethod
    def of(cls, buffer: ReplayBuffer) -> Self:
        """Number the distinct observations and next observations of a log."""
        # Adding 0 turns -0.0 into 0.0, so that equal observations have equal bits.
        narrow = buffer.narrow
        now, then = (row_hashes([rows + np.float32(0)]) for rows in (narrow.observations, narrow.next_observations))
        hashes = np.concatenate([now, np.where(buffer.terminated, now, then)])
        _, examples, positions = np.unique(hashes, return_index=True, return_inverse=True)
        return cls(observations_seen(buffer, examples), positions[: buffer.steps], positions[buffer.steps :])

    @property
    def count(self) -> int:
        """Return the number of states."""
        return len(jax.tree.leaves(self.observations)[0])


def are_labels(buffer: ReplayBuffer) -> bool:
    """Return whether every column is categorical, or the observation is one whole number, such as a state's id."""
    buffer = buffer.narrow
    if buffer.schema and all(column.categories for column in buffer.schema.observations):
        return True
    return buffer.scaling.width == 1 and not (buffer.observations % 1).any()


def are_countable(buffer: ReplayBuffer, states: float) -> bool:
    """Return whether a log with this many states visits them often enough for a tabular model."""
    return buffer.steps >= states * (MIN_VISITS_CATEGORICAL if are_labels(buffer) else MIN_VISITS_NUMERIC)


def _rewards_stand_out(buffer: ReplayBuffer, marked: np.ndarray) -> bool:
    """Return whether the rewards on the `marked` rows, which end episodes, differ systematically from the rest."""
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
