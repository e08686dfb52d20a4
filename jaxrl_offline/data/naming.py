"""The names of a log's observation and action columns. A log that came as arrays gets numbered ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.limits import MAX_CATEGORIES, MAX_COLUMNS
from jaxrl_offline.data.names import listed, matches, numbered, plain_number, quoted
from jaxrl_offline.data.observations.parts import Parts
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import Column, Labels, Schema
from jaxrl_offline.data.spaces import Box
from jaxrl_offline.errors import InputError


def column_names(scaling: Scaling) -> list[str]:
    """Return the name of each number in an observation."""
    return [column.name for column in scaling.schema.columns] if scaling.schema else numbered("obs", scaling.width)


def action_names(scaling: Scaling) -> list[str]:
    """Return the names that written tables give to the action's columns."""
    count = scaling.action_space.size if isinstance(scaling.action_space, Box) else 1
    return list(scaling.schema.actions) if scaling.schema and count > 1 else numbered("action", count)


def with_columns(
    buffer: ReplayBuffer, names: Sequence[str], categorical: Sequence[str], parts: Parts = ()
) -> ReplayBuffer:
    """Return the log with named observation columns. Those that match a pattern in `categorical` hold categories.

    `parts` describe the observations of a log with images, whose scaling does not know them yet.
    """
    if not (categorical or parts) and list(names) == numbered("obs", len(names)):
        return buffer
    for pattern in categorical:
        if not any(matches(pattern, name) for name in names):
            raise InputError(
                f"--categorical names {quoted(pattern)}, but the observation's columns are {listed(names)}."
            )
    categories = {
        name: _categories(buffer.narrow, index, name)
        for index, name in enumerate(names)
        if any(matches(pattern, name) for pattern in categorical)
    }
    schema = schema_for(names, categories, action_names(buffer.scaling))
    if parts := parts or buffer.scaling.parts:
        schema = replace(schema or Schema((), tuple(action_names(buffer.scaling))), parts=parts)
    return buffer.replace(scaling=buffer.scaling.replace(schema=schema)).with_rewards(buffer.rewards)


def schema_for(names: Sequence[str], categories: Mapping[str, Labels], actions: Sequence[str]) -> Schema | None:
    """Return the schema of these columns, or None if they are all numeric and merely numbered."""
    if not categories and list(names) == numbered("obs", len(names)):
        return None
    schema = Schema(tuple(Column(name, categories.get(name)) for name in names), tuple(actions))
    if schema.features > MAX_COLUMNS:
        raise InputError(f"The categories make {schema.features:,} features; the limit is {MAX_COLUMNS:,}.")
    return schema


def _categories(buffer: ReplayBuffer, index: int, name: str) -> Labels:
    values = np.union1d(buffer.observations[:, index], buffer.next_observations[:, index])
    if len(values) > MAX_CATEGORIES:
        raise InputError(f"column {quoted(name)} has {len(values):,} categories; the limit is {MAX_CATEGORIES:,}.")
    return tuple(map(plain_number, values))
