"""New rows as a trained policy's observations, and its actions as the log spelled them."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_offline.data.names import folded, listed, numbered, quoted
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import Column, Schema, are_text
from jaxrl_offline.data.spaces import ActionSpace, Discrete
from jaxrl_offline.data.tables import totals
from jaxrl_offline.data.tables.labels import Labelled, number_labels, text_labels
from jaxrl_offline.data.tables.log import report_gaps
from jaxrl_offline.data.tables.numbers import NumberReader
from jaxrl_offline.data.tables.roles import check_distinct, find_columns, has
from jaxrl_offline.data.tables.sources import open_table
from jaxrl_offline.data.tables.table import EMPTY_SPELLINGS, Source, Table
from jaxrl_offline.data.tables.typed import is_one_row
from jaxrl_offline.errors import InputError

logger = logging.getLogger(__name__)

FAR_SPREADS = 6


def observations_of(rows: Any, scaling: Scaling) -> np.ndarray:
    """A batch of observations, or a single one for a single row of named cells."""
    _, observations = NewRows(rows, scaling, DataOptions()).read()
    return observations[0] if is_one_row(rows) else observations


def spelled(actions: Any, space: ActionSpace) -> Any:
    if not isinstance(space, Discrete):
        return actions
    labels = np.array(space.user_labels)[np.searchsorted(np.asarray(space.labels), np.asarray(actions))]
    return labels if labels.ndim else labels.item()


class NewRows:
    """An opened table whose columns match a policy's. A list of tables is read as one, in order."""

    def __init__(self, data: Any, scaling: Scaling, options: DataOptions) -> None:
        self._scaling, self._options = scaling, options
        self._schema = scaling.schema or Schema(tuple(map(Column, numbered("obs", scaling.width))))
        expected = [*(column.name for column in self._schema.columns), *options.columns.get("obs", ())]
        self.source = open_table(data, expected)
        self._names = _matching_columns(self.source, scaling, self._schema, options)

    def read(self, also: Sequence[str] = ()) -> tuple[Table, np.ndarray]:
        """The table, with the columns `also` too, and one observation for each row, in its order."""
        source, schema, names = self.source, self._schema, self._names
        table = source.read(list(dict.fromkeys([*names, *also, source.header[0]])))
        if table.rows > 1:
            totals.refuse_labelled_totals(table, source.header[0], ids=[], labels=names)
        reader = NumberReader(table, self._options.decimal)

        observations = np.empty((table.rows, len(names)), np.float32, order="F")
        for index, (column, name) in enumerate(zip(schema.columns, names, strict=True)):
            if index >= len(schema.observations):
                observations[:, index] = reader.flags(name)
            else:
                observations[:, index] = (
                    _categories(table, reader, name, column) if column.categories else reader.numbers(name)
                )
        allowed = self._scaling.allowed(observations)
        if allowed is not None and (rows := np.flatnonzero(~allowed.any(axis=1))).size:
            raise table.error(rows[0], "none of the logged actions is allowed, so none can be recommended. Allow one.")
        return table, np.ascontiguousarray(observations)

    def report_columns(self, table: Table, also: Sequence[str] = ()) -> None:
        used = list(dict.fromkeys([*self._names, *also]))
        unused = [name for name in self.source.header if name and name not in used]
        logger.info("%s: columns used: %s. Not used: %s.", table.name, listed(used), listed(unused) or "none")
        if table.skipped:
            logger.warning("%s: skipped %s.", table.name, " and ".join(table.skipped))

    def read_and_report(self) -> np.ndarray:
        table, observations = self.read()
        self.report_columns(table)
        report_gaps(table.name, self._schema, observations)
        _report_strange_amounts(table.name, self._schema, self._scaling, observations)
        return observations


def _report_strange_amounts(name: str, schema: Schema, scaling: Scaling, observations: np.ndarray) -> None:
    with np.errstate(over="ignore"):  # Beyond float32, a distance is far and a spread is wide.
        far = np.abs(observations - scaling.observation_mean) > FAR_SPREADS * scaling.observation_std
    for index, column in enumerate(schema.observations):
        if not column.categories and far[:, index].mean() > 0.1:
            message = "%s: %s value(s) of %s lie far from the training mean of %.4g. Check the column's units."
            logger.warning(
                message, name, f"{far[:, index].sum():,}", quoted(column.name), scaling.observation_mean[index]
            )


def _matching_columns(source: Source, scaling: Scaling, schema: Schema, options: DataOptions) -> list[str]:
    wanted = {folded(column.name) for column in schema.columns}
    if not schema.allowed and "allowed" not in options.columns:
        limits = find_columns(source, ["allowed_*"])
        if limits := [name for name in limits if folded(name) not in wanted]:
            raise InputError(
                f"{source.name} has {listed(limits)}, but the policy was trained without such columns and would "
                "ignore them. Train with them, or pass --column allowed= to go on regardless."
            )
    if scaling.schema is None and "obs" in options.columns:
        names = find_columns(source, options.columns["obs"], "--column obs=")
        if len(names) != scaling.width:
            raise InputError(f"{source.name}: the policy takes {scaling.width} feature(s), not {listed(names)}.")
        return names

    present = [name for name in source.header if folded(name) in wanted]
    check_distinct(source, present)
    by_name = {folded(name): name for name in present}
    if missing := [column.name for column in schema.columns if folded(column.name) not in by_name]:
        advice = "" if scaling.schema else " List its features in order with --column obs=NAMES."
        raise InputError(f"{source.name} lacks {listed(missing)}, which the policy needs.{advice} {has(source)}")
    return [by_name[folded(column.name)] for column in schema.columns]


def _categories(table: Table, reader: NumberReader, name: str, column: Column) -> np.ndarray:
    assert column.categories
    cells: Labelled
    if are_text(column.categories):
        cells = text_labels(table, name, literal=True)
    else:
        cells = number_labels(reader.numbers(name))
    codes = cells.coded(column.categories)
    unknown = [cells.labels[at] for at in np.unique(cells.positions[np.isnan(codes) & (cells.positions >= 0)])]
    if unknown := [label for label in unknown if str(label).lower() not in EMPTY_SPELLINGS]:
        if np.isnan(codes).all() and table.rows >= 20:
            raise table.column_error(
                name, f"holds {listed(unknown, 3)}, but none of the training categories: {listed(column.categories)}."
            )
        logger.warning(
            "%s: column %s holds categories never seen in training, which count as missing: %s.",
            table.name,
            quoted(name),
            listed(unknown),
        )
    return codes
