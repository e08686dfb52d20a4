"""Join logs of one problem, such as an offline and an online one, whose labels need not all be the same."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import jax
import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import time_limit
from jaxrl_offline.data.io.overlap import check_no_overlap
from jaxrl_offline.data.limits import check_fits_memory
from jaxrl_offline.data.names import folded, listed, plain_number
from jaxrl_offline.data.naming import column_names
from jaxrl_offline.data.observations.frames import Frames
from jaxrl_offline.data.observations.parts import concatenate, parts_text
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import Column, Labels, Reading, Schema, are_text, translation
from jaxrl_offline.data.spaces import ActionSpace, Box, Discrete
from jaxrl_offline.errors import InputError


def joined(logs: Sequence[ReplayBuffer]) -> ReplayBuffer:
    """Return one log with the episodes of each in turn. Costs and propensities are kept if every log has them."""
    first = logs[0]
    if len(logs) == 1:
        return first
    for log in logs[1:]:
        _check_compatible(first, log)
    arrays = jax.tree.leaves([(log.observations, log.next_observations, log.frames, log.actions) for log in logs])
    check_fits_memory(sum(array.nbytes for array in arrays), "The joined logs take")
    if first.frames is not None:
        return _joined_with_images(logs)

    def stacked(name: str) -> np.ndarray | None:
        parts = [getattr(log, name) for log in logs]
        return None if any(part is None for part in parts) else np.concatenate(parts)

    schema = _joined_schema(logs)
    observations, next_observations = (
        np.concatenate([_recoded(getattr(log, name), log.schema, schema) for log in logs])
        for name in ("observations", "next_observations")
    )
    actions, space = _joined_actions(logs)
    rewards = np.concatenate([log.rewards for log in logs])
    first_rewards = [np.full(log.episodes, np.nan) if log.first_rewards is None else log.first_rewards for log in logs]
    return first.replace(
        **{name: stacked(name) for name in ("terminated", "has_target", "costs", "propensities", "offline")},
        target_probabilities=stacked("target_probabilities"),
        observations=observations,
        actions=actions,
        rewards=rewards,
        next_observations=next_observations,
        episode_bounds=np.cumsum(np.concatenate([[0], *(log.episode_lengths for log in logs)]), dtype=np.int32),
        scaling=Scaling.fit(observations, rewards, space, schema, first.scaling.minimize),
        groups=_joined_groups(logs),
        first_rewards=(
            np.concatenate(first_rewards, dtype=np.float32)
            if any(log.first_rewards is not None for log in logs)
            else None
        ),
        final_observed=stacked("final_observed"),
        path=" + ".join(log.path or "arrays" for log in logs) if any(log.path for log in logs) else None,
        reading=Reading(first.reading.used).merged(*map(_named_reading, logs)),
    )


def joined_files(logs: Sequence[ReplayBuffer], may_overlap: bool) -> ReplayBuffer:
    """Join logs, and with them any episode that the end of one cut in two."""
    whole = joined(logs)
    if len(logs) > 1 and not may_overlap:
        check_no_overlap(whole, logs)
    seams = np.cumsum([log.episodes for log in logs])[:-1]
    cut = [
        seam
        for seam, (log, after) in zip(seams, pairwise(logs), strict=True)
        if _continues_in(log.narrow, after.narrow)
    ]
    if not cut:
        return whole
    added = Reading(notes=(f"{len(cut):,} episode(s) go on in the next file, from the state where one file ends.",))
    added.report(whole.name)
    ends = np.subtract(cut, 1)
    for option in ("rewards", "costs"):
        if getattr(whole.options, option) == "final" and (values := getattr(whole, option)) is not None:
            values[whole.last_rows[ends]] = 0
    starting = {name: getattr(whole, name) for name in ("episode_bounds", "groups", "offline", "first_rewards")}
    return whole.with_rewards(whole.rewards).replace(
        **{name: np.delete(values, cut) for name, values in starting.items() if values is not None},
        final_observed=None if whole.final_observed is None else np.delete(whole.final_observed, ends),
        reading=whole.reading.merged(added),
    )


def _joined_with_images(logs: Sequence[ReplayBuffer]) -> ReplayBuffer:
    whole, frames = joined([log.narrow for log in logs]), [log.frames for log in logs if log.frames]
    next_rows, rows, others = [], 0, 0
    for each in frames:
        next_rows.append(each.next_rows + np.where(each.next_rows < 0, -others, rows).astype(np.int32))
        rows, others = rows + len(each.next_rows), others + int((each.next_rows < 0).sum())
    summaries = whole.observations, whole.next_observations
    schema = logs[0].schema
    assert whole.schema and schema
    schema = replace(schema, observations=whole.schema.observations[: len(schema.observations)])
    return whole.replace(
        observations=concatenate([log.observations for log in logs]),
        next_observations=None,
        frames=Frames(np.concatenate(next_rows), concatenate([each.others for each in frames]), *summaries),
        scaling=whole.scaling.replace(schema=schema),
    ).with_rewards(whole.rewards)


def _continues_in(log: ReplayBuffer, after: ReplayBuffer) -> bool:
    """Return whether the first row of `after`, and no other, starts from the very state in which `log` was cut off."""
    if log.terminated[-1] or log.final_observed is None or not log.final_observed[-1] or log.options.time_limit:
        return False
    if (
        "episode" in dict(log.reading.used)
        or after.final_observed is None
        or time_limit(log) == log.episode_lengths[-1]
    ):
        return False
    state = log.next_observations[-1]
    # States that recur, or are whole numbers, can meet by chance.
    rare = (state % 1 != 0).any() and not (log.observations == state).all(axis=1).any()
    return bool(rare and np.flatnonzero((after.observations == state).all(axis=1)).tolist() == [0])


def _named_reading(log: ReplayBuffer) -> Reading:
    """Return the log's reading, with its file named beside the rows that were passed over."""
    skipped, left_out = (
        tuple(f"{rows} in {log.path or 'arrays'}" for rows in remarks)
        for remarks in (log.reading.skipped, log.reading.left_out)
    )
    return replace(log.reading, skipped=skipped, left_out=left_out)


def _check_compatible(first: ReplayBuffer, other: ReplayBuffer) -> None:
    def refuse(cause: str) -> InputError:
        return InputError(f"{first.name} cannot be joined with {other.path or 'the other log'}: {cause}")

    if first.scaling.parts != other.scaling.parts:
        raise refuse(f"one has {parts_text(first.scaling.parts)}, the other {parts_text(other.scaling.parts)}.")
    ours, theirs = column_names(first.scaling), column_names(other.scaling)
    if list(map(folded, ours)) != list(map(folded, theirs)):
        raise refuse(f"one has the columns {listed(ours)}, the other {listed(theirs)}. Give both the same.")
    for column, twin in zip(_columns(first), _columns(other), strict=True):
        if are_text(column.categories) != are_text(twin.categories):
            raise refuse(f"{listed([column.name])} holds text in one and numbers in the other. Spell it alike in both.")
    spaces = first.action_space, other.action_space
    kinds = {space.size if isinstance(space, Box) else str(space.names is None) for space in spaces}
    if len(kinds) > 1 or (first.schema and first.schema.allowed and spaces[0].describe() != spaces[1].describe()):
        raise refuse("their actions are not of one kind. Put both in one table.")
    if first.target_probabilities is not None and (
        spaces[0].describe() != spaces[1].describe() or first.unlogged_labels != other.unlogged_labels
    ):
        raise refuse("their probability columns are for different actions. Put both in one table.")
    if first.scaling.minimize != other.scaling.minimize:
        raise refuse("a lower return is better in one, and a higher in the other. Load both with the same minimize.")
    if (first.offline is None) != (other.offline is None):
        raise refuse("only one says whether its episodes are offline or online. Give both a regime.")


def _columns(log: ReplayBuffer) -> tuple[Column, ...]:
    return log.schema.columns if log.schema else tuple(map(Column, column_names(log.scaling)))


def _joined_schema(logs: Sequence[ReplayBuffer]) -> Schema | None:
    if (schema := next((log.schema for log in logs if log.schema), None)) is None:
        return None
    columns = []
    for index, column in enumerate(schema.observations):
        twins, categories = [_columns(log)[index] for log in logs], None
        if any(twin.categories for twin in twins):
            categories = _union([twin.categories or _values(log, index) for twin, log in zip(twins, logs, strict=True)])
        columns.append(Column(column.name, categories, any(twin.has_gaps for twin in twins)))
    return replace(schema, observations=tuple(columns))


def _values(log: ReplayBuffer, index: int) -> Labels:
    values = np.union1d(log.observations[:, index], log.next_observations[:, index])
    return tuple(map(plain_number, values[~np.isnan(values)]))


def _union(label_sets: Sequence[Labels]) -> Labels:
    """Return the labels of all the logs. One that differs from an earlier log's in letter case alone is that label."""
    known = label_sets[0]
    for labels in label_sets[1:]:
        new = [label for label, code in zip(labels, translation(labels, known), strict=True) if np.isnan(code)]
        known = tuple(sorted([*known, *new]))  # type: ignore[assignment]
    return known


def _recoded(observations: np.ndarray, old: Schema | None, new: Schema | None) -> np.ndarray:
    """Return the observations with their text categories coded as in the `new` schema."""
    if old is None or new is None:
        return observations
    observations = observations.copy()
    for cells, before, after in zip(observations.T, old.columns, new.columns, strict=True):
        if before.categories and after.categories and are_text(before.categories):
            known = ~np.isnan(cells)
            cells[known] = translation(before.categories, after.categories)[cells[known].astype(int)]
    return observations


def _joined_actions(logs: Sequence[ReplayBuffer]) -> tuple[np.ndarray, ActionSpace]:
    boxes = [log.action_space for log in logs if isinstance(log.action_space, Box)]
    if boxes:
        space = Box(np.min([box.low for box in boxes], axis=0), np.max([box.high for box in boxes], axis=0))
        return np.concatenate([log.actions for log in logs]), space
    label_sets = [tuple(log.action_space.describe()["labels"]) for log in logs]
    labels = _union(label_sets)
    parts = [
        translation(own, labels)[log.actions] if are_text(labels) else log.actions
        for log, own in zip(logs, label_sets, strict=True)
    ]
    choices = Discrete.of(labels)
    return np.concatenate(parts).astype(choices.labels.dtype), choices


def _joined_groups(logs: Sequence[ReplayBuffer]) -> np.ndarray | None:
    """Return each episode's group, with the groups of different logs kept apart."""
    if all(log.groups is None for log in logs):
        return None
    parts = [np.arange(log.episodes) if log.groups is None else log.groups for log in logs]
    offsets = np.cumsum([0, *(part.max() + 1 for part in parts[:-1])])
    return np.concatenate([part + offset for part, offset in zip(parts, offsets, strict=True)])
