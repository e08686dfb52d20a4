"""The replay buffer: one immutable pytree of arrays that every learner and every seed reads."""

from dataclasses import dataclass
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import ActionSpace, HostOrDevice
from jaxrl_offline.settings import Count, static


@dataclass(frozen=True)
class DataOptions:
    """What a user says about a log where its arrays do not."""

    actions: Literal["discrete", "continuous"] | None = None
    episode_end: Literal["terminal", "timeout"] | None = None
    """How to read the ends of episodes that are not flagged as terminated. The default is as time-outs."""
    time_limit: Count | None = None
    """Cut episodes after this many steps, for logs that do not mark their time-outs."""


class Batch(struct.PyTreeNode):
    """Transitions in the networks' units. Discrete actions are one-hot."""

    observations: Float[Array, "batch features"]
    actions: Float[Array, "batch action"]
    rewards: Float[Array, " batch"]
    next_observations: Float[Array, "batch features"]
    terminated: Bool[Array, " batch"]
    has_target: Bool[Array, " batch"]

    def backup(self, gamma: float, next_values: Float[Array, " batch"]) -> Float[Array, " batch"]:
        """The Bellman target. Only a termination stops bootstrapping; a time-out does not."""
        return self.rewards + gamma * jnp.where(self.terminated, 0, next_values)

    def mean_over_targets(self, losses: Float[Array, "... batch"]) -> Float[Array, "..."]:
        """Average a Bellman loss over the rows that have a target."""
        return jnp.where(self.has_target, losses, 0).sum(axis=-1) / jnp.maximum(self.has_target.sum(), 1)


class ReplayBuffer(struct.PyTreeNode):
    """A log in the user's units, one row per decision, episode after episode.

    Build one with `load_dataset` or `from_arrays`.
    """

    observations: HostOrDevice
    actions: HostOrDevice
    rewards: HostOrDevice
    next_observations: HostOrDevice
    """A row that ends an episode repeats its own observation here when the log holds no later one."""
    terminated: HostOrDevice
    has_target: HostOrDevice
    """False only on time-out rows whose next observation was not logged."""
    episode_bounds: HostOrDevice
    """Episode i is rows `episode_bounds[i]` up to `episode_bounds[i + 1]`."""
    scaling: Scaling
    costs: HostOrDevice | None = None
    path: str | None = static(None)
    options: DataOptions = static(DataOptions())

    @property
    def steps(self) -> int:
        return int(self.rewards.shape[0])

    @property
    def episodes(self) -> int:
        return int(self.episode_bounds.shape[0]) - 1

    @property
    def observation_size(self) -> int:
        return int(self.observations.shape[1])

    @property
    def action_space(self) -> ActionSpace:
        return self.scaling.action_space

    @property
    def first_rows(self) -> HostOrDevice:
        return self.episode_bounds[:-1]

    @property
    def last_rows(self) -> HostOrDevice:
        return self.episode_bounds[1:] - 1

    @property
    def episode_lengths(self) -> HostOrDevice:
        return self.episode_bounds[1:] - self.episode_bounds[:-1]

    @property
    def name(self) -> str:
        """What messages call this log."""
        return self.path or "The data"

    def with_action_space(self, action_space: ActionSpace) -> Self:
        return self.replace(scaling=self.scaling.replace(action_space=action_space))

    def with_rewards(self, rewards: np.ndarray) -> Self:
        return self.replace(rewards=rewards, scaling=Scaling.fit(self.observations, rewards, self.action_space))

    def sample_rows(self, key: PRNGKeyArray, batch_size: int) -> Int[Array, " batch"]:
        return jax.random.randint(key, (batch_size,), 0, self.steps)

    def batch(self, rows: Int[Array, " batch"]) -> Batch:
        def take(column: HostOrDevice) -> Array:
            return jnp.take(column, rows, axis=0, mode="clip")

        return Batch(
            observations=self.scaling.standardize(take(self.observations)),
            actions=self.action_space.encode(take(self.actions)),
            rewards=take(self.rewards) / self.scaling.reward_unit,
            next_observations=self.scaling.standardize(take(self.next_observations)),
            terminated=take(self.terminated),
            has_target=take(self.has_target),
        )

    def sample(self, key: PRNGKeyArray, batch_size: int) -> Batch:
        """Draw rows uniformly, with replacement."""
        return self.batch(self.sample_rows(key, batch_size))
