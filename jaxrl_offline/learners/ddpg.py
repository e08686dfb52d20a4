"""Deep deterministic policy gradient. Nothing keeps it near the log, so on a fixed one it is a warning, not a tool."""

from __future__ import annotations

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.learners.actor import ActorPolicy
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.neural import ActorCriticLearner, Loss, bellman_loss, in_chosen_precision, loss_key
from jaxrl_offline.networks import Ensemble, Network, Trainable
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import EnsembleSize, NonNegative, Positive, Size, static


class ActorCriticState(PyTreeNode):
    """The state of DDPG and TD3+BC is a deterministic actor and its critics, each with a target network."""

    scaling: Scaling
    actor: Trainable[Network]
    critics: Trainable[Ensemble]
    target_actor: Network
    target_critics: Ensemble

    @classmethod
    def create(
        cls, key: PRNGKeyArray, buffer: ReplayBuffer, learner: ActorCriticLearner, actor_learning_rate: float
    ) -> Self:
        """Make fresh networks from the learner's settings."""
        keys = jax.random.split(key, 1 + learner.critics)
        actor = learner.make_network(keys[0], buffer, buffer.action_space.size)
        critics = learner.make_critics(keys[1:], buffer)
        return cls(
            buffer.scaling, learner.trainable(actor, actor_learning_rate), learner.trainable(critics), actor, critics
        )

    def with_targets_moved(self, learner: ActorCriticLearner) -> Self:
        """Return the state after one Polyak step of both target networks."""
        return self.replace(
            target_actor=learner.follow(self.actor.model, self.target_actor),
            target_critics=learner.follow(self.critics.model, self.target_critics),
        )


class DDPG(ActorCriticLearner[ActorCriticState]):
    """DDPG trains a deterministic actor to maximise its critic (Lillicrap and others, 2016)."""

    name: ClassVar[str] = "ddpg"
    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    learns_online: ClassVar[bool] = True
    chunk_steps: ClassVar[int] = 500

    batch_size: Size = static(100)
    critics: EnsembleSize = static(1)
    weight_decay: NonNegative = 0.0
    """The paper's L2 penalty: this times half the squared norm of the critics' parameters is added to their loss."""
    actor_learning_rate: Positive = 1e-3
    """The actor's learning rate. `learning_rate` is the critics'."""

    def default_steps(self) -> int:
        return 100_000

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None = None) -> ActorCriticState:
        return ActorCriticState.create(key, buffer, self, self.actor_learning_rate)

    @in_chosen_precision
    def step(
        self, key: PRNGKeyArray, state: ActorCriticState, buffer: ReplayBuffer, inputs: None = None
    ) -> tuple[ActorCriticState, Metrics]:
        batch = self.sample(key, buffer)
        critics, critic_metrics = self.minimize(self.critic_loss, state.critics, state, batch, loss_key(key))
        state, rate = state.replace(critics=critics), self.actor_learning_rate
        actor, actor_metrics = self.minimize(self.actor_loss, state.actor, state, batch, loss_key(key, 1), rate)
        return state.replace(actor=actor).with_targets_moved(self), critic_metrics | actor_metrics

    def critic_loss(self, critics: Ensemble, state: ActorCriticState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the Bellman error at the target actor's actions, plus the L2 penalty."""
        next_actions = jnp.tanh(state.target_actor(batch.next_observations))
        next_values = state.target_critics(batch.next_observations, next_actions).min(axis=0)
        error, metrics = bellman_loss(critics, batch, batch.backup(self.gamma, next_values), state.scaling)
        squared_norm = optax.tree.norm([critic.params for critic in critics], squared=True)
        return error + self.weight_decay * squared_norm / 2, metrics

    def actor_loss(self, actor: Network, state: ActorCriticState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return minus the critics' mean value of the actor's actions."""
        value = state.critics.model(batch.observations, jnp.tanh(actor(batch.observations))).mean()
        return -value, {"actor_q": value * state.scaling.signed_reward_unit}

    def policy(self, state: ActorCriticState) -> ActorPolicy:
        return ActorPolicy(state.scaling, state.actor.model)

    @property
    def _decoupled_weight_decay(self) -> None:
        return None  # It is in the critics' loss.
