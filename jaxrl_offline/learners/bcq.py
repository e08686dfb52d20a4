"""Batch-constrained Q-learning for continuous actions. Inside the networks, actions lie in [-1, 1]."""

from __future__ import annotations

from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Box
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.neural import ActorCriticLearner, Loss, bellman_loss, in_chosen_precision
from jaxrl_offline.learners.vae import VAE, generate_actions
from jaxrl_offline.networks import Ensemble, Network, Trainable
from jaxrl_offline.policies import Policy, takes_rows
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import Fraction, NonNegative, Size, Widths, static


def soft_clipped_value(q_values: Float[Array, "critics batch candidates"], min_weight: float) -> Float[Array, " batch"]:
    """Return the value of the best candidate action, leaning toward the most pessimistic critic."""
    blended = min_weight * q_values.min(axis=0) + (1 - min_weight) * q_values.max(axis=0)
    return blended.max(axis=-1)


def perturb(network: Network, observations: Array, actions: Array, max_perturbation: ArrayLike) -> Array:
    """Move actions as the perturbation network says, by at most `max_perturbation` and within their range."""
    return jnp.clip(actions + max_perturbation * jnp.tanh(network(observations, actions)), -1, 1)


class BCQPolicy(Policy):
    """This stochastic policy generates candidate actions, perturbs them, and takes the first critic's favourite."""

    scaling: Scaling
    decoder: Network
    perturbation: Network
    critic: Network
    max_perturbation: Array
    candidates: int = struct.field(pytree_node=False)

    @takes_rows(gives_actions=True)
    @jax.jit
    def act(self, observation: ArrayLike, key: PRNGKeyArray) -> Float[Array, "*batch action"]:
        """Draw an action in the user's units."""
        space = self.scaling.action_space
        assert isinstance(space, Box)
        observations = self.scaling.standardize(observation)[..., None, :]
        actions = generate_actions(key, self.decoder, observations, self.candidates)
        actions = perturb(self.perturbation, observations, actions, self.max_perturbation)
        best = self.critic(observations, actions).argmax(axis=-2, keepdims=True)
        return space.decode(jnp.take_along_axis(actions, best, axis=-2)[..., 0, :])


class BCQState(PyTreeNode):
    """The state of BCQ is its VAE, critics and perturbation network, with target networks of the last two."""

    scaling: Scaling
    vae: Trainable[VAE]
    critics: Trainable[Ensemble]
    perturbation: Trainable[Network]
    target_critics: Ensemble
    target_perturbation: Network


class BCQ(ActorCriticLearner[BCQState]):
    """Batch-constrained Q-learning chooses among actions like the logged ones (Fujimoto, Meger and Precup, 2019)."""

    name: ClassVar[str] = "bcq"
    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    chunk_steps: ClassVar[int] = 100

    batch_size: Size = static(100)
    max_perturbation: Fraction = 0.05
    """How far the policy may move a generated action, as a share of half the action range (the paper's Phi)."""
    min_weight: Fraction = 0.75
    """The weight of the most pessimistic critic in the target (the paper's lambda)."""
    kl_weight: NonNegative = 0.5
    """The weight of the KL term in the VAE's loss."""
    vae_hidden: Widths | None = static(None)
    """The hidden layers of the VAE's encoder and decoder. By default they are those of `hidden`."""
    target_candidates: Size = static(10)
    """The number of actions generated at each next state, of which the target takes the best."""
    acting_candidates: Size = static(100)
    """The number of actions among which the policy chooses."""

    def default_steps(self) -> int:
        return 100_000

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None = None) -> BCQState:
        keys, action_size = jax.random.split(key, 2 + self.critics), buffer.action_space.size
        vae = VAE.create(keys[0], action_size, partial(self.make_network, buffer=buffer, hidden=self.vae_hidden))
        perturbation = self.make_network(keys[1], buffer, action_size, extra_inputs=action_size)
        critics = self.make_critics(keys[2:], buffer)
        return BCQState(
            scaling=buffer.scaling,
            vae=self.trainable(vae),
            critics=self.trainable(critics),
            perturbation=self.trainable(perturbation),
            target_critics=critics,
            target_perturbation=perturbation,
        )

    @in_chosen_precision
    def step(
        self, key: PRNGKeyArray, state: BCQState, buffer: ReplayBuffer, inputs: None = None
    ) -> tuple[BCQState, Metrics]:
        batch_key, vae_key, critic_key, actor_key = jax.random.split(key, 4)
        batch = self.sample(batch_key, buffer)
        vae, vae_metrics = self.minimize(self.vae_loss, state.vae, state, batch, vae_key)
        state = state.replace(vae=vae)
        critics, critic_metrics = self.minimize(self.critic_loss, state.critics, state, batch, critic_key)
        state = state.replace(critics=critics, target_critics=self.follow(critics.model, state.target_critics))
        actor, actor_metrics = self.minimize(self.perturbation_loss, state.perturbation, state, batch, actor_key)
        state = state.replace(
            perturbation=actor, target_perturbation=self.follow(actor.model, state.target_perturbation)
        )
        return state, vae_metrics | critic_metrics | actor_metrics

    def vae_loss(self, vae: VAE, state: BCQState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the VAE's reconstruction error plus its weighted KL."""
        return vae.negative_elbo(key, batch, self.kl_weight)

    def critic_loss(self, critics: Ensemble, state: BCQState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the Bellman error, whose target takes the best of several generated and perturbed actions."""
        next_observations = batch.next_observations[:, None]
        next_actions = generate_actions(key, state.vae.model.decoder, next_observations, self.target_candidates)
        next_actions = perturb(state.target_perturbation, next_observations, next_actions, self.max_perturbation)
        next_values = soft_clipped_value(state.target_critics(next_observations, next_actions), self.min_weight)
        return bellman_loss(critics, batch, batch.backup(self.gamma, next_values), state.scaling)

    def perturbation_loss(self, network: Network, state: BCQState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return minus the first critic's value of generated actions after their perturbation."""
        generated = generate_actions(key, state.vae.model.decoder, batch.observations)
        actions = perturb(network, batch.observations, generated, self.max_perturbation)
        value = state.critics.model[0](batch.observations, actions).mean()
        return -value, {"perturbed_q": value * state.scaling.signed_reward_unit}

    def policy(self, state: BCQState) -> BCQPolicy:
        return BCQPolicy(
            scaling=state.scaling,
            decoder=state.vae.model.decoder,
            perturbation=state.perturbation.model,
            critic=state.critics.model[0],
            max_perturbation=jnp.asarray(self.max_perturbation),
            candidates=self.acting_candidates,
        )
