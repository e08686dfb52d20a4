"""Scaling between the user's units and the networks'. It is fitted with the buffer and saved with the policy."""

from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from jaxrl_offline.data.names import numbered
from jaxrl_offline.data.observations.parts import Observations, Parts, images_in, to_columns, vectors_in, with_images
from jaxrl_offline.data.outliers import outliers_by_column
from jaxrl_offline.data.schema import Column, Schema, codes_of
from jaxrl_offline.data.spaces import ActionSpace, HostOrDevice
from jaxrl_offline.errors import InputError
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import static

# Weights on a feature that never varied are untrained, so a new value there must not reach them.
MUTING_SPREAD = 1e30
LINEAR_SCORES = 5
"""In a column with outliers, standard scores grow only logarithmically beyond this."""
MAX_SCORE = 1e9
"""A standard score is clipped to this before it is compressed, so that it stays finite."""


class Scaling(PyTreeNode):
    """A scaling maps observations, actions and rewards between the user's units and the networks'.

    Every log has one, and a policy carries that of its training log, so that it takes raw observations.
    If they hold images, the statistics are those of the log's `narrow` rows, which start with the columns.
    """

    observation_mean: HostOrDevice
    observation_std: HostOrDevice
    reward_unit: HostOrDevice
    """Rewards are divided by this positive number. A shift would change what ending an episode is worth."""
    action_space: ActionSpace
    category_shares: tuple[HostOrDevice, ...] = ()
    """These hold the logged frequency of each category, with one array for each categorical column."""
    schema: Schema | None = static(None)
    minimize: bool = static(False)
    """This is true if a lower return is better. Rewards and values keep the user's sign either way."""
    outlier_columns: tuple[int, ...] = static(())
    """These are the positions of the columns whose mean and standard deviation leave outliers out."""

    @classmethod
    def fit(
        cls,
        observations: np.ndarray,
        rewards: np.ndarray,
        action_space: ActionSpace,
        schema: Schema | None = None,
        minimize: bool = False,
    ) -> Self:
        """Fit each column's mean and standard deviation, and the rewards' root mean square.

        Empty cells and outliers are left out. A constant column is muted, so that new values there have no effect.
        """
        known = ~np.isnan(observations)
        counted = True if known.all() else known | ~known.any(axis=0)
        mean = observations.mean(axis=0, dtype=np.float64, where=counted)
        std = observations.std(axis=0, dtype=np.float64, where=counted)
        lowest, highest = np.fmin.reduce(observations), np.fmax.reduce(observations)
        categorical, marked = categorical_columns(schema), outliers_by_column(observations, lowest, highest)
        named = len(schema.columns) if schema else observations.shape[1]
        outlier_columns = tuple(index for index in marked if index < named and index not in categorical)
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
        """Return the factor, 1 or -1, that turns a reward or a value into one of which more is better."""
        return -1 if self.minimize else 1

    @property
    def signed_reward_unit(self) -> HostOrDevice:
        """Return the factor that turns a learner's reward or value, of which more is better, into the user's own."""
        return -self.reward_unit if self.minimize else self.reward_unit

    @property
    def width(self) -> int:
        """Return how many numbers a raw observation holds, or its summary if it has images."""
        return int(self.observation_mean.shape[-1])

    @property
    def parts(self) -> Parts:
        """Return the arrays of an observation if it has images, and otherwise nothing."""
        return self.schema.parts if self.schema else ()

    @property
    def narrow(self) -> Self:
        """Return the scaling of the log's `narrow` rows, in which the images' summary is some more columns."""
        if not (self.schema and self.parts):
            return self
        summary = tuple(map(Column, numbered("pixels", self.width - len(self.schema.columns))))
        return self.replace(schema=replace(self.schema, observations=self.schema.observations + summary, parts=()))

    def standard_scores(self, observations: ArrayLike) -> Float[Array, "*batch width"]:
        """Return each number's z-score in its column. Outliers are compressed, but keep their order."""
        scores = (jnp.asarray(observations, jnp.float32) - self.observation_mean) / self.observation_std
        if not self.outlier_columns:
            return scores
        excess = jnp.clip(jnp.abs(scores) - LINEAR_SCORES, 0, MAX_SCORE)
        compressed = jnp.clip(scores, -LINEAR_SCORES, LINEAR_SCORES) + jnp.sign(scores) * jnp.log1p(excess)
        return jnp.where(np.isin(np.arange(self.width), self.outlier_columns), compressed, scores)

    def standardize(self, observations: Observations) -> Float[Array, "*batch features"]:
        """Turn raw observations into the features that networks see.

        Numeric features come first, then one-hot categories, then missing-value indicators. An empty cell or an unknown
        category becomes the logged mean, which is 0. The pixels of any images come last, in [0, 1], with the channels
        as the last axis.
        """
        if self.parts:
            return self._features_with_pixels(observations)
        values = jnp.atleast_1d(jnp.asarray(observations, jnp.float32))
        if values.shape[-1] != self.width:
            raise InputError(
                f"The observation has {values.shape[-1]} features, but the policy was trained on {self.width}."
            )
        numeric = jnp.where(jnp.isnan(values), 0, self.standard_scores(values))
        if self.schema is None:
            return numeric

        categorical = categorical_columns(self.schema)
        features, missing = [numeric[..., np.delete(np.arange(self.width), list(categorical))]], jnp.isnan(values)
        for (index, codes), shares in zip(categorical.items(), self.category_shares, strict=True):
            one_hot = values[..., index, None] == codes
            known = one_hot.any(axis=-1, keepdims=True)
            # Not divided by their spread, which would make a rare category a huge input.
            features.append(jnp.where(known, one_hot - shares, 0))
            missing = missing.at[..., index].set(~known[..., 0])
        features.append(missing[..., np.flatnonzero([column.has_gaps for column in self.schema.columns])])
        return jnp.concatenate(features, axis=-1, dtype=jnp.float32)

    def allowed(self, observations: HostOrDevice) -> Bool[Array, "*batch labels"] | None:
        """Return the mask of the actions that may be taken, or None if the log allows all of them everywhere."""
        if not (self.schema and self.schema.allowed):
            return None
        first = len(self.schema.observations)
        rows = observations if isinstance(observations, np.ndarray) else jnp.asarray(observations)
        return rows[..., first : first + self.action_space.size] == 1

    def _features_with_pixels(self, observations: Observations) -> Float[Array, "*batch features"]:
        assert self.schema
        (arrays, batch), features = with_images(observations, self.parts), []
        if width := len(self.schema.columns):
            of_columns = self.replace(
                observation_mean=self.observation_mean[..., :width],
                observation_std=self.observation_std[..., :width],
                schema=replace(self.schema, parts=()),
            )
            features.append(of_columns.standardize(to_columns(arrays, vectors_in(self.parts), batch)))
        for part in images_in(self.parts):
            pixels = jnp.moveaxis(arrays[part.key], -3, -1) if part.channels_first else jnp.asarray(arrays[part.key])
            features.append(pixels.reshape(*batch, part.size).astype(jnp.float32) / 255)
        return jnp.concatenate(features, axis=-1)


def scaling_in(tree: Any) -> Scaling | None:
    """Return the first scaling that a pytree holds, such as a policy or a learner's state."""
    return next(filter(_is_scaling, jax.tree.leaves(tree, is_leaf=_is_scaling)), None)


def with_scaling(tree: Any, scaling: Scaling) -> Any:
    """Return a pytree, such as a learner's prepared data, with `scaling` in place of each one that it holds."""
    return jax.tree.map(lambda node: scaling if _is_scaling(node) else node, tree, is_leaf=_is_scaling)


def _is_scaling(node: Any) -> bool:
    return isinstance(node, Scaling)


def categorical_columns(schema: Schema | None) -> dict[int, np.ndarray]:
    """Return the codes that each categorical column can hold, by its position."""
    columns = schema.columns if schema else ()
    return {i: codes_of(column.categories).astype(np.float32) for i, column in enumerate(columns) if column.categories}
