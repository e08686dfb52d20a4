"""From a table with one row per decision to a buffer."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from jaxrl_offline.data.arrays import assemble, cut_at, following, rows_follow
from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.columns import propensity_rule, valid_propensities
from jaxrl_offline.data.limits import MAX_COLUMNS
from jaxrl_offline.data.names import listed, quoted
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import HISTORY_ROLES, Column, Reading, Schema
from jaxrl_offline.data.spaces import ActionSpace, Box, Discrete
from jaxrl_offline.data.tables import ordering, totals
from jaxrl_offline.data.tables.actions import allowed_columns, read_actions
from jaxrl_offline.data.tables.labels import Labelled, ids, offline_flags
from jaxrl_offline.data.tables.numbers import NumberReader
from jaxrl_offline.data.tables.observations import read_observations
from jaxrl_offline.data.tables.roles import Roles, expected_names
from jaxrl_offline.data.tables.sources import open_table
from jaxrl_offline.data.tables.table import Table
from jaxrl_offline.data.tables.target import read_target
from jaxrl_offline.data.tables.times import step_readings
from jaxrl_offline.errors import InputError

logger = logging.getLogger(__name__)


def buffer_from_table(data: Any, options: DataOptions) -> ReplayBuffer:
    source = open_table(data, expected_names(options))
    roles = Roles.assign(source, options)
    if not options.one_step:
        ordering.check_order_is_known(source.name, roles, options)
    table = source.read(list(dict.fromkeys([*roles.used, source.header[0]])))
    labels = roles.columns["obs"] + roles.columns["action"]
    totals.refuse_labelled_totals(table, source.header[0], roles.columns.get("episode", []), labels)
    buffer = _LogReader(table, roles, options).buffer()

    used = "; ".join(f"{role} {listed(names)}" for role, names in roles.columns.items())
    logger.info("%s: columns used: %s. Not used: %s.", table.name, used, listed(roles.unused) or "none")
    if table.skipped:
        logger.info("%s: skipped %s.", table.name, " and ".join(table.skipped))
    assert buffer.schema
    report_gaps(table.name, buffer.schema, buffer.observations)
    for doubt in buffer.reading.doubts:
        logger.warning("%s: %s", table.name, doubt)
    return buffer


def report_gaps(name: str, schema: Schema, observations: np.ndarray) -> None:
    if counts := schema.gap_counts(observations):
        places = ", ".join(f"{count:,} in {quoted(column)}" for column, count in list(counts.items())[:12])
        total = f"{sum(counts.values()):,}"
        logger.warning("%s: %s missing cell(s) are filled from the training rows' means (%s).", name, total, places)


class _LogReader:
    """Reads each role in the file's order, where errors can name their line, and then orders the rows."""

    def __init__(self, table: Table, roles: Roles, options: DataOptions) -> None:
        self.table, self.roles, self.options = table, roles, options
        self.reader = NumberReader(table, options.decimal)
        self.episode_ids: Labelled | None = None
        self.episode_ids = self._ids("episode")

    def buffer(self) -> ReplayBuffer:
        table, roles = self.table, self.roles
        rewards, costs = self._amounts("reward"), self._amounts("cost")
        assert rewards is not None
        labelled, actions, space = self._actions()
        allowed = allowed_columns(table, roles.columns["allowed"], labelled) if "allowed" in roles.columns else []
        columns, observations, next_observations = read_observations(table, self.reader, roles, allowed)
        if isinstance(labelled, Labelled) and allowed:
            self._check_allowed(
                observations[np.arange(table.rows), len(columns) + labelled.positions], labelled, allowed
            )
        totals.refuse_sums(table, rewards, [observations[:, at] for at, c in enumerate(columns) if not c.categories])
        propensities, groups, offline = self._propensities(space), self._ids("group"), self._offline()
        target, unlogged = None, tuple[str, ...]()
        if "target" in roles.columns:
            target, unlogged = read_target(table, self.reader, roles.columns["target"], labelled)
        group_numbers = None if groups is None else groups.positions
        first_rewards = self.reader.numbers(column) + 0.0 if (column := roles.one("first_reward")) else None

        episodes, terminated = self._episodes(
            observations, actions, rewards, costs, propensities, group_numbers, offline, first_rewards, target
        )
        table.keep_only([*roles.columns.get("group", []), *roles.columns.get("regime", [])])
        order, ends = episodes.order, cut_at(episodes.ends, self.options.time_limit)
        observations = np.ascontiguousarray(observations)[order]
        actions, rewards = actions[order], rewards[order].astype(np.float32)
        has_target, next_logged = terminated | ~ends, np.zeros_like(ends)
        if next_observations is not None:
            next_observations = np.ascontiguousarray(next_observations)[order]
            next_logged = _complete(next_observations, observations, ends, len(columns))
            has_target = terminated | next_logged

        schema = self._schema(columns, allowed, observations, next_observations)
        if offline is not None:
            history = tuple((role, roles.columns[role][0]) for role in HISTORY_ROLES if role in roles.columns)
            schema = replace(schema, history=history, first_step=episodes.first_step)
        scaling = Scaling.fit(observations, rewards, space, schema, self.options.minimize)
        used = tuple((role, tuple(names)) for role, names in roles.columns.items())
        return assemble(observations, actions, rewards, next_observations, terminated, ends, scaling).replace(
            has_target=has_target,
            costs=None if costs is None else costs[order].astype(np.float32),
            propensities=None if propensities is None else propensities[order],
            target_probabilities=None if target is None else target[order],
            unlogged_labels=unlogged,
            groups=self._by_episode("group", group_numbers, order, ends),
            offline=self._by_episode("regime", offline, order, ends),
            first_rewards=None if first_rewards is None else first_rewards[order][np.roll(ends, 1)].astype(np.float32),
            final_observed=next_logged[ends],
            options=self.options,
            reading=Reading(used, tuple(roles.unused), table.skipped, episodes.doubts),
        )

    def _refuse_empty(self, empty: np.ndarray, column: str) -> None:
        if empty.any():
            episode = self.episode_ids and self.episode_ids.labels[self.episode_ids.positions[empty.argmax()]]
            what = f"episode {quoted(episode)}" if episode else "the row (a row of units or totals is not data)"
            self.table.refuse(empty, column, f". Fill it in or remove {what}.")

    def _ids(self, role: str) -> Labelled | None:
        if (column := self.roles.one(role)) is None:
            return None
        labelled = ids(self.table, column, literal=column in self.roles.categorical)
        self._refuse_empty(labelled.positions < 0, column)
        return labelled

    def _amounts(self, role: str) -> np.ndarray | None:
        if (column := self.roles.one(role)) is None:
            return None
        values = self.reader.numbers(column)
        self._refuse_empty(np.isnan(values), column)
        return values + 0.0

    def _actions(self) -> tuple[Labelled | np.ndarray, np.ndarray, ActionSpace]:
        """The actions as read, as the buffer holds them, and their space."""
        names = self.roles.columns["action"]
        read = read_actions(self.table, self.reader, self.roles, self.options.actions)
        if isinstance(read, Labelled):
            self._refuse_empty(read.positions < 0, names[0])
            space = Discrete.of(read.labels)
            return read, space.labels[read.positions], space
        for name, values in zip(names, read.T, strict=True):
            self._refuse_empty(np.isnan(values), name)
        actions = (read + 0.0).astype(np.float32)
        return read, actions, Box(actions.min(axis=0), actions.max(axis=0))

    def _check_allowed(self, flag_of_action: np.ndarray, actions: Labelled, allowed: list[str]) -> None:
        if (rows := np.flatnonzero(flag_of_action == 0)).size:
            position = actions.positions[rows[0]]
            advice = f", yet {quoted(actions.labels[position])} is the logged action. Correct one of them."
            raise self.table.cell_error(rows[0], allowed[position], f"{advice} {rows.size:,} row(s) are like this.")

    def _propensities(self, space: ActionSpace) -> np.ndarray | None:
        if (column := self.roles.one("propensity")) is None:
            return None
        values = self.reader.numbers(column, largest=np.inf)
        self.table.refuse(~valid_propensities(values, space), column, f". {propensity_rule(space)}")
        return values

    def _offline(self) -> np.ndarray | None:
        return offline_flags(self.table, column) if (column := self.roles.one("regime")) else None

    def _episodes(self, *contents: np.ndarray | None) -> tuple[ordering.Episodes, np.ndarray]:
        """The order of the rows, and which of them then terminate."""
        table, roles, options = self.table, self.roles, self.options
        if options.one_step:
            episodes = ordering.by_content([array for array in contents if array is not None])
            return episodes, episodes.ends
        step = roles.one("step")
        steps = step_readings(table, self.reader, step, options.date_order) if step else []
        names: dict[str, str] = {
            role: roles.columns[role][0] for role in ("terminated", "truncated") if role in roles.columns
        }
        flags = {role: self.reader.flags(name) for role, name in names.items()}
        if self.episode_ids:
            episodes = ordering.by_id(table, roles, self.episode_ids, steps)
        else:
            episodes = ordering.by_flags(table, roles, np.any(list(flags.values()), axis=0), steps)
        flags = {role: values[episodes.order] for role, values in flags.items()}
        for role, values in flags.items():
            if (early := episodes.order[values & ~episodes.ends]).size:
                advice = ", but later rows belong to the same episode. Flag only its last row, or give them a new id."
                raise table.cell_error(early.min(), names[role], advice)
        return episodes, ordering.terminations(table, episodes, flags, options.episode_end)

    def _by_episode(self, role: str, values: np.ndarray | None, order: np.ndarray, ends: np.ndarray) -> Any:
        if values is None:
            return None
        values = values[order]
        if (changes := order[1:][(values[1:] != values[:-1]) & ~ends[:-1]]).size:
            advice = f", unlike the episode's earlier rows. If the column is not a {role}, pass --column {role}=."
            raise self.table.cell_error(changes[0], self.roles.columns[role][0], advice)
        return values[ends]

    def _schema(self, columns: list[Column], allowed: list[str], *arrays: np.ndarray | None) -> Schema:
        gaps = np.any([np.isnan(array).any(axis=0) for array in arrays if array is not None], axis=0)
        with_gaps = tuple(replace(column, has_gaps=bool(gaps[index])) for index, column in enumerate(columns))
        schema = Schema(with_gaps, tuple(self.roles.columns["action"]), tuple(allowed), self.roles.ordered)
        if schema.features > MAX_COLUMNS:
            raise InputError(
                f"{self.table.name}: its columns and their categories make {schema.features:,} features; the limit is "
                f"{MAX_COLUMNS:,}. Use fewer columns, or merge rare categories."
            )
        return schema


def _complete(logged: np.ndarray, observations: np.ndarray, ends: np.ndarray, width: int) -> np.ndarray:
    """Fill in what the `logged` next observations lack from the following rows, and say which are then known."""
    given = ~np.isnan(logged[:, :width]).all(axis=1)
    logged[:, width:] = following(observations[:, width:], ends)
    rows = np.flatnonzero(~given)
    logged[rows] = observations[rows + ~ends[rows]]
    if width == logged.shape[1]:
        return given | ~ends
    # What is allowed next is known only from the following row.
    return np.append(rows_follow(observations, logged), False) & ~ends
