"""Trained networks make sense only in the units of their training log, so a new log is put into those."""

import logging

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.names import folded, listed
from jaxrl_offline.data.naming import action_names, column_names
from jaxrl_offline.data.scaling import MUTING_SPREAD, Scaling, categorical_columns
from jaxrl_offline.data.spaces import Box, Discrete
from jaxrl_offline.errors import InputError
from jaxrl_offline.runs.view import PolicyView

logger = logging.getLogger(__name__)

BOUND_SLACK = 0.01
"""Bounds that were taken from one log miss the next one's extremes by about this share of their range."""
MOST_OUTSIDE = 0.05
"""The largest share of a log's actions that may lie further outside the bounds than that."""
FAR_SCORE = 10
"""A column whose standard scores are typically this large has probably changed its unit or its meaning."""


def in_scaling(log: ReplayBuffer, trained: Scaling, source: str) -> ReplayBuffer:
    """Return the log with the columns, codes and scaling that `source` was trained with, or refuse it."""
    view = PolicyView.of(log, trained)
    if log.scaling.minimize != trained.minimize:
        better = {True: "lower", False: "higher"}
        raise InputError(
            f"{source} takes a {better[trained.minimize]} return as better, and {log.name} was read with a "
            f"{better[log.scaling.minimize]} one. Read it with --{'no-' * (not trained.minimize)}minimize."
        )
    if log.scaling.width > trained.width:
        known = set(map(folded, column_names(trained)))
        extra = [name for name in column_names(log.scaling) if folded(name) not in known]
        raise InputError(
            f"{log.name} has the column(s) {listed(extra)}, which the networks of {source} have no input for. Name "
            "only the others, as in --column obs=A,B."
        )
    rows = view.rows_of(log)
    if isinstance(space := trained.action_space, Discrete):
        _check_labels(log, view, space, source)
        rows = rows.replace(actions=rows.actions.astype(space.labels.dtype))
    else:
        _check_bounds(log, space, source)
    _warn_of_other_statistics(rows.narrow, trained.narrow, source)
    return rows.replace(scaling=trained)


def _check_labels(log: ReplayBuffer, view: PolicyView, trained: Discrete, source: str) -> None:
    assert isinstance(log.action_space, Discrete) and isinstance(view.action_space, Discrete)
    taken = np.isin(log.action_space.labels, log.actions)
    unknown = taken & ~np.isin(view.action_space.labels, trained.labels)
    if strays := [label for label, flag in zip(log.action_space.user_labels, unknown, strict=True) if flag]:
        raise InputError(
            f"{log.name} has the action(s) {listed(strays)}, and the networks of {source} have outputs only for "
            f"{listed(trained.user_labels)}. Train anew on both logs, by repeating --data."
        )


def _check_bounds(log: ReplayBuffer, trained: Box, source: str) -> None:
    if log.action_space.size != trained.size:
        raise InputError(
            f"{log.name} has {log.action_space.size} action column(s), but {source} has {trained.size}. Check that "
            "they belong together."
        )
    slack = BOUND_SLACK * (trained.high - trained.low)
    shares = ((log.actions < trained.low - slack) | (log.actions > trained.high + slack)).mean(axis=0)
    if not shares[column := int(shares.argmax())]:
        return
    found = (
        f'{log.name}: {shares[column]:.1%} of the values of "{action_names(log.scaling)[column]}" lie outside '
        f"[{trained.low[column]:g}, {trained.high[column]:g}], beyond which the policies of {source} cannot act."
    )
    if shares[column] > MOST_OUTSIDE:
        raise InputError(f"{found} Check its unit, or train anew on both logs, by repeating --data.")
    logger.warning("%s", found)


def _warn_of_other_statistics(log: ReplayBuffer, trained: Scaling, source: str) -> None:
    names, numeric = np.array(column_names(trained)), np.ones(trained.width, bool)
    numeric[list(categorical_columns(trained.schema))] = False
    rows = log.observations[:: 1 + log.steps // 10_000]
    distances = np.nan_to_num(np.abs(rows - trained.observation_mean))
    muted = trained.observation_std >= MUTING_SPREAD
    if (ignored := numeric & muted & (distances > 1e-6 * np.abs(trained.observation_mean)).any(axis=0)).any():
        message = "%s never saw %s vary, so its networks ignore the new values in %s. To use them, train anew."
        logger.warning(message, source, listed(names[ignored].tolist()), log.name)
    if (far := numeric & ~muted & (np.median(distances, axis=0) / FAR_SCORE > trained.observation_std)).any():
        message = "%s: most values of %s lie over %d standard deviations from those that %s saw. Check the units."
        logger.warning(message, log.name, listed(names[far].tolist()), FAR_SCORE, source)
