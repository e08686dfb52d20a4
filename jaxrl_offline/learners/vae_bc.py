"""Cloning with BCQ's generative model alone."""

from __future__ import annotations

from functools import partial
from typing import ClassVar

import jax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Box
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.neural import Loss, NeuralLearner, in_chosen_precision
from jaxrl_offline.learners.vae import VAE, generate_actions
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.policies import Policy, takes_rows
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import NonNegative, Size, static


class GeneratorPolicy(Policy):
    """This stochastic policy takes one action from the VAE's decoder."""

    scaling: Scaling
    decoder: Network

    @takes_rows(gives_actions=True)
    @jax.jit
    def act(self, observation: ArrayLike, key: PRNGKeyArray) -> Float[Array, "*batch action"]:
        """Draw an action in the user's units."""
        assert isinstance(self.scaling.action_space, Box)
        actions = generate_actions(key, self.decoder, self.scaling.standardize(observation))
        return self.scaling.action_space.decode(actions)


class VAEBCState(PyTreeNode):
    """The state of VAE-BC is its VAE."""

    scaling: Scaling
    vae: Trainable[VAE]


class VAEBC(NeuralLearner[VAEBCState]):
    """VAE-BC clones the logging policy with a conditional VAE (Fujimoto, Meger and Precup, 2019)."""

    name: ClassVar[str] = "vae_bc"
    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    chunk_steps: ClassVar[int] = 500
    bootstraps: ClassVar[bool] = False

    batch_size: Size = static(100)
    kl_weight: NonNegative = 0.5
    """The weight of the KL term in the VAE's loss."""

    def default_steps(self) -> int:
        return 20_000

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None = None) -> VAEBCState:
        vae = VAE.create(key, buffer.action_space.size, partial(self.make_network, buffer=buffer, normalized=True))
        return VAEBCState(buffer.scaling, self.trainable(vae))

    @in_chosen_precision
    def step(
        self, key: PRNGKeyArray, state: VAEBCState, buffer: ReplayBuffer, inputs: None = None
    ) -> tuple[VAEBCState, Metrics]:
        batch_key, latent_key = jax.random.split(key)
        batch = buffer.sample(batch_key, self.batch_size)
        vae, metrics = self.minimize(self.vae_loss, state.vae, state, batch, latent_key)
        return state.replace(vae=vae), metrics

    def vae_loss(self, vae: VAE, state: VAEBCState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the VAE's reconstruction error plus its weighted KL."""
        return vae.negative_elbo(key, batch, self.kl_weight)

    def policy(self, state: VAEBCState) -> GeneratorPolicy:
        return GeneratorPolicy(state.scaling, state.vae.model.decoder)
