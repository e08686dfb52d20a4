"""Build a buffer from flat arrays: check them together, and find where episodes end."""

import logging
from typing import Any, Literal

import numpy as np

from jaxrl_offline.data import columns
from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Box
from jaxrl_offline.errors import InputError
from jaxrl_offline.settings import validated

logger = logging.getLogger(__name__)


def from_arrays(
    *,
    observations: Any,
    actions: Any,
    rewards: Any,
    terminated: Any,
    truncated: Any = None,
    next_observations: Any = None,
    costs: Any = None,
    propensities: Any = None,
    regimes: Any = None,
    first_rewards: Any = None,
    action_bounds: tuple[Any, Any] | None = None,
    action_kind: Literal["discrete", "continuous"] | None = None,
    episode_end: Literal["terminal", "timeout"] | None = None,
    time_limit: int | None = None,
    minimize: bool = False,
) -> ReplayBuffer:
    """Make a buffer from arrays with one row per step, episode after episode.

    A row holds what was seen, what was then done, and the reward that followed. `terminated` marks true ends and
    `truncated` time-outs; a row with both is a termination. Rows after the last flag are kept as a cut-off episode.
    `regimes` ("offline" or "online") and `first_rewards` have one value in all, for each episode or for each row.
    """
    options = validated(DataOptions(action_kind, episode_end, time_limit, minimize=minimize))
    observations = columns.vectors("observations", observations)
    actions, space = columns.actions_and_space(actions, options.actions or (action_bounds and "continuous"))
    rewards = columns.scalars("rewards", rewards)
    terminated = columns.flags("terminated", terminated)
    if truncated is not None:
        truncated = columns.flags("truncated", truncated)
    if next_observations is not None:
        next_observations = columns.vectors("next_observations", next_observations)
    if costs is not None:
        costs = columns.scalars("costs", costs)
    if propensities is not None:
        propensities = columns.propensities(propensities, space)
    columns_by_name = {
        "actions": actions,
        "rewards": rewards,
        "terminated": terminated,
        "truncated": truncated,
        "next_observations": next_observations,
        "costs": costs,
        "propensities": propensities,
    }
    check_lengths({"observations": observations} | columns_by_name)
    if next_observations is not None and next_observations.shape != observations.shape:
        raise InputError(
            f'"next_observations" has {next_observations.shape[1]} columns, '
            f'but "observations" has {observations.shape[1]}.'
        )

    ends = _episode_ends(observations, next_observations, terminated, truncated, options.time_limit)
    if options.episode_end == "terminal":
        terminated = ends
    scaling = Scaling.fit(observations, rewards, space, minimize=options.minimize)
    buffer = assemble(observations, actions, rewards, next_observations, terminated, ends, scaling)
    buffer = buffer.replace(costs=costs, propensities=propensities, options=options)
    if regimes is not None:
        buffer = buffer.replace(offline=_by_episode("regimes", columns.offline(regimes), buffer))
    if first_rewards is not None:
        buffer = buffer.replace(
            first_rewards=_by_episode("first_rewards", columns.first_rewards(first_rewards), buffer)
        )
    return buffer if action_bounds is None else with_action_bounds(buffer, *action_bounds, owner="the given")


def assemble(
    observations: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    next_observations: np.ndarray | None,
    terminated: np.ndarray,
    ends: np.ndarray,
    scaling: Scaling,
) -> ReplayBuffer:
    """A buffer of checked arrays. Without next observations, each row's is the following row of its episode."""
    return ReplayBuffer(
        observations=observations,
        actions=actions,
        rewards=rewards,
        next_observations=following(observations, ends) if next_observations is None else next_observations,
        terminated=terminated,
        has_target=terminated | ~ends if next_observations is None else np.ones_like(ends),
        episode_bounds=np.append(0, np.flatnonzero(ends) + 1).astype(np.int32),
        scaling=scaling,
        final_observed=np.full(ends.sum(), next_observations is not None),
    )


def following(observations: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Each row's successor in its episode, or the row itself where it is the last."""
    return observations[np.arange(len(ends)) + ~ends]


def cut_at(ends: np.ndarray, time_limit: int | None) -> np.ndarray:
    """Episode ends, with one more wherever an episode reaches the time limit."""
    if time_limit is None:
        return ends
    rows = np.arange(len(ends))
    episode_start = np.maximum.accumulate(np.where(np.roll(ends, 1), rows, 0))
    return ends | ((rows - episode_start + 1) % time_limit == 0)


def check_lengths(arrays: dict[str, np.ndarray | None]) -> None:
    (first_name, steps), *others = [(name, len(array)) for name, array in arrays.items() if array is not None]
    for name, length in others:
        if length != steps:
            raise InputError(
                f'"{name}" has {length:,} rows, but "{first_name}" has {steps:,}. Every array needs one row per step.'
            )


def with_action_bounds(buffer: ReplayBuffer, low: Any, high: Any, owner: str) -> ReplayBuffer:
    """Replace the bounds taken from the data by known ones. An infinite bound leaves the data's in place."""
    logged = buffer.action_space
    if not isinstance(logged, Box):
        raise InputError(f"{buffer.name} has discrete actions, so {owner} action bounds do not apply.")
    try:
        low, high = (np.broadcast_to(np.asarray(bound, np.float32), logged.size) for bound in (low, high))
    except ValueError:
        raise InputError(f"{buffer.name} has {logged.size} action columns, which {owner} bounds do not fit.") from None
    # The slack forgives a bound that was rounded differently when the log was saved.
    inside = (buffer.actions >= low - 1e-6 * np.abs(low)) & (buffer.actions <= high + 1e-6 * np.abs(high))
    if not inside.all():
        row, column = np.argwhere(~inside)[0]
        raise InputError(
            f'{buffer.name}: "actions", row {row}, column {column} (counting from 0) is '
            f"{buffer.actions[row, column]:g}, outside {owner} bounds [{low[column]:g}, {high[column]:g}]. "
            "Check that they belong together, or clip the actions as the environment did."
        )
    return buffer.with_action_space(
        Box(np.where(np.isfinite(low), low, logged.low), np.where(np.isfinite(high), high, logged.high))
    )


def rows_follow(observations: np.ndarray, next_observations: np.ndarray) -> np.ndarray:
    """For each row but the last, whether its next observation is the following row's."""
    follow = (next_observations[:-1] == observations[1:]).all(axis=1)
    rows = np.flatnonzero(~follow)  # Usually few, and the tolerant comparison is slow.
    follow[rows] = np.isclose(next_observations[rows], observations[rows + 1], 1e-4, 1e-6, equal_nan=True).all(axis=1)
    return follow


def _by_episode(name: str, values: np.ndarray, buffer: ReplayBuffer) -> np.ndarray:
    if len(values) in (1, buffer.episodes):
        return np.broadcast_to(values, buffer.episodes).copy()
    if len(values) != buffer.steps:
        raise InputError(
            f'"{name}" has {len(values):,} values. Give one, or one for each of the {buffer.episodes:,} episodes or '
            f"{buffer.steps:,} rows."
        )
    firsts = values[buffer.first_rows]
    if (rows := np.flatnonzero((values != np.repeat(firsts, buffer.episode_lengths)) & ~np.isnan(values))).size:
        raise InputError(f'"{name}", row {rows[0]} (counting from 0) differs from the first row of its episode.')
    return firsts


def _episode_ends(
    observations: np.ndarray,
    next_observations: np.ndarray | None,
    terminated: np.ndarray,
    truncated: np.ndarray | None,
    time_limit: int | None,
) -> np.ndarray:
    ends = terminated.copy() if truncated is None else terminated | truncated
    ends[-1] = True

    if next_observations is not None:
        breaks = np.flatnonzero(~rows_follow(observations, next_observations) & ~ends[:-1])
        if truncated is None:
            ends[breaks] = True
        if breaks.size:
            logger.warning(
                "On %d unflagged rows (first: row %d) the next observation is not the following row's. %s",
                breaks.size,
                breaks[0],
                "They are read as time-outs." if truncated is None else "Episodes still follow the flags.",
            )
    elif truncated is None and time_limit is None and not ends.all():
        logger.warning("The log marks no time-outs. If a time limit cut its episodes, pass --time-limit.")
    return cut_at(ends, time_limit)
