"""The replay buffer: one immutable pytree of arrays that every learner and every seed reads."""

import logging
from functools import partial
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_offline.data.observations.frames import Frames
from jaxrl_offline.data.observations.parts import Observations, take
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import Reading, Schema
from jaxrl_offline.data.spaces import ActionSpace, HostOrDevice
from jaxrl_offline.draws import row_draws
from jaxrl_offline.errors import InputError
from jaxrl_offline.platforms import by_platform
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import Level, Seed, static, validating

logger = logging.getLogger(__name__)

MAX_NEXT_SCORE = 1e4
"""More standard deviations than any of up to 10^8 rows can lie from their own mean."""
COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminated")
"""The arrays that an online agent adds to."""
_BY_ROW = (*COLUMNS, "has_target", "costs", "propensities", "target_probabilities")
_BY_EPISODE = ("groups", "offline", "first_rewards", "final_observed")


class Batch(PyTreeNode):
    """A batch holds sampled transitions in the networks' units, with discrete actions as one-hot vectors.

    In a batch of n-step transitions, all that comes after the action is taken from the last of the steps.
    """

    observations: Float[Array, "batch features"]
    actions: Float[Array, "batch action"]
    rewards: Float[Array, " batch"]
    """The action's own reward. More is always better: rewards are negated if the log is to be minimised."""
    next_observations: Float[Array, "batch features"]
    terminated: Bool[Array, " batch"]
    has_target: Bool[Array, " batch"]
    """False where a time-out hides the next observation, so that there is no Bellman target."""
    allowed: Bool[Array, "batch labels"] | None
    next_allowed: Bool[Array, "batch labels"] | None
    """Which actions may be taken. Both are None if the log allows every action everywhere."""
    later_rewards: Float[Array, "batch later"] | None = None
    """In an n-step batch, the rewards of the following steps, with 0 past the episode's end."""
    steps: Int[Array, " batch"] | None = None
    """In an n-step batch, how many steps each transition spans."""
    next_actions: Float[Array, "batch action"] | None = None
    """If they were asked for, the logged actions at the next observations."""
    has_next_action: Bool[Array, " batch"] | None = None
    """False where the log holds no next action, as at an episode's end."""

    def backup(self, gamma: float, next_values: Float[Array, " batch"]) -> Float[Array, " batch"]:
        """Return the Bellman target. Only a termination stops bootstrapping; a time-out does not."""
        if jnp.ndim(next_values):  # A column of values would be broadcast against the row of rewards.
            chex.assert_axis_dimension(next_values, -1, len(self.rewards))
        following = jnp.where(self.terminated, 0, next_values)
        if self.later_rewards is None or self.steps is None:
            return self.rewards + gamma * following
        discounts = gamma ** jnp.arange(1, 1 + self.later_rewards.shape[-1])
        return self.rewards + (discounts * self.later_rewards).sum(axis=-1) + gamma**self.steps * following

    def mean_over_targets(self, losses: Float[Array, "... batch"]) -> Float[Array, "..."]:
        """Average a Bellman loss over the rows that have a target."""
        chex.assert_axis_dimension(losses, -1, len(self.has_target))
        return jnp.where(self.has_target, losses, 0).sum(axis=-1) / jnp.maximum(self.has_target.sum(), 1)


class ReplayBuffer(PyTreeNode):
    """A replay buffer is a log in the user's units, with one row for each decision, episode after episode.

    Build one with `load_dataset` or `from_arrays`.
    """

    observations: HostOrDevice
    """NaN marks an empty cell. If the log has a `schema`, that says what each number stands for.

    Images stay uint8 arrays of their own shape, in a dictionary if the observation has several parts."""
    actions: HostOrDevice
    rewards: HostOrDevice
    next_observations: HostOrDevice
    """A row that ends an episode repeats its own observation here when the log holds no later one.

    It is None in a log with images, which stores no frame twice: see `next_observations_at`."""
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
    """By episode, True if its regime is offline, and False if it is online."""
    first_rewards: HostOrDevice | None = None
    """By episode, the reward that came with its first observation, or NaN. It is evidence, and no part of a return."""
    final_observed: HostOrDevice | None = None
    """By episode, whether the observation after its last action was logged."""
    frames: Frames | None = None
    """In a log with images, where to find the next observations."""
    unlogged_labels: tuple[str, ...] = static(())
    part_of: str | None = static(None)
    """The fingerprint of the log from which `improve` took these episodes."""
    path: str | None = static(None)
    options: DataOptions = static(DataOptions())
    reading: Reading = static(Reading())

    @property
    def steps(self) -> int:
        """The number of rows."""
        return int(self.rewards.shape[0])

    @property
    def episodes(self) -> int:
        """The number of episodes."""
        return int(self.episode_bounds.shape[0]) - 1

    @property
    def observation_size(self) -> int:
        """The number of features in a standardised observation, which is what networks see."""
        return self.schema.features if self.schema else int(self.observations.shape[1])

    @property
    def schema(self) -> Schema | None:
        """The names and categories of the observation's columns, if the log has them."""
        return self.scaling.schema

    @property
    def action_space(self) -> ActionSpace:
        """The labels of discrete actions, or the bounds of continuous ones."""
        return self.scaling.action_space

    @property
    def first_rows(self) -> HostOrDevice:
        """The number of each episode's first row."""
        return self.episode_bounds[:-1]

    @property
    def last_rows(self) -> HostOrDevice:
        """The number of each episode's last row."""
        return self.episode_bounds[1:] - 1

    @property
    def episode_lengths(self) -> HostOrDevice:
        """The number of rows in each episode."""
        return self.episode_bounds[1:] - self.episode_bounds[:-1]

    @property
    def name(self) -> str:
        """What messages call this log."""
        return self.path or "The data"

    @property
    def narrow(self) -> Self:
        """The log with rows of numbers as observations, to compare them by. A short summary stands for any images."""
        if self.frames is None:
            return self
        rows = {"observations": self.frames.summaries, "next_observations": self.frames.next_summaries}
        return self.replace(**rows, scaling=self.scaling.narrow, frames=None)

    def next_observations_at(self, rows: Any = slice(None)) -> Observations:
        """Return the next observations of some rows, by default of all, in the form that `observations` has."""
        if self.frames is not None:
            return self.frames.following(self.observations, rows)
        return _take(self.next_observations, rows) if isinstance(rows, jax.Array) else self.next_observations[rows]

    def refuse_images(self, user: str, way_out: str) -> None:
        """Refuse a log with images on behalf of `user`, which cannot take them."""
        if self.frames is not None:
            raise InputError(f"{self.name} has images, which {user} cannot use. {way_out}")

    @validating
    def split(self, share: Level, seed: Seed = 0) -> tuple["ReplayBuffer", "ReplayBuffer"]:
        """Split the log at random into two, keeping each episode and each group whole.

        Args:
            share: The fraction of episodes, or of groups if the log has them, that goes to the first part.
            seed: Fixes the split.

        Returns:
            The two parts. Each has its own scaling.
        """
        units = sampling_units(self)
        count, kind = int(units.max()) + 1, "episode(s)" if self.groups is None else "group(s)"
        if not 0 < (size := round(share * count)) < count:
            way_out = "Choose a share nearer 0.5." if count > 1 else "Splitting needs at least 2."
            raise InputError(
                f"{self.name} has {count:,} {kind}, so a share of {share:g} leaves a part empty. {way_out}"
            )
        in_first = (np.random.default_rng(seed).permutation(count) < size)[units]
        return select_episodes(self, in_first), select_episodes(self, ~in_first)

    def with_action_space(self, action_space: ActionSpace) -> Self:
        """Return the log with other action labels or bounds."""
        return self.replace(scaling=self.scaling.replace(action_space=action_space))

    def with_rewards(self, rewards: np.ndarray) -> Self:
        """Return the log with other rewards, scaled afresh."""
        return self.replace(rewards=rewards, scaling=self.scaling.refit(self.narrow.observations, rewards))

    def for_learners(self) -> Self:
        """Return the log without what only describes its file, for each of which `jit` would compile anew."""
        unread = ["propensities", "target_probabilities", "groups", "offline", "first_rewards", "final_observed"]
        plain = self.replace(options=DataOptions(), reading=Reading(), unlogged_labels=())
        return plain.replace(path=None, part_of=None, **dict.fromkeys(unread))

    def sample(self, key: PRNGKeyArray, batch_size: int, n_step: int = 1) -> Batch:
        """Draw transitions uniformly and with replacement, each of up to `n_step` steps of one episode."""
        return self.batch(self.sample_rows(key, batch_size), n_step)

    def sample_rows(
        self, key: PRNGKeyArray, batch_size: int, bootstrap_counts: Array | None = None
    ) -> Int[Array, " batch"]:
        """Draw row numbers uniformly, from a log that holds each episode as often as `bootstrap_counts` says."""
        if bootstrap_counts is None:
            return row_draws(key, batch_size, self.steps)
        ends = jnp.cumsum(bootstrap_counts * self.episode_lengths)
        draws = row_draws(key, batch_size, ends[-1])
        episodes = episodes_of(draws, ends)
        return self.first_rows[episodes] + (draws - ends[episodes]) % self.episode_lengths[episodes]

    def batch(self, rows: Int[Array, " batch"], n_step: int = 1, next_actions: bool = False) -> Batch:
        """Return the transitions that start at the given rows, each of up to `n_step` steps of one episode.

        With `next_actions`, the batch also holds the logged action that follows each.
        """
        last, later_rewards, steps = rows, None, None
        if n_step > 1:
            later = rows[:, None] + jnp.arange(1, n_step)
            reached = jnp.cumprod(self._continues(rows, later) & _take(self.has_target, later), axis=1, dtype=jnp.int32)
            later_rewards = reached * _take(self.rewards, later) / self.scaling.signed_reward_unit
            last = rows + reached.sum(axis=1)
            steps = 1 + last - rows

        observations = self.scaling.standardize(_take(self.observations, rows))
        following = self.scaling.standardize(self.next_observations_at(jnp.asarray(last)))
        return Batch(
            observations=observations,
            actions=self.action_space.encode(_take(self.actions, rows)),
            rewards=_take(self.rewards, rows) / self.scaling.signed_reward_unit,
            # The scaling never saw an episode's final observation. An outlier there would blow up the Bellman target.
            next_observations=jnp.where(jnp.abs(following) > MAX_NEXT_SCORE, observations, following),
            terminated=_take(self.terminated, last),
            has_target=_take(self.has_target, last),
            allowed=self.scaling.allowed(_take(self.observations, rows)),
            next_allowed=self.scaling.allowed(self.next_observations_at(jnp.asarray(last))),
            later_rewards=later_rewards,
            steps=steps,
            next_actions=self.action_space.encode(_take(self.actions, last + 1)) if next_actions else None,
            has_next_action=self._continues(rows, last[:, None] + 1)[:, 0] if next_actions else None,
        )

    def _continues(self, rows: Int[Array, " batch"], later: Int[Array, "batch later"]) -> Bool[Array, "batch later"]:
        """Return whether each of the `later` rows carries on from the one before it."""
        arrived, observed = _take(self.narrow.next_observations, later - 1), _take(self.narrow.observations, later)
        # Rows can be missing within an episode, and an online agent's buffer marks no time-outs.
        unbroken = jnp.isclose(arrived, observed, rtol=1e-4, atol=1e-6, equal_nan=True).all(axis=-1)
        ongoing = ~_take(self.terminated, later - 1) & (later < self._ends(rows)[:, None])
        return unbroken & ongoing

    def _ends(self, rows: Int[Array, " batch"]) -> Int[Array, " batch"]:
        """Return, for each row, the first later row that surely belongs to another episode."""
        ends = jnp.asarray(self.episode_bounds[1:])
        return ends[episodes_of(rows, ends)]


class GrowingBuffer(ReplayBuffer):
    """An online agent's buffer keeps its shapes as it fills, and then overwrites its oldest rows.

    It can be sampled, but knows no episodes.
    """

    added: HostOrDevice = 0
    log: ReplayBuffer | None = None
    """A fixed log that batches are drawn from as well. Its rows are numbered -1, -2 and so on, which only `batch`
    understands."""
    log_share: float = static(0.0)
    """The share of each batch that comes from that log."""

    def with_rows(self, rows: dict[str, Array]) -> Self:
        """Return the buffer with new rows, which hold `COLUMNS` and are no more than it has room for."""
        count = len(rows["rewards"])
        places = (self.added + jnp.arange(count)) % self.steps
        columns = {name: getattr(self, name).at[places].set(rows[name]) for name in COLUMNS}
        return self.replace(**columns, added=self.added + count)

    def sample_rows(
        self, key: PRNGKeyArray, batch_size: int, bootstrap_counts: Array | None = None
    ) -> Int[Array, " batch"]:
        """Draw row numbers uniformly among the rows that have been filled, and a fixed share among the log's."""
        filled = jnp.minimum(self.added, self.steps)
        if self.log is None:
            return row_draws(key, batch_size, filled)
        from_log = np.arange(batch_size) < round(self.log_share * batch_size)
        rows = row_draws(key, batch_size, jnp.where(from_log, self.log.steps, filled))
        return jnp.where(from_log, -1 - rows, rows)

    def batch(self, rows: Int[Array, " batch"], n_step: int = 1, next_actions: bool = False) -> Batch:
        """Return the transitions that start at the given rows, of which the negative ones are the log's."""
        own = super().batch(jnp.maximum(rows, 0), n_step, next_actions)
        if self.log is None:
            return own
        logged = self.log.replace(scaling=self.scaling).batch(jnp.maximum(-1 - rows, 0), n_step, next_actions)
        return jax.tree.map(lambda *either: jax.vmap(jnp.where)(rows < 0, *either), logged, own)

    def _ends(self, rows: Int[Array, " batch"]) -> Int[Array, " batch"]:
        next_to_write = self.added % self.steps
        return jnp.where(rows < next_to_write, next_to_write, self.steps)


def episodes_of(rows: Int[Array, " batch"], ends: Int[Array, " episodes"]) -> Int[Array, " batch"]:
    """Find each row's episode, given the row that follows each episode."""
    search = partial(jnp.searchsorted, ends, rows, side="right")
    # Unrolled, the binary search is one kernel on an accelerator, and not a loop of them inside every step.
    return by_platform(cpu=search, accelerator=partial(search, method="scan_unrolled"))


def select_episodes(buffer: ReplayBuffer, chosen: np.ndarray) -> ReplayBuffer:
    """Return the flagged episodes, scaled afresh. Labels and bounds stay those of the whole log."""
    rows = np.repeat(chosen, buffer.episode_lengths)
    parts = {
        name: take(array, flags)
        for names, flags in ((_BY_ROW, rows), (_BY_EPISODE, chosen))
        for name in names
        if (array := getattr(buffer, name)) is not None
    }
    if frames := buffer.frames:
        kept, summaries = np.flatnonzero(rows), (frames.summaries[rows], frames.next_summaries[rows])
        parts["frames"] = Frames.of(parts["observations"], *summaries, lambda at: buffer.next_observations_at(kept[at]))
    bounds = np.append(0, buffer.episode_lengths[chosen].cumsum()).astype(np.int32)
    return buffer.replace(**parts, episode_bounds=bounds).with_rewards(parts["rewards"])


def observations_seen(buffer: ReplayBuffer, places: np.ndarray) -> Observations:
    """Return the observation of each row in `places`, where the log's length plus i stands for row i's next one."""
    are_next, found = places >= buffer.steps, take(jax.device_get(buffer.observations), places % buffer.steps)
    following = buffer.next_observations_at(places[are_next] - buffer.steps)
    for array, later in zip(jax.tree.leaves(found), jax.tree.leaves(following), strict=True):
        array[are_next] = later
    return found


def unconfounded_part(buffer: ReplayBuffer, assume_unconfounded: bool) -> ReplayBuffer:
    """Return the log without its offline episodes, whose agent saw more than the log holds."""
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
    """Return the number, from 0, of each episode's independent unit: its group, or else itself."""
    return np.arange(buffer.episodes) if buffer.groups is None else np.unique_inverse(buffer.groups).inverse_indices


def _take(column: HostOrDevice, rows: Array) -> Any:
    return jax.tree.map(lambda array: jnp.take(array, rows, axis=0, mode="clip"), column)
