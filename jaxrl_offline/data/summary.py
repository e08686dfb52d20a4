"""What was understood of a log, and a fingerprint that tells it from any other."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import episode_returns, time_limit
from jaxrl_offline.data.loading import Data, as_buffer
from jaxrl_offline.data.naming import column_names
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.data.suspicions import suspicions

# Stored runs hold this hash, so changing the list would stop them from resuming.
_FINGERPRINTED = ("observations", "actions", "rewards", "next_observations", "terminated", "has_target")


def hash_arrays(arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for array in map(np.ascontiguousarray, arrays):
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        digest.update(array.data)
    return digest.hexdigest()


def fingerprint(buffer: ReplayBuffer) -> str:
    """A hash of the transitions, episode boundaries and any regimes, whatever file they came from."""
    arrays = [*(getattr(buffer, name) for name in _FINGERPRINTED), buffer.episode_bounds]
    if buffer.offline is not None:
        arrays += [buffer.offline, buffer.final_observed, buffer.first_rewards]
    return hash_arrays(array for array in arrays if array is not None)


def inspect(data: ReplayBuffer | Data) -> dict[str, Any]:
    """Counts, undiscounted returns, spaces, columns and anything suspicious, as plain values."""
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
        "missing_cells": schema.gap_counts(buffer.observations) if schema else {},
    }


def _range(values: np.ndarray | None) -> list[float] | None:
    return None if values is None else [float(values.min()), float(values.max())]
