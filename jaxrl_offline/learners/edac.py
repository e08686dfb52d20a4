"""Ensemble-diversified actor-critic: soft actor-critic with the lowest of many critics, which are made to disagree."""

from __future__ import annotations

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch
from jaxrl_offline.learners.neural import Loss, bellman_loss
from jaxrl_offline.learners.sac import SACLearner, SACState
from jaxrl_offline.networks import Ensemble
from jaxrl_offline.settings import EnsembleSize, NonNegative, Positive, Widths, static

_SMALLEST_SQUARED_NORM = 1e-12
"""Inside the square root, it keeps a flat critic's gradient finite."""


class EDAC(SACLearner):
    """EDAC distrusts the actions on which an ensemble of critics disagrees (An, Moon, Kim and Song, 2021).

    With a `diversity_weight` of 0 it is that paper's SAC-N. Nothing else keeps its actor near the log.
    """

    name: ClassVar[str] = "edac"
    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    chunk_steps: ClassVar[int] = 100
    log_std_range: ClassVar[tuple[float, float]] = (-5.0, 2.0)

    hidden: Widths = static((256, 256, 256))
    critics: EnsembleSize = static(10)
    actor_learning_rate: Positive = 3e-4
    diversity_weight: NonNegative = static(1.0)
    """The weight of the critics' similarity (the paper's eta). At 0 its second derivatives are not even computed."""

    def default_steps(self) -> int:
        return 100_000

    def critic_loss(self, critics: Ensemble, state: SACState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the soft Bellman error, whose target is the lowest critic's, plus the critics' weighted similarity."""
        next_actions, log_densities = self.draw_actions(key, state.actor.model, batch.next_observations, 1)
        next_values = state.target_critics(batch.next_observations, next_actions[:, 0]).min(axis=0)
        next_values -= jnp.exp(state.log_entropy_weight.model) * log_densities[:, 0]
        error, metrics = bellman_loss(critics, batch, batch.backup(self.gamma, next_values), state.scaling)
        if not self.diversity_weight or len(critics) == 1:
            return error, metrics
        similarity = self.similarity(critics, batch)
        return error + self.diversity_weight * similarity, metrics | {"similarity": similarity}

    def similarity(self, critics: Ensemble, batch: Batch) -> Float[Array, ""]:
        """Return the cosines between pairs of critics' gradients in the logged action, summed and divided by N - 1."""
        gradients = critics.map(
            lambda critic: jax.grad(lambda actions: critic(batch.observations, actions).sum())(batch.actions)
        )
        directions = gradients / jnp.sqrt((gradients**2).sum(axis=-1, keepdims=True) + _SMALLEST_SQUARED_NORM)
        # The square of the sum holds the product of every pair, so the cost grows with N and not with its square.
        pairs = (directions.sum(axis=0) ** 2).sum(axis=-1) - (directions**2).sum(axis=(0, -1))
        return pairs.mean() / (len(critics) - 1)
