"""A policy in a count model is a Markov chain, whose values and occupancies are solved exactly in float64."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, gmres

from jaxrl_offline.tabular.counts import Counts

MAX_EXPECTED_STEPS = 1e6


class EndlessChain(ArithmeticError):
    """This is raised when episodes do not end in the model, so that undiscounted values have no solution."""


class Chain:
    """A chain is the Markov reward process that a policy induces in a count model.

    An unseen pair acts like the average logged row of its state, and an unseen state like that of the whole log. That
    only keeps the equations whole. `unseen` says how much rests on it, and callers must allow for that.

    Args:
        counts: The count model.
        probabilities: The policy's probability of each logged pair's action.
        prior: The pseudo-visits with which each pair is shrunk toward its state's average.
    """

    def __init__(self, counts: Counts, probabilities: np.ndarray, prior: float = 0.0) -> None:
        states, pairs = counts.states, len(counts.state)
        self.counts = counts
        self.state_visits = np.bincount(counts.state, counts.visits, states)
        self._trust = np.divide(counts.visits, counts.visits + prior, np.zeros(pairs), where=counts.visits > 0)
        self._logged = counts.visits / np.where(self.state_visits > 0, self.state_visits, 1)[counts.state]
        self.unseen = np.clip(1 - np.bincount(counts.state, probabilities * self._trust, states), 0, 1)
        """By state, the probability that falls back on an average."""
        self._chosen = probabilities * self._trust + self.unseen[counts.state] * self._logged
        self._anywhere = counts.visits / max(counts.visits.sum(), 1e-300)
        self._moves = csr_array((counts.probability, (counts.pair, counts.arrival)), (pairs, states + 1))[:, :-1]
        self._moves_into = self._moves.T
        self.rewards = self._by_state(counts.reward, self._chosen)

    def backup(self, gamma: float, next_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Apply one Bellman backup to the next states' values, and return V by state and Q by pair."""
        q = self.counts.reward + gamma * (self._moves @ next_values)
        average = self._by_state(q, self._logged)[self.counts.state]
        return self._by_state(q, self._chosen), average + self._trust * (q - average)

    def advance(self, occupancy: np.ndarray) -> np.ndarray:
        """Return the distribution over states one step after this one."""
        astray = occupancy[self.state_visits == 0].sum()
        return self._moves_into @ (occupancy[self.counts.state] * self._chosen + astray * self._anywhere)

    def values(self, gamma: float) -> np.ndarray:
        """Return the infinite-horizon value of each state, V = (I - gamma P)^-1 R."""
        return _solve(lambda values: gamma * self._by_state(self._moves @ values, self._chosen), self.rewards)

    def occupancy(self, start: np.ndarray, gamma: float, horizon: int | None) -> np.ndarray:
        """Return the expected discounted visits by step and state. An infinite horizon sums all steps in one row."""
        if horizon is None:
            visits = _solve(lambda mass: gamma * self.advance(mass), start)
            if abs(visits).sum() > MAX_EXPECTED_STEPS:
                raise EndlessChain
            return np.maximum(visits, 0)[None]
        by_step = np.tile(start, (horizon, 1))
        for step in range(1, horizon):
            by_step[step] = gamma * self.advance(by_step[step - 1])
        return by_step

    def _by_state(self, by_pair: np.ndarray, shares: np.ndarray) -> np.ndarray:
        means = np.bincount(self.counts.state, shares * by_pair, self.counts.states)
        return np.where(self.state_visits > 0, means, self._anywhere @ by_pair)


def _solve(step: Callable[[np.ndarray], np.ndarray], source: np.ndarray) -> np.ndarray:
    """Solve x = source + step(x) by GMRES, since a factorisation could fill in to states x states."""
    operator = LinearOperator((len(source),) * 2, lambda x: x - step(x), dtype=float)
    solution, unfinished = gmres(operator, source, rtol=1e-9, restart=100, maxiter=50)
    if unfinished:
        raise EndlessChain
    return solution
