"""TD3 with a cloning term in the actor's loss."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.draws import normal_draws, seed_key
from jaxrl_offline.learners.actor import ActorPolicy
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.critics import bellman_loss, critic_values
from jaxrl_offline.learners.ddpg import ActorCriticState
from jaxrl_offline.learners.neural import NeuralLearner, in_chosen_precision
from jaxrl_offline.networks import Network
from jaxrl_offline.settings import NonNegative, Positive, Rate, Size, Widths, static


class TD3BC(NeuralLearner):
    """TD3+BC (Fujimoto and Gu, 2021)."""

    name: ClassVar[str] = "td3_bc"
    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    chunk_steps: ClassVar[int] = 200

    learning_rate: Positive = 3e-4
    target_rate: Rate = 0.005
    value_weight: NonNegative = 2.5
    """Of the critic's value against cloning (the paper's alpha). 0 only clones."""
    target_noise: NonNegative = 0.2
    """On the target's actions, as a share of half the action range."""
    target_noise_clip: NonNegative = 0.5
    actor_every: Size = static(2)
    """Steps between updates of the actor and the target networks."""
    hidden: Widths = static((256, 256))
    batch_size: Size = static(256)

    def default_steps(self) -> int:
        return 100_000

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None) -> ActorCriticState:
        return ActorCriticState.create(key, buffer, self.hidden, critic_count=2)

    @in_chosen_precision
    def step(
        self, key: PRNGKeyArray, state: ActorCriticState, buffer: ReplayBuffer, inputs: None
    ) -> tuple[ActorCriticState, Metrics]:
        batch_key, noise_key = jax.random.split(key)
        batch = buffer.sample(batch_key, self.batch_size)
        state, metrics = self._fit_critics(noise_key, state, batch)
        actors_turn = state.critics.updates_done % self.actor_every == 0
        return self._fit_actor(state, batch, actors_turn), metrics

    def measure(self, state: ActorCriticState, buffer: ReplayBuffer, inputs: None) -> Metrics:
        """The actor's figures, which not every step has, on one fixed batch."""
        return self._actor_loss(state, buffer.sample(seed_key(0), self.batch_size), state.actor.model)[1]

    def policy(self, state: ActorCriticState) -> ActorPolicy:
        return ActorPolicy(state.scaling, state.actor.model)

    def critic(self, state: ActorCriticState, observations: Array, actions: Array) -> Array:
        return critic_values(state.critics.model, observations, actions).mean(axis=0)

    def _fit_critics(
        self, key: PRNGKeyArray, state: ActorCriticState, batch: Batch
    ) -> tuple[ActorCriticState, Metrics]:
        noise = self.target_noise * normal_draws(key, batch.actions.shape)
        noise = jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip)
        next_actions = jnp.clip(jnp.tanh(state.target_actor(batch.next_observations)) + noise, -1, 1)
        next_values = critic_values(state.target_critics, batch.next_observations, next_actions).min(axis=0)
        loss = partial(bellman_loss, batch=batch, targets=batch.backup(self.gamma, next_values), scaling=state.scaling)
        critics, metrics = state.critics.minimize(loss, self.learning_rate)
        return state.replace(critics=critics), metrics

    def _fit_actor(self, state: ActorCriticState, batch: Batch, due: Array) -> ActorCriticState:
        gradients = gradient_if(due, lambda actor: self._actor_loss(state, batch, actor)[0], state.actor.model)

        def updated() -> ActorCriticState:
            actor = state.actor.descend(gradients, self.learning_rate)
            return state.replace(actor=actor).with_targets_moved(self.target_rate)

        # Under vmap this is a select, which on a GPU is cheaper than the copies that a real branch would make.
        return jax.lax.cond(due, updated, lambda: state)

    def _actor_loss(self, state: ActorCriticState, batch: Batch, actor: Network) -> tuple[Array, Metrics]:
        actions = jnp.tanh(actor(batch.observations))
        q_values = state.critics.model[0](batch.observations, actions)
        value = q_values.mean() / jax.lax.stop_gradient(jnp.maximum(jnp.abs(q_values).mean(), 1e-6))
        cloning = jnp.mean((actions - batch.actions) ** 2)
        metrics = {"cloning_loss": cloning, "actor_q": q_values.mean() * state.scaling.signed_reward_unit}
        return cloning - self.value_weight * value, metrics


Model = TypeVar("Model")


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
