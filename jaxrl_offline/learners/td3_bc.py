"""TD3 with a cloning term in the actor's loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar, Self, TypeVar

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.draws import normal_draws, seed_key
from jaxrl_offline.learners.actor import ActorPolicy
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.ddpg import ActorCriticState
from jaxrl_offline.learners.neural import (
    ActorCriticLearner,
    Loss,
    bellman_loss,
    checked_loss,
    in_chosen_precision,
    loss_key,
)
from jaxrl_offline.networks import Ensemble, Network
from jaxrl_offline.settings import (
    NonNegative,
    Positive,
    Size,
    static,
)

Model = TypeVar("Model")


class TD3BC(ActorCriticLearner[ActorCriticState]):
    """TD3+BC trains an actor to maximise its critic while it stays near the logged actions (Fujimoto and Gu, 2021)."""

    name: ClassVar[str] = "td3_bc"
    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    chunk_steps: ClassVar[int] = 200
    kept_on_resume: ClassVar[tuple[str, ...]] = ("layer_norm", "averaged_policy")

    learning_rate: Positive = 3e-4
    layer_norm: bool | None = static(None)  # type: ignore[assignment]
    """Puts LayerNorm in the critics. Left at None it is on, except that a resumed run keeps what it started with."""
    averaged_policy: bool | None = static(None)
    """Acts by the target actor, a moving average that is steadier than the actor. None is as for `layer_norm`."""
    value_weight: NonNegative = 2.5
    """The weight of the critic's value against cloning (the paper's alpha). 0 only clones."""
    target_noise: NonNegative = 0.2
    """The standard deviation of the noise on the target's actions, as a share of half the action range."""
    target_noise_clip: NonNegative = 0.5
    """The size at which that noise is clipped."""
    actor_every: Size = static(2)
    """The number of steps between updates of the actor and the target networks."""

    def default_steps(self) -> int:
        return 100_000

    def resolved(self, buffer: ReplayBuffer, time_limit: int | None = None) -> Self:
        return self.replace(layer_norm=self.layer_norm is not False, averaged_policy=self.averaged_policy is not False)

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None = None) -> ActorCriticState:
        return ActorCriticState.create(key, buffer, self.resolved(buffer), self.learning_rate)

    @in_chosen_precision
    def step(
        self, key: PRNGKeyArray, state: ActorCriticState, buffer: ReplayBuffer, inputs: None = None
    ) -> tuple[ActorCriticState, Metrics]:
        batch_key, noise_key = jax.random.split(key)
        batch = self.sample(batch_key, buffer)
        critics, metrics = self.minimize(self.critic_loss, state.critics, state, batch, noise_key)
        state = state.replace(critics=critics)

        due = critics.updates_done % self.actor_every == 0
        loss = checked_loss(self.actor_loss)
        gradients = gradient_if(due, lambda actor: loss(actor, state, batch, loss_key(key))[0], state.actor.in_training)

        def with_actor_updated() -> ActorCriticState:
            return state.replace(actor=self.descend(state.actor, gradients, batch)).with_targets_moved(self)

        # Under vmap this is a select, which on a GPU is cheaper than the copies that a real branch would make.
        return jax.lax.cond(due, with_actor_updated, lambda: state), metrics

    def critic_loss(self, critics: Ensemble, state: ActorCriticState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the Bellman error, whose target is the lowest critic's value of the target actor's noisy action."""
        noise = self.target_noise * normal_draws(key, batch.actions.shape)
        noise = jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip)
        next_actions = jnp.clip(jnp.tanh(state.target_actor(batch.next_observations)) + noise, -1, 1)
        next_values = state.target_critics(batch.next_observations, next_actions).min(axis=0)
        return bellman_loss(critics, batch, batch.backup(self.gamma, next_values), state.scaling)

    def actor_loss(self, actor: Network, state: ActorCriticState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the cloning error, less the first critic's value relative to its mean size."""
        actions = jnp.tanh(actor(batch.observations))
        chex.assert_equal_shape([actions, batch.actions])
        q_values = state.critics.model[0](batch.observations, actions)
        value = q_values.mean() / jax.lax.stop_gradient(jnp.maximum(jnp.abs(q_values).mean(), 1e-6))
        cloning = jnp.mean((actions - batch.actions) ** 2)
        metrics = {"cloning_loss": cloning, "actor_q": q_values.mean() * state.scaling.signed_reward_unit}
        return cloning - self.value_weight * value, metrics

    def measure(self, state: ActorCriticState, buffer: ReplayBuffer, inputs: None = None) -> Metrics:
        """Return the actor's metrics, which not every step has, on one fixed batch."""
        key = seed_key(0)
        return self.actor_loss(state.actor.model, state, self.sample(key, buffer), loss_key(key))[1]

    def policy(self, state: ActorCriticState) -> ActorPolicy:
        return ActorPolicy(state.scaling, state.actor.model if self.averaged_policy is False else state.target_actor)


def gradient_if(due: Bool[Array, ""], loss: Callable[[Model], Array], model: Model) -> Model:
    """Return the gradient of `loss` if it is due. Otherwise the result is only a stand-in, and must not be applied.

    Under `vmap`, a plain `lax.cond` computes the gradient at every step and throws it away. This skips it whenever it
    is due in none of the trials.
    """
    return jax.lax.cond(_in_any_trial(due), jax.grad(loss), optax.tree.zeros_like, model)


@jax.custom_batching.custom_vmap
def _in_any_trial(flag: Array) -> Array:
    return flag


@_in_any_trial.def_vmap
def _reduce_over_trials(axis_size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _in_any_trial(flags.any()), False
