"""Two ways up one objective, the log-likelihood plus a smoothing prior, for one set of tables."""

from typing import Self

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray

from jaxrl_offline.causal.inference import expected_counts, log_likelihood
from jaxrl_offline.causal.model import TINY, POMDPParameters, normalized
from jaxrl_offline.causal.packing import PackedSequences
from jaxrl_offline.networks import Trainable
from jaxrl_offline.pytree import PyTreeNode

EXPERT_SMOOTHING = 0.001
"""As a share of the other tables'. Smoothing the expert would be a prior belief that there is no confounding."""


def prior_counts(tables: POMDPParameters, smoothing: ArrayLike) -> POMDPParameters:
    """For a cell of each table. A row has seen `smoothing` events, spread evenly."""
    counts = jax.tree.map(lambda table: smoothing / table.shape[-1], tables)
    return counts.replace(expert=EXPERT_SMOOTHING * counts.expert)


def log_prior(tables: POMDPParameters, smoothing: ArrayLike) -> Array:
    logs = jax.tree.map(lambda table: jnp.log(table + TINY).sum(), tables)
    return optax.tree.sum(optax.tree.mul(prior_counts(tables, smoothing), logs))


class EM(PyTreeNode):
    """Expectation-maximisation with momentum, which is dropped whenever it would lower the objective.

    Plain EM crawls when offline episodes far outnumber online ones, and stops short with a confounded answer.
    """

    tables: POMDPParameters
    objective: Array
    """Of `tables`."""
    maximized: POMDPParameters
    """The plain EM update of `tables`."""
    streak: Array
    """How many candidates in a row were accepted."""
    candidate: POMDPParameters

    @classmethod
    def starting_at(cls, tables: POMDPParameters) -> Self:
        return cls(tables, jnp.float32(jnp.finfo(jnp.float32).min), tables, jnp.float32(0), tables)

    def step(self, lanes: PackedSequences, smoothing: ArrayLike) -> "EM":
        total, counts = expected_counts(self.candidate, lanes)
        objective = total + log_prior(self.candidate, smoothing)
        maximized = jax.tree.map(normalized, optax.tree.add(counts, prior_counts(counts, smoothing)))

        momentum = self.streak / (self.streak + 3)
        ahead = jax.tree.map(lambda new, old: normalized(new * (new / old) ** momentum), maximized, self.maximized)
        accepted = EM(self.candidate, objective, maximized, self.streak + 1, ahead)
        rejected = self.replace(streak=jnp.float32(0), candidate=self.maximized)
        # Without momentum the candidate is a plain update, which only rounding can make look worse.
        return optax.tree.where((objective >= self.objective) | (self.streak == 0), accepted, rejected)


class Gradient(PyTreeNode):
    """The paper's way: Adam on the tables' logits, with one random block of the log a step."""

    logits: Trainable[POMDPParameters]

    @classmethod
    def starting_at(cls, tables: POMDPParameters) -> Self:
        return cls(Trainable.create(jax.tree.map(jnp.log, tables)))

    @property
    def tables(self) -> POMDPParameters:
        return jax.tree.map(jax.nn.softmax, self.logits.model)

    def step(self, key: PRNGKeyArray, lanes: PackedSequences, smoothing: ArrayLike, learning_rate: ArrayLike) -> Self:
        blocks = len(lanes.event)
        drawn = jax.random.randint(key, (1,), 0, blocks)
        block = PackedSequences(lanes.events, lanes.event[drawn], lanes.arrival[drawn], blocks * lanes.weight[drawn])

        def loss(logits: POMDPParameters) -> tuple[Array, None]:
            tables = jax.tree.map(jax.nn.softmax, logits)
            return -log_likelihood(tables, block) - log_prior(tables, smoothing), None

        return self.replace(logits=self.logits.minimize(loss, learning_rate)[0])
