"""The logging policy's probability of each logged action: as logged, or else from a cross-fitted model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax

from jaxrl_offline.data.spaces import Box
from jaxrl_offline.ope.basis import Basis, blocks_of
from jaxrl_offline.ope.evidence import FOLDS, Evidence

MODEL_FOLDS = 5
MAX_FITTED_ROWS = 20_000
RIDGES = (0.3, 3.0, 30.0, 300.0)


@dataclass(frozen=True)
class Behaviour:
    evidence: Evidence

    @property
    def is_logged(self) -> bool:
        return self.evidence.buffer.propensities is not None

    @property
    def source(self) -> str:
        if self.is_logged:
            return "logged"
        continuous = isinstance(self.evidence.buffer.action_space, Box)
        return "gaussian model" if continuous else "counts" if self.evidence.cells else "logistic model"

    @cached_property
    def basis(self) -> Basis:
        return Basis.of(self.evidence)

    @cached_property
    def log_propensities(self) -> np.ndarray:
        if self.is_logged:
            return np.log(self.evidence.buffer.propensities)  # type: ignore[arg-type]
        return {"counts": self._counted, "logistic model": self._logistic, "gaussian model": self._gaussian}[
            self.source
        ]()

    def _counted(self) -> np.ndarray:
        """The other folds' share, with the row itself added. Its inverse is unbiased but for unseen pairs."""
        evidence, cells = self.evidence, self.evidence.cells
        assert cells

        def elsewhere(keys: np.ndarray) -> np.ndarray:
            in_fold = keys * FOLDS + evidence.folds
            return np.bincount(keys, evidence.within)[keys] - np.bincount(in_fold, evidence.within)[in_fold]

        return np.log((elsewhere(cells.transitions.pair_of_row) + 1) / (elsewhere(cells.current) + 1))

    def _logistic(self) -> np.ndarray:
        """Calibrated by the one temperature that makes the held-out actions likeliest."""
        buffer, actions = self.evidence.buffer, self.evidence.actions
        allowed = buffer.scaling.allowed(buffer.observations)
        barred = np.zeros((buffer.steps, 1), np.float32) if allowed is None else np.where(allowed, 0, -1e4)

        def coefficients(features: np.ndarray, rows: np.ndarray, ridge: float) -> np.ndarray:
            return _logistic_regression(features, np.eye(buffer.action_space.size)[actions[rows]], barred[rows], ridge)

        def logged(logits: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return log_softmax(logits + barred[rows], axis=1)[np.arange(len(rows)), actions[rows]]

        logits = self._held_out(
            coefficients, lambda logits, rows: -logged(logits, rows).sum(), buffer.action_space.size
        )
        sample = self._sample(self.evidence.within)
        best = minimize_scalar(lambda scale: -logged(scale * logits[sample], sample).sum(), bounds=(0.1, 3))
        return logged(best.x * logits, np.arange(buffer.steps))

    def _gaussian(self) -> np.ndarray:
        """Independent in each dimension, with the spread of the held-out errors."""
        buffer = self.evidence.buffer
        actions = buffer.actions[:, np.ptp(buffer.actions, axis=0) > 0].astype(np.float64)
        actions -= actions.mean(axis=0)

        def coefficients(features: np.ndarray, rows: np.ndarray, ridge: float) -> np.ndarray:
            return np.linalg.solve(
                features.T @ features + ridge * np.eye(features.shape[1]), features.T @ actions[rows]
            )

        def loss(means: np.ndarray, rows: np.ndarray) -> float:
            return np.log(np.square(actions[rows] - means).sum(axis=0) + 1e-300).sum()

        errors = actions - self._held_out(coefficients, loss, actions.shape[1])
        variances = np.square(errors[self.evidence.within]).mean(axis=0)
        return -0.5 * (errors**2 / variances + np.log(2 * np.pi * variances)).sum(axis=1)

    def _held_out(
        self, coefficients: Callable[..., np.ndarray], loss: Callable[..., float], outputs: int
    ) -> np.ndarray:
        """Each row's prediction from the other folds, under the ridge that does best on the first."""
        evidence, folds = self.evidence, self.evidence.folds % MODEL_FOLDS
        predictions, ridge = np.zeros((len(folds), outputs), np.float32), None
        for fold in range(min(MODEL_FOLDS, evidence.buffer.episodes) if evidence.buffer.episodes > 1 else 0):
            rows = self._sample((folds != fold) & evidence.within)
            features = self._features(rows)
            if ridge is None:
                held = self._sample((folds == fold) & evidence.within)
                losses = [loss(self._features(held) @ coefficients(features, rows, each), held) for each in RIDGES]
                ridge = RIDGES[np.argmin(losses)]
            fitted = coefficients(features, rows, ridge)
            for block, _ in blocks_of(np.flatnonzero(folds == fold)):
                predictions[block] = self._features(block) @ fitted
        return predictions

    def _features(self, rows: np.ndarray) -> np.ndarray:
        observations, times = self.evidence.buffer.observations, self.evidence.time
        blocks = [self.basis.of_states(observations[block], times[block]) for block, _ in blocks_of(rows)]
        return np.vstack(blocks, dtype=np.float64)[: len(rows)]

    def _sample(self, flags: np.ndarray) -> np.ndarray:
        return np.random.default_rng(self.evidence.seed).permutation(np.flatnonzero(flags))[:MAX_FITTED_ROWS]


def _logistic_regression(features: np.ndarray, taken: np.ndarray, barred: np.ndarray, ridge: float) -> np.ndarray:
    # L-BFGS needs far fewer steps on whitened features.
    unwhiten = np.linalg.inv(np.linalg.cholesky(features.T @ features / 4 + ridge * np.eye(features.shape[1]))).T
    white = features @ unwhiten

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(len(unwhiten), -1)
        logs, plain = log_softmax(white @ weights + barred, axis=1), unwhiten @ weights
        gradient = white.T @ (np.exp(logs) - taken) + ridge * unwhiten.T @ plain
        return ridge / 2 * (plain**2).sum() - (logs * taken).sum(), gradient.ravel()

    start = np.zeros(len(unwhiten) * taken.shape[1])
    found = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 50, "ftol": 1e-6})
    return unwhiten @ found.x.reshape(len(unwhiten), -1)
