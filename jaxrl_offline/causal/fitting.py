"""Two ways up one objective, the log-likelihood plus a smoothing prior, for one set of tables."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray
from scipy.special import logsumexp

from jaxrl_offline.causal.inference import expected_counts, log_likelihood, log_probabilities
from jaxrl_offline.causal.model import TINY, POMDPParameters, normalized
from jaxrl_offline.causal.packing import Packer
from jaxrl_offline.causal.vocabulary import UNKNOWN, PackedSequences, Vocabulary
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


logger = logging.getLogger(__name__)

MAX_STATES = 512
MIN_EPISODES = 25
HELD_OUT_EVERY = 5
CLEAR_GAIN = 3
"""In standard errors, and also in nats over all held-out episodes."""


def fewest_states(alphabet: Vocabulary) -> int:
    """Two hidden cases for each observation, and a state for each reward.

    Held-out likelihood never picks fewer: offline episodes fit as well without the confounder, so it would drop it.
    """
    observations, rewards, _ = alphabet.sizes
    return min(MAX_STATES, 8 * math.ceil((2 * observations + rewards) / 8))


def choose_states(
    packer: Packer,
    logs: Sequence[np.ndarray],
    fewest: int,
    fit: Callable[[int, list[np.ndarray]], POMDPParameters],
) -> list[int]:
    """A size for each log, which is a set of episode numbers. `fit` gives a mixture of a size for each such set."""
    shuffled = [np.random.default_rng(0).permutation(episodes) for episodes in logs]
    held_out = [episodes[::HELD_OUT_EVERY] for episodes in shuffled]
    kept = [np.delete(episodes, slice(None, None, HELD_OUT_EVERY)) for episodes in shuffled]

    chosen, states = [fewest] * len(logs), fewest
    best: dict[int, np.ndarray] = {}
    growing = [at for at, episodes in enumerate(logs) if len(episodes) >= MIN_EPISODES and 2 * fewest <= MAX_STATES]
    while growing and states <= MAX_STATES:
        logger.info("Trying %d latent states.", states)
        mixtures, lanes = fit(states, [kept[at] for at in growing]), packer.pack_each([held_out[at] for at in growing])
        for row, at in enumerate(list(growing)):
            scores, counts = _episode_scores(*jax.tree.map(lambda array, row=row: array[row], (mixtures, lanes)))
            if at in best and not _clearly_positive(np.repeat(scores - best[at], counts)):
                growing.remove(at)
            else:
                chosen[at] = states
            best[at] = scores
        states *= 2
    return chosen


def _clearly_positive(gains: np.ndarray) -> bool:
    return bool(gains.sum() > CLEAR_GAIN * max(1, gains.std(ddof=1) * math.sqrt(len(gains))))


_by_member = jax.jit(jax.vmap(log_probabilities, (0, None)))


def _episode_scores(mixture: POMDPParameters, lanes: PackedSequences) -> tuple[np.ndarray, np.ndarray]:
    """Each distinct episode's log-likelihood, and how often it occurs."""

    def in_order(array: np.ndarray) -> np.ndarray:
        # Lane by lane, as they were filled.
        return np.moveaxis(array, (-1, -3, -2), (-3, -2, -1)).reshape(*array.shape[:-3], -1)

    starts = np.flatnonzero(in_order(lanes.arrival) == UNKNOWN)
    counts = in_order(lanes.weight)[starts].astype(int)
    # A member's start holds its share of the mixture, so the sums need no weights.
    sums = np.add.reduceat(in_order(np.asarray(_by_member(mixture, lanes), np.float64)), starts, axis=1)
    return logsumexp(sums, axis=0)[counts > 0], counts[counts > 0]
