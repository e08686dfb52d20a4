"""Fitted Q evaluation: the Q function of a fixed policy, learned from a log that another policy wrote.

The evaluated policy enters only through `FQEInputs`, as its actions at the log's observations. So each trial can
evaluate another policy, or another bootstrap resample of the log, in the same compiled step.
"""

from __future__ import annotations

import math
from typing import ClassVar, Literal, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer, episodes_of
from jaxrl_offline.data.episodes import check_bellman_targets, deadline, time_steps
from jaxrl_offline.data.observations.parts import take
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Discrete, HostOrDevice
from jaxrl_offline.draws import seed_key
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.neural import Loss, NeuralLearner
from jaxrl_offline.learners.return_range import RewardExtremes, discounted_steps, effective_horizon
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import Count, Positive, Rate, Widths, static

TIME_FEATURES = 2
FINAL_RATE_SHARE = 0.01
BACKUPS_PER_HORIZON = 6
MIN_STEPS = 10_000
USUAL_STEPS = 30_000
"""This is the budget that the default discount and target rate need on a log of long episodes."""
MAX_DEFAULT_STEPS = 2_000_000
BLOCK_FEATURES = 2**22
"""A pass over the log holds at most this many features at once."""
SLACK = 1.0
"""Values this far outside the possible range, in units of `value_scale`, still count as the fit's noise.

Clipping that noise is a Bellman error too, and always in one direction.
"""


class FQEInputs(PyTreeNode):
    """The inputs of one FQE trial are the evaluated policy's actions over the log, and the units of its values.

    `jaxrl_offline.fqe_inputs` makes them from a policy and a log. Continuous actions are encoded like the logged ones,
    and discrete actions are probabilities.
    """

    next_actions: HostOrDevice
    """The policy's action at each row's next observation."""
    first_actions: HostOrDevice
    """The policy's actions at the first observations, by episode and then by draw."""
    extremes: RewardExtremes
    value_offset: HostOrDevice
    value_scale: HostOrDevice
    """The offset and the scale bring values to about unit size, where the network learns best."""
    bootstrap_counts: HostOrDevice | None = None
    """How often a bootstrap resample holds each episode. None stands for the log itself."""


class FQEState(PyTreeNode):
    """The state of FQE is the Q network and its moving average, which gives the targets and the final values."""

    q: Trainable[Network]
    target_q: Network


class FQE(NeuralLearner[FQEState]):
    """Fitted Q evaluation (Le, Voloshin and Yue, 2019) learns the Q function of a given policy.

    `fit_q` and `evaluate` run it and check the fit. To step it by hand, make its `inputs` with `fqe_inputs`.
    Its loss is squared, so that it estimates a mean, and its values keep the user's sign under `minimize`.
    """

    name: ClassVar[str] = "fqe"
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete", "continuous")
    chunk_steps: ClassVar[int] = 500

    horizon: Count | None = static(None)
    """The number of steps that a return covers. None is infinite."""
    logged_time: bool | None = static(None)
    """If true, a transition teaches only the step at which it was logged. By default, if the log has a deadline."""
    learning_rate: Positive = 3e-3
    """The learning rate at the start. It falls along a cosine to 1% of this."""
    target_rate: Rate = 0.02
    """The share of the way that the target network moves at each step."""
    decay_steps: Count | None = static(None)
    """The steps over which the learning rate falls. `fit_q` and `evaluate` use their budget; by hand it is 30,000."""
    hidden: Widths = static((64, 64, 64))
    """The widths of the Q network's hidden layers."""
    bfloat16: Literal[False] = static(False)
    """FQE never rounds its products, as bootstrapping would multiply that error by the horizon."""

    @property
    def full_horizon(self) -> float:
        """Return the horizon as a number, which may be infinite."""
        return self.horizon or math.inf

    def default_steps(self) -> int:
        return self.decay_steps or USUAL_STEPS

    def steps_needed(self, buffer: ReplayBuffer) -> int:
        """Return a budget that carries rewards back over the log's effective horizon several times.

        The target network carries values back by one step in about 1 / `target_rate` updates.
        """
        horizon = effective_horizon(self.gamma, self.full_horizon, buffer)
        steps = max(MIN_STEPS, 1000 * math.ceil(BACKUPS_PER_HORIZON * horizon / self.target_rate / 1000))
        if steps > MAX_DEFAULT_STEPS:
            raise InputError(
                f"An effective horizon of {horizon:,.0f} steps needs {steps:,} FQE updates; the default budget stops "
                f"at {MAX_DEFAULT_STEPS:,}. Lower --gamma or --horizon, or pass --set steps={steps}."
            )
        return steps

    def with_clock_of(self, buffer: ReplayBuffer) -> Self:
        """Return these settings with `logged_time` decided, and with the horizon cut to any deadline of the log."""
        if not (deadline(buffer) if self.logged_time is None else self.logged_time):
            return self.replace(logged_time=False)
        longest = int(buffer.episode_lengths.max())
        last_rows = buffer.last_rows[buffer.episode_lengths == longest]
        if self.full_horizon > longest and not buffer.terminated[last_rows].all():
            raise InputError(
                f"{buffer.name}: rewards depend on the step number, and the log shows nothing after {longest} steps. "
                f"Pass --horizon {longest} or less."
            )
        return self.replace(logged_time=True, horizon=int(min(self.full_horizon, longest)))

    def check(self, buffer: ReplayBuffer) -> None:
        self._check_optimizer_at_hand()
        check_bellman_targets(buffer, self.gamma, self.horizon)
        timed = self.with_clock_of(buffer)
        if timed.logged_time and (self.logged_time, self.horizon) != (True, timed.horizon):
            raise InputError(
                f"{buffer.name}: what happens depends on the step number, which FQE must be told. Use "
                f"FQE(logged_time=True, horizon={timed.horizon})."
            )

    def inputs(self, buffer: ReplayBuffer, next_actions: np.ndarray, first_actions: np.ndarray) -> FQEInputs:
        """Return one trial's inputs, given the policy's actions as `FQEInputs` describes them."""
        returns = self._logged_returns_to_go(buffer) / buffer.scaling.reward_unit
        return FQEInputs(
            next_actions=next_actions,
            first_actions=first_actions,
            extremes=RewardExtremes.of(buffer),
            value_offset=np.float32(returns.mean()),
            value_scale=np.float32(max(returns.std(), 1)),
        )

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: FQEInputs | None = None) -> FQEState:
        _required(inputs)
        size, time_features = buffer.action_space.size, TIME_FEATURES if self.horizon else 0
        outputs, action_inputs = (size, 0) if isinstance(buffer.action_space, Discrete) else (1, size)
        q = self.make_network(key, buffer, outputs, time_features + action_inputs, normalized=True, precision="highest")
        return FQEState(self.trainable(q), target_q=q)

    def step(
        self, key: PRNGKeyArray, state: FQEState, buffer: ReplayBuffer, inputs: FQEInputs | None = None
    ) -> tuple[FQEState, Metrics]:
        # A caller's `jit` may close over NumPy arrays.
        buffer, inputs = jax.tree.map(jnp.asarray, buffer), _required(jax.tree.map(jnp.asarray, inputs))
        row_key, time_key = jax.random.split(key)
        rows = buffer.sample_rows(row_key, self.batch_size, inputs.bootstrap_counts)
        batch, steps_left = self._timed_batch(time_key, buffer, rows)
        targets = self.targets(state, buffer, inputs, rows, steps_left)
        gradients, metrics = jax.grad(self.critic_loss, has_aux=True)(
            state.q.in_training, batch, steps_left, targets, buffer.scaling, inputs
        )
        decay = optax.cosine_decay_schedule(1.0, self.default_steps(), alpha=FINAL_RATE_SHARE)(state.q.updates_done)
        q = self.descend(state.q, gradients, batch, step_scale=decay)
        return FQEState(q, optax.incremental_update(q.model, state.target_q, self.target_rate)), metrics

    def critic_loss(
        self,
        q: Network,
        batch: Batch,
        steps_left: Float[Array, " batch"],
        targets: Float[Array, " batch"],
        scaling: Scaling,
        inputs: FQEInputs,
    ) -> Loss:
        """Return the mean squared Bellman error, in units of `inputs.value_scale`, and the metrics to report."""
        q_values = self.q_values(q, scaling, inputs, batch.observations, batch.actions, steps_left)
        chex.assert_equal_shape([q_values, targets, steps_left, batch.has_target])
        error = batch.mean_over_targets(((q_values - targets) / inputs.value_scale) ** 2)
        return error, {"critic_loss": error}

    def targets(
        self,
        state: FQEState,
        buffer: ReplayBuffer,
        inputs: FQEInputs,
        rows: Int[Array, " batch"],
        steps_left: Float[Array, " batch"],
        slack: float = 0,
    ) -> Float[Array, " batch"]:
        """Return Bellman targets whose next values are held within `slack` of the possible range of returns."""
        chex.assert_shape(inputs.next_actions, (buffer.steps, buffer.action_space.size))
        batch = buffer.batch(rows)
        batch = batch.replace(rewards=batch.rewards * buffer.scaling.reward_sign)  # Values keep the user's sign.
        next_values = self.q_values(
            state.target_q, buffer.scaling, inputs, batch.next_observations, inputs.next_actions[rows], steps_left - 1
        )
        low, high = inputs.extremes.return_range(self.gamma, steps_left - 1)
        margin = slack * inputs.value_scale * (steps_left > 1)
        return batch.backup(self.gamma, jnp.clip(next_values, low - margin, high + margin))

    def q_values(
        self,
        q: Network,
        scaling: Scaling,
        inputs: FQEInputs,
        observations: Float[Array, "batch features"],
        actions: Float[Array, "batch action"],
        steps_left: ArrayLike,
    ) -> Float[Array, " batch"]:
        """Return the values of standardised observations and encoded actions, in units of `scaling.reward_unit`."""
        features, share_left = [observations], jnp.ones(len(observations))
        if self.horizon:
            steps_left = share_left * steps_left
            share_left = discounted_steps(self.gamma, steps_left) / discounted_steps(self.gamma, self.horizon)
            log_share = jnp.log1p(steps_left) / math.log1p(self.horizon)
            features.append(2 * jnp.stack([share_left, log_share], axis=-1) - 1)
        if isinstance(scaling.action_space, Discrete):
            outputs = (q(*features) * actions).sum(axis=-1)
        else:
            outputs = q(*features, actions)[:, 0]
        return inputs.value_offset * share_left + inputs.value_scale * outputs

    def measure(self, state: FQEState, buffer: ReplayBuffer, inputs: FQEInputs | None = None) -> Metrics:
        """Return the metric `estimate`: the mean value of the episodes' first states, in the user's units."""
        scaling, inputs = buffer.scaling, _required(inputs)

        def first_value(observation_and_actions: tuple[Array, Array]) -> Array:
            observation, actions = observation_and_actions
            observations = jnp.tile(scaling.standardize(observation), (len(actions), 1))
            return self.q_values(state.target_q, scaling, inputs, observations, actions, self.full_horizon).mean()

        firsts = take(jax.tree.map(jnp.asarray, buffer.observations), buffer.first_rows), inputs.first_actions
        values = jax.lax.map(first_value, firsts, batch_size=rows_at_once(buffer, 4096))
        # Clipping each noisy value before the mean would bias it wherever values lie near an end, as with rare rewards.
        mean = jnp.average(values, weights=inputs.bootstrap_counts)
        low, high = inputs.extremes.return_range(self.gamma, self.full_horizon)
        return {"estimate": jnp.clip(mean, low, high) * scaling.reward_unit}

    @jax.jit
    def bellman_errors(
        self, state: FQEState, buffer: ReplayBuffer, inputs: FQEInputs, rows: Array, steps_left: Array
    ) -> Float[Array, " batch"]:
        """Return each row's Bellman target less its value, in units of `scaling.reward_unit`."""
        batch = buffer.batch(rows)
        values = self.q_values(state.target_q, buffer.scaling, inputs, batch.observations, batch.actions, steps_left)
        return self.targets(state, buffer, inputs, rows, steps_left, SLACK) - values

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

        errors, has_target = jax.lax.map(error, jnp.arange(buffer.steps), batch_size=rows_at_once(buffer, 4096))
        weights, unit = has_target[:, 0], buffer.scaling.reward_unit
        if inputs.bootstrap_counts is not None:
            weights *= jnp.repeat(inputs.bootstrap_counts, buffer.episode_lengths, total_repeat_length=buffer.steps)
        low, high = inputs.extremes.return_range(self.gamma, self.full_horizon)
        return jnp.clip(estimate + repeats * jnp.average(errors[:, 0], weights=weights) * unit, low * unit, high * unit)

    def _timed_batch(self, key: PRNGKeyArray, buffer: ReplayBuffer, rows: Array) -> tuple[Batch, Array]:
        """Return the rows' transitions and the steps left at each. A last step's target is its reward alone."""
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

    def _logged_returns_to_go(self, buffer: ReplayBuffer) -> np.ndarray:
        """Return rough values of the behaviour policy, by row. They only set the network's units."""
        from scipy.signal import lfilter

        # One geometric discount stands in for gamma and the horizon together.
        gamma = 1 - 1 / float(discounted_steps(self.gamma, self.full_horizon))
        through_the_log = np.append(lfilter([1], [1, -gamma], buffer.rewards[::-1].astype(np.float64))[::-1], 0)
        after_a_time_out = buffer.rewards.mean(dtype=np.float64) / (1 - gamma * (1 - buffer.terminated.mean()))
        tails = np.where(buffer.terminated[buffer.last_rows], 0, after_a_time_out)
        corrections = np.repeat(tails - through_the_log[buffer.last_rows + 1], buffer.episode_lengths)
        rows_left = np.repeat(buffer.episode_lengths, buffer.episode_lengths) - time_steps(buffer)
        return through_the_log[:-1] + gamma**rows_left * corrections


def rows_at_once(buffer: ReplayBuffer, most: int) -> int:
    """Return how many rows a pass over the log takes together: `most`, halved until their features fit a block."""
    while most > 1 and most * buffer.observation_size > BLOCK_FEATURES:
        most //= 2
    return most


def _required(inputs: FQEInputs | None) -> FQEInputs:
    if not isinstance(inputs, FQEInputs):
        raise InputError("FQE needs the policy to evaluate. Use fit_q, or pass it the result of fqe_inputs.")
    return inputs
