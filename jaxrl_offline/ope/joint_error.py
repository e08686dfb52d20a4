"""The bias that remains in a doubly robust estimate where the behaviour model and Q are wrong in the same places."""

import numpy as np
from scipy.spatial import KDTree

from jaxrl_offline.ope.evidence import Evidence
from jaxrl_offline.ope.neighbours import coordinates
from jaxrl_offline.ope.value_fit import ValueFit

NEIGHBOURS = 10
MAX_ROWS = 20_000
# Averaging over neighbours blurs the sharp errors that matter, and so sees only part of the bias.
ALLOWANCE = 2


def joint_error(evidence: Evidence, fit: ValueFit, ratios: np.ndarray) -> tuple[float, float]:
    """The bias and its standard error: each ratio's excess over 1, times the Bellman errors of other episodes nearby.

    If the propensities are right, that excess has mean 0 at every observation, whatever the errors are.
    """
    buffer, rng = evidence.buffer, np.random.default_rng(evidence.seed)
    usable = np.flatnonzero(evidence.within & (fit.occupancy > 0))
    rows, chosen = (
        rng.permutation(each)[:MAX_ROWS] for each in (usable, np.flatnonzero(evidence.within & (ratios > 0)))
    )
    if min(len(rows), len(chosen)) <= NEIGHBOURS:
        return 0.0, 0.0
    places = [coordinates(buffer, buffer.observations[each]) for each in (chosen, rows)]
    near = chosen[KDTree(places[0]).query(places[1], NEIGHBOURS, eps=1)[1]]
    units = evidence.units[evidence.episode]
    others = units[near] != units[rows, None]
    local_errors = (others * ratios[near] * fit.errors[near]).sum(axis=1) / (
        (others * ratios[near]).sum(axis=1) + 1e-300
    )
    terms = fit.occupancy[rows] * (ratios[rows] - 1) * local_errors * len(usable) / len(rows)
    by_episode = np.bincount(evidence.episode[rows], terms, buffer.episodes)
    return ALLOWANCE * float(by_episode.mean()), ALLOWANCE * evidence.resampler.standard_error(by_episode)
