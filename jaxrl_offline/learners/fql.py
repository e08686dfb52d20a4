"""Flow Q-learning: a flow model clones the log, and a one-step actor stays near that flow while it maximises Q."""

from __future__ import annotations

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Box
from jaxrl_offline.draws import normal_draws
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.neural import ActorCriticLearner, Loss, bellman_loss, in_chosen_precision, relative_mean
from jaxrl_offline.learners.reward_scaling import RewardScalingLearner, with_reward_unit
from jaxrl_offline.networks import Ensemble, Network, Trainable
from jaxrl_offline.networks.network import Activation
from jaxrl_offline.policies import Policy, takes_rows
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import Fraction, NonNegative, Positive, UnrolledSteps, static


class OneStepPolicy(Policy):
    """This stochastic policy turns Gaussian noise into an action by one pass of its actor."""

    scaling: Scaling
    actor: Network

    @takes_rows(gives_actions=True)
    @jax.jit
    def act(self, observation: ArrayLike, key: PRNGKeyArray) -> Float[Array, "*batch action"]:
        """Draw an action in the user's units."""
        space, features = self.scaling.action_space, self.scaling.standardize(observation)
        assert isinstance(space, Box)
        noise = jax.random.normal(key, (*features.shape[:-1], space.size))
        return space.decode(jnp.clip(self.actor(features, noise), -1, 1))


class FQLState(PyTreeNode):
    """The state of FQL is the flow's velocity field, the one-step actor, and critics with their target networks."""

    scaling: Scaling
    velocity: Trainable[Network]
    actor: Trainable[Network]
    critics: Trainable[Ensemble]
    target_critics: Ensemble


class FQL(ActorCriticLearner[FQLState], RewardScalingLearner[FQLState]):
    """Flow Q-learning improves on a log without blurring its actions' modes together (Park, Li and Levine, 2025)."""

    name: ClassVar[str] = "fql"
    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    chunk_steps: ClassVar[int] = 100

    learning_rate: Positive = 3e-4
    activation: Activation = static("gelu")
    layer_norm: bool = static(True)
    distillation_weight: NonNegative = 1.0
    """The weight of the actor's distance from the flow's action, against the critics' value (the paper's alpha)."""
    relative_value: bool = static(True)
    """Divides that value by its mean size, so that `distillation_weight` does not depend on the size of the returns."""
    min_weight: Fraction = 0.0
    """In a Bellman target, the weight of the lowest critic against the critics' mean."""
    flow_steps: UnrolledSteps = static(10)
    """The number of Euler steps from noise to the flow's action."""

    def default_steps(self) -> int:
        return 100_000

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None = None) -> FQLState:
        keys, size = jax.random.split(key, 2 + self.critics), buffer.action_space.size
        critics = self.make_critics(keys[2:], buffer)
        return FQLState(
            scaling=self.with_scaled_rewards(buffer).scaling,
            velocity=self.trainable(self.make_network(keys[0], buffer, size, extra_inputs=size + 1)),
            actor=self.trainable(self.make_network(keys[1], buffer, size, extra_inputs=size)),
            critics=self.trainable(critics),
            target_critics=critics,
        )

    @in_chosen_precision
    def step(
        self, key: PRNGKeyArray, state: FQLState, buffer: ReplayBuffer, inputs: None = None
    ) -> tuple[FQLState, Metrics]:
        batch_key, flow_key, critic_key, actor_key = jax.random.split(key, 4)
        batch = self.sample(batch_key, with_reward_unit(buffer, state.scaling.reward_unit))
        velocity, flow_metrics = self.minimize(self.flow_loss, state.velocity, state, batch, flow_key)
        critics, critic_metrics = self.minimize(self.critic_loss, state.critics, state, batch, critic_key)
        actor, actor_metrics = self.minimize(self.actor_loss, state.actor, state, batch, actor_key)
        state = FQLState(state.scaling, velocity, actor, critics, self.follow(critics.model, state.target_critics))
        return state, flow_metrics | critic_metrics | actor_metrics

    def flow_loss(self, velocity: Network, state: FQLState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the flow-matching error, at a random point on the straight line from noise to the logged action."""
        noise_key, time_key = jax.random.split(key)
        noise = normal_draws(noise_key, batch.actions.shape)
        times = jax.random.uniform(time_key, (len(noise), 1))
        points = (1 - times) * noise + times * batch.actions
        loss = jnp.mean((velocity(batch.observations, points, times) - (batch.actions - noise)) ** 2)
        return loss, {"flow_loss": loss}

    def flow_actions(self, velocity: Network, observations: Array, noise: Array) -> Float[Array, "batch action"]:
        """Return the actions to which the flow carries the noise."""
        points = noise
        for number in range(self.flow_steps):  # Unrolled, because a loop inside a step would stall an accelerator.
            times = jnp.full((len(noise), 1), number / self.flow_steps)
            points += velocity(observations, points, times) / self.flow_steps
        return jnp.clip(points, -1, 1)

    def critic_loss(self, critics: Ensemble, state: FQLState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the Bellman error at the actor's own next actions."""
        next_actions = state.actor.model(batch.next_observations, normal_draws(key, batch.actions.shape))
        values = state.target_critics(batch.next_observations, jnp.clip(next_actions, -1, 1))
        next_values = self.min_weight * values.min(axis=0) + (1 - self.min_weight) * values.mean(axis=0)
        return bellman_loss(critics, batch, batch.backup(self.gamma, next_values), state.scaling)

    def actor_loss(self, actor: Network, state: FQLState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the weighted distance from the flow's action for the same noise, less the critics' mean value."""
        noise = normal_draws(key, batch.actions.shape)
        actions = actor(batch.observations, noise)
        distillation = jnp.mean((actions - self.flow_actions(state.velocity.model, batch.observations, noise)) ** 2)
        q_values = state.critics.model(batch.observations, jnp.clip(actions, -1, 1)).mean(axis=0)
        value = relative_mean(q_values) if self.relative_value else q_values.mean()
        metrics = {"distillation_loss": distillation, "actor_q": q_values.mean() * state.scaling.signed_reward_unit}
        return self.distillation_weight * distillation - value, metrics

    def policy(self, state: FQLState) -> OneStepPolicy:
        return OneStepPolicy(state.scaling, state.actor.model)
