"""Batch-constrained Q-learning for continuous actions. Inside the networks, actions lie in [-1, 1]."""

from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Box
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.critics import Critics, bellman_loss, create_critics, critic_values, repeat
from jaxrl_offline.learners.neural import NeuralLearner, in_chosen_precision
from jaxrl_offline.learners.vae import VAE, generate_actions, vae_loss
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.policies import Policy, takes_rows
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import Fraction, NonNegative, Positive, Rate, Size, Widths, static


def soft_clipped_value(q_values: Float[Array, "critics batch candidates"], min_weight: float) -> Float[Array, " batch"]:
    """Value of the best candidate action, leaning toward the more pessimistic critic."""
    blended = min_weight * q_values.min(axis=0) + (1 - min_weight) * q_values.max(axis=0)
    return blended.max(axis=-1)


def perturb(network: Network, observations: Array, actions: Array, max_perturbation: ArrayLike) -> Array:
    return jnp.clip(actions + max_perturbation * jnp.tanh(network(observations, actions)), -1, 1)


class BCQPolicy(Policy):
    """Generates candidate actions, perturbs them and takes the one the first critic likes best. It is stochastic."""

    scaling: Scaling
    decoder: Network
    perturbation: Network
    critic: Network
    max_perturbation: Array
    candidates: int = struct.field(pytree_node=False)

    @takes_rows(gives_actions=True)
    @jax.jit
    def act(self, observation: ArrayLike, key: PRNGKeyArray) -> Float[Array, "*batch action"]:
        space = self.scaling.action_space
        assert isinstance(space, Box)
        observations = repeat(self.scaling.standardize(observation), self.candidates)
        actions = generate_actions(key, self.decoder, observations)
        actions = perturb(self.perturbation, observations, actions, self.max_perturbation)
        best = self.critic(observations, actions).argmax(axis=-2, keepdims=True)
        return space.decode(jnp.take_along_axis(actions, best, axis=-2)[..., 0, :])


class BCQState(PyTreeNode):
    scaling: Scaling
    vae: Trainable[VAE]
    critics: Trainable[Critics]
    perturbation: Trainable[Network]
    target_critics: Critics
    target_perturbation: Network


class BCQ(NeuralLearner):
    """Batch-constrained Q-learning (Fujimoto, Meger and Precup, 2019)."""

    name: ClassVar[str] = "bcq"
    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    chunk_steps: ClassVar[int] = 100

    learning_rate: Positive = 1e-3
    target_rate: Rate = 0.005
    """Share of the way that the target networks move at each step (the paper's tau)."""
    max_perturbation: Fraction = 0.05
    """How far the policy may move a generated action, as a share of half the action range (the paper's Phi)."""
    min_weight: Fraction = 0.75
    """Weight of the more pessimistic critic in the target (the paper's lambda)."""
    kl_weight: NonNegative = 0.5
    hidden: Widths = static((256, 256))
    """Layers of the critics and the perturbation network."""
    vae_hidden: Widths | None = static(None)
    """Layers of the VAE's encoder and decoder; by default the same as `hidden`."""
    batch_size: Size = static(100)
    target_candidates: Size = static(10)
    acting_candidates: Size = static(100)

    def default_steps(self) -> int:
        return 100_000

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None) -> BCQState:
        vae_key, perturbation_key, *critic_keys = jax.random.split(key, 4)
        features, action_size = buffer.observation_size, buffer.action_space.size
        vae = VAE.create(vae_key, features, action_size, self.hidden if self.vae_hidden is None else self.vae_hidden)
        perturbation = Network.create(perturbation_key, features + action_size, self.hidden, action_size)
        critics = create_critics(critic_keys, buffer, self.hidden)
        return BCQState(
            scaling=buffer.scaling,
            vae=Trainable.create(vae),
            critics=Trainable.create(critics),
            perturbation=Trainable.create(perturbation),
            target_critics=critics,
            target_perturbation=perturbation,
        )

    @in_chosen_precision
    def step(self, key: PRNGKeyArray, state: BCQState, buffer: ReplayBuffer, inputs: None) -> tuple[BCQState, Metrics]:
        batch_key, vae_key, critic_key, actor_key = jax.random.split(key, 4)
        batch = buffer.sample(batch_key, self.batch_size)
        state, vae_metrics = self._fit_generator(vae_key, state, batch)
        state, critic_metrics = self._fit_critics(critic_key, state, batch)
        state, actor_metrics = self._fit_perturbation(actor_key, state, batch)
        return self._update_targets(state), vae_metrics | critic_metrics | actor_metrics

    def policy(self, state: BCQState) -> BCQPolicy:
        return BCQPolicy(
            scaling=state.scaling,
            decoder=state.vae.model.decoder,
            perturbation=state.perturbation.model,
            critic=state.critics.model[0],
            max_perturbation=jnp.asarray(self.max_perturbation),
            candidates=self.acting_candidates,
        )

    def critic(self, state: BCQState, observations: Array, actions: Array) -> Array:
        return critic_values(state.critics.model, observations, actions).mean(axis=0)

    def _fit_generator(self, key: PRNGKeyArray, state: BCQState, batch: Batch) -> tuple[BCQState, Metrics]:
        vae, metrics = state.vae.minimize(partial(vae_loss, key, batch, self.kl_weight), self.learning_rate)
        return state.replace(vae=vae), metrics

    def _fit_critics(self, key: PRNGKeyArray, state: BCQState, batch: Batch) -> tuple[BCQState, Metrics]:
        next_observations = repeat(batch.next_observations, self.target_candidates)
        next_actions = generate_actions(key, state.vae.model.decoder, next_observations)
        next_actions = perturb(state.target_perturbation, next_observations, next_actions, self.max_perturbation)
        next_q = critic_values(state.target_critics, next_observations, next_actions)
        targets = batch.backup(self.gamma, soft_clipped_value(next_q, self.min_weight))
        loss = partial(bellman_loss, batch=batch, targets=targets, scaling=state.scaling)
        critics, metrics = state.critics.minimize(loss, self.learning_rate)
        return state.replace(critics=critics), metrics

    def _fit_perturbation(self, key: PRNGKeyArray, state: BCQState, batch: Batch) -> tuple[BCQState, Metrics]:
        generated = generate_actions(key, state.vae.model.decoder, batch.observations)

        def loss(network: Network) -> tuple[Array, Metrics]:
            actions = perturb(network, batch.observations, generated, self.max_perturbation)
            value = state.critics.model[0](batch.observations, actions).mean()
            return -value, {"perturbed_q": value * state.scaling.signed_reward_unit}

        perturbation, metrics = state.perturbation.minimize(loss, self.learning_rate)
        return state.replace(perturbation=perturbation), metrics

    def _update_targets(self, state: BCQState) -> BCQState:
        critics, perturbation = optax.incremental_update(
            (state.critics.model, state.perturbation.model),
            (state.target_critics, state.target_perturbation),
            self.target_rate,
        )
        return state.replace(target_critics=critics, target_perturbation=perturbation)
