"""Nearest neighbours in the log, and rollouts that follow a policy through it from neighbour to neighbour.

Each step of such a rollout continues from the logged transition that is most like the policy's decision. The
rollouts are too crude to be an estimate. They show which parts of the log an estimate leans on.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.scaling import MAX_SCORE, categorical_columns
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.ope.thresholds import (
    ACTION_RANGE_SLACK,
    MIN_ACTION_TOLERANCE,
    MIN_NEIGHBOURS,
    NEIGHBOURS_PER_LABEL,
    SELF_SUFFICIENT_VISITS,
    VISITS_PER_LABEL,
)

MAX_INDEXED = 100_000
CATEGORY_DIMENSIONS = 8
MAX_LENGTH = 1000
MAX_ROLLOUTS = 1000
MIN_ROLLOUTS = 50
SEARCH_BUDGET = 15_000


@dataclass(frozen=True)
class Matches:
    """The matches of some decisions are the logged rows most like them, and how well those fit."""

    rows: np.ndarray
    """The logged row that can stand in for each decision."""
    never_logged: np.ndarray
    """The action is absent from the whole log, or from the many visits to this very observation."""
    not_logged_nearby: np.ndarray
    action_gaps: np.ndarray
    """The distance to the nearest of the neighbours' actions."""


class Neighbours:
    """This index finds the nearest among the log's distinct pairs of observation and action.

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
        """Return the number of pairs in the index."""
        return len(self._counts)

    def match(self, observations: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Matches:
        """Find a logged row for each decision, and flag the actions that the log does not show there."""
        distances, pairs, visited_often = self._near(observations)
        gaps = np.where(np.isfinite(distances), self._action_gaps(actions, pairs), np.inf)
        absent = gaps.min(axis=1) > self._tolerance
        if self._discrete:
            never = (actions[:, 0] > self._high) | (absent & visited_often & self._complete)
            unlikeness = np.where(gaps > 0, np.inf, distances)
        else:
            slack = ACTION_RANGE_SLACK * self._radius + 1e-5
            never = ((actions < self._low - slack) | (actions > self._high + slack)).any(axis=1)
            unlikeness = np.hypot(distances, gaps)
        # Drawn among the few best, or every rollout through a place would repeat one logged outcome.
        best = (unlikeness / rng.uniform(0.5, 1, unlikeness.shape)).argmin(axis=1)
        chosen = pairs[np.arange(len(pairs)), best]
        rows = self._rows_by_pair[self._starts[chosen] + rng.integers(self._counts[chosen])]
        return Matches(rows, never_logged=never, not_logged_nearby=absent, action_gaps=gaps.min(axis=1))

    def _near(self, observations: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return distances (infinite where they do not count), pairs, and which observations were visited often."""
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
        """Return how far the logging policy's own actions can be from their neighbours', for the first pairs."""
        distances, pairs, _ = self._near(observations)
        gaps = self._action_gaps(self._actions[: len(pairs)], pairs)
        others = np.isfinite(distances) & (pairs != np.arange(len(pairs))[:, None])
        nearest = gaps.min(axis=1, where=others, initial=np.inf)[others.any(axis=1)]
        return max(MIN_ACTION_TOLERANCE, float(np.quantile(nearest, 0.99)) if nearest.size else 0)


@dataclass(frozen=True)
class NeighbourRollouts:
    """Nearest-neighbour rollouts are held step by step: every array has one entry for each step of each rollout."""

    count: int
    time: np.ndarray
    observations: np.ndarray
    places: np.ndarray
    """Where the log holds the observation, as `observations_seen` takes it."""
    target_actions: np.ndarray
    """The policy's encoded action, or its probabilities."""
    actions: np.ndarray
    """The action that was drawn, in the form that `Neighbours` takes."""
    action_gaps: np.ndarray
    rows: np.ndarray
    """The logged transition that stood in for the step."""
    never_logged: np.ndarray
    """A rollout ends at such a step."""
    not_logged_nearby: np.ndarray

    def discounted_length(self, gamma: float) -> float:
        """Return the mean over the rollouts of the sum of their steps' discounts."""
        return float((gamma ** self.time.astype(float)).sum() / self.count)


def neighbour_rollouts(
    buffer: ReplayBuffer, neighbours: Neighbours, next_actions: np.ndarray, first_actions: np.ndarray, length: float
) -> NeighbourRollouts:
    """Follow a policy, given by its `TargetActions`, from the log's first states for up to `length` steps."""
    rng = np.random.default_rng(0)
    length = math.ceil(min(length, MAX_LENGTH))
    # Searches are shared between rollouts at one observation, so a log with few observations affords many.
    count = (
        MAX_ROLLOUTS
        if neighbours.size <= MAX_ROLLOUTS
        else int(np.clip(SEARCH_BUDGET // length, MIN_ROLLOUTS, MAX_ROLLOUTS))
    )
    episodes = rng.integers(buffer.episodes, size=count)
    places = buffer.first_rows[episodes]
    observations = buffer.observations[places]
    target_actions = first_actions[episodes, rng.integers(first_actions.shape[1], size=count)]

    steps = []
    for time in range(length):
        actions = _draw_labels(target_actions, rng) if isinstance(buffer.action_space, Discrete) else target_actions
        found = neighbours.match(observations, actions, rng)
        times = np.full(len(observations), time)
        flags = found.never_logged, found.not_logged_nearby
        steps.append((times, observations, places, target_actions, actions, found.action_gaps, found.rows, *flags))
        rows = found.rows[~found.never_logged & ~buffer.terminated[found.rows]]
        if not rows.size:
            break
        observations, places, target_actions = buffer.next_observations[rows], buffer.steps + rows, next_actions[rows]
    return NeighbourRollouts(count, *(np.concatenate(column) for column in zip(*steps, strict=True)))


def coordinates(buffer: ReplayBuffer, observations: np.ndarray) -> np.ndarray:
    """Return coordinates in which near means alike. A category is a random direction, as one-hot is too wide."""
    scaling, schema = buffer.scaling, buffer.schema
    # In NumPy, as JAX would compile for each number of rows. An outlier is far from everything, whatever its size.
    with np.errstate(over="ignore"):
        numeric = ((observations - scaling.observation_mean) / scaling.observation_std).clip(-MAX_SCORE, MAX_SCORE)
    if schema is None:
        return numeric
    categorical, missing = categorical_columns(schema), np.isnan(observations)
    parts = [np.delete(np.where(missing, 0, numeric), list(categorical), axis=1)]
    parts.append(2.0 * missing[:, [column.has_gaps for column in schema.columns]])
    for index, codes in categorical.items():
        directions = np.random.default_rng(index).normal(size=(len(codes) + 1, CATEGORY_DIMENSIONS))
        directions *= np.sqrt(2) / np.linalg.norm(directions, axis=1, keepdims=True)
        parts.append(directions[np.searchsorted(codes, observations[:, index])])
    return np.hstack(parts)


def _draw_labels(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw label indices. Probability that is missing from a row falls one past the last label."""
    draws = rng.uniform(0, 1 - 1e-4, (len(probabilities), 1))  # Short of 1, which rounded sums may not reach.
    return (probabilities.cumsum(axis=1) <= draws).sum(axis=1, keepdims=True).astype(np.float32)
