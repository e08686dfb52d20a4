"""What offline episodes alone say about interventions: Theorem 1 of Gasse et al., which for one step is Manski's."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from jaxrl_offline.causal.coding import CodedLog, distinct_rows, ranks_of
from jaxrl_offline.data.sequences import UNKNOWN

LEVEL = 0.05


@dataclass(frozen=True)
class PathBounds:
    """On the probability of a path's outcomes, given its first observation and do(its actions)."""

    starts: np.ndarray
    """The first position of an episode that took the path."""
    episodes: np.ndarray
    """How many began with the same observation."""
    low: np.ndarray
    high: np.ndarray
    outer_low: np.ndarray
    outer_high: np.ndarray
    """Wider, to allow for sampling error."""


def path_bounds(log: CodedLog, episodes: np.ndarray, steps: int, outcomes: np.ndarray) -> PathBounds:
    """For each logged path of `steps` steps. Earlier steps count in full, and the last by its symbol in `outcomes`."""
    symbols_and_offsets = []
    for step in range(steps):
        arrivals = (log.rewards, log.endings, log.observations) if step < steps - 1 else (outcomes,)
        symbols_and_offsets += [(log.actions, step), *((symbols, step + 1) for symbols in arrivals)]
    level = LEVEL / (2 * len(symbols_and_offsets) + steps)

    starts = log.bounds[episodes]
    histories = ranks_of(log.observations[starts])
    alike = np.bincount(histories)[histories]
    # The estimate and the lower and upper limit of two chances: of the whole path, and of its actions being chosen.
    path, chosen = np.ones((2, len(starts), 3))
    for symbols, offset in symbols_and_offsets:
        # An episode that is over, or was cut off, has no say from here on.
        known = symbols[starts + offset] != UNKNOWN
        starts, histories, alike, path, chosen = (array[known] for array in (starts, histories, alike, path, chosen))
        longer = ranks_of(histories, symbols[starts + offset])
        trials, hits = np.bincount(histories)[histories], np.bincount(longer)[longer]
        limits = _at_least(hits, trials, level), 1 - _at_least(trials - hits, trials, level)
        share = np.stack([hits / trials, *limits], axis=1)
        histories, path, chosen = longer, path * share, chosen * share if symbols is log.actions else chosen

    rows = np.unique(histories, return_index=True)[1]
    high, outer_high = np.minimum(1, path[:, 0] + 1 - chosen[:, 0]), np.minimum(1, path[:, 2] + 1 - chosen[:, 1])
    return PathBounds(*(array[rows] for array in (starts, alike, path[:, 0], high, path[:, 1], outer_high)))


def _at_least(successes: np.ndarray, trials: np.ndarray, level: float) -> np.ndarray:
    """Clopper and Pearson's lower limit of a probability."""
    pairs, of_row = distinct_rows(np.stack([successes, trials], axis=1))
    limits = betaincinv(np.maximum(pairs[:, 0], 1), pairs[:, 1] - pairs[:, 0] + 1, level)
    return np.where(pairs[:, 0] > 0, limits, 0)[of_row]
