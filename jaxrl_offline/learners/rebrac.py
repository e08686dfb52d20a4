"""Revisited behaviour-regularised actor-critic: TD3 with a cloning penalty on both the actor and the Bellman target."""

from __future__ import annotations

from typing import ClassVar

import chex
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.learners.ddpg import ActorCriticState
from jaxrl_offline.learners.neural import Loss, bellman_loss, relative_mean
from jaxrl_offline.learners.reward_scaling import RewardScalingLearner
from jaxrl_offline.learners.td3 import TD3Learner
from jaxrl_offline.networks import Ensemble, Network
from jaxrl_offline.settings import NonNegative, Widths, static


class ReBRAC(TD3Learner, RewardScalingLearner[ActorCriticState]):
    """ReBRAC is TD3+BC with deeper, normalised critics that also penalise leaving the log (Tarasov and others, 2023).

    Its critics' values include that penalty, so they are no estimate of the return.
    """

    name: ClassVar[str] = "rebrac"

    hidden: Widths = static((256, 256, 256))
    layer_norm: bool = static(True)
    actor_penalty: NonNegative = 0.4
    """The weight of the actor's squared distance from the logged action, against the critics' relative value."""
    critic_penalty: NonNegative = 0.01
    """The weight of the next action's squared distance from the logged one, which lowers the Bellman target."""

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None = None) -> ActorCriticState:
        return ActorCriticState.create(key, self.with_scaled_rewards(buffer), self, self.learning_rate)

    def sample(self, key: PRNGKeyArray, buffer: ReplayBuffer) -> Batch:
        return buffer.batch(buffer.sample_rows(key, self.batch_size), self.n_step, next_actions=True)

    def critic_loss(self, critics: Ensemble, state: ActorCriticState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the Bellman error of TD3, less the penalty on the next action wherever the log holds one."""
        assert batch.next_actions is not None and batch.has_next_action is not None
        next_actions = self.target_actions(state, batch, key)
        distances = jnp.where(batch.has_next_action, ((next_actions - batch.next_actions) ** 2).sum(axis=-1), 0)
        next_values = state.target_critics(batch.next_observations, next_actions).min(axis=0)
        targets = batch.backup(self.gamma, next_values - self.critic_penalty * distances)
        return bellman_loss(critics, batch, targets, state.scaling)

    def actor_loss(self, actor: Network, state: ActorCriticState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the weighted distance from the logged actions, less the lowest critic's relative value."""
        actions = jnp.tanh(actor(batch.observations))
        chex.assert_equal_shape([actions, batch.actions])
        q_values = state.critics.model(batch.observations, actions).min(axis=0)
        cloning = ((actions - batch.actions) ** 2).sum(axis=-1).mean()
        metrics = {"cloning_loss": cloning, "actor_q": q_values.mean() * state.scaling.signed_reward_unit}
        return self.actor_penalty * cloning - relative_mean(q_values), metrics
