"""Turn a table with one row for each decision into a buffer."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import rows_follow
from jaxrl_offline.data.io.arrays import assemble, cut_at, following
from jaxrl_offline.data.io.columns import propensity_rule, valid_propensities
from jaxrl_offline.data.io.formats import is_table
from jaxrl_offline.data.io.stray_rows import RawRows
from jaxrl_offline.data.io.tables import ordering, totals
from jaxrl_offline.data.io.tables.cells import Categorical, NumberReader, ids, offline_flags
from jaxrl_offline.data.io.tables.decisions import allowed_columns, read_actions, read_observations, read_target
from jaxrl_offline.data.io.tables.ordering import step_readings
from jaxrl_offline.data.io.tables.roles import Roles, expected_names
from jaxrl_offline.data.io.tables.sources import open_table
from jaxrl_offline.data.io.tables.table import Table
from jaxrl_offline.data.limits import MAX_COLUMNS
from jaxrl_offline.data.names import listed, quoted
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.outcomes import values_by_step
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import HISTORY_ROLES, Column, Reading, Schema
from jaxrl_offline.data.spaces import ActionSpace, Box, Discrete
from jaxrl_offline.errors import InputError

logger = logging.getLogger(__name__)

_END_FLAGS = ("terminated", "truncated")


@dataclass(frozen=True)
class LogTable:
    """A log table has columns that have been given their roles, and cells that are still as the file holds them."""

    table: Table
    roles: Roles
    options: DataOptions
    path: str | None

    @classmethod
    def open(cls, data: Any, options: DataOptions) -> Self:
        """Open a table, assign the roles, and read the columns that have one."""
        source = open_table(data, expected_names(options))
        roles = Roles.assign(source, options)
        if not options.one_step:
            ordering.check_order_is_known(source.name, roles, options)
        table = source.read(list(dict.fromkeys([*roles.used, source.header[0]])))
        labels = roles.columns["obs"] + roles.columns["action"]
        totals.refuse_labelled_totals(table, source.header[0], roles.columns.get("episode", []), labels)
        return cls(table, roles, options, None if is_table(data) else source.name)

    def flagged(self) -> np.ndarray:
        """Return whether a flag ends the episode on each row."""
        reader, flagged = NumberReader(self.table, self.options.decimal), np.zeros(self.table.rows, bool)
        for column in filter(None, map(self.roles.one, _END_FLAGS)):
            flagged |= reader.flags(column)
        return flagged

    def buffer(self) -> ReplayBuffer:
        """Convert the cells, which gives up their text, and log how they were read."""
        name, roles = self.table.name, self.roles
        buffer = _LogReader(self.table, roles, self.options).buffer()
        used = "; ".join(f"{role} {listed(names)}" for role, names in roles.columns.items())
        logger.info("%s: columns used: %s. Not used: %s.", name, used, listed(roles.unused) or "none")
        buffer.reading.report(name)
        assert buffer.schema
        report_gaps(name, buffer.schema, buffer.observations)
        return buffer.replace(path=self.path, options=self.options)


def report_gaps(name: str, schema: Schema, observations: np.ndarray) -> None:
    """Warn of the empty cells in the observations, with a count for each column."""
    if counts := schema.gap_counts(observations):
        places = ", ".join(f"{count:,} in {quoted(column)}" for column, count in list(counts.items())[:12])
        total = f"{sum(counts.values()):,}"
        logger.warning("%s: %s missing cell(s) are filled from the training rows' means (%s).", name, total, places)


class _LogReader:
    """This reads each role in the file's order, where errors can name their line, and then orders the rows."""

    def __init__(self, table: Table, roles: Roles, options: DataOptions) -> None:
        self.table, self.roles, self.options = table, roles, options
        self.reader = NumberReader(table, options.decimal)
        self.notes = list(roles.notes)
        self.episode_ids: Categorical | None = None
        self.episode_ids = self._ids("episode")

    def buffer(self) -> ReplayBuffer:
        table, roles = self.table, self.roles
        rewards, costs = self._numbers("reward"), self._numbers("cost")
        assert rewards is not None
        labelled, actions, space = self._actions()
        allowed = allowed_columns(table, roles.columns["allowed"], labelled) if "allowed" in roles.columns else []
        columns, observations, next_observations = read_observations(table, self.reader, roles, allowed)
        if isinstance(labelled, Categorical) and allowed:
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

        # Put the rows in order, and leave out those that hold no decision.
        observations = np.ascontiguousarray(observations)
        seen = observations[:, : len(columns)]
        next_observations = None if next_observations is None else np.ascontiguousarray(next_observations)
        seen_next = None if next_observations is None else next_observations[:, : len(columns)]
        if self.options.one_step:
            episodes = self._one_step_episodes(
                observations, actions, rewards, costs, propensities, group_numbers, offline, first_rewards, target
            )
        else:
            episodes = self._episodes(seen, seen_next)
        # The first of several text labels has the code 0, but is no unfilled cell.
        nonzero = actions + (isinstance(space, Discrete) and space.names is not None)
        kept, left_out = self._decisions(episodes.order, seen, nonzero, rewards, seen_next)
        if left_out:  # Labels and categories must come from the remaining rows alone.
            rest = _LogReader(table.filtered(kept), roles, replace(self.options, all_rows=True)).buffer()
            return rest.replace(reading=replace(rest.reading, left_out=left_out))

        # From here on, the arrays run episode after episode.
        terminated = self._terminations(episodes)
        order, ends = episodes.order, cut_at(episodes.ends, self.options.time_limit)
        outcome_rows = episodes.ends if self.episode_ids else ends
        rewards = self._by_step("reward", rewards, order, outcome_rows)
        costs = None if costs is None else self._by_step("cost", costs, order, outcome_rows)
        table.keep_only([*roles.columns.get("group", []), *roles.columns.get("regime", [])])
        observations, actions = observations[order], actions[order]
        has_target, next_logged = terminated | ~ends, np.zeros_like(ends)
        if next_observations is not None:
            next_observations = next_observations[order]
            next_logged = _fill_next_observations(next_observations, observations, ends, len(columns))
            has_target = terminated | next_logged

        schema = self._schema(columns, allowed, observations, next_observations)
        if offline is not None:
            history = tuple((role, roles.columns[role][0]) for role in HISTORY_ROLES if role in roles.columns)
            schema = replace(schema, history=history, first_step=episodes.first_step)
        scaling = Scaling.fit(observations, rewards, space, schema, self.options.minimize)
        used = tuple((role, tuple(names)) for role, names in roles.columns.items())
        return assemble(observations, actions, rewards, next_observations, terminated, ends, scaling).replace(
            has_target=has_target,
            costs=costs,
            propensities=None if propensities is None else propensities[order],
            target_probabilities=None if target is None else target[order],
            unlogged_labels=unlogged,
            groups=self._by_episode("group", group_numbers, order, ends),
            offline=self._by_episode("regime", offline, order, ends),
            first_rewards=None if first_rewards is None else first_rewards[order][np.roll(ends, 1)].astype(np.float32),
            final_observed=next_logged[ends],
            reading=Reading(used, tuple(roles.unused), table.skipped, episodes.doubts, notes=tuple(self.notes)),
        )

    def _refuse_empty(self, empty: np.ndarray, column: str) -> None:
        if empty.any():
            self.table.refuse(empty, column, f". Fill it in or remove {self._episode_of(int(empty.argmax()))}.")

    def _episode_of(self, row: int) -> str:
        episode = self.episode_ids and self.episode_ids.labels[self.episode_ids.positions[row]]
        return f"episode {quoted(episode)}" if episode else "the row (a row of units or totals is not data)"

    def _ids(self, role: str) -> Categorical | None:
        if (column := self.roles.one(role)) is None:
            return None
        labelled = ids(self.table, column, literal=column in self.roles.categorical)
        self._refuse_empty(labelled.positions < 0, column)
        return labelled

    def _numbers(self, role: str) -> np.ndarray | None:
        if (column := self.roles.one(role)) is None:
            return None
        return self.reader.numbers(column) + 0.0

    def _actions(self) -> tuple[Categorical | np.ndarray, np.ndarray, ActionSpace]:
        """Return the actions as they were read, the actions as the buffer holds them, and their space."""
        names = self.roles.columns["action"]
        read = read_actions(self.table, self.reader, self.roles, self.options.actions)
        if isinstance(read, Categorical):
            self._refuse_empty(read.positions < 0, names[0])
            space = Discrete.of(read.labels)
            if len(names) > 1:
                self.notes.append(
                    "The actions are one-hot: each label is the end of the name of the column with the 1."
                )
            return read, space.labels[read.positions], space
        for name, values in zip(names, read.T, strict=True):
            self._refuse_empty(np.isnan(values), name)
        actions = (read + 0.0).astype(np.float32)
        return read, actions, Box(actions.min(axis=0), actions.max(axis=0))

    def _check_allowed(self, flag_of_action: np.ndarray, actions: Categorical, allowed: list[str]) -> None:
        if (rows := np.flatnonzero(flag_of_action == 0)).size:
            position = actions.positions[rows[0]]
            advice = f", yet {quoted(actions.labels[position])} is the logged action. Correct one of them."
            raise self.table.cell_error(rows[0], allowed[position], f"{advice} {rows.size:,} row(s) are like this.")

    def _propensities(self, space: ActionSpace) -> np.ndarray | None:
        if (column := self.roles.one("propensity")) is None:
            return None
        if self.table.cell(0, column).startswith("["):
            advice = ", a list. Give only the entry of the action that was taken, as a plain number."
            raise self.table.cell_error(0, column, advice)
        values = self.reader.numbers(column, largest=np.inf)
        self.table.refuse(~valid_propensities(values, space), column, f". {propensity_rule(space)}")
        return values

    def _offline(self) -> np.ndarray | None:
        return offline_flags(self.table, column) if (column := self.roles.one("regime")) else None

    def _decisions(
        self,
        order: np.ndarray,
        observations: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray,
        next_observations: np.ndarray | None,
    ) -> tuple[np.ndarray, tuple[str, ...]]:
        """Return which of the file's rows are decisions, and what the others are."""
        kept, options = np.ones(self.table.rows, bool), self.options
        # Ids say where episodes start, and only next observations can contradict them.
        if options.all_rows or options.one_step or (self.episode_ids and next_observations is None):
            return kept, ()
        terminated, truncated = (self._flags.get(role, ~kept)[order] for role in _END_FLAGS)
        if self.episode_ids:
            truncated |= np.diff(self.episode_ids.positions[order], append=-1) != 0
        recording = RawRows(
            observations[order],
            actions[order],
            rewards[order],
            None if next_observations is None else next_observations[order],
            terminated=terminated,
            truncated=truncated,
            time_limit=options.time_limit,
            place=lambda row: self.table.place(int(order[row])),
        )
        try:
            kept[order], left_out = recording.decisions()
        except InputError as error:
            raise InputError(f"{self.table.name}: {error}") from None
        return kept, left_out

    @cached_property
    def _flags(self) -> dict[str, np.ndarray]:
        """Return the flags that end episodes, by role, in the file's order."""
        return {role: self.reader.flags(column) for role in _END_FLAGS if (column := self.roles.one(role))}

    def _one_step_episodes(self, *contents: np.ndarray | None) -> ordering.Episodes:
        for role, values in self._flags.items():
            advice = f", but --one-step ends an episode on every row. Leave out --one-step, or pass --column {role}=."
            self.table.refuse(values != (role == "terminated"), self.roles.columns[role][0], advice)
        return ordering.by_content([array for array in contents if array is not None])

    def _episodes(self, observations: np.ndarray, next_observations: np.ndarray | None) -> ordering.Episodes:
        """Divide the rows into episodes by their ids, or else by the flags, or else by the next observations."""
        table, roles, flags = self.table, self.roles, self._flags
        step = roles.one("step")
        steps = step_readings(table, self.reader, step, self.options.date_order) if step else []
        if self.episode_ids:
            episodes = ordering.by_id(table, roles, self.episode_ids, steps)
        elif flags or next_observations is None:
            episodes = ordering.by_flags(table, roles, np.any(list(flags.values()), axis=0), steps)
        else:
            breaks = np.append(~rows_follow(observations, next_observations), True)
            episodes = ordering.by_flags(table, roles, breaks, steps)
        for role, values in flags.items():
            if (early := episodes.order[values[episodes.order] & ~episodes.ends]).size:
                advice = (
                    ", but later rows belong to the same episode. Flag only its last row, remove the rows after its "
                    "end, or give them a new id."
                )
                raise table.cell_error(early.min(), roles.columns[role][0], advice)
        return episodes

    def _terminations(self, episodes: ordering.Episodes) -> np.ndarray:
        if self.options.one_step:
            return episodes.ends
        flags = {role: values[episodes.order] for role, values in self._flags.items()}
        return ordering.terminations(self.table, episodes, flags, self.options.episode_end)

    def _by_step(self, role: str, values: np.ndarray, order: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the ordered rewards or costs, with a final outcome counted once."""
        column, option = self.roles.columns[role][0], f"{role}s"
        values, notes = values_by_step(
            values[order],
            ends,
            getattr(self.options, option),
            option,
            error=lambda row, advice: self.table.cell_error(order[row], column, advice),
            episode=lambda row: self._episode_of(order[row]),
        )
        self.notes += notes
        return values.astype(np.float32)

    def _by_episode(self, role: str, values: np.ndarray | None, order: np.ndarray, ends: np.ndarray) -> Any:
        """Return each episode's value of a column, which must be the same on all its rows."""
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


def _fill_next_observations(logged: np.ndarray, observations: np.ndarray, ends: np.ndarray, width: int) -> np.ndarray:
    """Fill in what the `logged` next observations lack from the following rows, and say which are then known."""
    given = ~np.isnan(logged[:, :width]).all(axis=1)
    logged[:, width:] = following(observations[:, width:], ends)
    rows = np.flatnonzero(~given)
    logged[rows] = observations[rows + ~ends[rows]]
    if width == logged.shape[1]:
        return given | ~ends
    # What is allowed next is known only from the following row.
    return np.append(rows_follow(observations, logged), False) & ~ends
