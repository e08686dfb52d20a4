"""Columns that hold a policy to be evaluated: its probabilities, or the action that it chooses."""

import numpy as np

from jaxrl_offline.data.limits import MAX_DISCRETE_ACTIONS
from jaxrl_offline.data.names import folded, listed, quoted
from jaxrl_offline.data.schema import codes_of, translation
from jaxrl_offline.data.tables.actions import label_prefix
from jaxrl_offline.data.tables.labels import Labelled, categories
from jaxrl_offline.data.tables.numbers import NumberReader
from jaxrl_offline.data.tables.table import Table
from jaxrl_offline.errors import InputError

# Probabilities saved with two decimals are off by up to half a hundredth each.
ROUNDING = 0.005
MAX_ROUNDING = 0.05


def read_target(
    table: Table, reader: NumberReader, names: list[str], actions: Labelled | np.ndarray
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Probabilities by row, for each logged label in turn and then for the others, whose names come second."""
    if not isinstance(actions, Labelled):
        raise InputError(f"{table.name}: probability columns such as {listed(names)} need discrete actions.")
    by_name, labels = {folded(name): name for name in names}, [folded(str(label)) for label in actions.labels]
    # A lone column that is named after an action, such as pi_0, holds its probability even if that is only 0 or 1.
    if len(names) == 1 and not folded(names[0]).endswith(tuple(f"_{label}" for label in labels)) and len(labels) > 1:
        return _chosen_actions(table, reader, names[0], actions)
    prefix = label_prefix(set(by_name), labels)
    if missing := [
        spelled for spelled, label in zip(actions.labels, labels, strict=True) if prefix + label not in by_name
    ]:
        raise InputError(
            f"{table.name}: none of {listed(names)} holds the probability of the action {quoted(missing[0])}. Give "
            f"each action its own column, such as {quoted((prefix or 'pi_') + str(missing[0]))}."
            + " If the column holds actions, rename it so that it does not end in one."
            * (len(names) == 1)
        )
    if len(set(labels)) < len(labels):
        raise InputError(f"{table.name}: some of the actions {listed(actions.labels)} differ only in letter case.")
    logged = [by_name[prefix + label] for label in labels]
    others = sorted(set(names) - set(logged))
    probabilities = np.stack([reader.numbers(name) for name in logged + others], axis=1)
    for name, values in zip(logged + others, probabilities.T, strict=True):
        table.refuse(~((values >= 0) & (values <= 1)), name, ". A probability is a number from 0 to 1.")
    totals = probabilities.sum(axis=1, keepdims=True)
    wrong = abs(totals[:, 0] - 1) > min(ROUNDING * len(names), MAX_ROUNDING) + 1e-9
    table.refuse(wrong, logged[0], f", and {listed(names)} do not sum to 1 on that row.")
    return (probabilities / totals).astype(np.float32), tuple(folded(name).removeprefix(prefix) for name in others)


def _chosen_actions(
    table: Table, reader: NumberReader, name: str, actions: Labelled
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Read one column of actions as probabilities of 1 and 0."""
    chosen = categories(table, reader, name, literal=False, limit=MAX_DISCRETE_ACTIONS)
    table.refuse(chosen.positions < 0, name, ". The policy needs an action on every row.")
    codes = translation(chosen.labels, actions.labels)
    unlogged = np.isnan(codes)
    if unlogged.mean() > 0.5:
        raise table.column_error(
            name,
            f"holds {listed(chosen.labels)}, but the actions are {listed(actions.labels)}. Name a column of actions, "
            "or one column of probabilities for each action, such as 'pi_*'.",
        )
    size = len(actions.labels)
    columns = np.where(unlogged, size - 1 + unlogged.cumsum(), np.searchsorted(codes_of(actions.labels), codes))
    probabilities = columns[chosen.positions, None] == np.arange(size + unlogged.sum())
    others = tuple(str(label) for label, is_new in zip(chosen.labels, unlogged, strict=True) if is_new)
    return probabilities.astype(np.float32), others
