"""A `Task` is a POMDP given by its tables, so that every answer about it is known."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl_offline.causal.model import CausalModel, POMDPParameters
from jaxrl_offline.causal.queries import sample_episodes
from jaxrl_offline.causal.vocabulary import Vocabulary
from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.errors import InputError, suggest
from jaxrl_offline.policies import Policy

ENTRY_POINT = "jaxrl_offline.envs.task_env:TaskEnv"
"""The class that Gymnasium loads when it makes a task's environment."""


@dataclass(frozen=True, eq=False)
class Task:
    """A task is a tabular POMDP, with experts who see its hidden state and so log confounded episodes.

    States, actions and observations are numbered from 0. A state emits its observation and reward on arrival. The
    tables may be nested lists or arrays.
    """

    start: Any
    """Probabilities by state."""
    transition: Any
    """Probabilities by state, action and next state."""
    observation: Any
    """Probabilities by state and observation."""
    reward: Any
    """The reward on arriving in each state."""
    time_limit: int
    """The most steps in an episode."""
    terminal: Any = None
    """For each state, whether it ends the episode. By default none does."""
    experts: Mapping[str, Any] = field(default_factory=dict)
    """Privileged policies by name, as probabilities by state and action."""

    def __post_init__(self) -> None:
        start = _distributions("start", self.start, (None,))
        states = len(start)
        transition = _distributions("transition", self.transition, (states, None, states))
        terminal = _table("terminal", np.zeros(states) if self.terminal is None else self.terminal, (states,)) != 0
        if start[terminal].any():
            raise InputError('"start" gives probability to a terminal state, where no episode can start.')
        if not isinstance(self.time_limit, int | np.integer) or self.time_limit < 1:
            raise InputError(f'"time_limit" is {self.time_limit!r}. Give a whole number of steps, at least 1.')
        experts = {name: _distributions(name, table, transition.shape[:2]) for name, table in self.experts.items()}
        checked = {
            "start": start,
            "transition": transition,
            "observation": _distributions("observation", self.observation, (states, None)),
            "reward": _table("reward", self.reward, (states,)),
            "time_limit": int(self.time_limit),
            "terminal": terminal,
            "experts": experts,
        }
        vars(self).update(checked)

    def expert(self, name: str) -> np.ndarray:
        """Return the named expert's probabilities, by state and action."""
        if name not in self.experts:
            raise InputError(f'The task has no expert "{name}". {suggest(name, self.experts)}')
        return self.experts[name]

    def model(self, expert: str | None = None) -> CausalModel:
        """Return the true causal model, with the named expert as its privileged agent."""
        states, actions, _ = self.transition.shape
        rewards = np.unique(self.reward)
        endings = np.arange(1 + self.terminal.any()).astype(bool)
        tables = [
            self.start,
            self.transition.transpose(1, 0, 2),
            self.observation,
            self.reward[:, None] == rewards,
            self.terminal[:, None] == endings,
            np.full((states, actions), 1 / actions) if expert is None else self.expert(expert),
        ]
        observations = np.arange(self.observation.shape[1], dtype=np.float32)[:, None]
        return CausalModel(
            POMDPParameters(*(jnp.asarray(np.array([table], np.float32)) for table in tables)),
            Vocabulary(observations, rewards.astype(np.float32), endings),
            Scaling.fit(observations, rewards, Discrete(np.arange(actions, dtype=np.int32))),
            knows_first_reward=np.True_,
            tried=np.ones((len(observations), actions), bool),
        )

    def sample(
        self, episodes: int, policy: str | Policy | None = None, *, epsilon: float = 0.0, seed: int = 0
    ) -> ReplayBuffer:
        """Draw a log: offline episodes of the expert with this name, or online ones of a policy.

        Args:
            episodes: How many episodes to draw.
            policy: An expert's name, a policy, or None for uniform actions.
            epsilon: The chance of a uniform action at each step.
            seed: Fixes the draws.
        """
        expert, policy = (policy, None) if isinstance(policy, str) else (None, policy)
        return sample_episodes(
            self.model(expert),
            policy,
            episodes=episodes,
            horizon=self.time_limit,
            epsilon=epsilon,
            privileged=expert is not None,
            seed=seed,
        )

    def register(self, env_id: str) -> None:
        """Make the task a Gymnasium environment, for `collect`, `rollout` and `gymnasium.make`."""
        import gymnasium

        gymnasium.register(env_id, ENTRY_POINT, max_episode_steps=self.time_limit, kwargs={"task": self})


def _table(name: str, values: Any, shape: tuple[int | None, ...]) -> np.ndarray:
    try:
        table = np.array(values, np.float64)
    except (TypeError, ValueError):
        raise InputError(f'"{name}" is not a table of numbers with rows of one length.') from None
    if table.ndim != len(shape) or any(
        size not in (None, found) for size, found in zip(shape, table.shape, strict=True)
    ):
        raise InputError(f'"{name}" has shape {table.shape}, but needs ({", ".join(str(n or "any") for n in shape)}).')
    if not np.isfinite(table).all():
        raise InputError(f'"{name}" holds a value that is not finite.')
    return table


def _distributions(name: str, values: Any, shape: tuple[int | None, ...]) -> np.ndarray:
    table = _table(name, values, shape)
    totals = table.sum(axis=-1, keepdims=True)
    if (wrong := np.argwhere((abs(totals - 1) > 1e-4) | (table < 0).any(axis=-1, keepdims=True))).size:
        row = tuple(wrong[0, :-1].tolist())
        place = f" at {list(row)}" if row else ""
        raise InputError(f'"{name}"{place} is {table[row].tolist()}. Probabilities are at least 0 and sum to 1.')
    return table / totals
