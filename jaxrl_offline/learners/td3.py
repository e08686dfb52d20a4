"""What TD3+BC and ReBRAC take from TD3: smoothed target actions, and an actor that is updated only now and then."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.draws import normal_draws, seed_key
from jaxrl_offline.learners.actor import ActorPolicy
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.ddpg import ActorCriticState
from jaxrl_offline.learners.neural import ActorCriticLearner, Loss, checked_loss, in_chosen_precision, loss_key
from jaxrl_offline.learners.reward_scaling import with_reward_unit
from jaxrl_offline.networks import Ensemble, Network
from jaxrl_offline.settings import NonNegative, Size, static

Model = TypeVar("Model")


class TD3Learner(ActorCriticLearner[ActorCriticState]):
    """This is the update of TD3 (Fujimoto, van Hoof and Meger, 2018). A subclass gives its state and its two losses."""

    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    chunk_steps: ClassVar[int] = 200

    target_noise: NonNegative = 0.2
    """The standard deviation of the noise on the target's actions, as a share of half the action range."""
    target_noise_clip: NonNegative = 0.5
    """The size at which that noise is clipped."""
    actor_every: Size = static(2)
    """The number of steps between updates of the actor and the target networks."""
    averaged_policy: bool = static(True)
    """Acts by the target actor, a moving average that is steadier than the actor."""

    def default_steps(self) -> int:
        return 100_000

    @in_chosen_precision
    def step(
        self, key: PRNGKeyArray, state: ActorCriticState, buffer: ReplayBuffer, inputs: None = None
    ) -> tuple[ActorCriticState, Metrics]:
        batch_key, noise_key = jax.random.split(key)
        batch = self.sample(batch_key, with_reward_unit(buffer, state.scaling.reward_unit))
        critics, metrics = self.minimize(self.critic_loss, state.critics, state, batch, noise_key)
        state = state.replace(critics=critics)

        due = critics.updates_done % self.actor_every == 0
        loss = checked_loss(self.actor_loss)
        gradients = gradient_if(due, lambda actor: loss(actor, state, batch, loss_key(key))[0], state.actor.in_training)

        def with_actor_updated() -> ActorCriticState:
            return state.replace(actor=self.descend(state.actor, gradients, batch)).with_targets_moved(self)

        # Under vmap this is a select, which on a GPU is cheaper than the copies that a real branch would make.
        return jax.lax.cond(due, with_actor_updated, lambda: state), metrics

    def target_actions(self, state: ActorCriticState, batch: Batch, key: PRNGKeyArray) -> Float[Array, "batch action"]:
        """Return the target actor's actions at the next observations, with clipped noise."""
        noise = self.target_noise * normal_draws(key, batch.actions.shape)
        noise = jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip)
        return jnp.clip(jnp.tanh(state.target_actor(batch.next_observations)) + noise, -1, 1)

    def critic_loss(self, critics: Ensemble, state: ActorCriticState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the critics' loss."""
        raise NotImplementedError

    def actor_loss(self, actor: Network, state: ActorCriticState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the actor's loss."""
        raise NotImplementedError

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
