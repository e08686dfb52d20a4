"""Read the columns that make up a decision: its observation, its action, the action mask and a target policy."""

import re
from concurrent.futures import ThreadPoolExecutor
from os.path import commonprefix

import numpy as np
import pyarrow as pa

from jaxrl_offline.data.io.columns import are_one_hot
from jaxrl_offline.data.io.tables.cells import Categorical, NumberReader, categories, merged_labels
from jaxrl_offline.data.io.tables.roles import Roles
from jaxrl_offline.data.io.tables.table import Table
from jaxrl_offline.data.limits import MAX_CATEGORIES, MAX_DISCRETE_ACTIONS
from jaxrl_offline.data.names import folded, listed, natural_key, plain_number, quoted
from jaxrl_offline.data.schema import Column, codes_of, translation
from jaxrl_offline.errors import InputError

# Each thread holds a column in float64 and several copies of its text.
MAX_THREADS = 4


MIN_CONTINUOUS_VALUES = 100
"""Actions with fractions are continuous once they have this many values, or seldom repeat."""


# Probabilities saved with two decimals are off by up to half a hundredth each.
ROUNDING = 0.005
MAX_ROUNDING = 0.05


def read_observations(
    table: Table, reader: NumberReader, roles: Roles, allowed: list[str]
) -> tuple[list[Column], np.ndarray, np.ndarray | None]:
    """Return the columns, the observations and any next observations, in the file's order.

    The `allowed` flags follow the features. In the next observations they are left at 0.
    """
    sides = [roles.columns[role] for role in ("obs", "next_obs") if role in roles.columns]
    # Column-major, so that filling a column does not stride through the whole array.
    arrays = [np.zeros((table.rows, len(sides[0]) + len(allowed)), np.float32, order="F") for _ in sides]

    def fill(index: int) -> Column:
        names = tuple(side[index] for side in sides)
        column, values = _read_column(table, reader, names, declared=names[0] in roles.categorical)
        if np.isnan(values[0]).all():
            raise table.column_error(column.name, "is empty on every row. Leave it out with --column obs=NAMES.")
        for array, cells in zip(arrays, values, strict=True):
            array[:, index] = cells + 0.0  # Turns -0.0 into 0.0.
        return column

    with ThreadPoolExecutor(min(pa.cpu_count(), MAX_THREADS)) as threads:
        columns = list(threads.map(fill, range(len(sides[0]))))
    for index, name in enumerate(allowed, len(columns)):
        arrays[0][:, index] = reader.flags(name)
    return columns, arrays[0], arrays[1] if len(arrays) > 1 else None


def read_actions(table: Table, reader: NumberReader, roles: Roles, kind: str | None) -> Categorical | np.ndarray:
    """Return discrete actions as labels, or continuous ones by row and column, with NaN for empty cells."""
    names = roles.columns["action"]
    declared = any(name in roles.categorical for name in names)
    kind = kind or ("discrete" if declared else _stated_kind(table, reader, roles))
    if kind == "continuous":
        return np.stack([reader.numbers(name) for name in names], axis=1)

    # True and false are labels in a single column, and one-hot flags in several.
    numbers = [None if declared else reader.numbers_unless_words(name, flags=len(names) > 1) for name in names]
    stacked = np.stack(numbers, axis=1) if all(column is not None for column in numbers) else None  # type: ignore[arg-type]
    if stacked is not None and are_one_hot(stacked, kind):
        return _one_hot_labels(names, stacked.argmax(axis=1))
    if kind is None and stacked is not None:
        if np.isnan(stacked).any() or _are_continuous(stacked):
            return stacked
        examples = listed([plain_number(value) for value in np.unique(stacked)], 6)
        raise InputError(
            f"{table.name}: the actions in {listed(names)} ({examples}) could be discrete or continuous. "
            "Pass --actions discrete or --actions continuous."
        )
    if len(names) > 1:
        raise InputError(
            f"{table.name}: a discrete action is one column, not {listed(names)}. Join them into one label, or name "
            "one with --column action=NAME."
        )
    if numbers[0] is not None and (count := len(np.unique(numbers[0]))) > MAX_DISCRETE_ACTIONS:
        raise table.column_error(
            names[0],
            f"has {count:,} different actions; the limit is {MAX_DISCRETE_ACTIONS:,}. If they are quantities, pass "
            "--actions continuous.",
        )
    return categories(table, reader, names[0], literal=declared, limit=MAX_DISCRETE_ACTIONS)


def allowed_columns(table: Table, names: list[str], actions: Categorical | np.ndarray) -> list[str]:
    """Return the mask's column for each action label in turn, and then those of actions that were never logged."""
    if not isinstance(actions, Categorical):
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


def read_target(
    table: Table, reader: NumberReader, names: list[str], actions: Categorical | np.ndarray
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return a target policy's probabilities by row, and the labels of its actions that were never logged.

    The probabilities are for each logged label in turn, and then for those others.
    """
    if not isinstance(actions, Categorical):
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


def label_prefix(names: set[str], labels: list[str]) -> str:
    """Return what comes before the action's label in most of these column names."""
    prefixes = {name.removesuffix(label) for name in names for label in labels if name.endswith(label)}
    return max(sorted(prefixes), key=lambda start: sum(start + label in names for label in labels), default="")


def _read_column(
    table: Table, reader: NumberReader, names: tuple[str, ...], declared: bool
) -> tuple[Column, list[np.ndarray]]:
    """Read one feature from its column, and from the next observation's if there is one."""
    numbers = None if declared else reader.numbers_unless_words(names[0])
    if numbers is not None:
        return Column(names[0]), [numbers, *map(reader.numbers, names[1:])]
    parts = [categories(table, reader, name, literal=declared, limit=MAX_CATEGORIES) for name in names]
    labels = merged_labels(table, names, parts, MAX_CATEGORIES)
    return Column(names[0], labels), [part.coded(labels) for part in parts]


def _one_hot_labels(names: list[str], chosen: np.ndarray) -> Categorical:
    """Name each choice after its column, without the words that all share: "give_drug" becomes "drug"."""
    start = len(re.sub(r"[^\W_]*$", "", commonprefix(names)))  # noqa: RUF071
    endings = [name[start:] or name for name in names]
    are_numbers = all(re.fullmatch(r"0|[1-9][0-9]{0,6}", ending) for ending in endings)
    logged, positions = np.unique_inverse(chosen)
    labels, codes = np.unique_inverse(np.array(endings, int if are_numbers else str)[logged])
    return Categorical(codes[positions], tuple(labels.tolist()))


def _stated_kind(table: Table, reader: NumberReader, roles: Roles) -> str | None:
    if (column := roles.one("action kind")) is None:
        return None
    discrete = reader.flags(column)
    table.refuse(discrete != discrete[0], column, ", unlike the first row. It must be the same on every row.")
    return "discrete" if discrete[0] else "continuous"


def _are_continuous(values: np.ndarray) -> bool:
    if (values % 1 == 0).all():
        return False
    distinct = len(np.unique(values))
    return values.shape[1] > 1 or distinct >= min(MIN_CONTINUOUS_VALUES, 0.9 * len(values))


def _chosen_actions(
    table: Table, reader: NumberReader, name: str, actions: Categorical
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
