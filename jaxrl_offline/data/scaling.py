"""Scaling between the user's units and the networks'. It is fitted with the buffer and saved with the policy."""

import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from jaxrl_offline.data.schema import Schema, codes_of
from jaxrl_offline.data.spaces import ActionSpace, HostOrDevice
from jaxrl_offline.errors import InputError
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import static

FAR_DEVIATIONS = 50
"""An outlier is this many usual deviations from the median."""
MIN_FLATTENING = 10
"""Outliers count only if they multiply the spread by this much. A heavy tail, such as that of incomes, does not."""
MAX_DISTINCT_SHARE = 0.01
"""With more distinct far values than this share of the rows, they are the signal of a column that is mostly noise."""
PLACEHOLDERS = (9, 99, 999, 9999, 99_999)
"""With either sign, these often stand for unknown."""
MIN_VARIED = 5
SCREENED_ROWS = 2000


def outliers(values: Float[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
    """Mark the outliers among one column's values, of which NaN is never one."""
    values = values.astype(np.float64)
    marked = _far_out(values)
    for extreme in (np.nanmax, np.nanmin):
        rest = values[~marked & ~np.isnan(values)]
        if rest.size and _is_a_code(rest, value := extreme(rest)):
            marked |= values == value
    return marked


def _is_a_code(values: np.ndarray, extreme: float) -> bool:
    """Return whether the extreme value is a code, such as -999 for unknown. Being one number, it may lie less far."""
    others = values[values != extreme]
    if not _lies_apart(extreme, others) or len(np.unique(others)) < MIN_VARIED:
        return False
    flattening, count = values.std() / others.std(), len(values) - len(others)
    if abs(extreme) in PLACEHOLDERS:
        return bool(flattening > 1.5)
    return bool(flattening > MIN_FLATTENING / 2 and MIN_VARIED <= count < len(values) / 10)


def _lies_apart(extreme: float, others: np.ndarray) -> bool:
    """Return whether the gap to the other values is wider than their whole range."""
    return bool(others.size and np.abs(others - extreme).min() > np.ptp(others))


def _far_out(values: np.ndarray) -> np.ndarray:
    known = values[~np.isnan(values)]
    median, usual = _median_and_usual_deviation(known)
    far = np.abs(values - median) > FAR_DEVIATIONS * usual
    if far.any() and len(np.unique(values[far])) <= math.ceil(MAX_DISTINCT_SHARE * len(known)):
        return far & (known.std() > MIN_FLATTENING * np.nanstd(values[~far]))
    return np.zeros_like(far)


def outliers_by_column(table: np.ndarray, lowest: np.ndarray, highest: np.ndarray) -> dict[int, np.ndarray]:
    """Mark the outliers of each column that has some, given every column's extremes.

    A sample clears most columns, which saves sorting them.
    """
    rows = np.random.default_rng(0).integers(len(table), size=SCREENED_ROWS) if len(table) > SCREENED_ROWS else ...
    sample, found = table[rows].astype(np.float64), {}
    for index in np.flatnonzero(lowest < highest).tolist():
        known = sample[~np.isnan(sample[:, index]), index]
        median, usual = _median_and_usual_deviation(known)
        cleared = all(
            abs(extreme - median) < FAR_DEVIATIONS / 2 * usual and not _lies_apart(extreme, known[known != extreme])
            for extreme in (float(lowest[index]), float(highest[index]))
        )
        if not cleared and (marked := outliers(table[:, index])).any():
            found[index] = marked
    return found


def _median_and_usual_deviation(values: np.ndarray) -> tuple[float, float]:
    """Return the median and the 90th percentile of the distances from it, or NaN if too few values differ from it.

    Values at the median are left out, so that in a sparse column the rare values are the usual deviation.
    """
    median = float(np.median(values)) if len(values) else math.nan
    deviations = np.abs(values[values != median] - median)
    return median, float(np.quantile(deviations, 0.9, method="lower")) if len(deviations) >= MIN_VARIED else math.nan


# Weights on a feature that never varied are untrained, so a new value there must not reach them.
MUTING_SPREAD = 1e30
LINEAR_SCORES = 5
"""In a column with outliers, standard scores grow only logarithmically beyond this."""
MAX_SCORE = 1e9


class Scaling(PyTreeNode):
    observation_mean: HostOrDevice
    observation_std: HostOrDevice
    reward_unit: HostOrDevice
    """The positive size by which rewards are divided. A shift would change what ending an episode is worth."""
    action_space: ActionSpace
    category_shares: tuple[HostOrDevice, ...] = ()
    """For each categorical column, how often each category was logged."""
    schema: Schema | None = static(None)
    minimize: bool = static(False)
    """Whether a lower return is better. Rewards and values keep the user's sign either way."""
    outlier_columns: tuple[int, ...] = static(())
    """The positions of the columns whose mean and spread leave outliers out."""

    @classmethod
    def fit(
        cls,
        observations: np.ndarray,
        rewards: np.ndarray,
        action_space: ActionSpace,
        schema: Schema | None = None,
        minimize: bool = False,
    ) -> Self:
        known = ~np.isnan(observations)
        counted = True if known.all() else known | ~known.any(axis=0)
        mean = observations.mean(axis=0, dtype=np.float64, where=counted)
        std = observations.std(axis=0, dtype=np.float64, where=counted)
        lowest, highest = np.fmin.reduce(observations), np.fmax.reduce(observations)
        categorical, marked = categorical_columns(schema), outliers_by_column(observations, lowest, highest)
        outlier_columns = tuple(index for index in marked if index not in categorical)
        for index in outlier_columns:
            others = observations[known[:, index] & ~marked[index], index].astype(np.float64)
            mean[index], std[index] = others.mean(), others.std()
        shares = []
        for index, codes in categorical.items():
            positions = np.searchsorted(codes, observations[known[:, index], index])
            shares.append((np.bincount(positions, minlength=len(codes)) / max(len(positions), 1)).astype(np.float32))
        return cls(
            observation_mean=np.nan_to_num(mean).astype(np.float32),
            observation_std=np.where(lowest < highest, std, MUTING_SPREAD).astype(np.float32),
            reward_unit=np.asarray(np.sqrt(np.square(rewards, dtype=np.float64).mean()) or 1, np.float32),
            action_space=action_space,
            category_shares=tuple(shares),
            schema=schema,
            minimize=minimize,
            outlier_columns=outlier_columns,
        )

    def refit(self, observations: np.ndarray, rewards: np.ndarray) -> Self:
        """Fit the statistics to other rows of the same kind of log."""
        return self.fit(observations, rewards, self.action_space, self.schema, self.minimize)

    @property
    def reward_sign(self) -> int:
        """The factor, 1 or -1, that turns a reward or a value into one of which more is better."""
        return -1 if self.minimize else 1

    @property
    def signed_reward_unit(self) -> HostOrDevice:
        """The factor that turns a learner's reward or value, of which more is better, into the user's own."""
        return -self.reward_unit if self.minimize else self.reward_unit

    @property
    def width(self) -> int:
        """How many numbers an observation holds."""
        return int(self.observation_mean.shape[-1])

    def standard_scores(self, observations: ArrayLike) -> Float[Array, "*batch width"]:
        """Return each number's distance from its column's mean, in spreads. Outliers are compressed, in their order."""
        scores = (jnp.asarray(observations, jnp.float32) - self.observation_mean) / self.observation_std
        if not self.outlier_columns:
            return scores
        excess = jnp.clip(jnp.abs(scores) - LINEAR_SCORES, 0, MAX_SCORE)
        compressed = jnp.clip(scores, -LINEAR_SCORES, LINEAR_SCORES) + jnp.sign(scores) * jnp.log1p(excess)
        return jnp.where(np.isin(np.arange(self.width), self.outlier_columns), compressed, scores)

    def standardize(self, observations: ArrayLike) -> Float[Array, "*batch features"]:
        """Amounts, then one-hot categories, then was-missing indicators. What is missing becomes the logged mean: 0."""
        values = jnp.atleast_1d(jnp.asarray(observations, jnp.float32))
        if values.shape[-1] != self.width:
            raise InputError(
                f"The observation has {values.shape[-1]} features, but the policy was trained on {self.width}."
            )
        amounts = jnp.where(jnp.isnan(values), 0, self.standard_scores(values))
        if self.schema is None:
            return amounts

        categorical = categorical_columns(self.schema)
        features, missing = [amounts[..., np.delete(np.arange(self.width), list(categorical))]], jnp.isnan(values)
        for (index, codes), shares in zip(categorical.items(), self.category_shares, strict=True):
            one_hot = values[..., index, None] == codes
            known = one_hot.any(axis=-1, keepdims=True)
            # Not divided by their spread, which would make a rare category a huge input.
            features.append(jnp.where(known, one_hot - shares, 0))
            missing = missing.at[..., index].set(~known[..., 0])
        features.append(missing[..., np.flatnonzero([column.has_gaps for column in self.schema.columns])])
        return jnp.concatenate(features, axis=-1, dtype=jnp.float32)

    def allowed(self, observations: HostOrDevice) -> Bool[Array, "*batch labels"] | None:
        """Which actions may be taken, or None if the log allows all of them everywhere."""
        if not (self.schema and self.schema.allowed):
            return None
        first = len(self.schema.observations)
        return observations[..., first : first + self.action_space.size] == 1


def categorical_columns(schema: Schema | None) -> dict[int, np.ndarray]:
    """The codes that each categorical column can hold, by its position."""
    columns = schema.columns if schema else ()
    return {i: codes_of(column.categories).astype(np.float32) for i, column in enumerate(columns) if column.categories}
