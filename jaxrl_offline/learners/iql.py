"""Implicit Q-learning, which never asks its critics about an action that was not logged."""

from __future__ import annotations

from typing import ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.scipy.stats import norm
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.learners.actor import ActorPolicy
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.greedy import best_allowed
from jaxrl_offline.learners.neural import ActorCriticLearner, Loss, bellman_loss, in_chosen_precision, loss_key
from jaxrl_offline.learners.reward_scaling import RewardScalingLearner, with_reward_unit
from jaxrl_offline.networks import Ensemble, Network, Trainable
from jaxrl_offline.policies import LabelledPolicy, Policy, takes_rows
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import Count, Level, NonNegative, Positive, static

LOG_STD_RANGE = (-5.0, 2.0)


def expectile_losses(errors: Array, expectile: ArrayLike) -> Array:
    """Return squared errors, weighted by `expectile` where they are positive and by its complement elsewhere."""
    return jnp.where(errors > 0, expectile, 1 - jnp.asarray(expectile)) * errors**2


class GaussianActor(PyTreeNode):
    """This actor is a Gaussian around a network's output squashed by tanh, with the same spread in every state."""

    mean: Network
    log_std: Float[Array, " action"]

    def log_likelihoods(self, batch: Batch) -> Float[Array, " batch"]:
        """Return the log density of each logged action, in the networks' units."""
        std = jnp.exp(jnp.clip(self.log_std, *LOG_STD_RANGE))
        return norm.logpdf(batch.actions, jnp.tanh(self.mean(batch.observations)), std).sum(axis=-1)

    def policy(self, scaling: Scaling) -> Policy:
        """Return the policy that takes the mean."""
        return ActorPolicy(scaling, self.mean)


class CategoricalActor(PyTreeNode):
    """This actor is a softmax over the allowed discrete actions."""

    logits: Network

    def log_likelihoods(self, batch: Batch) -> Float[Array, " batch"]:
        """Return the log probability of each logged action."""
        return -optax.softmax_cross_entropy(self.logits(batch.observations), batch.actions, where=batch.allowed)

    def policy(self, scaling: Scaling) -> Policy:
        """Return the policy that takes the likeliest action."""
        return ModePolicy(scaling, self.logits)


class ModePolicy(LabelledPolicy):
    """This policy always takes the allowed action that its actor finds likeliest."""

    actor: Network

    @takes_rows()
    def probabilities(self, observation: ArrayLike) -> Float[Array, "*batch labels"]:
        """Return 1 for the likeliest action and 0 for the others, or 0 for all where none is allowed."""
        allowed = self.scaling.allowed(observation)
        return best_allowed(self.actor(self.scaling.standardize(observation)), allowed)


Actor: TypeAlias = GaussianActor | CategoricalActor


class IQLState(PyTreeNode):
    """The state of IQL is a state-value network, an actor, and critics with their target networks."""

    scaling: Scaling
    value: Trainable[Network]
    actor: Trainable[Actor]
    critics: Trainable[Ensemble]
    target_critics: Ensemble


class IQL(ActorCriticLearner[IQLState], RewardScalingLearner[IQLState]):
    """Implicit Q-learning clones the actions that beat their state's value (Kostrikov, Nair and Levine, 2022)."""

    name: ClassVar[str] = "iql"
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete", "continuous")
    chunk_steps: ClassVar[int] = 200

    learning_rate: Positive = 3e-4
    expectile: Level = 0.7
    """The expectile of the logged actions' values that is taken as the state's. 0.5 values the logging policy."""
    inverse_temperature: NonNegative = 3.0
    """The actor clones each action with the weight exp(this x its advantage)."""
    max_weight: Positive = 100.0
    """The cap on that weight."""
    actor_decay_steps: Count | None = static(None)
    """If set, the actor's learning rate falls to zero along a cosine over this many steps, and then starts again."""

    def default_steps(self) -> int:
        return self.actor_decay_steps or 100_000

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None = None) -> IQLState:
        buffer = self.with_scaled_rewards(buffer)
        keys, action_size = jax.random.split(key, 2 + self.critics), buffer.action_space.size
        value = self.make_network(keys[0], buffer, 1, normalized=True)
        network, discrete = self.make_network(keys[1], buffer, action_size), isinstance(buffer.action_space, Discrete)
        actor: Actor = CategoricalActor(network) if discrete else GaussianActor(network, jnp.zeros(action_size))
        critics = self.make_critics(keys[2:], buffer)
        return IQLState(buffer.scaling, self.trainable(value), self.trainable(actor), self.trainable(critics), critics)

    @in_chosen_precision
    def step(
        self, key: PRNGKeyArray, state: IQLState, buffer: ReplayBuffer, inputs: None = None
    ) -> tuple[IQLState, Metrics]:
        batch = self.sample(key, with_reward_unit(buffer, state.scaling.reward_unit))
        value, value_metrics = self.minimize(self.value_loss, state.value, state, batch, loss_key(key))
        state, decay = state.replace(value=value), self._actor_decay(state.actor.updates_done)
        actor, actor_metrics = self.minimize(
            self.actor_loss, state.actor, state, batch, loss_key(key, 1), step_scale=decay
        )
        critics, critic_metrics = self.minimize(self.critic_loss, state.critics, state, batch, loss_key(key, 2))
        state = state.replace(
            actor=actor, critics=critics, target_critics=self.follow(critics.model, state.target_critics)
        )
        return state, value_metrics | actor_metrics | critic_metrics

    def advantages(self, value: Network, state: IQLState, batch: Batch) -> Float[Array, " batch"]:
        """Return the lowest target critic's value of each logged action, less its state's value."""
        return state.target_critics(batch.observations, batch.actions).min(axis=0) - value(batch.observations)[:, 0]

    def value_loss(self, value: Network, state: IQLState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the expectile loss of the states' values against those of the logged actions."""
        loss = batch.mean_over_targets(expectile_losses(self.advantages(value, state, batch), self.expectile))
        return loss, {"value_loss": loss}

    def actor_loss(self, actor: Actor, state: IQLState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return minus the logged actions' log likelihood, weighted by their exponentiated advantages."""
        advantages = self.advantages(state.value.model, state, batch)
        weights = jnp.minimum(jnp.exp(self.inverse_temperature * advantages), self.max_weight)
        # The critics are never fitted to a row without a target, so its advantage is a guess.
        loss = -batch.mean_over_targets(weights * actor.log_likelihoods(batch))
        return loss, {"actor_loss": loss}

    def critic_loss(self, critics: Ensemble, state: IQLState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the Bellman error, whose target is the next state's value."""
        targets = batch.backup(self.gamma, state.value.model(batch.next_observations)[:, 0])
        return bellman_loss(critics, batch, targets, state.scaling)

    def policy(self, state: IQLState) -> Policy:
        return state.actor.model.policy(state.scaling)

    def _actor_decay(self, updates_done: Array) -> ArrayLike:
        if not self.actor_decay_steps:
            return 1.0
        # Restarting keeps the actor learning however long training goes on, which no learner is told.
        return optax.cosine_decay_schedule(1.0, self.actor_decay_steps)(updates_done % self.actor_decay_steps)
