"""EM and gradient ascent fit one POMDP to the same objective, the log-likelihood plus a Dirichlet prior."""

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
"""The expert's share of the usual smoothing. Smoothing it fully would be a prior belief in no confounding."""


def prior_counts(parameters: POMDPParameters, smoothing: ArrayLike) -> POMDPParameters:
    """Return the pseudo-count of one cell of each table, where each row shares `smoothing` evenly."""
    counts = jax.tree.map(lambda table: smoothing / table.shape[-1], parameters)
    return counts.replace(expert=EXPERT_SMOOTHING * counts.expert)


def log_prior(parameters: POMDPParameters, smoothing: ArrayLike) -> Array:
    """Return the log-density of the Dirichlet prior, up to a constant."""
    logs = jax.tree.map(lambda table: jnp.log(table + TINY).sum(), parameters)
    return optax.tree.sum(optax.tree.mul(prior_counts(parameters, smoothing), logs))


class EM(PyTreeNode):
    """This is the state of expectation-maximisation with momentum, which is dropped if it lowers the objective.

    Plain EM crawls when offline episodes far outnumber online ones, and stops short with a confounded answer.
    """

    tables: POMDPParameters
    """The parameters that were last accepted."""
    objective: Array
    """The log-likelihood plus the log-prior of `tables`."""
    maximized: POMDPParameters
    """The plain EM update of `tables`."""
    streak: Array
    """How many candidates in a row were accepted."""
    candidate: POMDPParameters
    """The parameters that the next step tries."""

    @classmethod
    def starting_at(cls, parameters: POMDPParameters) -> Self:
        """Return the state whose first step tries these parameters."""
        return cls(parameters, jnp.float32(jnp.finfo(jnp.float32).min), parameters, jnp.float32(0), parameters)

    def step(self, packed: PackedSequences, smoothing: ArrayLike) -> "EM":
        """Accept or reject the candidate by its objective, and propose the next."""
        total, counts = expected_counts(self.candidate, packed)
        objective = total + log_prior(self.candidate, smoothing)
        maximized = jax.tree.map(normalized, optax.tree.add(counts, prior_counts(counts, smoothing)))

        momentum = self.streak / (self.streak + 3)
        ahead = jax.tree.map(lambda new, old: normalized(new * (new / old) ** momentum), maximized, self.maximized)
        accepted = EM(self.candidate, objective, maximized, self.streak + 1, ahead)
        rejected = self.replace(streak=jnp.float32(0), candidate=self.maximized)
        # Without momentum the candidate is a plain update, which only rounding can make look worse.
        return optax.tree.where((objective >= self.objective) | (self.streak == 0), accepted, rejected)


class Gradient(PyTreeNode):
    """This is the state of the paper's method: Adam on the logits, with one random block of the log a step."""

    logits: Trainable[POMDPParameters]

    @classmethod
    def starting_at(cls, parameters: POMDPParameters) -> Self:
        """Return the state that starts from these parameters."""
        return cls(Trainable.create(jax.tree.map(jnp.log, parameters)))

    @property
    def tables(self) -> POMDPParameters:
        """Return the parameters that the logits stand for."""
        return jax.tree.map(jax.nn.softmax, self.logits.model)

    def step(self, key: PRNGKeyArray, packed: PackedSequences, smoothing: ArrayLike, learning_rate: ArrayLike) -> Self:
        """Make one Adam update on a block drawn at random."""
        blocks = len(packed.event)
        drawn = jax.random.randint(key, (1,), 0, blocks)
        block = PackedSequences(
            packed.events, packed.event[drawn], packed.previous_action[drawn], blocks * packed.weight[drawn]
        )

        def loss(logits: POMDPParameters) -> tuple[Array, None]:
            parameters = jax.tree.map(jax.nn.softmax, logits)
            return -log_likelihood(parameters, block) - log_prior(parameters, smoothing), None

        return self.replace(logits=self.logits.minimize(loss, learning_rate)[0])
