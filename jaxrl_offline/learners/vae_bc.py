"""Cloning with BCQ's generative model alone."""

from functools import partial
from typing import ClassVar

import jax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Box
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.neural import NeuralLearner, in_chosen_precision
from jaxrl_offline.learners.vae import VAE, generate_actions, vae_loss
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.policies import Policy, takes_rows
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import NonNegative, Positive, Size, Widths, static


class GeneratorPolicy(Policy):
    """Takes one generated action. It is stochastic."""

    scaling: Scaling
    decoder: Network

    @takes_rows(gives_actions=True)
    @jax.jit
    def act(self, observation: ArrayLike, key: PRNGKeyArray) -> Float[Array, "*batch action"]:
        assert isinstance(self.scaling.action_space, Box)
        actions = generate_actions(key, self.decoder, self.scaling.standardize(observation))
        return self.scaling.action_space.decode(actions)


class VAEBCState(PyTreeNode):
    scaling: Scaling
    vae: Trainable[VAE]


class VAEBC(NeuralLearner):
    """VAE-BC (Fujimoto, Meger and Precup, 2019)."""

    name: ClassVar[str] = "vae_bc"
    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    chunk_steps: ClassVar[int] = 500
    bootstraps: ClassVar[bool] = False

    learning_rate: Positive = 1e-3
    kl_weight: NonNegative = 0.5
    hidden: Widths = static((256, 256))
    batch_size: Size = static(100)

    def default_steps(self) -> int:
        return 20_000

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None) -> VAEBCState:
        vae = VAE.create(key, buffer.observation_size, buffer.action_space.size, self.hidden)
        return VAEBCState(buffer.scaling, Trainable.create(vae))

    @in_chosen_precision
    def step(
        self, key: PRNGKeyArray, state: VAEBCState, buffer: ReplayBuffer, inputs: None
    ) -> tuple[VAEBCState, Metrics]:
        batch_key, latent_key = jax.random.split(key)
        loss = partial(vae_loss, latent_key, buffer.sample(batch_key, self.batch_size), self.kl_weight)
        vae, metrics = state.vae.minimize(loss, self.learning_rate)
        return state.replace(vae=vae), metrics

    def policy(self, state: VAEBCState) -> GeneratorPolicy:
        return GeneratorPolicy(state.scaling, state.vae.model.decoder)
