"""BCQ's generative model of the logged actions: a VAE conditioned on the observation."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch
from jaxrl_offline.draws import normal_draws
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.networks import Network
from jaxrl_offline.pytree import PyTreeNode

LATENTS_PER_ACTION = 2
LOG_STD_RANGE = (-4.0, 15.0)
LATENT_CLIP = 0.5


class VAE(PyTreeNode):
    encoder: Network
    decoder: Network

    @classmethod
    def create(cls, key: PRNGKeyArray, features: int, action_size: int, hidden: tuple[int, ...]) -> Self:
        encoder_key, decoder_key = jax.random.split(key)
        latent_size = LATENTS_PER_ACTION * action_size
        return cls(
            encoder=Network.create(encoder_key, features + action_size, hidden, 2 * latent_size),
            decoder=Network.create(decoder_key, features + latent_size, hidden, action_size),
        )

    def losses(self, key: PRNGKeyArray, observations: Array, actions: Array) -> tuple[Array, Array]:
        """Squared error and KL from the prior. Both are means over dimensions too, which sets their balance."""
        mean, log_std = jnp.split(self.encoder(observations, actions), 2, axis=-1)
        log_std = jnp.clip(log_std, *LOG_STD_RANGE)
        latents = mean + jnp.exp(log_std) * normal_draws(key, mean.shape)
        reconstruction = jnp.mean((jnp.tanh(self.decoder(observations, latents)) - actions) ** 2)
        kl = jnp.mean((mean**2 + jnp.exp(2 * log_std) - 1) / 2 - log_std)
        return reconstruction, kl


def vae_loss(key: PRNGKeyArray, batch: Batch, kl_weight: float, vae: VAE) -> tuple[Array, Metrics]:
    reconstruction, kl = vae.losses(key, batch.observations, batch.actions)
    return reconstruction + kl_weight * kl, {"reconstruction_loss": reconstruction, "kl": kl}


def generate_actions(
    key: PRNGKeyArray, decoder: Network, observations: Float[Array, "*batch features"]
) -> Float[Array, "*batch action"]:
    """Actions like the logged ones. Latents are clipped, not truncated: most land on the clip itself."""
    latent_size = LATENTS_PER_ACTION * decoder.module.widths[-1]
    latents = normal_draws(key, (*observations.shape[:-1], latent_size))
    return jnp.tanh(decoder(observations, jnp.clip(latents, -LATENT_CLIP, LATENT_CLIP)))
