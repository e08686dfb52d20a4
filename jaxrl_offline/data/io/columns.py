"""Check single arrays of a log, and convert them to the buffer's shapes and types."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl_offline.data.limits import MAX_DISCRETE_ACTIONS
from jaxrl_offline.data.names import quoted
from jaxrl_offline.data.spaces import ActionSpace, Box, Discrete
from jaxrl_offline.errors import InputError


def numbers(name: str, values: Any, gaps: bool = False) -> np.ndarray:
    """Return a finite numeric array with one row per step. With `gaps`, NaN may mark an empty cell."""
    array = as_array(name, values)
    if array.dtype.kind not in "biuf":
        raise InputError(f'"{name}" holds values of type {array.dtype}, not real numbers.')
    if array.ndim == 0 or array.size == 0:
        raise InputError(f'"{name}" has shape {array.shape}. It needs one row per step, and at least one step.')
    if array.ndim > 2:
        raise InputError(
            f'"{name}" has shape {array.shape} and type {array.dtype}. Give one flat row per step, with episodes end '
            "to end. Images must be uint8, from 0 to 255."
        )
    if array.dtype.kind == "f":
        usable = np.abs(array) <= np.finfo(np.float32).max
        if gaps:
            usable |= np.isnan(array)
        if not usable.all():
            place = tuple(np.argwhere(~usable)[0])
            column = f", column {place[1]}" if array.ndim == 2 else ""
            raise InputError(
                f'"{name}", row {place[0]}{column} (counting from 0) is {array[place]}. Every value must be '
                "finite in float32: correct it or remove its episode."
            )
    return array


def vectors(name: str, values: Any, gaps: bool = False) -> np.ndarray:
    """Return a float32 copy with one row of numbers for each step."""
    array = numbers(name, values, gaps)
    return array.reshape(len(array), -1).astype(np.float32, order="C")


def scalars(name: str, values: Any, gaps: bool = False) -> np.ndarray:
    """Return a float32 copy with one number for each step."""
    array = vectors(name, values, gaps)
    if array.shape[1] != 1:
        raise InputError(f'"{name}" has shape {array.shape}, but needs one number per step.')
    return array[:, 0]


def flags(name: str, values: Any) -> np.ndarray:
    """Return one boolean for each step, refusing any value but 0 and 1."""
    array = scalars(name, values)
    stray = np.flatnonzero((array != 0) & (array != 1))
    if stray.size:
        raise InputError(f'"{name}", row {stray[0]} (counting from 0) is {array[stray[0]]:g}. A flag must be 0 or 1.')
    return array == 1


def propensities(values: Any) -> np.ndarray:
    """Return float64, because the density of an action with many dimensions can lie beyond float32."""
    array = as_array("propensities", values)
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size != len(array):
        raise InputError(
            f'"propensities" has shape {array.shape} and type {array.dtype}, but needs one number per step.'
        )
    return array.astype(np.float64).ravel()


def check_propensities(array: np.ndarray, space: ActionSpace, decisions: np.ndarray) -> None:
    """Refuse a propensity that is out of range, on the rows that `decisions` marks."""
    if (stray := np.flatnonzero(~valid_propensities(array, space) & decisions)).size:
        raise InputError(
            f'"propensities", row {stray[0]} (counting from 0) is {array[stray[0]]:g}. {propensity_rule(space)}'
        )


def offline(regimes: Any) -> np.ndarray:
    """Return whether each regime is offline.

    Only words are taken. In Gasse et al. 0 means offline, where most people would read a flag the other way.
    """
    words = np.strings.lower(np.strings.strip(np.ravel(regimes).astype(str)))
    if (stray := np.flatnonzero(~np.isin(words, ["offline", "online"]))).size:
        raise InputError(
            f'"regimes", entry {stray[0]} (counting from 0) is {quoted(str(words[stray[0]]))}. A regime is "offline" '
            'or "online".'
        )
    return words == "offline"


def first_rewards(values: Any) -> np.ndarray:
    """Return the episodes' first rewards as float32, with NaN where one is not known."""
    array = np.ravel(values)
    if array.dtype.kind not in "biuf" or (np.abs(array) > np.finfo(np.float32).max).any():
        raise InputError('"first_rewards" must be finite in float32, with NaN where one is not known.')
    return array.astype(np.float32) + 0


def valid_propensities(values: np.ndarray, space: ActionSpace) -> np.ndarray:
    """Mark the values that can be a probability, or a density if the actions are continuous."""
    return (values > 0) & (values <= 1 if isinstance(space, Discrete) else np.isfinite(values))


def propensity_rule(space: ActionSpace) -> str:
    """Return the sentence that tells the user which propensities are valid."""
    if isinstance(space, Discrete):
        return "A propensity is the probability of the logged action: above 0, and at most 1."
    return "A propensity is the density of the logged action: finite, and above 0."


def are_one_hot(actions: np.ndarray, kind: str | None) -> bool:
    """Return whether rows of actions are a choice, with a 1 in the chosen column and 0 in the others."""
    if kind == Box.kind or actions.shape[1] < 2 or not _are_flags(actions):
        return False
    varies = kind == Discrete.kind or (actions != actions[0]).any()
    return bool(varies and (np.count_nonzero(actions, axis=1) == 1).all())


def actions_and_space(array: np.ndarray, kind: str | None) -> tuple[np.ndarray, ActionSpace]:
    """Return the actions, given by row and column, and the smallest space that holds them."""
    if (kind or _evident_kind(array)) == Box.kind:
        actions = array.astype(np.float32, order="C")
        return actions, Box(actions.min(axis=0), actions.max(axis=0))

    if array.shape[1] != 1:
        raise InputError(
            f'"actions" has {array.shape[1]} columns, but a discrete action is one label per step, or one-hot.'
        )
    column = array[:, 0].astype(np.float64)
    stray = np.flatnonzero((column % 1 != 0) | (np.abs(column) >= 2**31))
    if stray.size:
        raise InputError(
            f'"actions", row {stray[0]} (counting from 0) is {column[stray[0]]:g}. '
            "A discrete action must be a 32-bit whole number."
        )
    actions = column.astype(np.int32)
    labels = np.unique(actions)
    if len(labels) > MAX_DISCRETE_ACTIONS:
        raise InputError(
            f'"actions" holds {len(labels):,} different labels; the limit is {MAX_DISCRETE_ACTIONS:,}. '
            "If they are quantities, pass --actions continuous."
        )
    return actions, Discrete(labels)


def check_lengths(arrays: Mapping[str, np.ndarray]) -> None:
    """Refuse arrays that do not all have the same number of rows."""
    (first_name, steps), *others = [(name, len(array)) for name, array in arrays.items()]
    for name, length in others:
        if length != steps:
            raise InputError(
                f'"{name}" has {length:,} rows, but "{first_name}" has {steps:,}. Every array needs one row per step.'
            )


def as_array(name: str, values: Any) -> np.ndarray:
    """Return the values as an array, which is no copy if they are one already."""
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f'"{name}" has rows of different lengths. Give every step the same shape.') from None


def _are_flags(array: np.ndarray) -> bool:
    return all(((rows == 0) | (rows == 1)).all() for rows in (array[:1], array))


def _evident_kind(actions: np.ndarray) -> str:
    """Return the kind of action that the values show, and refuse them if they could be either."""
    one_column = actions.shape[1] == 1
    if not one_column and _are_flags(actions) and (actions != actions[0]).any():
        raise InputError(
            f'"actions" has {actions.shape[1]} columns of 0s and 1s, but not one 1 in every row. For a discrete '
            "action, store one label per step; otherwise pass --actions continuous."
        )
    if actions.dtype.kind != "f":
        if one_column:
            return Discrete.kind
        raise InputError(
            f'"actions" has {actions.shape[1]} columns of integers. For a discrete action, store one label per step; '
            "otherwise pass --actions continuous."
        )
    if one_column and (actions % 1 == 0).all() and actions.min() < actions.max():
        raise InputError(
            '"actions" holds whole numbers stored as floats, which could be discrete or continuous. '
            "Pass --actions discrete or --actions continuous."
        )
    return Box.kind
