"""What CQL and EDAC take from soft actor-critic: a squashed Gaussian actor, and the tuned weight of its entropy."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.draws import normal_draws
from jaxrl_offline.learners.actor import ActorPolicy
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.neural import ActorCriticLearner, Loss, in_chosen_precision
from jaxrl_offline.learners.reward_scaling import RewardScalingLearner, with_reward_unit
from jaxrl_offline.networks import Ensemble, Network, Trainable
from jaxrl_offline.policies import Policy
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import Positive


class SACState(PyTreeNode):
    """The state of soft actor-critic is a Gaussian actor, the weight of its entropy, and critics with their targets."""

    scaling: Scaling
    actor: Trainable[Network]
    log_entropy_weight: Trainable[Array]
    critics: Trainable[Ensemble]
    target_critics: Ensemble


class SACLearner(ActorCriticLearner[Any], RewardScalingLearner[Any]):
    """This is the update of soft actor-critic (Haarnoja and others, 2018). A subclass gives the critics' loss."""

    log_std_range: ClassVar[tuple[float, float]]
    """The range to which the log of the actor's standard deviation is clipped."""

    learning_rate: Positive = 3e-4
    actor_learning_rate: Positive = 1e-4
    """The learning rate of the actor and of its entropy's weight. `learning_rate` is the critics'."""

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None = None) -> SACState:
        keys, rate = jax.random.split(key, 1 + self.critics), self.actor_learning_rate
        critics = self.make_critics(keys[1:], buffer)
        return SACState(
            scaling=self.with_scaled_rewards(buffer).scaling,
            actor=self.trainable(self.make_network(keys[0], buffer, 2 * buffer.action_space.size), rate),
            log_entropy_weight=Trainable.create(jnp.zeros(())),
            critics=self.trainable(critics),
            target_critics=critics,
        )

    @in_chosen_precision
    def step(
        self, key: PRNGKeyArray, state: SACState, buffer: ReplayBuffer, inputs: None = None
    ) -> tuple[SACState, Metrics]:
        batch_key, critic_key, actor_key = jax.random.split(key, 3)
        batch = self.sample(batch_key, with_reward_unit(buffer, state.scaling.reward_unit))
        critics, critic_metrics = self.minimize(self.critic_loss, state.critics, state, batch, critic_key)
        state = state.replace(critics=critics, target_critics=self.follow(critics.model, state.target_critics))
        rate = self.actor_learning_rate
        actor, actor_metrics = self.minimize(self.actor_loss, state.actor, state, batch, actor_key, rate)
        # This one number is no network, so it keeps plain Adam, without the user's clipping or decay.
        weight_loss = partial(self.entropy_weight_loss, entropy=actor_metrics["entropy"], batch=batch)
        log_weight, weight_metrics = state.log_entropy_weight.minimize(weight_loss, rate)
        metrics = critic_metrics | actor_metrics | weight_metrics
        return state.replace(actor=actor, log_entropy_weight=log_weight), metrics

    def draw_actions(
        self, key: PRNGKeyArray, actor: Network, observations: Float[Array, "batch features"], count: int
    ) -> tuple[Float[Array, "batch count action"], Float[Array, "batch count"]]:
        """Return Gaussian draws squashed by tanh, with their log densities."""
        mean, log_std = jnp.split(actor(observations)[:, None], 2, axis=-1)
        log_std = jnp.clip(log_std, *self.log_std_range)
        noise = normal_draws(key, (len(observations), count, mean.shape[-1]))
        unsquashed = mean + jnp.exp(log_std) * noise
        # log(1 - tanh^2), in a form that stays finite where tanh rounds to 1.
        log_slope = 2 * (math.log(2) - unsquashed - jax.nn.softplus(-2 * unsquashed))
        return jnp.tanh(unsquashed), (norm.logpdf(noise) - log_std - log_slope).sum(axis=-1)

    def critic_loss(self, critics: Ensemble, state: SACState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the critics' loss."""
        raise NotImplementedError

    def actor_loss(self, actor: Network, state: SACState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return minus the sum of the lowest critic's value of the actor's draws and their weighted entropy."""
        actions, log_densities = self.draw_actions(key, actor, batch.observations, 1)
        value = state.critics.model(batch.observations, actions[:, 0]).min(axis=0).mean()
        entropy = -log_densities.mean()
        metrics = {"actor_q": value * state.scaling.signed_reward_unit, "entropy": entropy}
        return -value - jnp.exp(state.log_entropy_weight.model) * entropy, metrics

    def entropy_weight_loss(self, log_weight: Array, entropy: Array, batch: Batch) -> Loss:
        """Return the loss that steers the actor's entropy to minus one for each action dimension."""
        return log_weight * (entropy + batch.actions.shape[-1]), {"entropy_weight": jnp.exp(log_weight)}

    def policy(self, state: SACState) -> Policy:
        return ActorPolicy(state.scaling, state.actor.model)
