"""Find the logged decisions that are most like a given one."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.scaling import MAX_SCORE, categorical_columns
from jaxrl_offline.data.spaces import Discrete

MAX_INDEXED = 100_000
MIN_NEIGHBOURS = 100
NEIGHBOURS_PER_LABEL = 20
# An observation logged this often speaks for itself: its neighbours may be unrelated states.
SELF_SUFFICIENT_VISITS = 20
# With fewer visits than this for each label seen there, more labels are likely to be absent by chance alone.
VISITS_PER_LABEL = 5
# As a share of half the logged range of a continuous action.
MIN_ACTION_TOLERANCE = 0.1
RANGE_SLACK = 0.2
CATEGORY_DIMENSIONS = 8


@dataclass(frozen=True)
class Matches:
    rows: np.ndarray
    """For each decision, a logged row that can stand in for it."""
    never_logged: np.ndarray
    """The action is absent from the whole log, or from the many visits to this very observation."""
    not_logged_nearby: np.ndarray
    action_gaps: np.ndarray
    """To the nearest of the neighbours' actions."""


class Neighbours:
    """An index of the log's distinct pairs of observation and action.

    Actions are label indices if discrete (one past the last for an unlogged one), and encoded vectors otherwise.
    """

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer, space = buffer, buffer.action_space
        self._discrete = isinstance(space, Discrete)
        if isinstance(space, Discrete):
            actions: np.ndarray = np.searchsorted(space.labels, buffer.actions.reshape(-1, 1)).astype(np.float32)
        else:
            actions = np.asarray(space.encode(buffer.actions))
        self._low, self._high = actions.min(axis=0), actions.max(axis=0)
        self._radius = (self._high - self._low) / 2

        # Adding 0 turns -0.0 into 0.0, so that equal pairs have equal bytes.
        pairs = np.column_stack([buffer.observations, actions]) + np.float32(0)
        distinct = np.unique_all(pairs.view(f"V{pairs[0].nbytes}")[:, 0])
        self._rows_by_pair = np.argsort(distinct.inverse_indices, kind="stable")
        # Shuffled, so that neither the cap nor ties in distance favour some actions.
        rng = np.random.default_rng(0)
        kept = np.argsort(rng.exponential(1 / distinct.counts))[:MAX_INDEXED]
        self._starts, self._counts = (distinct.counts.cumsum() - distinct.counts)[kept], distinct.counts[kept]
        self._complete = len(kept) == len(distinct.counts)
        observations, self._actions = buffer.observations[distinct.indices[kept]], actions[distinct.indices[kept]]
        self._tree = KDTree(coordinates(self._buffer, observations))
        wanted = max(MIN_NEIGHBOURS, NEIGHBOURS_PER_LABEL * space.size * self._discrete)
        self._ranks = np.arange(min(wanted, len(kept))) + 1
        self._tolerance = 0.0 if self._discrete else self._usual_action_gap(observations[:1000])

    @property
    def size(self) -> int:
        return len(self._counts)

    def match(self, observations: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Matches:
        distances, pairs, visited_often = self._near(observations)
        gaps = np.where(np.isfinite(distances), self._action_gaps(actions, pairs), np.inf)
        absent = gaps.min(axis=1) > self._tolerance
        if self._discrete:
            never = (actions[:, 0] > self._high) | (absent & visited_often & self._complete)
            unlikeness = np.where(gaps > 0, np.inf, distances)
        else:
            slack = RANGE_SLACK * self._radius + 1e-5
            never = ((actions < self._low - slack) | (actions > self._high + slack)).any(axis=1)
            unlikeness = np.hypot(distances, gaps)
        # Drawn among the few best, or every walk through a place would repeat one logged outcome.
        best = (unlikeness / rng.uniform(0.5, 1, unlikeness.shape)).argmin(axis=1)
        chosen = pairs[np.arange(len(pairs)), best]
        rows = self._rows_by_pair[self._starts[chosen] + rng.integers(self._counts[chosen])]
        return Matches(rows, never_logged=never, not_logged_nearby=absent, action_gaps=gaps.min(axis=1))

    def _near(self, observations: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Distances (infinite where they do not count), pairs, and whether the observation is self-sufficient."""
        distinct, positions = np.unique(coordinates(self._buffer, observations), axis=0, return_inverse=True)
        distances, pairs = self._tree.query(distinct, self._ranks, eps=0.5)
        visits, labels = (self._counts[pairs] * (distances == 0)).sum(axis=1), (distances == 0).sum(axis=1)
        visited_often = visits >= np.maximum(SELF_SUFFICIENT_VISITS, VISITS_PER_LABEL * labels * self._discrete)
        distances[visited_often[:, None] & (distances > 0)] = np.inf
        return distances[positions], pairs[positions], visited_often[positions]

    def _action_gaps(self, actions: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        differences = (self._actions[pairs] - actions[:, None]) / np.where(self._radius > 0, self._radius, 1)
        return np.sqrt(np.square(differences).mean(axis=-1))

    def _usual_action_gap(self, observations: np.ndarray) -> float:
        """How far the logging policy's own actions can be from their neighbours', for the first indexed pairs."""
        distances, pairs, _ = self._near(observations)
        gaps = self._action_gaps(self._actions[: len(pairs)], pairs)
        others = np.isfinite(distances) & (pairs != np.arange(len(pairs))[:, None])
        nearest = gaps.min(axis=1, where=others, initial=np.inf)[others.any(axis=1)]
        return max(MIN_ACTION_TOLERANCE, float(np.quantile(nearest, 0.99)) if nearest.size else 0)


def coordinates(buffer: ReplayBuffer, observations: np.ndarray) -> np.ndarray:
    """Coordinates in which near means alike. Each category is a random direction: one-hot is too wide to search."""
    scaling, schema = buffer.scaling, buffer.schema
    # In NumPy, as JAX would compile for each number of rows. An outlier is far from everything, whatever its size.
    with np.errstate(over="ignore"):
        amounts = ((observations - scaling.observation_mean) / scaling.observation_std).clip(-MAX_SCORE, MAX_SCORE)
    if schema is None:
        return amounts
    categorical, missing = categorical_columns(schema), np.isnan(observations)
    parts = [np.delete(np.where(missing, 0, amounts), list(categorical), axis=1)]
    parts.append(2.0 * missing[:, [column.has_gaps for column in schema.columns]])
    for index, codes in categorical.items():
        directions = np.random.default_rng(index).normal(size=(len(codes) + 1, CATEGORY_DIMENSIONS))
        directions *= np.sqrt(2) / np.linalg.norm(directions, axis=1, keepdims=True)
        parts.append(directions[np.searchsorted(codes, observations[:, index])])
    return np.hstack(parts)
