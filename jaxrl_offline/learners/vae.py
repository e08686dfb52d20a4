"""BCQ's generative model of the logged actions: a variational autoencoder conditioned on the observation."""

from collections.abc import Callable
from typing import Self

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch
from jaxrl_offline.draws import normal_draws
from jaxrl_offline.learners.neural import (
    Loss,
)
from jaxrl_offline.networks import Network
from jaxrl_offline.pytree import PyTreeNode

LATENTS_PER_ACTION = 2
LOG_STD_RANGE = (-4.0, 15.0)
LATENT_CLIP = 0.5


class VAE(PyTreeNode):
    """The conditional VAE encodes an action as a latent vector, and decodes that, both given the observation."""

    encoder: Network
    decoder: Network

    @classmethod
    def create(cls, key: PRNGKeyArray, action_size: int, make_network: Callable[..., Network]) -> Self:
        """Make both networks by `make_network(key, outputs=, extra_inputs=)`."""
        encoder_key, decoder_key = jax.random.split(key)
        latent_size = LATENTS_PER_ACTION * action_size
        return cls(
            encoder=make_network(encoder_key, outputs=2 * latent_size, extra_inputs=action_size),
            decoder=make_network(decoder_key, outputs=action_size, extra_inputs=latent_size),
        )

    def losses(self, key: PRNGKeyArray, observations: Array, actions: Array) -> tuple[Array, Array]:
        """Return the squared error and the KL from the prior. Both are means over dimensions, which balances them."""
        mean, log_std = jnp.split(self.encoder(observations, actions), 2, axis=-1)
        log_std = jnp.clip(log_std, *LOG_STD_RANGE)
        latents = mean + jnp.exp(log_std) * normal_draws(key, mean.shape)
        decoded = jnp.tanh(self.decoder(observations, latents))
        chex.assert_equal_shape([decoded, actions])
        kl = jnp.mean((mean**2 + jnp.exp(2 * log_std) - 1) / 2 - log_std)
        return jnp.mean((decoded - actions) ** 2), kl

    def negative_elbo(self, key: PRNGKeyArray, batch: Batch, kl_weight: float) -> Loss:
        """Return the reconstruction error plus the weighted KL."""
        reconstruction, kl = self.losses(key, batch.observations, batch.actions)
        return reconstruction + kl_weight * kl, {"reconstruction_loss": reconstruction, "kl": kl}


def generate_actions(
    key: PRNGKeyArray, decoder: Network, observations: Float[Array, "*batch features"], count: int | None = None
) -> Float[Array, "... action"]:
    """Draw actions like the logged ones. Latents are clipped, not truncated: most land on the clip itself.

    With `count`, the observations' last batch axis has length 1, and that many actions are drawn along it.
    """
    latent_size = LATENTS_PER_ACTION * decoder.module.widths[-1]
    shape = observations.shape[:-1] if count is None else (*observations.shape[:-2], count)
    latents = normal_draws(key, (*shape, latent_size))
    return jnp.tanh(decoder(observations, jnp.clip(latents, -LATENT_CLIP, LATENT_CLIP)))
