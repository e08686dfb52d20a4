"""A table's observation columns as one array, with the schema that explains it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from jaxrl_offline.data.limits import MAX_CATEGORIES
from jaxrl_offline.data.schema import Column
from jaxrl_offline.data.tables.labels import categories, merged
from jaxrl_offline.data.tables.numbers import NumberReader
from jaxrl_offline.data.tables.roles import Roles
from jaxrl_offline.data.tables.table import Table

# Each holds a column in float64 and several copies of its text.
MAX_THREADS = 4


def read_observations(
    table: Table, reader: NumberReader, roles: Roles, allowed: list[str]
) -> tuple[list[Column], np.ndarray, np.ndarray | None]:
    """Columns, observations and any next observations, in the file's order. The next ones' `allowed` flags are 0."""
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


def _read_column(
    table: Table, reader: NumberReader, names: tuple[str, ...], declared: bool
) -> tuple[Column, list[np.ndarray]]:
    """One feature, from its column and from the next observation's if there is one."""
    amounts = None if declared else reader.numbers_unless_words(names[0])
    if amounts is not None:
        return Column(names[0]), [amounts, *map(reader.numbers, names[1:])]
    parts = [categories(table, reader, name, literal=declared, limit=MAX_CATEGORIES) for name in names]
    labels = merged(table, names, parts, MAX_CATEGORIES)
    return Column(names[0], labels), [part.coded(labels) for part in parts]
