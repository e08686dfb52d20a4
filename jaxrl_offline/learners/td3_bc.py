"""TD3 with a cloning term in the actor's loss."""

from __future__ import annotations

from typing import ClassVar, Self

import chex
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.learners.ddpg import ActorCriticState
from jaxrl_offline.learners.neural import (
    Loss,
    bellman_loss,
    relative_mean,
)
from jaxrl_offline.learners.td3 import TD3Learner
from jaxrl_offline.networks import Ensemble, Network
from jaxrl_offline.settings import NonNegative, Positive, static


class TD3BC(TD3Learner):
    """TD3+BC trains an actor to maximise its critic while it stays near the logged actions (Fujimoto and Gu, 2021)."""

    name: ClassVar[str] = "td3_bc"
    kept_on_resume: ClassVar[tuple[str, ...]] = ("layer_norm", "averaged_policy")

    learning_rate: Positive = 3e-4
    layer_norm: bool | None = static(None)  # type: ignore[assignment]
    """Puts LayerNorm in the critics. Left at None it is on, except that a resumed run keeps what it started with."""
    averaged_policy: bool | None = static(None)  # type: ignore[assignment]
    """Acts by the target actor, a moving average that is steadier than the actor. None is as for `layer_norm`."""
    value_weight: NonNegative = 2.5
    """The weight of the critic's value against cloning (the paper's alpha). 0 only clones."""

    def resolved(self, buffer: ReplayBuffer, time_limit: int | None = None) -> Self:
        return self.replace(layer_norm=self.layer_norm is not False, averaged_policy=self.averaged_policy is not False)

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None = None) -> ActorCriticState:
        return ActorCriticState.create(key, buffer, self.resolved(buffer), self.learning_rate)

    def critic_loss(self, critics: Ensemble, state: ActorCriticState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the Bellman error, whose target is the lowest critic's value of the target actor's noisy action."""
        next_values = state.target_critics(batch.next_observations, self.target_actions(state, batch, key)).min(axis=0)
        return bellman_loss(critics, batch, batch.backup(self.gamma, next_values), state.scaling)

    def actor_loss(self, actor: Network, state: ActorCriticState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the cloning error, less the first critic's value relative to its mean size."""
        actions = jnp.tanh(actor(batch.observations))
        chex.assert_equal_shape([actions, batch.actions])
        q_values = state.critics.model[0](batch.observations, actions)
        cloning = jnp.mean((actions - batch.actions) ** 2)
        metrics = {"cloning_loss": cloning, "actor_q": q_values.mean() * state.scaling.signed_reward_unit}
        return cloning - self.value_weight * relative_mean(q_values), metrics
