"""New rows as the episodes so far, for a policy that holds a belief."""

from typing import Any, NamedTuple

import numpy as np

from jaxrl_offline.data.names import listed
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import are_text
from jaxrl_offline.data.tables import ordering
from jaxrl_offline.data.tables.labels import ids, number_labels, offline_flags, text_labels
from jaxrl_offline.data.tables.new_rows import NewRows
from jaxrl_offline.data.tables.numbers import NumberReader
from jaxrl_offline.data.tables.roles import Roles, find_columns, has
from jaxrl_offline.data.tables.table import Table
from jaxrl_offline.data.tables.times import step_readings
from jaxrl_offline.errors import InputError

_ROLES = ("episode", "step", "action", "reward", "regime", "first_reward")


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
    source, roles = rows.source, _ROLES[-1:] if options.one_step else _ROLES
    found = {role: find_columns(source, options.columns.get(role, (role,)))[:1] for role in roles}
    found = {role: names for role, names in found.items() if names}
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
    if not episode_ids or len(episode_ids.labels) == table.rows:
        firsts = np.ones(table.rows, bool)
        return Histories(observations, firsts, nothing, first_rewards, ~firsts), np.arange(table.rows)

    in_file_order = options.columns.get("step") == ()
    if missing := [role for role in ("step", "action", "reward")[in_file_order:] if role not in found]:
        raise InputError(
            f"{source.name} has several rows of one episode, but no column for {listed(missing)}, which the policy's "
            f"belief needs. Name each with --column ROLE=NAME. {has(source)}"
        )
    steps = [] if in_file_order else step_readings(table, reader, found["step"][0], options.date_order)
    episodes = ordering.by_id(table, Roles(found, [], set(), True), episode_ids, steps)
    order, firsts = episodes.order, np.roll(episodes.ends, 1)
    followed = np.zeros(table.rows, bool)
    followed[order] = ~episodes.ends

    actions = _actions(table, reader, found["action"][0], scaling, followed)
    rewards = reader.numbers(found["reward"][0])
    table.refuse(np.isnan(rewards) & followed, found["reward"][0], ". Only an episode's last row may lack its reward.")
    privileged = offline_flags(table, found["regime"][0], followed) if "regime" in found else np.zeros_like(firsts)
    before = np.roll(order, 1)
    rewards = np.where(firsts, first_rewards[order], rewards[before])
    return Histories(observations[order], firsts, actions[before], rewards, privileged[before]), order


def _actions(table: Table, reader: NumberReader, column: str, scaling: Scaling, needed: np.ndarray) -> np.ndarray:
    labels = tuple(scaling.action_space.describe()["labels"])
    cells = text_labels(table, column, literal=True) if are_text(labels) else number_labels(reader.numbers(column))
    actions = cells.coded(labels)
    advice = f". Before an episode's last row, it must be one of the actions seen in training: {listed(labels)}."
    table.refuse(np.isnan(actions) & needed, column, advice)
    return actions
