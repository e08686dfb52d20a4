"""The behaviour policy's probability of each logged action: as logged, or else from a cross-fitted model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax

from jaxrl_offline.data.spaces import Box
from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.ope.nuisance.basis import Basis, blocks_of
from jaxrl_offline.ope.nuisance.propensity_check import propensity_contradiction
from jaxrl_offline.ope.thresholds import FOLDS

MODEL_FOLDS = 5
MAX_FITTED_CELLS = 120_000
MIN_FITTED_ROWS = 20_000
RIDGES = (1.0, 30.0, 1000.0)
LEAVES = (0, 4, 16)
MIN_LEAF_ROWS = 20
MAX_SCORES = 8
# So that a ridge which flattens the smooth features leaves the tree's steps.
LEAF_SCALE = 20.0


@dataclass(frozen=True)
class BehaviourModel:
    """The behaviour model gives the propensities of a dataset. It is fitted once, for all target policies."""

    dataset: OPEDataset

    @property
    def is_logged(self) -> bool:
        """Return whether the log holds its own propensities."""
        return self.dataset.buffer.propensities is not None

    @property
    def is_fitted(self) -> bool:
        """Return whether a model stands in whose form could be wrong, as that of counts cannot."""
        return self.source not in ("logged", "counts")

    @property
    def source(self) -> str:
        """Return the name by which results say where the propensities came from."""
        if self.is_logged:
            return "logged"
        continuous = isinstance(self.dataset.buffer.action_space, Box)
        return "gaussian model" if continuous else "counts" if self.dataset.cells else "logistic model"

    @cached_property
    def contradiction(self) -> str | None:
        """Return how the logged actions contradict the logged propensities, or None if they do not."""
        return propensity_contradiction(self.dataset, self.basis) if self.is_logged else None

    @cached_property
    def basis(self) -> Basis:
        """Return the dataset's features, which the linear value model uses too."""
        return Basis.of(self.dataset)

    @cached_property
    def log_propensities(self) -> np.ndarray:
        """Return the logarithm of the behaviour policy's probability, or density, of each logged action."""
        if self.is_logged:
            return np.log(self.dataset.buffer.propensities)  # type: ignore[arg-type]
        return {"counts": self._counted, "logistic model": self._logistic, "gaussian model": self._gaussian}[
            self.source
        ]()

    def _counted(self) -> np.ndarray:
        """Count each action's share in the other folds and the row itself. The inverse of that is nearly unbiased."""
        dataset, cells = self.dataset, self.dataset.cells
        assert cells

        def elsewhere(keys: np.ndarray) -> np.ndarray:
            in_fold = keys * FOLDS + dataset.folds
            return np.bincount(keys, dataset.within)[keys] - np.bincount(in_fold, dataset.within)[in_fold]

        return np.log((elsewhere(cells.transitions.pair_of_row) + 1) / (elsewhere(cells.current) + 1))

    def _logistic(self) -> np.ndarray:
        """Fit a softmax regression, calibrated by the temperature that makes the held-out actions likeliest."""
        buffer, actions = self.dataset.buffer, self.dataset.actions
        allowed = buffer.scaling.allowed(buffer.observations)
        barred = np.zeros((buffer.steps, 1), np.float32) if allowed is None else np.where(allowed, 0, -1e4)

        def coefficients(features: np.ndarray, rows: np.ndarray, ridge: float) -> np.ndarray:
            return _logistic_regression(features, self._outcomes(rows), barred[rows], ridge)

        def logged(logits: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return log_softmax(logits + barred[rows], axis=1)[np.arange(len(rows)), actions[rows]]

        logits = self._held_out(coefficients, lambda logits, rows: -logged(logits, rows).sum())
        sample = self._sample(self.dataset.within)
        best = minimize_scalar(lambda scale: -logged(scale * logits[sample], sample).sum(), bounds=(0.1, 3))
        return logged(best.x * logits, np.arange(buffer.steps))

    def _gaussian(self) -> np.ndarray:
        """Fit a Gaussian that is independent in each dimension, with the spread of the held-out errors."""
        actions = self._outcomes(np.arange(self.dataset.buffer.steps))

        def coefficients(features: np.ndarray, rows: np.ndarray, ridge: float) -> np.ndarray:
            return np.linalg.solve(
                features.T @ features + ridge * np.eye(features.shape[1]), features.T @ actions[rows]
            )

        def loss(means: np.ndarray, rows: np.ndarray) -> float:
            return np.log(np.square(actions[rows] - means).sum(axis=0) + 1e-300).sum()

        errors = actions - self._held_out(coefficients, loss)
        variances = np.square(errors[self.dataset.within]).mean(axis=0)
        return -0.5 * (errors**2 / variances + np.log(2 * np.pi * variances)).sum(axis=1)

    def _held_out(self, coefficients: Callable[..., np.ndarray], loss: Callable[..., float]) -> np.ndarray:
        """Predict each row from the other folds, with the tree and the ridge that do best on the first fold."""
        dataset, folds = self.dataset, self.dataset.folds % MODEL_FOLDS
        predictions = np.zeros(self._outcomes(np.arange(len(folds))).shape, np.float32)
        if not folds.any():
            return predictions

        def model(fold: int, leaves: int, ridge: float) -> Callable[[np.ndarray], np.ndarray]:
            rows = self._sample((folds != fold) & dataset.within)
            features = self._features(rows, leaves)
            fitted = coefficients(features(rows), rows, ridge)
            return lambda rows: features(rows) @ fitted

        held = self._sample((folds == 0) & dataset.within)
        leaves, ridge = min(product(LEAVES, RIDGES), key=lambda option: loss(model(0, *option)(held), held))
        for fold in np.unique(folds):
            predict = model(fold, leaves, ridge)
            for block, _ in blocks_of(np.flatnonzero(folds == fold)):
                predictions[block] = predict(block)
        return predictions

    def _features(self, training: np.ndarray, leaves: int) -> Callable[[np.ndarray], np.ndarray]:
        """Add a flag for each leaf of a tree to the basis: people decide by thresholds, which smooth features blur."""
        from sklearn.tree import DecisionTreeRegressor

        observations, times = self.dataset.buffer.observations, self.dataset.time
        smooth = partial(self.basis.of_rows, self.dataset)
        if not leaves:
            return smooth
        # Linear scores let the tree split on a weighted sum, as a risk score does.
        seen, outcomes, linear = smooth(training), self._outcomes(training), slice(self.basis.projection.shape[1] + 2)
        scores = np.linalg.lstsq(seen[:, linear], outcomes[:, :MAX_SCORES])[0]

        def inputs(rows: np.ndarray, seen: np.ndarray) -> np.ndarray:
            return np.column_stack([observations[rows], times[rows], seen[:, linear] @ scores])

        tree = DecisionTreeRegressor(max_leaf_nodes=leaves, min_samples_leaf=MIN_LEAF_ROWS, random_state=0)
        known = np.unique(tree.fit(inputs(training, seen), outcomes).apply(inputs(training, seen)))

        def features(rows: np.ndarray) -> np.ndarray:
            seen = smooth(rows)
            return np.hstack([seen, LEAF_SCALE * (tree.apply(inputs(rows, seen))[:, None] == known)])

        return features

    def _outcomes(self, rows: np.ndarray) -> np.ndarray:
        """Return one-hot actions, or centred continuous ones without the dimensions that never vary."""
        buffer = self.dataset.buffer
        if isinstance(buffer.action_space, Box):
            return (buffer.actions[rows] - buffer.actions.mean(axis=0, dtype=float))[
                :, np.ptp(buffer.actions, axis=0) > 0
            ]
        return np.eye(buffer.action_space.size, dtype=np.float32)[self.dataset.actions[rows]]

    def _sample(self, flags: np.ndarray) -> np.ndarray:
        limit = max(MAX_FITTED_CELLS // self.dataset.buffer.action_space.size, MIN_FITTED_ROWS)
        return np.random.default_rng(self.dataset.seed).permutation(np.flatnonzero(flags))[:limit]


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
