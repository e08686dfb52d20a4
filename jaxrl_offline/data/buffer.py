"""The replay buffer: one immutable pytree of arrays that every learner and every seed reads."""

import logging
from functools import partial
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import Reading, Schema
from jaxrl_offline.data.spaces import ActionSpace, HostOrDevice
from jaxrl_offline.draws import row_draws
from jaxrl_offline.errors import InputError
from jaxrl_offline.platforms import by_platform
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import static

MAX_NEXT_SCORE = 1e4
"""More spreads than any of up to 10^8 rows can lie from their own mean."""


def episodes_of(rows: Int[Array, " batch"], ends: Int[Array, " episodes"]) -> Int[Array, " batch"]:
    """Find each row's episode, given the row that follows each episode."""
    search = partial(jnp.searchsorted, ends, rows, side="right")
    # Unrolled, the binary search is one kernel on an accelerator, and not a loop of them inside every step.
    return by_platform(cpu=search, accelerator=partial(search, method="scan_unrolled"))


class Batch(PyTreeNode):
    """Transitions in the networks' units. Discrete actions are one-hot."""

    observations: Float[Array, "batch features"]
    actions: Float[Array, "batch action"]
    rewards: Float[Array, " batch"]
    """More is always better: they are negated if the log is to be minimised."""
    next_observations: Float[Array, "batch features"]
    terminated: Bool[Array, " batch"]
    has_target: Bool[Array, " batch"]
    allowed: Bool[Array, "batch labels"] | None
    next_allowed: Bool[Array, "batch labels"] | None
    """None if the log allows every action everywhere."""

    def backup(self, gamma: float, next_values: Float[Array, " batch"]) -> Float[Array, " batch"]:
        """The Bellman target. Only a termination stops bootstrapping; a time-out does not."""
        return self.rewards + gamma * jnp.where(self.terminated, 0, next_values)

    def mean_over_targets(self, losses: Float[Array, "... batch"]) -> Float[Array, "..."]:
        """Average a Bellman loss over the rows that have a target."""
        return jnp.where(self.has_target, losses, 0).sum(axis=-1) / jnp.maximum(self.has_target.sum(), 1)


class ReplayBuffer(PyTreeNode):
    """A log in the user's units, one row per decision, episode after episode.

    Build one with `load_dataset` or `from_arrays`.
    """

    observations: HostOrDevice
    """NaN marks an empty cell. If the log has a `schema`, that says what each number stands for."""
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
    propensities: HostOrDevice | None = None
    """The logging policy's probability of each logged action, or its density if actions are continuous."""
    target_probabilities: HostOrDevice | None = None
    """From columns with the role `target`: by row, for each of the log's labels and then of `unlogged_labels`."""
    groups: HostOrDevice | None = None
    """By episode, the number of its group."""
    offline: HostOrDevice | None = None
    """By episode, whether its regime is offline, and not online."""
    first_rewards: HostOrDevice | None = None
    """By episode, the reward that came with its first observation, or NaN. It is evidence, and no part of a return."""
    final_observed: HostOrDevice | None = None
    """By episode, whether the observation after its last action was logged."""
    sequences: Any = None
    """The episodes as symbols. The causal learner adds this."""
    counted: Any = None
    """The count model. Tabular learners add this."""
    unlogged_labels: tuple[str, ...] = static(())
    part_of: str | None = static(None)
    """The fingerprint of the log from which `improve` took these episodes."""
    path: str | None = static(None)
    options: DataOptions = static(DataOptions())
    reading: Reading = static(Reading())

    @property
    def steps(self) -> int:
        return int(self.rewards.shape[0])

    @property
    def episodes(self) -> int:
        return int(self.episode_bounds.shape[0]) - 1

    @property
    def observation_size(self) -> int:
        """How many features networks see."""
        return self.schema.features if self.schema else int(self.observations.shape[1])

    @property
    def schema(self) -> Schema | None:
        return self.scaling.schema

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
        return self.replace(rewards=rewards, scaling=self.scaling.refit(self.observations, rewards))

    def for_learners(self) -> Self:
        """Without what only describes the file, which would otherwise recompile for each new one."""
        unread = ["propensities", "target_probabilities", "groups", "offline", "first_rewards", "final_observed"]
        if self.counted:  # The counts stand in for the rows.
            unread += ["observations", "actions", "rewards", "next_observations", "terminated", "has_target"]
            unread += ["episode_bounds", "costs"]
        plain = self.replace(options=DataOptions(), reading=Reading(), unlogged_labels=())
        return plain.replace(path=None, part_of=None, **dict.fromkeys(unread))

    def sample_rows(self, key: PRNGKeyArray, batch_size: int, copies: Array | None = None) -> Int[Array, " batch"]:
        """Uniformly, from a log that holds each episode as often as `copies` says."""
        if copies is None:
            return row_draws(key, batch_size, self.steps)
        ends = jnp.cumsum(copies * self.episode_lengths)
        draws = row_draws(key, batch_size, ends[-1])
        episodes = episodes_of(draws, ends)
        return self.first_rows[episodes] + (draws - ends[episodes]) % self.episode_lengths[episodes]

    def batch(self, rows: Int[Array, " batch"]) -> Batch:
        def take(column: HostOrDevice) -> Array:
            return jnp.take(column, rows, axis=0, mode="clip")

        observations = self.scaling.standardize(take(self.observations))
        following = self.scaling.standardize(take(self.next_observations))
        return Batch(
            observations=observations,
            actions=self.action_space.encode(take(self.actions)),
            rewards=take(self.rewards) / self.scaling.signed_reward_unit,
            # The scaling never saw an episode's final observation. An outlier there would blow up the Bellman target.
            next_observations=jnp.where(jnp.abs(following) > MAX_NEXT_SCORE, observations, following),
            terminated=take(self.terminated),
            has_target=take(self.has_target),
            allowed=self.scaling.allowed(take(self.observations)),
            next_allowed=self.scaling.allowed(take(self.next_observations)),
        )

    def sample(self, key: PRNGKeyArray, batch_size: int) -> Batch:
        """Draw rows uniformly, with replacement."""
        return self.batch(self.sample_rows(key, batch_size))


COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminated")


class GrowingBuffer(ReplayBuffer):
    """Has room for `steps` rows, and then overwrites the oldest. It can be sampled, but knows no episodes."""

    added: HostOrDevice = 0

    def with_rows(self, rows: dict[str, Array]) -> Self:
        """`rows` holds `COLUMNS`, and fits in the buffer."""
        count = len(rows["rewards"])
        places = (self.added + jnp.arange(count)) % self.steps
        columns = {name: getattr(self, name).at[places].set(rows[name]) for name in COLUMNS}
        return self.replace(**columns, added=self.added + count)

    def sample_rows(self, key: PRNGKeyArray, batch_size: int, copies: Array | None = None) -> Int[Array, " batch"]:
        return row_draws(key, batch_size, jnp.minimum(self.added, self.steps))


logger = logging.getLogger(__name__)

_BY_ROW = (
    "observations",
    "actions",
    "rewards",
    "next_observations",
    "terminated",
    "has_target",
    "costs",
    "propensities",
    "target_probabilities",
)
_BY_EPISODE = ("groups", "offline", "first_rewards", "final_observed")


def select_episodes(buffer: ReplayBuffer, chosen: np.ndarray) -> ReplayBuffer:
    """The flagged episodes, scaled afresh. Labels and bounds stay those of the whole log."""
    rows = np.repeat(chosen, buffer.episode_lengths)
    parts = {
        name: array[flags]
        for names, flags in ((_BY_ROW, rows), (_BY_EPISODE, chosen))
        for name in names
        if (array := getattr(buffer, name)) is not None
    }
    return buffer.replace(
        **parts,
        episode_bounds=np.append(0, buffer.episode_lengths[chosen].cumsum()).astype(np.int32),
        scaling=buffer.scaling.refit(parts["observations"], parts["rewards"]),
    )


def unconfounded_part(buffer: ReplayBuffer, assume_unconfounded: bool) -> ReplayBuffer:
    """Without offline episodes, whose agent saw more than the log holds."""
    if buffer.offline is None or not buffer.offline.any() or assume_unconfounded:
        return buffer
    if buffer.offline.all():
        raise InputError(
            f"{buffer.name}: every episode is offline, so its actions may be confounded. Add online episodes, see "
            "the bounds of the command confounding, or pass --assume-unconfounded."
        )
    logger.warning("%s offline episode(s) are left out, as they may be confounded.", f"{buffer.offline.sum():,}")
    return select_episodes(buffer, ~buffer.offline)


def sampling_units(buffer: ReplayBuffer) -> np.ndarray:
    """By episode, the number from 0 of the independent unit that it belongs to: its group, or else itself."""
    return np.arange(buffer.episodes) if buffer.groups is None else np.unique_inverse(buffer.groups).inverse_indices
