"""New rows as the episodes so far, for a policy that holds a belief."""

import logging
from typing import Any, NamedTuple

import numpy as np

from jaxrl_offline.data.names import listed
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import HISTORY_ROLES, are_text
from jaxrl_offline.data.tables import ordering
from jaxrl_offline.data.tables.labels import ids, number_labels, offline_flags, text_labels
from jaxrl_offline.data.tables.new_rows import NewRows
from jaxrl_offline.data.tables.numbers import NumberReader
from jaxrl_offline.data.tables.roles import Roles, find_columns, has
from jaxrl_offline.data.tables.table import Source, Table
from jaxrl_offline.data.tables.times import step_readings
from jaxrl_offline.errors import InputError

logger = logging.getLogger(__name__)


class Histories(NamedTuple):
    """Rows episode after episode. Each has what led to it, which on an episode's first row is no action."""

    observations: np.ndarray
    firsts: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    privileged: np.ndarray


def read_histories(
    data: Any, scaling: Scaling, options: DataOptions, needs_episodes: bool
) -> tuple[Histories, np.ndarray]:
    """The histories, and the table's row for each of theirs. An episode's last row needs no action or reward."""
    rows = NewRows(data, scaling, options)
    source, found = rows.source, _history_columns(rows.source, scaling, options)
    if "episode" not in found and needs_episodes and not options.one_step:
        raise InputError(
            f"{source.name} has no episode column, but this policy holds a belief and needs each episode's earlier "
            "rows, with their step, action and reward. Name the column with --column episode=NAME, or pass "
            f"--one-step if every row starts an episode. {has(source)}"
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
            f"belief needs. Name each with --column ROLE=NAME. {has(source)}"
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


def _history_columns(source: Source, scaling: Scaling, options: DataOptions) -> dict[str, list[str]]:
    """By the user's names, else those of training, else the roles' own."""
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
    """A belief built on part of an episode would be wrong without a sign. Only counted steps can show the gap."""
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
