"""A stratified permutation test asks whether offline and online episodes agree on what follows a history.

They do if nothing hidden drove the offline actions, whatever the two policies were. Only whole histories are compared:
after a shared last observation, different policies leave different beliefs even without confounding.

The checks that a log's online episodes can identify the model are here too.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxrl_offline.causal.vocabulary import UNKNOWN, CodedLog, distinct_rows, ranks_of
from jaxrl_offline.data.names import listed
from jaxrl_offline.errors import InputError

logger = logging.getLogger(__name__)

DIFFERENT_STARTS = 0.001
"""The p-value below which the regimes are said to start differently."""
_BATCH = 250
_MAX_SHUFFLES = 10_000
_ENOUGH_EXCEEDANCES = 100
_MAX_DRAWS = 10**8


@dataclass(frozen=True)
class Strata:
    """Strata are a log's positions in groups that share a history, each with its outcome and its regime."""

    positions: np.ndarray
    groups: np.ndarray
    outcomes: np.ndarray
    online: np.ndarray

    def where(self, wanted: np.ndarray) -> Self:
        """Return the flagged positions alone."""
        return type(self)(self.positions[wanted], self.groups[wanted], self.outcomes[wanted], self.online[wanted])

    def with_both_regimes(self) -> Self:
        """Return the groups that hold both offline and online positions, as only those can be compared."""
        groups = np.unique(self.groups, return_inverse=True)[1]
        online, total = np.bincount(groups, self.online), np.bincount(groups)
        renumbered = type(self)(self.positions, groups, self.outcomes, self.online)
        return renumbered.where(((online > 0) & (online < total))[groups])


def strata_by_step(log: CodedLog, episodes: np.ndarray) -> Iterator[tuple[Strata, Strata]]:
    """Yield two strata a step: rewards and endings by history and action, then observations by all of those."""
    positions, lasts, online = log.bounds[episodes], log.bounds[episodes + 1] - 1, ~log.offline[episodes]
    # A first reward that only some episodes have would set those apart.
    first_rewards = log.rewards[positions] * (log.rewards[positions] != UNKNOWN).all()
    histories = ranks_of(log.observations[positions], first_rewards)
    while positions.size:
        acted = ranks_of(histories, log.actions[positions])
        positions = positions + 1
        results = ranks_of(log.rewards[positions], log.endings[positions])
        rewarded, seen = ranks_of(acted, results), log.observations[positions]
        by_reward = Strata(positions, acted, results, online).with_both_regimes()
        yield by_reward, Strata(positions, rewarded, seen, online).where(seen != UNKNOWN).with_both_regimes()
        going_on = (positions < lasts) & np.isin(positions, by_reward.positions)
        histories = ranks_of(rewarded, seen)[going_on]
        positions, lasts, online = positions[going_on], lasts[going_on], online[going_on]


def p_value(parts: list[Strata], rng: np.random.Generator) -> float | None:
    """Return the p-value of the regimes having the same outcomes, by shuffling the regimes within each group.

    It is None if no group has both regimes and more than one outcome.
    """
    tagged = [np.stack([np.full(len(part.groups), at), part.groups, part.outcomes], 1) for at, part in enumerate(parts)]
    cells, cell_of = distinct_rows(np.concatenate(tagged))
    if not len(cells):
        return None
    totals = np.bincount(cell_of)
    online = np.bincount(cell_of, np.concatenate([part.online for part in parts])).astype(np.int64)
    group_of = distinct_rows(cells[:, :2])[1]
    varied = np.bincount(group_of)[group_of] > 1
    if not varied.any():
        return None
    counts = _ContingencyTables(np.unique(group_of[varied], return_inverse=True)[1], totals[varied], online[varied])

    # Stopping once enough shuffles exceed the log keeps the level (Besag and Clifford, 1991).
    observed, exceeding, drawn = counts.statistic(counts.online[None])[0], 0, 0
    limit = np.clip(_MAX_DRAWS // len(counts.totals), 1000, _MAX_SHUFFLES)
    batch = int(np.clip(10**7 // len(counts.totals), 1, _BATCH))
    while exceeding < _ENOUGH_EXCEEDANCES and drawn < limit:
        exceeding += int((counts.statistic(counts.shuffled(rng, batch)) >= observed * (1 - 1e-9)).sum())
        drawn += batch
    return (exceeding + 1) / (drawn + 1)


def start_p_value(log: CodedLog, episodes: np.ndarray, rng: np.random.Generator) -> float | None:
    """Return the p-value of the regimes having the same distribution of first observations."""
    starts = log.bounds[episodes]
    return p_value(
        [Strata(starts, 0 * starts, log.observations[starts], ~log.offline[episodes]).with_both_regimes()], rng
    )


def check_has_online(log: CodedLog, episodes: np.ndarray, name: str) -> None:
    """Refuse a set of episodes that are all offline, since they do not identify the effect of an action."""
    if log.offline[episodes].all():
        raise InputError(
            f"{name} has only offline episodes, from which the effect of an action is not identified. Add online "
            "episodes. Until then, the command confounding gives the bounds that this log supports."
        )


def check_overlap(log: CodedLog, name: str, action_labels: Sequence[object]) -> None:
    """Refuse regimes that share no observation, and warn of actions that online episodes leave unidentified."""
    offline, online = log.pairs_in(np.flatnonzero(log.offline)), log.pairs_in(np.flatnonzero(~log.offline))
    if (start_p_value(log, np.arange(len(log.offline)), np.random.default_rng(0)) or 1) < DIFFERENT_STARTS:
        if not (offline.any(axis=1) & online.any(axis=1)).any():
            raise InputError(
                f"{name}: offline and online episodes share no observation, so the online ones cannot correct the "
                "offline ones. Check that both spell their observations alike."
            )
        logger.warning("Offline and online episodes differ in how they start. The model assumes that they start alike.")
    if untried := [label for label, tried in zip(action_labels, online.T, strict=True) if not tried.any()]:
        message = "No online episode tries the action(s) %s, so what the model says of them is not identified."
        logger.warning(message, listed(untried))
    elif count := (offline & ~online).sum():
        message = "%d of %d offline pairs of observation and action never occur online, so are not identified."
        logger.warning(message, count, offline.sum())


class _ContingencyTables:
    """These tables count each group's outcomes by regime. A cell is an outcome, listed group after group."""

    def __init__(self, groups: np.ndarray, totals: np.ndarray, online: np.ndarray) -> None:
        self.groups, self.totals, self.online = groups, totals, online
        self._size, self._online_size = (np.bincount(groups, counts).astype(np.int64) for counts in (totals, online))
        self._rank = np.arange(len(groups)) - np.searchsorted(groups, groups)

    def statistic(self, online: np.ndarray) -> np.ndarray:
        """Return Pearson's statistic, weighted toward large groups so that many tiny ones do not drown them."""
        size, share = self._size[self.groups], (self._online_size / self._size)[self.groups]
        variance = share * (1 - share)
        return ((online - share * self.totals) ** 2 / (variance * self.totals) * np.sqrt(variance * size)).sum(axis=1)

    def shuffled(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw online counts with the same margins, by dealing each group's online episodes to its outcomes."""
        online = np.zeros((count, len(self.groups)), np.int64)
        unplaced, later = np.tile(self._online_size, (count, 1)), self._size.copy()
        for rank in range(self._rank.max() + 1):
            cells = np.flatnonzero(self._rank == rank)
            groups = self.groups[cells]
            later[groups] -= self.totals[cells]
            online[:, cells] = rng.hypergeometric(self.totals[cells], later[groups], unplaced[:, groups])
            unplaced[:, groups] -= online[:, cells]
        return online
