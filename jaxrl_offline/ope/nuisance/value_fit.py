"""What a Markov model of the log hands to the estimators, whether it counts or is linear in features."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.ope.neighbours import coordinates
from jaxrl_offline.ope.results import Refusal
from jaxrl_offline.ope.thresholds import PRODUCT_BIAS_ALLOWANCE

NEIGHBOURS = 10
MAX_ROWS = 20_000


@dataclass(frozen=True)
class ValueFit:
    """A value fit holds the nuisance estimates of Q and of the occupancy ratio, for one target policy.

    Every array is cross-fitted: its entries for an episode come from a fit to other episodes.
    """

    direct: float | Refusal
    """The direct method's estimate: the policy's value in the model of the whole log."""
    first_values: np.ndarray
    """V at each episode's first state."""
    q_values: np.ndarray
    """Q(s, a) at each row."""
    errors: np.ndarray
    """The Bellman error r + gamma V(s') - Q(s, a) at each row."""
    occupancy: np.ndarray
    """The policy's discounted visits to each row's state, over the log's visits."""
    corrections: np.ndarray
    """Each row's occupancy times its error, summed over the steps at which the policy could be there."""


def product_bias(dataset: OPEDataset, fit: ValueFit, ratios: np.ndarray) -> tuple[float, float]:
    """Return the bias that a doubly robust estimate keeps where both its models are wrong, and its standard error.

    It is each ratio's excess over 1, times the Bellman errors of other episodes nearby. If the propensities are right,
    that excess has mean 0 at every observation, whatever the errors are.
    """
    buffer, rng = dataset.buffer, np.random.default_rng(dataset.seed)
    usable = np.flatnonzero(dataset.within & (fit.occupancy > 0))
    rows, chosen = (
        rng.permutation(each)[:MAX_ROWS] for each in (usable, np.flatnonzero(dataset.within & (ratios > 0)))
    )
    if min(len(rows), len(chosen)) <= NEIGHBOURS:
        return 0.0, 0.0
    places = [coordinates(buffer, buffer.observations[each]) for each in (chosen, rows)]
    near = chosen[KDTree(places[0]).query(places[1], NEIGHBOURS, eps=1)[1]]
    units = dataset.units[dataset.episode]
    others = units[near] != units[rows, None]
    local_errors = (others * ratios[near] * fit.errors[near]).sum(axis=1) / (
        (others * ratios[near]).sum(axis=1) + 1e-300
    )
    terms = fit.occupancy[rows] * (ratios[rows] - 1) * local_errors * len(usable) / len(rows)
    by_episode = np.bincount(dataset.episode[rows], terms, buffer.episodes)
    return PRODUCT_BIAS_ALLOWANCE * float(by_episode.mean()), PRODUCT_BIAS_ALLOWANCE * dataset.resampler.standard_error(
        by_episode
    )
