"""Follow a policy through the log, each step continuing from the logged transition most like its choice.

The walks are too crude to be an estimate. They show which parts of the log an estimate leans on.
"""

import math
from dataclasses import dataclass

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.ope.neighbours import Neighbours
from jaxrl_offline.ope.target import Choices

MAX_LENGTH = 1000
MAX_WALKS = 1000
MIN_WALKS = 50
SEARCH_BUDGET = 15_000


@dataclass(frozen=True)
class Walks:
    """The steps of all walks, one entry each."""

    count: int
    time: np.ndarray
    observations: np.ndarray
    choices: np.ndarray
    """The policy's encoded action, or its probabilities."""
    actions: np.ndarray
    """As `Neighbours` takes them."""
    action_gaps: np.ndarray
    rows: np.ndarray
    """The logged transition that stood in for the step."""
    never_logged: np.ndarray
    """A walk ends at such a step."""
    not_logged_nearby: np.ndarray

    def discounted_length(self, gamma: float) -> float:
        """Return the mean over the walks of the sum of their steps' discounts."""
        return float((gamma ** self.time.astype(float)).sum() / self.count)


def walk(buffer: ReplayBuffer, neighbours: Neighbours, inputs: Choices, length: float) -> Walks:
    rng = np.random.default_rng(0)
    length = math.ceil(min(length, MAX_LENGTH))
    # Searches are shared between walks at the same observation, so a log with few of those can afford many walks.
    count = MAX_WALKS if neighbours.size <= MAX_WALKS else int(np.clip(SEARCH_BUDGET // length, MIN_WALKS, MAX_WALKS))
    episodes = rng.integers(buffer.episodes, size=count)
    observations = buffer.observations[buffer.first_rows[episodes]]
    choices = inputs.first_actions[episodes, rng.integers(inputs.first_actions.shape[1], size=count)]

    steps = []
    for time in range(length):
        actions = _draw_labels(choices, rng) if isinstance(buffer.action_space, Discrete) else choices
        found = neighbours.match(observations, actions, rng)
        times = np.full(len(observations), time)
        flags = found.never_logged, found.not_logged_nearby
        steps.append((times, observations, choices, actions, found.action_gaps, found.rows, *flags))
        rows = found.rows[~found.never_logged & ~buffer.terminated[found.rows]]
        if not rows.size:
            break
        observations, choices = buffer.next_observations[rows], inputs.next_actions[rows]
    return Walks(count, *(np.concatenate(column) for column in zip(*steps, strict=True)))


def _draw_labels(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Label indices. Probability that is missing from a row falls one past the last label."""
    draws = rng.uniform(0, 1 - 1e-4, (len(probabilities), 1))  # Short of 1, which rounded sums may not reach.
    return (probabilities.cumsum(axis=1) <= draws).sum(axis=1, keepdims=True).astype(np.float32)
