"""Implicit Q-learning, which never asks its critics about an action that was not logged."""

from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from jax.scipy.stats import norm
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.learners.actor import ActorPolicy
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.critics import Critics, bellman_loss, create_critics, critic_values
from jaxrl_offline.learners.neural import NeuralLearner, in_chosen_precision
from jaxrl_offline.learners.reward_scaling import RewardScaling, reward_unit, with_checked_reward_unit, with_reward_unit
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import Count, Level, NonNegative, Positive, Rate, Size, Widths, static

LOG_STD_RANGE = (-5.0, 2.0)


def expectile_losses(errors: Array, expectile: ArrayLike) -> Array:
    return jnp.where(errors > 0, expectile, 1 - jnp.asarray(expectile)) * errors**2


class GaussianActor(PyTreeNode):
    mean: Network
    log_std: Float[Array, " action"]
    """The same in every state."""

    def log_density(self, observations: Array, actions: Array) -> Float[Array, " batch"]:
        std = jnp.exp(jnp.clip(self.log_std, *LOG_STD_RANGE))
        return norm.logpdf(actions, jnp.tanh(self.mean(observations)), std).sum(axis=-1)


class IQLState(PyTreeNode):
    scaling: Scaling
    value: Trainable[Network]
    actor: Trainable[GaussianActor]
    critics: Trainable[Critics]
    target_critics: Critics


class IQL(NeuralLearner):
    """Implicit Q-learning (Kostrikov, Nair and Levine, 2022)."""

    name: ClassVar[str] = "iql"
    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    chunk_steps: ClassVar[int] = 200

    learning_rate: Positive = 3e-4
    target_rate: Rate = 0.005
    expectile: Level = 0.7
    """Of the logged actions' values, taken as the state's. 0.5 values the logging policy."""
    inverse_temperature: NonNegative = 3.0
    """The actor clones each action with the weight exp(this x its advantage)."""
    max_weight: Positive = 100.0
    actor_decay_steps: Count | None = static(None)
    """If set, the actor's learning rate falls to zero along a cosine over this many steps, and then starts again."""
    reward_scaling: RewardScaling = static("rms")
    hidden: Widths = static((256, 256))
    batch_size: Size = static(256)

    def default_steps(self) -> int:
        return self.actor_decay_steps or 100_000

    def prepared(self, buffer: ReplayBuffer) -> ReplayBuffer:
        return with_checked_reward_unit(buffer, self.reward_scaling)

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None) -> IQLState:
        buffer = with_reward_unit(buffer, reward_unit(buffer, self.reward_scaling))
        value_key, actor_key, *critic_keys = jax.random.split(key, 4)
        features, action_size = buffer.observation_size, buffer.action_space.size
        value = Network.create(value_key, features, self.hidden, 1)
        actor = GaussianActor(Network.create(actor_key, features, self.hidden, action_size), jnp.zeros(action_size))
        critics = create_critics(critic_keys, buffer, self.hidden)
        return IQLState(
            buffer.scaling, Trainable.create(value), Trainable.create(actor), Trainable.create(critics), critics
        )

    @in_chosen_precision
    def step(self, key: PRNGKeyArray, state: IQLState, buffer: ReplayBuffer, inputs: None) -> tuple[IQLState, Metrics]:
        batch = with_reward_unit(buffer, state.scaling.reward_unit).sample(key, self.batch_size)
        logged_values = critic_values(state.target_critics, batch.observations, batch.actions).min(axis=0)
        state, value_metrics = self._fit_value(state, batch, logged_values)
        state, actor_metrics = self._fit_actor(state, batch, logged_values)
        state, critic_metrics = self._fit_critics(state, batch)
        return state, value_metrics | actor_metrics | critic_metrics

    def policy(self, state: IQLState) -> ActorPolicy:
        return ActorPolicy(state.scaling, state.actor.model.mean)

    def critic(self, state: IQLState, observations: Array, actions: Array) -> Array:
        return critic_values(state.critics.model, observations, actions).mean(axis=0)

    def _fit_value(self, state: IQLState, batch: Batch, logged_values: Array) -> tuple[IQLState, Metrics]:
        def loss(value: Network) -> tuple[Array, Metrics]:
            errors = logged_values - value(batch.observations)[:, 0]
            error = batch.mean_over_targets(expectile_losses(errors, self.expectile))
            return error, {"value_loss": error}

        value, metrics = state.value.minimize(loss, self.learning_rate)
        return state.replace(value=value), metrics

    def _fit_actor(self, state: IQLState, batch: Batch, logged_values: Array) -> tuple[IQLState, Metrics]:
        advantages = logged_values - state.value.model(batch.observations)[:, 0]
        weights = jnp.minimum(jnp.exp(self.inverse_temperature * advantages), self.max_weight)

        def loss(actor: GaussianActor) -> tuple[Array, Metrics]:
            # The critics are never fitted to a row without a target, so its advantage is a guess.
            error = -batch.mean_over_targets(weights * actor.log_density(batch.observations, batch.actions))
            return error, {"actor_loss": error}

        rate = self.learning_rate
        if self.actor_decay_steps:
            # Restarting keeps the actor learning however long training goes on, which no learner is told.
            step_in_cycle = state.actor.updates_done % self.actor_decay_steps
            rate *= optax.cosine_decay_schedule(1.0, self.actor_decay_steps)(step_in_cycle)
        actor, metrics = state.actor.minimize(loss, rate)
        return state.replace(actor=actor), metrics

    def _fit_critics(self, state: IQLState, batch: Batch) -> tuple[IQLState, Metrics]:
        targets = batch.backup(self.gamma, state.value.model(batch.next_observations)[:, 0])
        loss = partial(bellman_loss, batch=batch, targets=targets, scaling=state.scaling)
        critics, metrics = state.critics.minimize(loss, self.learning_rate)
        target_critics = optax.incremental_update(critics.model, state.target_critics, self.target_rate)
        return state.replace(critics=critics, target_critics=target_critics), metrics
