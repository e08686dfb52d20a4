"""Read the rows on which a trained policy is to act, in the columns and categories of its training log."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl_offline.data.io.tables import ordering, totals
from jaxrl_offline.data.io.tables.cells import Categorical, NumberReader, ids, number_labels, offline_flags, text_labels
from jaxrl_offline.data.io.tables.log import report_gaps
from jaxrl_offline.data.io.tables.ordering import step_readings
from jaxrl_offline.data.io.tables.roles import Roles, check_distinct, find_columns, header_text
from jaxrl_offline.data.io.tables.sources import open_table
from jaxrl_offline.data.io.tables.table import EMPTY_SPELLINGS, Source, Table
from jaxrl_offline.data.io.tables.typed import is_one_row
from jaxrl_offline.data.names import folded, listed, numbered, quoted
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import HISTORY_ROLES, Column, Schema, are_text
from jaxrl_offline.data.spaces import ActionSpace, Discrete
from jaxrl_offline.errors import InputError

logger = logging.getLogger(__name__)

FAR_SPREADS = 6


class NewRows:
    """This is an opened table whose columns match a policy's. A list of tables is read as one, in order."""

    def __init__(self, data: Any, scaling: Scaling, options: DataOptions) -> None:
        self._scaling, self._options = scaling, options
        self._schema = scaling.schema or Schema(tuple(map(Column, numbered("obs", scaling.width))))
        expected = [*(column.name for column in self._schema.columns), *options.columns.get("obs", ())]
        self.source = open_table(data, expected)
        self._names = _matching_columns(self.source, scaling, self._schema, options)

    def read(self, also: Sequence[str] = ()) -> tuple[Table, np.ndarray]:
        """Return the table, with the columns in `also` too, and an observation for each row in the file's order."""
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
        """Log which columns were used, and which lines were skipped."""
        used = list(dict.fromkeys([*self._names, *also]))
        unused = [name for name in self.source.header if name and name not in used]
        logger.info("%s: columns used: %s. Not used: %s.", table.name, listed(used), listed(unused) or "none")
        if table.skipped:
            logger.warning("%s: skipped %s.", table.name, " and ".join(table.skipped))

    def read_and_report(self) -> np.ndarray:
        """Return the observations, and log the columns used, the empty cells and values far from training's."""
        table, observations = self.read()
        self.report_columns(table)
        report_gaps(table.name, self._schema, observations)
        _report_far_values(table.name, self._schema, self._scaling, observations)
        return observations


def observations_of(rows: Any, scaling: Scaling) -> np.ndarray:
    """Return a table's rows as a batch of observations, or one observation for a single row of named cells."""
    _, observations = NewRows(rows, scaling, DataOptions()).read()
    return observations[0] if is_one_row(rows) else observations


def spelled(actions: Any, space: ActionSpace) -> Any:
    """Return actions as the log spelled them. Continuous ones stay as they are."""
    if not isinstance(space, Discrete):
        return actions
    labels = np.array(space.user_labels)[np.searchsorted(np.asarray(space.labels), np.asarray(actions))]
    return labels if labels.ndim else labels.item()


class Histories(NamedTuple):
    """Histories hold the rows for a belief filter, episode after episode.

    Each row has the action and reward that led to it. `firsts` marks each episode's first row, to which no action led,
    and `privileged` marks the actions of the offline agent, which saw the hidden state.
    """

    observations: np.ndarray
    firsts: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    privileged: np.ndarray


def read_histories(
    data: Any, scaling: Scaling, options: DataOptions, needs_episodes: bool
) -> tuple[Histories, np.ndarray]:
    """Return the histories, and the table's row for each of theirs. An episode's last row needs no action or reward."""
    rows = NewRows(data, scaling, options)
    source, found = rows.source, _history_columns(rows.source, scaling, options)
    if "episode" not in found and needs_episodes and not options.one_step:
        raise InputError(
            f"{source.name} has no episode column, but this policy holds a belief and needs each episode's earlier "
            "rows, with their step, action and reward. Name the column with --column episode=NAME, or pass "
            f"--one-step if every row starts an episode. {header_text(source)}"
        )
    also = [names[0] for names in found.values()]
    table, observations = rows.read(also)
    rows.report_columns(table, also)
    reader, nothing = NumberReader(table, options.decimal), np.full(table.rows, np.nan, np.float32)
    first_rewards = reader.numbers(found["first_reward"][0]) if "first_reward" in found else nothing
    episode_ids = ids(table, found["episode"][0], literal=False) if "episode" in found else None
    if episode_ids:
        table.refuse(episode_ids.positions < 0, found["episode"][0], ". Fill it in.")
    steps = step_readings(table, reader, found["step"][0], options.date_order) if "step" in found else []
    if not episode_ids or len(episode_ids.labels) == table.rows:
        order, firsts = np.arange(table.rows), np.ones(table.rows, bool)
        if steps:
            _check_complete(table, found["step"][0], steps[0], order, firsts, scaling)
        return Histories(observations, firsts, nothing, first_rewards, ~firsts), order

    in_file_order = options.columns.get("step") == ()
    if missing := [role for role in ("step", "action", "reward")[in_file_order:] if role not in found]:
        raise InputError(
            f"{source.name} has several rows of one episode, but no column for {listed(missing)}, which the policy's "
            f"belief needs. Name each with --column ROLE=NAME. {header_text(source)}"
        )
    episodes = ordering.by_id(table, Roles(found, [], set(), True), episode_ids, steps)
    order, firsts = episodes.order, np.roll(episodes.ends, 1)
    if steps:
        _check_complete(table, found["step"][0], steps[0], order, firsts, scaling)
    if "regime" not in found:
        logger.warning("%s has no regime column, so its earlier actions count as online ones.", table.name)
    followed = np.zeros(table.rows, bool)
    followed[order] = ~episodes.ends

    actions = _actions(table, reader, found["action"][0], scaling, followed)
    rewards = reader.numbers(found["reward"][0])
    table.refuse(np.isnan(rewards) & followed, found["reward"][0], ". Only an episode's last row may lack its reward.")
    privileged = offline_flags(table, found["regime"][0], followed) if "regime" in found else np.zeros_like(firsts)
    before = np.roll(order, 1)
    rewards = np.where(firsts, first_rewards[order], rewards[before])
    return Histories(observations[order], firsts, actions[before], rewards, privileged[before]), order


def _report_far_values(name: str, schema: Schema, scaling: Scaling, observations: np.ndarray) -> None:
    with np.errstate(over="ignore"):  # Beyond float32, a distance is far and a spread is wide.
        far = np.abs(observations - scaling.observation_mean) > FAR_SPREADS * scaling.observation_std
    for index, column in enumerate(schema.observations):
        if not column.categories and far[:, index].mean() > 0.1:
            message = "%s: %s value(s) of %s lie far from the training mean of %.4g. Check the column's units."
            logger.warning(
                message, name, f"{far[:, index].sum():,}", quoted(column.name), scaling.observation_mean[index]
            )


def _matching_columns(source: Source, scaling: Scaling, schema: Schema, options: DataOptions) -> list[str]:
    """Return the table's column for each number of the policy's observation."""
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
        raise InputError(
            f"{source.name} lacks {listed(missing)}, which the policy needs.{advice} {header_text(source)}"
        )
    return [by_name[folded(column.name)] for column in schema.columns]


def _categories(table: Table, reader: NumberReader, name: str, column: Column) -> np.ndarray:
    assert column.categories
    cells: Categorical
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


def _history_columns(source: Source, scaling: Scaling, options: DataOptions) -> dict[str, list[str]]:
    """Find the history's columns by the user's names, or else by those of training, or else by the roles' own."""
    trained, found = dict(scaling.schema.history if scaling.schema else ()), {}
    for role in ("first_reward",) if options.one_step else HISTORY_ROLES:
        names = options.columns.get(role, (trained.get(role, role),))
        if names and (columns := find_columns(source, [*names, role])):
            found[role] = columns[:1]
    if scaling.schema and len(scaling.schema.actions) > 1 and found.get("action", [""])[0] in scaling.schema.actions:
        del found["action"]  # One of several one-hot columns does not hold the labels.
    return found


def _check_complete(
    table: Table, column: str, steps: np.ndarray, order: np.ndarray, firsts: np.ndarray, scaling: Scaling
) -> None:
    """Refuse an episode with missing steps, which would give a wrong belief. Only counted steps can show the gap."""
    if scaling.schema and scaling.schema.history:
        first = scaling.schema.first_step
    else:  # Arrays do not number their steps, so small whole numbers are taken for a count from 0.
        first = 0 if (steps % 1 == 0).all() and 0 <= steps.min() <= steps.max() < 10_000 else None
    if first is None:
        return
    positions = np.arange(len(order))
    expected = first + positions - np.maximum.accumulate(np.where(firsts, positions, 0))
    if (wrong := np.flatnonzero(steps[order] != expected)).size:
        advice = (
            f", where step {expected[wrong[0]]} should come. The policy's belief needs every earlier row of an "
            "episode. If none is missing, pass --column step= to take the rows in the file's order."
        )
        raise table.cell_error(order[wrong[0]], column, advice)


def _actions(table: Table, reader: NumberReader, column: str, scaling: Scaling, needed: np.ndarray) -> np.ndarray:
    labels = tuple(scaling.action_space.describe()["labels"])
    cells = text_labels(table, column, literal=True) if are_text(labels) else number_labels(reader.numbers(column))
    actions = cells.coded(labels)
    advice = f". Before an episode's last row, it must be one of the actions seen in training: {listed(labels)}."
    table.refuse(np.isnan(actions) & needed, column, advice)
    return actions
