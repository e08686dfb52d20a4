"""Fitted Q evaluation: the value of a fixed policy, from the log alone."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer, episodes_of
from jaxrl_offline.data.episodes import check_bellman_targets
from jaxrl_offline.data.spaces import Discrete, HostOrDevice
from jaxrl_offline.draws import seed_key
from jaxrl_offline.learners.base import Learner, Metrics
from jaxrl_offline.learners.return_range import RewardExtremes, discounted_steps
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import Count, Positive, Rate, Size, Widths, static

TIME_FEATURES = 2
FINAL_RATE_SHARE = 0.01
SLACK = 1.0
"""How far values may lie outside the possible range, in units of `value_scale`, and still count as the fit's noise.

Clipping that noise is a Bellman error too, and always in one direction.
"""


class FQEInputs(PyTreeNode):
    """The policy's actions over the log, encoded like the logged ones; probabilities if they are discrete."""

    next_actions: HostOrDevice
    """By row."""
    first_actions: HostOrDevice
    """By episode, then by draw."""
    extremes: RewardExtremes
    value_offset: Array
    value_scale: Array
    """With `value_offset`, brings values to about unit size, where the network learns best."""
    copies: HostOrDevice | None = None
    """By episode, how often a bootstrap resample holds it."""


class FQEState(PyTreeNode):
    q: Trainable[Network]
    target_q: Network


class FQE(Learner):
    """Fitted Q evaluation (Le, Voloshin and Yue, 2019), with a squared loss so that it estimates a mean."""

    name: ClassVar[str] = "fqe"
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete", "continuous")
    chunk_steps: ClassVar[int] = 500

    horizon: Count | None = static(None)
    """None is infinite."""
    logged_time: bool | None = static(None)
    """Learn each transition only at the step where it was logged. `evaluate` sets it if the log has a deadline."""
    learning_rate: Positive = 3e-3
    target_rate: Rate = 0.02
    decay_steps: Count | None = static(None)
    """Steps over which the learning rate falls, and the default budget. `evaluate` fills it in."""
    hidden: Widths = static((64, 64, 64))
    batch_size: Size = static(256)

    def default_steps(self) -> int:
        assert self.decay_steps
        return self.decay_steps

    def check(self, buffer: ReplayBuffer) -> None:
        check_bellman_targets(buffer, self.gamma, self.horizon)

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: FQEInputs) -> FQEState:
        features = buffer.observation_size + (TIME_FEATURES if self.horizon else 0)
        size = buffer.action_space.size
        inputs_size, outputs = (features, size) if isinstance(buffer.action_space, Discrete) else (features + size, 1)
        # Accelerators round products by default, and bootstrapping would multiply that error by the horizon.
        q = Network.create(key, inputs_size, self.hidden, outputs, precision="highest")
        return FQEState(Trainable.create(q), target_q=q)

    def step(
        self, key: PRNGKeyArray, state: FQEState, buffer: ReplayBuffer, inputs: FQEInputs
    ) -> tuple[FQEState, Metrics]:
        row_key, time_key = jax.random.split(key)
        rows = buffer.sample_rows(row_key, self.batch_size, inputs.copies)
        batch, steps_left = self._timed_batch(time_key, buffer, rows)
        targets = self.targets(state, buffer, inputs, rows, steps_left)

        def loss(q: Network) -> tuple[Array, Metrics]:
            q_values = self.q_values(q, buffer, inputs, batch.observations, batch.actions, steps_left)
            error = batch.mean_over_targets(((q_values - targets) / inputs.value_scale) ** 2)
            return error, {"critic_loss": error}

        decay = optax.cosine_decay_schedule(1.0, self.default_steps(), alpha=FINAL_RATE_SHARE)(state.q.updates_done)
        q, metrics = state.q.minimize(loss, self.learning_rate * decay)
        return FQEState(q, optax.incremental_update(q.model, state.target_q, self.target_rate)), metrics

    def measure(self, state: FQEState, buffer: ReplayBuffer, inputs: FQEInputs) -> Metrics:
        """The estimate: the mean value of the episodes' first states, in the rewards' units."""

        def first_value(row_and_actions: tuple[Array, Array]) -> Array:
            row, actions = row_and_actions
            observations = jnp.tile(buffer.scaling.standardize(buffer.observations[row]), (len(actions), 1))
            return self.q_values(state.target_q, buffer, inputs, observations, actions, self.full_horizon).mean()

        values = jax.lax.map(first_value, (buffer.first_rows, inputs.first_actions), batch_size=4096)
        # Clipping each noisy value before the mean would bias it wherever values lie near an end, as with rare rewards.
        mean = jnp.clip(
            jnp.average(values, weights=inputs.copies), *inputs.extremes.return_range(self.gamma, self.full_horizon)
        )
        return {"estimate": mean * buffer.scaling.reward_unit}

    @jax.jit
    def corrected(
        self, estimate: float, state: FQEState, buffer: ReplayBuffer, inputs: FQEInputs, repeats: float
    ) -> Array:
        """Add the whole log's mean Bellman error to an estimate, times `repeats`, the number of backups that add it.

        An exact regression leaves no such error, but Adam plays down rare rewards, and each backup adds it again.
        """

        def error(row: Array) -> tuple[Array, Array]:
            batch, steps_left = self._timed_batch(seed_key(row), buffer, row[None])
            return self.bellman_errors(state, buffer, inputs, row[None], steps_left), batch.has_target

        errors, has_target = jax.lax.map(error, jnp.arange(buffer.steps), batch_size=4096)
        weights, unit = has_target[:, 0], buffer.scaling.reward_unit
        if inputs.copies is not None:
            weights *= jnp.repeat(inputs.copies, buffer.episode_lengths, total_repeat_length=buffer.steps)
        low, high = inputs.extremes.return_range(self.gamma, self.full_horizon)
        return jnp.clip(estimate + repeats * jnp.average(errors[:, 0], weights=weights) * unit, low * unit, high * unit)

    @jax.jit
    def bellman_errors(
        self, state: FQEState, buffer: ReplayBuffer, inputs: FQEInputs, rows: Array, steps_left: Array
    ) -> Float[Array, " batch"]:
        """Return each row's Bellman target less its value, in the networks' reward units."""
        batch = buffer.batch(rows)
        values = self.q_values(state.target_q, buffer, inputs, batch.observations, batch.actions, steps_left)
        return self.targets(state, buffer, inputs, rows, steps_left, SLACK) - values

    @property
    def full_horizon(self) -> float:
        return self.horizon or math.inf

    def targets(
        self, state: FQEState, buffer: ReplayBuffer, inputs: FQEInputs, rows: Array, steps_left: Array, slack: float = 0
    ) -> Float[Array, " batch"]:
        """Return Bellman targets whose next values are held within `slack` of the possible range of returns."""
        batch = buffer.batch(rows)
        batch = batch.replace(rewards=batch.rewards * buffer.scaling.reward_sign)  # Values keep the user's sign.
        next_values = self.q_values(
            state.target_q, buffer, inputs, batch.next_observations, inputs.next_actions[rows], steps_left - 1
        )
        low, high = inputs.extremes.return_range(self.gamma, steps_left - 1)
        margin = slack * inputs.value_scale * (steps_left > 1)
        return batch.backup(self.gamma, jnp.clip(next_values, low - margin, high + margin))

    def q_values(
        self,
        q: Network,
        buffer: ReplayBuffer,
        inputs: FQEInputs,
        observations: Float[Array, "batch features"],
        actions: Float[Array, "batch action"],
        steps_left: ArrayLike,
    ) -> Float[Array, " batch"]:
        """Unclipped values in the networks' reward units."""
        features, share_left = [observations], jnp.ones(len(observations))
        if self.horizon:
            steps_left = share_left * steps_left
            share_left = discounted_steps(self.gamma, steps_left) / discounted_steps(self.gamma, self.horizon)
            log_share = jnp.log1p(steps_left) / math.log1p(self.horizon)
            features.append(2 * jnp.stack([share_left, log_share], axis=-1) - 1)
        if isinstance(buffer.action_space, Discrete):
            outputs = (q(*features) * actions).sum(axis=-1)
        else:
            outputs = q(*features, actions)[:, 0]
        return inputs.value_offset * share_left + inputs.value_scale * outputs

    def _timed_batch(self, key: PRNGKeyArray, buffer: ReplayBuffer, rows: Array) -> tuple[Batch, Array]:
        batch, steps_left = buffer.batch(rows), self._steps_left(key, buffer, rows)
        has_target = (batch.has_target & (steps_left > 0)) | (steps_left == 1)
        return batch.replace(has_target=has_target), jnp.maximum(steps_left, 1)

    def _steps_left(self, key: PRNGKeyArray, buffer: ReplayBuffer, rows: Array) -> Float[Array, " batch"]:
        if self.horizon and self.logged_time:
            first_rows = buffer.episode_bounds[episodes_of(rows, buffer.episode_bounds[1:])]
            return (self.horizon - (rows - first_rows)).astype(jnp.float32)
        # If dynamics do not depend on the time, any transition can teach any step, which fits far better.
        if self.horizon:
            return jax.random.randint(key, rows.shape, 1, self.horizon + 1).astype(jnp.float32)
        return jnp.full(rows.shape, jnp.inf)
