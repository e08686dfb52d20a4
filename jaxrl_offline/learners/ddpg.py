"""Deep deterministic policy gradient. Nothing keeps it near the log, so on a fixed one it is a warning, not a tool."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.learners.actor import ActorPolicy
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.critics import Critics, bellman_loss, create_critics, critic_values
from jaxrl_offline.learners.neural import NeuralLearner, in_chosen_precision
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import NonNegative, Positive, Rate, Size, Widths, static


class ActorCriticState(PyTreeNode):
    scaling: Scaling
    actor: Trainable[Network]
    critics: Trainable[Critics]
    target_actor: Network
    target_critics: Critics

    @classmethod
    def create(
        cls, key: PRNGKeyArray, buffer: ReplayBuffer, hidden: tuple[int, ...], critic_count: int
    ) -> "ActorCriticState":
        actor_key, *critic_keys = jax.random.split(key, 1 + critic_count)
        actor = Network.create(actor_key, buffer.observation_size, hidden, buffer.action_space.size)
        critics = create_critics(critic_keys, buffer, hidden)
        return cls(buffer.scaling, Trainable.create(actor), Trainable.create(critics), actor, critics)

    def with_targets_moved(self, rate: float) -> "ActorCriticState":
        actor, critics = optax.incremental_update(
            (self.actor.model, self.critics.model), (self.target_actor, self.target_critics), rate
        )
        return self.replace(target_actor=actor, target_critics=critics)


class DDPG(NeuralLearner):
    """DDPG (Lillicrap and others, 2016)."""

    name: ClassVar[str] = "ddpg"
    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    learns_online: ClassVar[bool] = True
    chunk_steps: ClassVar[int] = 500

    learning_rate: Positive = 1e-3
    """The critic's."""
    actor_learning_rate: Positive = 1e-3
    target_rate: Rate = 0.005
    weight_decay: NonNegative = 0.0
    """Times half the squared norm of the critic's parameters, added to its loss."""
    hidden: Widths = static((256, 256))
    batch_size: Size = static(100)

    def default_steps(self) -> int:
        return 100_000

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None) -> ActorCriticState:
        return ActorCriticState.create(key, buffer, self.hidden, critic_count=1)

    @in_chosen_precision
    def step(
        self, key: PRNGKeyArray, state: ActorCriticState, buffer: ReplayBuffer, inputs: None
    ) -> tuple[ActorCriticState, Metrics]:
        batch = buffer.sample(key, self.batch_size)
        next_actions = jnp.tanh(state.target_actor(batch.next_observations))
        (next_values,) = critic_values(state.target_critics, batch.next_observations, next_actions)
        targets = batch.backup(self.gamma, next_values)

        def critic_loss(critics: Critics) -> tuple[Array, Metrics]:
            error, metrics = bellman_loss(critics, batch, targets, state.scaling)
            return error + self.weight_decay * optax.tree.norm(critics, squared=True) / 2, metrics

        critics, critic_metrics = state.critics.minimize(critic_loss, self.learning_rate)

        def actor_loss(actor: Network) -> tuple[Array, Metrics]:
            value = critic_values(critics.model, batch.observations, jnp.tanh(actor(batch.observations))).mean()
            return -value, {"actor_q": value * state.scaling.signed_reward_unit}

        actor, actor_metrics = state.actor.minimize(actor_loss, self.actor_learning_rate)
        state = state.replace(actor=actor, critics=critics).with_targets_moved(self.target_rate)
        return state, critic_metrics | actor_metrics

    def policy(self, state: ActorCriticState) -> ActorPolicy:
        return ActorPolicy(state.scaling, state.actor.model)

    def critic(self, state: ActorCriticState, observations: Array, actions: Array) -> Array:
        return critic_values(state.critics.model, observations, actions)[0]
