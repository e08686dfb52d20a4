"""A tabular MDP gives exact values, which estimates can be set beside."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self, TypeAlias

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.io.arrays import from_arrays
from jaxrl_offline.data.naming import with_columns
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.errors import InputError, suggest
from jaxrl_offline.policies import DiscretePolicy
from jaxrl_offline.tabular.table_policy import TablePolicy

AnyPolicy: TypeAlias = str | DiscretePolicy | np.ndarray
"""A name among the task's `tables`, a policy, or probabilities by observation and action."""


@dataclass(frozen=True, eq=False)
class MDP:
    """This is a Markov decision process given by its tables, with named policies.

    A reward is paid on arriving in a state. Policies see only a state's observation, which is a whole number.
    """

    start: np.ndarray
    transition: np.ndarray
    """Probabilities by state, action and next state. The other four arrays are by state."""
    reward: np.ndarray
    terminal: np.ndarray
    observation: np.ndarray
    gamma: float
    horizon: int | None = None
    time_limit: int | None = None
    """The length at which logged episodes are cut."""
    tables: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Policies by name, as probabilities by observation and action."""

    def with_policies(self, logging: np.ndarray, near_share: float, best: np.ndarray | None = None) -> Self:
        """Add `logging`, `uniform`, `best`, and the mixtures `near` and `halfway`, which lean toward `best`."""
        best = self._optimal_table() if best is None else best
        shares = {"logging": 0, "near": near_share, "halfway": 0.5, "best": 1}
        tables = {name: (1 - share) * logging + share * best for name, share in shares.items()}
        return replace(self, tables=tables | {"uniform": np.full_like(logging, 1 / logging.shape[1])})

    def policy(self, name: str) -> TablePolicy:
        """Return the policy with this name, such as logging, near, halfway, best or uniform."""
        table = self._table(name).astype(np.float32)
        observations = np.arange(len(table), dtype=np.float32)[:, None]
        scaling = Scaling.fit(observations, self.reward, Discrete(np.arange(table.shape[1], dtype=np.int32)))
        return TablePolicy(scaling, observations, table, table.mean(axis=0))  # type: ignore[arg-type]

    def value(self, policy: AnyPolicy, gamma: float | None = None) -> float:
        """Return a policy's exact value, at the task's horizon and by default at its discount."""
        gamma = self.gamma if gamma is None else gamma
        moves = np.einsum("sa,sat->st", self._table(policy)[self.observation], self.transition)
        rewards, onward = moves @ self.reward, gamma * moves * ~self.terminal
        if self.horizon is None:
            return float(self.start @ np.linalg.solve(np.eye(len(moves)) - onward, rewards))
        values = np.zeros(len(moves))
        for _ in range(self.horizon):
            values = rewards + onward @ values
        return float(self.start @ values)

    def sample(self, episodes: int, policy: AnyPolicy = "logging", *, seed: int = 0) -> ReplayBuffer:
        """Draw a log of a policy's episodes, with their propensities."""
        rng, table = np.random.default_rng(seed), self._table(policy)[self.observation]
        size = table.shape[1]
        choices, moves = _Sampler(table), _Sampler(self.transition.reshape(-1, len(table)))
        episode, state = np.arange(episodes), rng.choice(len(table), episodes, p=self.start)
        steps: list[np.ndarray] = []
        while len(episode) and len(steps) != self.time_limit:
            action = choices.draw(state, rng)
            arrival = moves.draw(state * size + action, rng)
            steps.append(np.stack([episode, state, action, arrival]))
            episode, state = episode[~self.terminal[arrival]], arrival[~self.terminal[arrival]]
        rows = np.hstack(steps)
        episode, state, action, arrival = rows[:, np.argsort(rows[0], kind="stable")]
        log = from_arrays(
            observations=self.observation[state],
            actions=action,
            rewards=self.reward[arrival],
            next_observations=self.observation[arrival],
            terminated=self.terminal[arrival],
            truncated=np.diff(episode, append=episodes) > 0,
            propensities=table[state, action],
            reward_kind="steps",
            all_rows=True,
        )
        return with_columns(log, ["obs"], categorical=["obs"])

    def _table(self, policy: AnyPolicy) -> np.ndarray:
        if isinstance(policy, np.ndarray):
            return policy
        if isinstance(policy, str):
            if policy not in self.tables:
                raise InputError(f'The task has no policy "{policy}". {suggest(policy, self.tables)}')
            return self.tables[policy]
        observations = np.arange(self.observation.max() + 1, dtype=np.float32)[:, None]
        stated = np.array([policy.probabilities(observation) for observation in observations], np.float64)
        table = stated @ np.eye(self.transition.shape[1])[np.asarray(policy.action_labels(stated.shape[1]))]
        return table / table.sum(axis=1, keepdims=True)

    def _optimal_table(self) -> np.ndarray:
        """Find the best policy by policy iteration, ignoring the horizon. Each state needs its own observation."""
        states, size, _ = self.transition.shape
        actions, rewards = np.zeros(states, int), self.transition @ self.reward
        while True:
            onward = self.gamma * self.transition[np.arange(states), actions] * ~self.terminal
            values = np.linalg.solve(np.eye(states) - onward, rewards[np.arange(states), actions])
            q = rewards + self.transition @ (self.gamma * values * ~self.terminal)
            if not (improvable := q.max(axis=1) > values + 1e-12).any():
                return np.eye(size)[actions]
            actions = np.where(improvable, q.argmax(axis=1), actions)


class _Sampler:
    """A sampler draws from many distributions in one search: row i's cumulative sums lie between i and i + 1."""

    def __init__(self, distributions: np.ndarray) -> None:
        rows, self._outcomes = np.nonzero(distributions)
        cumulative = distributions.cumsum(axis=1)
        self._ends = rows + cumulative[rows, self._outcomes] / cumulative[rows, -1]

    def draw(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self._outcomes[np.searchsorted(self._ends, rows + rng.uniform(0, 1 - 1e-10, len(rows)), side="right")]
