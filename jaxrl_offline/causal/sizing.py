"""The number of latent states is chosen by doubling it while that clearly raises the held-out likelihood."""

import logging
import math
from collections.abc import Callable, Sequence
from operator import itemgetter

import jax
import numpy as np
from scipy.special import logsumexp

from jaxrl_offline.causal.inference import log_probabilities
from jaxrl_offline.causal.model import POMDPParameters
from jaxrl_offline.causal.packing import PackedSequences, Packer
from jaxrl_offline.causal.vocabulary import UNKNOWN, Vocabulary

logger = logging.getLogger(__name__)

MAX_STATES = 512
MIN_EPISODES = 25
HELD_OUT_EVERY = 5
CLEAR_GAIN = 3
"""The gain that justifies a doubling, both in standard errors and in nats over all held-out episodes."""


def fewest_states(vocabulary: Vocabulary) -> int:
    """Return the smallest size to try: two states for each observation, and one for each reward.

    Held-out likelihood must not pick fewer: offline episodes fit as well without the confounder, so it would drop it.
    """
    observations, rewards, _ = vocabulary.sizes
    return min(MAX_STATES, 8 * math.ceil((2 * observations + rewards) / 8))


def choose_states(
    packer: Packer,
    logs: Sequence[np.ndarray],
    fewest: int,
    fit: Callable[[int, list[np.ndarray]], Sequence[POMDPParameters]],
) -> list[int]:
    """Return the number of latent states for each log.

    Args:
        packer: The packer of all the episodes.
        logs: Each log's episode numbers.
        fewest: The size to start from.
        fit: Fits a mixture with the given number of states to each of some sets of episode numbers.
    """
    shuffled = [np.random.default_rng(0).permutation(episodes) for episodes in logs]
    held_out = [episodes[::HELD_OUT_EVERY] for episodes in shuffled]
    kept = [np.delete(episodes, slice(None, None, HELD_OUT_EVERY)) for episodes in shuffled]

    chosen, states = [fewest] * len(logs), fewest
    best: dict[int, np.ndarray] = {}
    growing = [at for at, episodes in enumerate(logs) if len(episodes) >= MIN_EPISODES and 2 * fewest <= MAX_STATES]
    while growing and states <= MAX_STATES:
        logger.info("Trying %d latent states.", states)
        mixtures = fit(states, [kept[at] for at in growing])
        packed = packer.pack_each([held_out[at] for at in growing])
        for row, at in enumerate(list(growing)):
            scores, counts = _episode_scores(mixtures[row], jax.tree.map(itemgetter(row), packed))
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


def _episode_scores(mixture: POMDPParameters, packed: PackedSequences) -> tuple[np.ndarray, np.ndarray]:
    """Return each distinct episode's log-likelihood, and how often it occurs."""

    def in_order(array: np.ndarray) -> np.ndarray:
        # Row by row, as they were filled.
        return np.moveaxis(array, (-1, -3, -2), (-3, -2, -1)).reshape(*array.shape[:-3], -1)

    starts = np.flatnonzero(in_order(packed.previous_action) == UNKNOWN)
    counts = in_order(packed.weight)[starts].astype(int)
    # A member's start holds its share of the mixture, so the sums need no weights.
    sums = np.add.reduceat(in_order(np.asarray(_by_member(mixture, packed), np.float64)), starts, axis=1)
    return logsumexp(sums, axis=0)[counts > 0], counts[counts > 0]
