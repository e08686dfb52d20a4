"""Summarise a log, and point out what in it looks like a mistake."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import (
    check_bellman_targets,
    check_first_states,
    episode_returns,
    time_limit,
    time_steps,
    unexplained_repeats,
)
from jaxrl_offline.data.fingerprints import fingerprint
from jaxrl_offline.data.io.loading import Data, as_buffer
from jaxrl_offline.data.names import listed, numbered, plain_number, quoted
from jaxrl_offline.data.naming import column_names
from jaxrl_offline.data.observations.parts import images_in
from jaxrl_offline.data.outliers import PLACEHOLDERS, outliers_by_column
from jaxrl_offline.data.schema import Column
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.errors import InputError

SAMPLE_ROWS = 100_000
MIN_ROWS = 30
RARE_ACTION_ROWS = 10
LEAK_CORRELATION = 0.99
OUTLIER_SPREADS = 50
PLACEHOLDER_SPREADS = 3
TINY_PROPENSITY = 1e-3


def inspect(data: ReplayBuffer | Data) -> dict[str, Any]:
    """Summarise a log, so that you can check that it was understood before you train on it.

    Args:
        data: A log, or any source that `load_dataset` reads without options.

    Returns:
        Plain values, the same as `jaxrl-offline inspect --json` prints.

            - Size: `episodes`, `terminated`, `timed_out`, `steps`, `min_length`, `max_length`, `time_limit`, `groups`,
              `offline_episodes`, and `rows_without_target`, the time-outs whose next observation was not logged.
            - Undiscounted returns: `mean_return`, `min_return`, `max_return`, `mean_cost` and `minimize`.
            - Spaces: `observation_size`, `observation_columns`, `categories`, `missing_cells`, the shapes of any
              `images`, `actions` and `propensity_range`.
            - How it was read: `columns` by role, `unused_columns`, `skipped`, `left_out` and `notes`.
            - `suspicious`: a sentence for each thing to check, such as a feature that leaks the reward.
            - `fingerprint`: a hash that tells this log from any other, whatever file it came from.
    """
    buffer = as_buffer(data)
    returns, lengths = episode_returns(buffer), buffer.episode_lengths
    terminated = int(buffer.terminated.sum())
    actions = buffer.action_space.describe()
    if isinstance(buffer.action_space, Discrete):
        actions["counts"] = np.unique_counts(buffer.actions).counts.tolist()
    return {
        "episodes": buffer.episodes,
        "terminated": terminated,
        "timed_out": buffer.episodes - terminated,
        "steps": buffer.steps,
        "mean_return": float(returns.mean()),
        "min_return": float(returns.min()),
        "max_return": float(returns.max()),
        "minimize": buffer.scaling.minimize,
        "mean_cost": None if buffer.costs is None else float(buffer.costs.sum(dtype=np.float64) / buffer.episodes),
        "min_length": int(lengths.min()),
        "max_length": int(lengths.max()),
        "time_limit": time_limit(buffer),
        "rows_without_target": int((~buffer.has_target).sum()),
        "observation_size": buffer.observation_size,
        "actions": actions,
        **_columns(buffer),
        "propensity_range": _range(buffer.propensities),
        "groups": None if buffer.groups is None else len(np.unique(buffer.groups)),
        "offline_episodes": None if buffer.offline is None else int(buffer.offline.sum()),
        "suspicious": suspicions(buffer),
        "fingerprint": fingerprint(buffer),
    }


def suspicions(buffer: ReplayBuffer) -> list[str]:
    """Return a sentence for each thing in the log that the user should check."""
    found = [*buffer.reading.doubts, *_suspicious_features(buffer), *_suspicious_actions(buffer)]
    if buffer.rewards.min() == buffer.rewards.max() and np.ptp(buffer.episode_lengths) == 0:
        found.append("Every episode earns the same, so no policy can look better than another.")
    found += [text for _, text in unexplained_repeats(buffer)]
    if outlying := outlying_rewards(buffer):
        found.append(f"{outlying[0]} Check that they are real.")
    for check in (lambda: check_bellman_targets(buffer, gamma=0), lambda: check_first_states(buffer)):
        try:
            check()
        except InputError as error:
            cause = str(error).removeprefix(f"{buffer.name}: ")
            found.append(cause[0].upper() + cause[1:])
    return found


def outlying_rewards(buffer: ReplayBuffer) -> tuple[str, float] | None:
    """Return a sentence on the rewards' outliers and the others' root mean square, or None if there are none."""
    rewards = np.asarray(buffer.rewards, np.float64)
    far = outliers_by_column(rewards[:, None], rewards.min(keepdims=True), rewards.max(keepdims=True)).get(0)
    if far is None:
        return None
    row, others = int(np.argmax(np.abs(rewards) * far)), float(np.sqrt(np.mean(rewards[~far] ** 2)))
    episode = np.searchsorted(buffer.episode_bounds, row, side="right") - 1
    place = f"at step {time_steps(buffer)[row]:,} of episode {episode:,} (counting from 0)"
    if columns := dict(buffer.reading.used).get("reward"):  # A table's rows have been put in another order.
        place = f"(sort the table by {quoted(columns[0])} to find it)"
    return (
        f"{far.sum():,} reward(s) are outliers, such as {rewards[row]:.7g} {place}, while the others have a root mean "
        f"square of {others:.4g}."
    ), others


def _suspicious_features(buffer: ReplayBuffer) -> Iterator[str]:
    """Yield a sentence for each feature that is constant, mostly empty, like an id, or numerically odd."""
    width = buffer.scaling.width
    columns = buffer.schema.observations if buffer.schema else tuple(map(Column, numbered("obs", width)))
    observations = buffer.narrow.observations
    lowest, highest = np.fmin.reduce(observations), np.fmax.reduce(observations)
    if constant := [c.name for at, c in enumerate(columns) if lowest[at] == highest[at] and not c.has_gaps]:
        yield f"Constant, and therefore ignored: {listed(constant)}."
    if buffer.steps < MIN_ROWS:
        return

    rows = np.random.default_rng(0).permutation(buffer.steps)[:SAMPLE_ROWS]
    rewards = buffer.rewards[rows].astype(np.float64)
    for index, column in enumerate(columns):
        values, name = observations[rows, index].astype(np.float64), quoted(column.name)
        known = ~np.isnan(values)
        if known.mean() < 0.5:
            yield f"{name} is empty on {1 - known.mean():.0%} of the rows."
        if column.categories:
            if len(column.categories) > buffer.steps / 3:
                yield f"{name} has {len(column.categories):,} categories in {buffer.steps:,} rows, like an id."
        elif known.sum() >= MIN_ROWS:
            yield from _suspicious_numbers(name, values[known], rewards[known], (lowest[index], highest[index]))


def _suspicious_numbers(
    name: str, values: np.ndarray, rewards: np.ndarray, extremes: tuple[float, float]
) -> Iterator[str]:
    """Yield a sentence if a numeric feature leaks the reward, and one if it has a far outlier."""
    if np.ptp(values) and np.ptp(rewards) and abs(np.corrcoef(values, rewards)[0, 1]) > LEAK_CORRELATION:
        yield f"{name} all but equals the reward. If it is measured after the decision, leave it out."
    low, middle, high = np.quantile(values, [0.1, 0.5, 0.9])
    farthest = max(extremes, key=lambda value: abs(value - middle))
    spreads = PLACEHOLDER_SPREADS if abs(farthest) in PLACEHOLDERS else OUTLIER_SPREADS
    if high > low and abs(farthest - middle) > spreads * (high - low):
        yield (
            f"{name} reaches {plain_number(farthest)}, while most values lie from {low:.4g} to {high:.4g}. "
            "If that stands for unknown, leave the cell empty; if it is a total, remove its row."
        )


def _suspicious_actions(buffer: ReplayBuffer) -> Iterator[str]:
    """Yield a sentence for each sign that discrete actions were explored too little."""
    space = buffer.action_space
    if not isinstance(space, Discrete):
        return
    counts = np.unique_counts(buffer.actions).counts
    if space.size == 1:
        yield "Only one action was ever taken, so there is no choice to learn."
    if rare := [label for label, count in zip(space.user_labels, counts, strict=True) if count < RARE_ACTION_ROWS]:
        yield f"Taken fewer than {RARE_ACTION_ROWS} times, too few to judge: {listed(rare)}."
    if buffer.propensities is not None and (tiny := int((buffer.propensities < TINY_PROPENSITY).sum())):
        yield f"{tiny:,} propensities are below {TINY_PROPENSITY}, so a few rows could decide a weighted estimate."


def _columns(buffer: ReplayBuffer) -> dict[str, Any]:
    schema = buffer.schema
    columns = schema.columns if schema else ()
    return {
        "columns": {role: list(names) for role, names in buffer.reading.used},
        "unused_columns": list(buffer.reading.unused),
        "skipped": list(buffer.reading.skipped),
        "left_out": list(buffer.reading.left_out),
        "notes": list(buffer.reading.notes),
        "observation_columns": column_names(buffer.scaling),
        "categories": {column.name: list(column.categories) for column in columns if column.categories},
        "missing_cells": schema.gap_counts(buffer.narrow.observations) if schema else {},
        "images": {part.name: list(part.shape) for part in images_in(buffer.scaling.parts)},
    }


def _range(values: np.ndarray | None) -> list[float] | None:
    return None if values is None else [float(values.min()), float(values.max())]
