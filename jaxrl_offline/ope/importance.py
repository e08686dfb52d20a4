"""Estimators that weigh whole histories. They need no Markov assumption."""

from dataclasses import dataclass

import numpy as np

from jaxrl_offline.ope.evidence import Evidence

# Beyond this a weight would overflow when squared. Such weights are refused, so only the report is affected.
_MAX_LOG_WEIGHT = 300
# Steps that fewer episodes reach are pooled.
_MIN_POOLED = 30


@dataclass(frozen=True)
class Linearised:
    value: float
    influence: np.ndarray
    """By episode. See `Resampler`."""
    terms: np.ndarray
    """By row, the weighted outcome that hidden confounding could scale."""


class TrajectoryWeights:
    """Products of ratios, kept as logarithms. An episode that has ended keeps its weight in every later total."""

    def __init__(self, evidence: Evidence, log_ratios: np.ndarray) -> None:
        self._evidence, buffer = evidence, evidence.buffer
        self._log_ratios = log_ratios = np.where(evidence.within, log_ratios, 0)
        zero = np.isneginf(log_ratios)
        self._logs = np.where(
            evidence.running_sums(zero), -np.inf, evidence.running_sums(np.where(zero, 0, log_ratios))
        )
        self._final_logs = self._logs[buffer.last_rows]
        self.by_row = np.exp(np.minimum(self._logs, _MAX_LOG_WEIGHT))
        self.final = self.by_row[buffer.last_rows]
        self._log_total = np.logaddexp.reduce(self._final_logs)
        self.shares = np.exp(self._final_logs - self._log_total) if np.isfinite(self._log_total) else self.final
        """Each episode's part of the total weight."""

    @property
    def ess(self) -> float:
        return float(1 / (self.shares @ self.shares)) if self.shares.any() else 0.0

    @property
    def expected_ess(self) -> float:
        """From each step's mean squared ratio. `ess` looks best just when the log has missed the heaviest weights."""
        evidence = self._evidence
        running = np.bincount(evidence.time)
        steps = np.minimum(np.arange(len(running)), np.count_nonzero(running >= _MIN_POOLED))
        squares = np.exp(np.minimum(2 * self._log_ratios, _MAX_LOG_WEIGHT))
        means = np.bincount(steps[evidence.time], squares) / np.bincount(steps, running)
        log_products = np.log(np.maximum(means, 1))[steps].cumsum()[evidence.buffer.episode_lengths - 1]
        return float(np.exp(2 * np.log(len(log_products)) - np.logaddexp.reduce(log_products)))

    def ordinary(self, normalised: bool) -> Linearised:
        """`is`, or normalised `wis`."""
        returns, terms = self._evidence.returns, np.zeros_like(self.by_row)
        weights = len(returns) * self.shares if normalised else self.final
        value = float(np.mean(weights * returns))
        terms[self._evidence.buffer.last_rows] = outcomes = weights * (returns - value * normalised)
        return Linearised(value, outcomes, terms)

    def per_decision(self, outcomes: np.ndarray, baseline: np.ndarray | float, normalised: bool) -> Linearised:
        """`pdis` of rewards, or `dr` of Bellman errors over the first states' values; normalised, `wpdis` and `wdr`."""
        evidence, outcomes = self._evidence, self._evidence.discounts * outcomes
        if not normalised:
            influence = baseline + evidence.by_episode(self.by_row * outcomes)
            return Linearised(float(influence.mean()), influence, self.by_row * outcomes)

        lengths, episodes = evidence.buffer.episode_lengths, evidence.buffer.episodes
        running, ended = np.full((2, lengths.max() + 1), -np.inf)
        np.logaddexp.at(running, evidence.time, self._logs)
        np.logaddexp.at(ended, lengths, self._final_logs)
        log_totals = np.logaddexp(running, np.logaddexp.accumulate(ended))
        shares = np.exp(self._logs - log_totals[evidence.time])
        means = np.bincount(evidence.time, shares * outcomes, len(log_totals))
        terms = episodes * shares * (outcomes - means[evidence.time])
        influence = baseline + evidence.by_episode(terms)
        # After its end, an episode's outcome of 0 still pulls on each later mean.
        for sign in (1, -1):
            with np.errstate(divide="ignore"):
                later = np.logaddexp.accumulate((np.log(np.maximum(sign * means, 0)) - log_totals)[::-1])[::-1]
            influence -= sign * episodes * np.exp(self._final_logs + later[lengths])
        return Linearised(float(np.mean(baseline) + means.sum()), influence, terms)
