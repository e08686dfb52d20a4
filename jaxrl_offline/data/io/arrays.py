"""Build a buffer from flat arrays: check them together, and find where episodes end."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from pydantic import SkipValidation

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import rows_follow
from jaxrl_offline.data.io import columns
from jaxrl_offline.data.io.nested import Nested
from jaxrl_offline.data.io.stray_rows import RawRows
from jaxrl_offline.data.options import ActionKind, DataOptions, EpisodeEnd, RewardKind
from jaxrl_offline.data.outcomes import values_by_step
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import Reading
from jaxrl_offline.data.spaces import Box
from jaxrl_offline.errors import InputError
from jaxrl_offline.settings import Count, validating

logger = logging.getLogger(__name__)

# `columns` checks these, with messages that name the row.
Values: TypeAlias = SkipValidation[ArrayLike]
ObservationValues: TypeAlias = SkipValidation[ArrayLike | Mapping[str, Any]]


@validating
def from_arrays(
    *,
    observations: ObservationValues,
    actions: Values,
    rewards: Values,
    terminated: Values,
    truncated: Values | None = None,
    next_observations: ObservationValues | None = None,
    costs: Values | None = None,
    propensities: Values | None = None,
    regimes: Values | None = None,
    first_rewards: Values | None = None,
    action_bounds: tuple[Values, Values] | None = None,
    action_kind: ActionKind | None = None,
    episode_end: EpisodeEnd | None = None,
    time_limit: Count | None = None,
    minimize: bool = False,
    reward_kind: RewardKind | None = None,
    cost_kind: RewardKind | None = None,
    all_rows: bool = False,
) -> ReplayBuffer:
    """Make a log from arrays with one row for each step, episode after episode.

    A row holds what was seen, what was then done, and the reward that followed. A row with both flags is a
    termination, and the rows after the last flag are kept as an episode that was cut off.

    Args:
        observations: Finite numbers, of shape (steps, features) or (steps,); uint8 images, of shape (steps, H, W),
            (steps, H, W, C) or (steps, C, H, W); or a dictionary of such arrays.
        actions: Whole-number labels or one-hot rows for discrete actions, or floats for continuous ones.
        rewards: One number for each step.
        terminated: Flags on the rows where an episode truly ends, after which nothing more is earned.
        truncated: Flags on the rows where a time-out cuts an episode. Learners bootstrap through these.
        next_observations: What was seen after each step. By default it is the episode's following row.
        costs: A second signal, with one number for each step.
        propensities: The behaviour policy's probability of each logged action, or its density if that is continuous.
        regimes: `"offline"` or `"online"`, for confounded logs. Give one in all, or one for each episode or row.
        first_rewards: The reward that came with an episode's first observation, given like `regimes`.
        action_bounds: The lower and upper bounds of continuous actions. By default they are the logged extremes.
        action_kind: The kind of action. By default integers are discrete, and floats are continuous.
        episode_end: How to read an episode's end that has no termination flag. By default it is a time-out.
        time_limit: The number of steps after which episodes are cut, if the arrays do not mark their time-outs.
        minimize: Treat a lower return as better.
        reward_kind: `"steps"` if each row holds its own reward, or `"final"` if it holds the episode's outcome.
        cost_kind: The same choice for the costs.
        all_rows: Keep even the rows that seem to hold no decision, such as the unfilled rows of a buffer.

    Returns:
        The log, in its own units, with a scaling fitted to it. The arrays are copied.

    Raises:
        InputError: If a value is not finite, the shapes do not fit together, or the arrays leave their meaning open.
    """
    options = DataOptions(
        actions=action_kind,
        episode_end=episode_end,
        time_limit=time_limit,
        minimize=minimize,
        rewards=reward_kind,
        costs=cost_kind,
        all_rows=all_rows,
    )
    if nested := Nested.of(observations, next_observations):
        observations, next_observations = nested.rows()
    arrays = _checked(observations, actions, rewards, terminated, truncated, next_observations, costs, propensities)
    kept, left_out = _decisions(arrays, options)
    logged_propensities = arrays.get("propensities")
    if left_out:
        arrays = {name: array[kept] for name, array in arrays.items()}
    rows, notes = np.flatnonzero(kept), []

    kind = options.actions or (action_bounds and "continuous")
    if columns.are_one_hot(arrays["actions"], kind):
        arrays["actions"] = arrays["actions"].argmax(axis=1)[:, None]
        notes.append("The actions are one-hot: each label is the position of the 1, counting from 0.")
    actions, space = columns.actions_and_space(arrays["actions"], kind)
    if logged_propensities is not None:
        columns.check_propensities(logged_propensities, space, kept)

    observations, next_observations = arrays["observations"], arrays.get("next_observations")
    ends = _episode_ends(arrays, rows, options.time_limit)
    for name in filter(arrays.__contains__, ("rewards", "costs")):
        error = partial(_cell_error, name, arrays[name], rows)
        arrays[name], note = values_by_step(arrays[name], ends, getattr(options, name), name, error)
        notes += note
    terminated = ends if options.episode_end == "terminal" else arrays["terminated"]
    scaling = Scaling.fit(observations, arrays["rewards"], space, minimize=options.minimize)
    buffer = assemble(observations, actions, arrays["rewards"], next_observations, terminated, ends, scaling).replace(
        costs=arrays.get("costs"),
        propensities=arrays.get("propensities"),
        options=options,
        reading=Reading(left_out=left_out, notes=tuple(notes)),
    )
    buffer.reading.report(buffer.name)
    if nested:
        buffer = nested.restored(buffer, rows)
    if regimes is not None:
        buffer = buffer.replace(offline=_by_episode("regimes", columns.offline(regimes), buffer, kept))
    if first_rewards is not None:
        buffer = buffer.replace(
            first_rewards=_by_episode("first_rewards", columns.first_rewards(first_rewards), buffer, kept)
        )
    return buffer if action_bounds is None else with_action_bounds(buffer, *action_bounds, owner="the given")


def array_keywords(options: DataOptions, stated_kind: str | None) -> dict[str, Any]:
    """Return the options that apply to arrays, as keywords of `from_arrays`. The file may state the action's kind."""
    same = {name: getattr(options, name) for name in ("episode_end", "time_limit", "minimize", "all_rows")}
    return same | {
        "action_kind": options.actions or stated_kind,
        "reward_kind": options.rewards,
        "cost_kind": options.costs,
    }


def assemble(
    observations: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    next_observations: np.ndarray | None,
    terminated: np.ndarray,
    ends: np.ndarray,
    scaling: Scaling,
) -> ReplayBuffer:
    """Make a buffer of checked arrays. Without next observations, each row's is the following row of its episode."""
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
    """Return each row's successor in its episode, or the row itself where it is the last."""
    return observations[np.arange(len(ends)) + ~ends]


def cut_at(ends: np.ndarray, time_limit: int | None) -> np.ndarray:
    """Return the flags of episodes' ends, with one more wherever an episode reaches the time limit."""
    if time_limit is None:
        return ends
    rows = np.arange(len(ends))
    episode_start = np.maximum.accumulate(np.where(np.roll(ends, 1), rows, 0))
    return ends | ((rows - episode_start + 1) % time_limit == 0)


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
    lowest, highest = (bound + sign * np.abs(bound, dtype=np.float64) for bound, sign in ((low, -1e-6), (high, 1e-6)))
    inside = (buffer.actions >= lowest) & (buffer.actions <= highest)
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


def _checked(
    observations: Any,
    actions: Any,
    rewards: Any,
    terminated: Any,
    truncated: Any,
    next_observations: Any,
    costs: Any,
    propensities: Any,
) -> dict[str, np.ndarray]:
    """Return the arrays that were given, by name, each checked by itself and against the others' shapes."""
    observations, actions = columns.vectors("observations", observations), columns.numbers("actions", actions)
    arrays = {
        "observations": observations,
        "actions": actions.reshape(len(actions), -1),
        "rewards": columns.scalars("rewards", rewards, gaps=True),
        "terminated": columns.flags("terminated", terminated),
    }
    if truncated is not None:
        arrays["truncated"] = columns.flags("truncated", truncated)
    if next_observations is not None:
        arrays["next_observations"] = columns.vectors("next_observations", next_observations)
    if costs is not None:
        arrays["costs"] = columns.scalars("costs", costs, gaps=True)
    if propensities is not None:
        arrays["propensities"] = columns.propensities(propensities)
    columns.check_lengths(arrays)
    if (width := arrays.get("next_observations", observations).shape[1]) != observations.shape[1]:
        raise InputError(f'"next_observations" has {width} columns, but "observations" has {observations.shape[1]}.')
    return arrays


def _decisions(arrays: dict[str, np.ndarray], options: DataOptions) -> tuple[np.ndarray, tuple[str, ...]]:
    terminated = arrays["terminated"]
    if options.all_rows:
        return np.ones_like(terminated), ()
    return RawRows(
        arrays["observations"],
        arrays["actions"],
        arrays["rewards"],
        arrays.get("next_observations"),
        terminated,
        arrays.get("truncated", np.zeros_like(terminated)),
        options.time_limit,
        place=lambda row: f"row {row} (counting from 0)",
    ).decisions()


def _cell_error(name: str, values: np.ndarray, rows: np.ndarray, row: int, advice: str) -> InputError:
    return InputError(f'"{name}", row {rows[row]} (counting from 0) is {values[row]:g}{advice}')


def _by_episode(name: str, values: np.ndarray, buffer: ReplayBuffer, kept: np.ndarray) -> np.ndarray:
    """Return one value for each episode, given one in all, or one for each episode or row."""
    values = values[kept] if len(values) == len(kept) else values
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


def _episode_ends(arrays: dict[str, np.ndarray], rows: np.ndarray, time_limit: int | None) -> np.ndarray:
    """Return which rows end an episode. `rows` holds their numbers in the file, which skip those left out."""
    observations, next_observations = arrays["observations"], arrays.get("next_observations")
    truncated = arrays.get("truncated")
    ends = arrays["terminated"] | (np.diff(rows, append=-1) != 1)
    if truncated is not None:
        ends |= truncated

    if next_observations is not None:
        breaks = np.flatnonzero(~rows_follow(observations, next_observations) & ~ends[:-1])
        if truncated is None:
            ends[breaks] = True
        if breaks.size:
            logger.warning(
                "On %d unflagged rows (first: row %d) the next observation is not the following row's. %s",
                breaks.size,
                rows[breaks[0]],
                "They are read as time-outs." if truncated is None else "Episodes still follow the flags.",
            )
    elif truncated is None and time_limit is None and not ends.all():
        logger.warning("The log marks no time-outs. If a time limit cut its episodes, pass --time-limit.")
    return cut_at(ends, time_limit)
