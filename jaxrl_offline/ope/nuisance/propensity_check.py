"""A test of whether a log's actions could have been drawn with its propensities.

With true propensities, any policy's ratios of probabilities have a mean of at most 1; it is less where the logger never
does what the policy does. So the test looks for a policy whose mean ratio is above 1. It chooses one on half of the
log, and measures it on the other half.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from jaxrl_offline.data.names import quoted
from jaxrl_offline.data.naming import column_names
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.ope.nuisance.basis import Basis
from jaxrl_offline.ope.thresholds import MIN_PROPENSITY_EXCESS, PROPENSITY_FALSE_ALARMS

BINS = 4
MAX_ROWS = 100_000
MAX_CELLS = 10_000_000
MAX_COLUMNS = 64
RIDGE = 3.0
MAX_ACTION_DIMENSIONS = 4
# Capping a ratio only lowers the mean, and keeps a few rare actions from drowning the test in noise.
MAX_RATIO_OVER_UNIFORM = 10


@dataclass(frozen=True)
class _Actions:
    """Logged actions as a choice among a few: the labels, or intervals of one continuous dimension."""

    choices: np.ndarray
    inverse_propensities: np.ndarray
    count: int


def propensity_contradiction(dataset: OPEDataset, basis: Basis) -> str | None:
    """Return how the logged actions contradict the logged propensities, or None if they do not."""
    buffer, rows = dataset.buffer, np.flatnonzero(dataset.within)
    if len(rows) > (most := min(MAX_ROWS, MAX_CELLS // buffer.action_space.size)):
        rows = np.random.default_rng(0).choice(rows, most, replace=False)
    # Each row's action is a fresh draw, unless its whole group was assigned at once.
    units = np.arange(len(rows)) if buffer.groups is None else dataset.units[dataset.episode[rows]]
    halves = dataset.folds[rows] % 2
    tests = [
        (_z_score(ratios, units, halves), float(ratios.mean()), place)
        for place, ratios in _suspects(dataset, basis, rows, halves)
    ]
    limit = -ndtri(PROPENSITY_FALSE_ALARMS / (2 * len(tests) or 1))
    failed = [(mean, place) for z, mean, place in tests if z > limit and mean > 1 + MIN_PROPENSITY_EXCESS]
    if not failed:
        return None
    mean, place = failed[0]
    causes = (
        "1/n written for a logger that was not uniform, the chance of treating in place of the chance of the action "
        "taken, rows removed by their action or outcome, or a feature that was recorded after the action"
        if isinstance(buffer.action_space, Discrete)
        else "a uniform density written for a logger that was not uniform, or a density in other units than the actions"
    )
    remedy = "pass --column propensity=" if buffer.reading.used else "leave out its propensities"
    return (
        f"The logged actions contradict the logged propensities: {place}some actions occur about {mean:.2f} times "
        f"as often as those say. The usual causes are {causes}. Correct the log, or {remedy} to have them "
        "estimated."
    )


def _suspects(
    dataset: OPEDataset, basis: Basis, rows: np.ndarray, halves: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the ratios of each policy that is tried, with the words that say what it looks at."""
    choices = list(_as_choices(dataset, rows))
    for place, strata in _stratifications(dataset, rows):
        yield from ((place, _ratios_by_stratum(actions, strata, halves)) for actions in choices)
    if not dataset.cells:
        features = basis.of_rows(dataset, rows)
        yield from (("given the observation, ", _ratios_by_regression(each, features, halves)) for each in choices)


def _as_choices(dataset: OPEDataset, rows: np.ndarray) -> Iterator[_Actions]:
    buffer, space = dataset.buffer, dataset.buffer.action_space
    assert buffer.propensities is not None
    inverse = 1 / buffer.propensities[rows].astype(np.float64)
    if isinstance(space, Discrete):
        yield _Actions(dataset.actions[rows], np.minimum(inverse, MAX_RATIO_OVER_UNIFORM * space.size), space.size)
        return
    widths = (space.high - space.low).astype(np.float64)
    shares = (buffer.actions[rows] - space.low)[:, widths > 0] / widths[widths > 0]
    # An action that was clipped to a bound has no density, so it counts for nothing.
    inside = ((shares > 0) & (shares < 1)).all(axis=1)
    log_uniform = -np.log(widths[widths > 0]).sum()
    ratios = np.exp(np.minimum(np.log(inverse) + log_uniform, np.log(MAX_RATIO_OVER_UNIFORM))) * inside
    for column in shares.T[:MAX_ACTION_DIMENSIONS]:
        yield _Actions(np.clip(column * BINS, 0, BINS - 1).astype(int), BINS * ratios, BINS)


def _stratifications(dataset: OPEDataset, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield ways to sort the rows by what was known before the action, each with the words that name it."""
    buffer = dataset.buffer
    yield "", np.zeros(len(rows), int)
    if isinstance(buffer.action_space, Discrete):
        if buffer.action_space.size == 2 and buffer.propensities is not None:
            # Of two actions, either one's propensity gives the other's, so this does not depend on which was taken.
            chance = np.where(dataset.actions == 1, buffer.propensities, 1 - buffer.propensities)[rows]
            # The edges avoid round numbers, where p and 1 - (1 - p) could fall on different sides.
            yield "among rows with like propensities, ", np.digitize(chance, np.arange(0.1037, 1, 0.2))
        earlier = np.where(dataset.time > 0, np.roll(dataset.actions, 1) + 1, 0)
        yield "given the action before, ", earlier[rows]
    for name, column in zip(column_names(buffer.scaling)[:MAX_COLUMNS], buffer.narrow.observations.T, strict=False):
        values = column[rows]
        known = np.sort(values[~np.isnan(values)])
        edges = np.unique(known)
        if len(edges) > BINS**2:
            edges = known[np.arange(1, BINS) * len(known) // BINS]
        yield f"given {quoted(name)}, ", np.searchsorted(edges, values)
    if dataset.cells:
        yield "given the observation, ", dataset.states.current[rows]


def _ratios_by_stratum(actions: _Actions, strata: np.ndarray, halves: np.ndarray) -> np.ndarray:
    """Return each row's ratio under the policy that takes what the other half shows most in excess in its stratum."""
    inverse = actions.inverse_propensities
    pairs, pair_of_row = np.unique(strata * actions.count + actions.choices, return_inverse=True)
    stratum_of_pair, ratios = pairs // actions.count, np.zeros(len(strata))
    for half in (0, 1):
        choosing = halves != half
        totals, squares = (np.bincount(pair_of_row, choosing * inverse**power) for power in (1, 2))
        # By significance, or a rare action that came up once by luck would be the choice.
        excess = (totals - np.bincount(strata, choosing)[stratum_of_pair]) / np.sqrt(squares + 1e-12)
        order = np.lexsort((excess, stratum_of_pair))
        chosen = np.zeros(len(pairs), bool)
        chosen[order[np.append(np.diff(stratum_of_pair[order]) > 0, True)]] = True
        # Where the other half shows no excess the policy is the logger's own, whose ratio is 1.
        suspect = np.bincount(stratum_of_pair, chosen & (excess > 0))[strata] > 0
        ratios[~choosing] = np.where(suspect, chosen[pair_of_row] * inverse, 1)[~choosing]
    return ratios


def _ratios_by_regression(actions: _Actions, features: np.ndarray, halves: np.ndarray) -> np.ndarray:
    """Return each row's ratio under the policy that takes what a regression on the other half puts most in excess."""
    excess = (actions.choices[:, None] == np.arange(actions.count)) * actions.inverse_propensities[:, None] - 1
    ratios = np.zeros(len(features))
    for half in (0, 1):
        own, seen = halves == half, features[halves != half]
        coefficients = np.linalg.solve(seen.T @ seen + RIDGE * np.eye(seen.shape[1]), seen.T @ excess[~own])
        ratios[own] = 1 + excess[own, (features[own] @ coefficients).argmax(axis=1)]
    return ratios


def _z_score(ratios: np.ndarray, units: np.ndarray, halves: np.ndarray) -> float:
    """Return by how many standard errors the mean ratio is above 1, in the half where that is more."""
    scores = []
    for half in (0, 1):
        own = ratios[halves == half]
        totals = np.bincount(units[halves == half], own - 1)
        # The second is the variance that the propensities imply, which a run of likely actions does not show.
        variance = max(totals @ totals, own @ (own - 1), 1e-12)
        scores.append(totals.sum() / np.sqrt(variance))
    return float(max(scores))
