"""A table's actions, and which were allowed."""

import re
from os.path import commonprefix

import numpy as np

from jaxrl_offline.data.columns import are_one_hot
from jaxrl_offline.data.limits import MAX_DISCRETE_ACTIONS
from jaxrl_offline.data.names import folded, listed, natural_key, plain_number, quoted
from jaxrl_offline.data.tables.labels import Labelled, categories
from jaxrl_offline.data.tables.numbers import NumberReader
from jaxrl_offline.data.tables.roles import Roles
from jaxrl_offline.data.tables.table import Table
from jaxrl_offline.errors import InputError

# Fractions are taken for amounts once they have this many values, or seldom repeat.
MANY_AMOUNTS = 100


def read_actions(table: Table, reader: NumberReader, roles: Roles, kind: str | None) -> Labelled | np.ndarray:
    """Labels if discrete; otherwise amounts by row and column, with NaN for empty cells."""
    names = roles.columns["action"]
    declared = any(name in roles.categorical for name in names)
    kind = kind or ("discrete" if declared else _stated_kind(table, reader, roles))
    if kind == "continuous":
        return np.stack([reader.numbers(name) for name in names], axis=1)

    # True and false are labels in a single column, and one-hot flags in several.
    amounts = [None if declared else reader.numbers_unless_words(name, flags=len(names) > 1) for name in names]
    stacked = np.stack(amounts, axis=1) if all(column is not None for column in amounts) else None  # type: ignore[arg-type]
    if stacked is not None and are_one_hot(stacked, kind):
        return _one_hot_labels(names, stacked.argmax(axis=1))
    if kind is None and stacked is not None:
        if np.isnan(stacked).any() or _are_amounts(stacked):
            return stacked
        examples = listed([plain_number(value) for value in np.unique(stacked)], 6)
        raise InputError(
            f"{table.name}: the actions in {listed(names)} ({examples}) could be choices or amounts. "
            "Pass --actions discrete or --actions continuous."
        )
    if len(names) > 1:
        raise InputError(
            f"{table.name}: a discrete action is one column, not {listed(names)}. Join them into one label, or name "
            "one with --column action=NAME."
        )
    if amounts[0] is not None and (count := len(np.unique(amounts[0]))) > MAX_DISCRETE_ACTIONS:
        raise table.column_error(
            names[0],
            f"has {count:,} different actions; the limit is {MAX_DISCRETE_ACTIONS:,}. If they are amounts, pass "
            "--actions continuous.",
        )
    return categories(table, reader, names[0], literal=declared, limit=MAX_DISCRETE_ACTIONS)


def allowed_columns(table: Table, names: list[str], actions: Labelled | np.ndarray) -> list[str]:
    """The column of each action label in turn, then those of actions that were never logged."""
    if not isinstance(actions, Labelled):
        raise InputError(
            f"{table.name}: {listed(names)} would say which actions are allowed, but the actions are continuous. "
            "Pass --actions discrete, or --column allowed= to ignore them."
        )
    by_name, labels = {folded(name): name for name in names}, [folded(str(label)) for label in actions.labels]
    prefix = label_prefix(set(by_name), labels)
    for label, spelled in zip(labels, actions.labels, strict=True):
        if prefix + label not in by_name or labels.count(label) > 1:
            raise InputError(
                f"{table.name}: none of {listed(names)} says when the action {quoted(spelled)} is allowed. Give each "
                f"action its own 0/1 column, such as {quoted((prefix or 'allowed_') + label)}."
            )
    logged = [by_name[prefix + label] for label in labels]
    return logged + sorted(set(names) - set(logged), key=natural_key)


def label_prefix(names: set[str], labels: list[str]) -> str:
    """What comes before the action's label in most of these column names."""
    prefixes = {name.removesuffix(label) for name in names for label in labels if name.endswith(label)}
    return max(sorted(prefixes), key=lambda start: sum(start + label in names for label in labels), default="")


def _one_hot_labels(names: list[str], chosen: np.ndarray) -> Labelled:
    """Name each choice after its column, without the words that all share: "give_drug" becomes "drug"."""
    start = len(re.sub(r"[^\W_]*$", "", commonprefix(names)))  # noqa: RUF071
    endings = [name[start:] or name for name in names]
    are_numbers = all(re.fullmatch(r"0|[1-9][0-9]{0,6}", ending) for ending in endings)
    logged, positions = np.unique_inverse(chosen)
    labels, codes = np.unique_inverse(np.array(endings, int if are_numbers else str)[logged])
    return Labelled(codes[positions], tuple(labels.tolist()))


def _stated_kind(table: Table, reader: NumberReader, roles: Roles) -> str | None:
    if (column := roles.one("action kind")) is None:
        return None
    discrete = reader.flags(column)
    table.refuse(discrete != discrete[0], column, ", unlike the first row. It must be the same on every row.")
    return "discrete" if discrete[0] else "continuous"


def _are_amounts(values: np.ndarray) -> bool:
    if (values % 1 == 0).all():
        return False
    distinct = len(np.unique(values))
    return values.shape[1] > 1 or distinct >= min(MANY_AMOUNTS, 0.9 * len(values))
