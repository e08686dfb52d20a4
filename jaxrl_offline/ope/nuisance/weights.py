"""Importance weights of whole histories. They need no Markov assumption."""

import numpy as np

from jaxrl_offline.ope.dataset import OPEDataset

# Beyond this a weight would overflow when squared. Such weights are refused, so only the report is affected.
_MAX_LOG_WEIGHT = 300
# Steps that fewer episodes reach are pooled.
_MIN_POOLED = 30


class TrajectoryWeights:
    """Trajectory weights are the running products of the importance ratios, kept as logarithms.

    `by_row` holds the product up to each row, and `final` that of each whole episode.
    """

    def __init__(self, dataset: OPEDataset, log_ratios: np.ndarray) -> None:
        self._dataset, buffer = dataset, dataset.buffer
        self._log_ratios = log_ratios = np.where(dataset.within, log_ratios, 0)
        zero = np.isneginf(log_ratios)
        self.logs = np.where(dataset.running_sums(zero), -np.inf, dataset.running_sums(np.where(zero, 0, log_ratios)))
        self.final_logs = self.logs[buffer.last_rows]
        self.by_row = np.exp(np.minimum(self.logs, _MAX_LOG_WEIGHT))
        self.final = self.by_row[buffer.last_rows]
        self._log_total = np.logaddexp.reduce(self.final_logs)
        self.shares = np.exp(self.final_logs - self._log_total) if np.isfinite(self._log_total) else self.final
        """Each episode's part of the total weight."""

    @property
    def ess(self) -> float:
        """Return Kish's effective sample size, (sum w)^2 / sum w^2, of the episodes' weights."""
        return float(1 / (self.shares @ self.shares)) if self.shares.any() else 0.0

    @property
    def expected_ess(self) -> float:
        """Return the effective sample size that each step's mean squared ratio predicts.

        `ess` looks best just when the log has missed the heaviest weights, and this does not.
        """
        dataset = self._dataset
        running = np.bincount(dataset.time)
        steps = np.minimum(np.arange(len(running)), np.count_nonzero(running >= _MIN_POOLED))
        squares = np.exp(np.minimum(2 * self._log_ratios, _MAX_LOG_WEIGHT))
        means = np.bincount(steps[dataset.time], squares) / np.bincount(steps, running)
        log_products = np.log(np.maximum(means, 1))[steps].cumsum()[dataset.buffer.episode_lengths - 1]
        return float(np.exp(2 * np.log(len(log_products)) - np.logaddexp.reduce(log_products)))
