"""Make a `TargetPolicy` of a `Policy`, of probability columns, or of `uniform`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.names import plain_number
from jaxrl_offline.data.spaces import Box, Discrete
from jaxrl_offline.draws import seed_key
from jaxrl_offline.errors import InputError
from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.ope.targets import policy_calls
from jaxrl_offline.ope.targets.target_policy import (
    TargetActions,
    TargetPolicy,
    check_actions,
    first_observations,
    first_state_draws,
)
from jaxrl_offline.ope.thresholds import SAME_PROBABILITY
from jaxrl_offline.policies import DensityPolicy, DiscretePolicy, Policy
from jaxrl_offline.runs.view import PolicyView
from jaxrl_offline.trials.policy_pass import HistoryRow, along_episodes, over_rows

# Draws for each row, of a discrete policy that is random and does not state its probabilities.
DRAWS = 8


def policy_targets(
    policies: Sequence[Policy],
    dataset: OPEDataset,
    view: PolicyView,
    seeds: Sequence[int],
    progress: bool = False,
    block_rows: int | None = None,
) -> list[TargetPolicy]:
    """Make a target of each of a run's policies. They pass over the log together, each with its own seed."""
    buffer, keys = dataset.buffer, [seed_key(seed) for seed in seeds]
    call = partial(over_rows, block_rows=block_rows)
    # Only some estimators need these, and the first to ask gets them for all the policies.
    all_actions = cache(partial(_policy_actions, call, policies, dataset, view, keys, progress))
    makers = [partial(lambda trial: all_actions()[trial], trial) for trial in range(len(policies))]
    if policy_calls.has_memory(policies[0]):
        if isinstance(buffer.action_space, Box):
            raise InputError("A policy with memory can be evaluated only if its actions are discrete. Use rollout.")
        return _remembering_targets(policies, dataset, view, keys)
    if isinstance(buffer.action_space, Box):
        return list(map(TargetPolicy, _log_densities(call, policies, buffer, view, keys), makers))

    states, stated = dataset.states, isinstance(policies[0], DiscretePolicy)
    entries: np.ndarray = np.arange(states.count)
    if not stated:
        entries = np.append(entries, np.tile(states.current, DRAWS if states.count < buffer.steps / 2 else 0))
    seen, targets = view.observations(states.observations), []
    found = call(policy_calls.labelled_choices, policies, keys, seen, view.action_space, picked=entries)
    for choices, make_actions in zip(found, makers, strict=True):
        table, unlogged = _tabulated(entries, choices, view)
        drawn = not stated and bool((table.max(axis=1) < 1 - SAME_PROBABILITY).any())
        target = TargetPolicy.of_table(dataset, table, unlogged, by_state=True)
        targets.append(replace(target, make_actions=make_actions, drawn=drawn))
    return targets


def uniform_target(dataset: OPEDataset, seed: int) -> TargetPolicy:
    """Make the target that is uniform over the allowed, logged labels, or within the action bounds."""
    buffer, space = dataset.buffer, dataset.buffer.action_space
    if isinstance(space, Discrete):
        allowed = buffer.scaling.allowed(dataset.states.observations)
        flags = np.ones((dataset.states.count, space.size), bool) if allowed is None else allowed
        table = (flags / np.maximum(flags.sum(axis=1, keepdims=True), 1)).astype(np.float32)
        return TargetPolicy.of_table(dataset, np.asarray(table), (), by_state=True)
    widths, rng = (space.high - space.low).astype(np.float64), np.random.default_rng(seed)
    shapes = (
        (buffer.steps, space.size),
        (buffer.episodes, first_state_draws(buffer), space.size),
    )
    actions = TargetActions(*((rng.uniform(-1, 1, shape) * (widths > 0)).astype(np.float32) for shape in shapes))
    return TargetPolicy(np.full(buffer.steps, -np.log(widths[widths > 0]).sum()), lambda: actions)


def column_target(dataset: OPEDataset) -> TargetPolicy:
    """Make a target of the log's probability columns."""
    buffer, states = dataset.buffer, dataset.states
    if (by_row := buffer.target_probabilities) is None:
        raise InputError(
            f"{buffer.name} has no probability columns. Pass a table by name, or load it with "
            'columns={"target": "pi_*"}.'
        )
    by_state = np.zeros((states.count, by_row.shape[1]), np.float32)
    by_state[states.current] = by_row
    markov = bool(abs(by_state[states.current] - by_row).max() <= SAME_PROBABILITY)
    if markov and dataset.cells:
        return TargetPolicy.of_table(dataset, by_state, buffer.unlogged_labels, by_state=True)
    target = TargetPolicy.of_table(dataset, by_row, buffer.unlogged_labels, by_state=False)
    return replace(target, uses_history=not markov)


def _policy_actions(
    call: Callable[..., list[Any]],
    policies: Sequence[Policy],
    dataset: OPEDataset,
    view: PolicyView,
    keys: Sequence[PRNGKeyArray],
    progress: bool,
) -> list[TargetActions]:
    buffer, space = dataset.buffer, dataset.buffer.action_space
    pairs, parts = [jax.random.split(jax.random.fold_in(key, 2**31)) for key in keys], []
    for part, observations in enumerate((buffer.next_observations_at(), first_observations(buffer))):
        seen, own_keys = view.observations(observations), [pair[part] for pair in pairs]
        shown = progress and part == 0
        parts.append(call(policy_calls.encoded_action, policies, own_keys, seen, view.action_space, progress=shown))
        for actions in parts[-1]:
            check_actions(buffer, actions, observations, space.size if isinstance(space, Discrete) else None)
    return [
        TargetActions(later, first.reshape(buffer.episodes, -1, space.size))
        for later, first in zip(*parts, strict=True)
    ]


def _log_densities(
    call: Callable[..., list[Any]],
    policies: Sequence[Policy],
    buffer: ReplayBuffer,
    view: PolicyView,
    keys: Sequence[PRNGKeyArray],
) -> Sequence[np.ndarray | None]:
    if not isinstance(policies[0], DensityPolicy):
        return [None] * len(policies)
    found = call(policy_calls.log_density, policies, keys, (view.observations(buffer.observations), buffer.actions))
    if any(densities.shape != (buffer.steps,) or not (densities < np.inf).all() for densities in found):
        raise InputError("The policy's log_density must give one number for an action: finite, or minus infinity.")
    return [densities.astype(np.float64) for densities in found]


def _remembering_targets(
    policies: Sequence[Policy], dataset: OPEDataset, view: PolicyView, keys: Sequence[PRNGKeyArray]
) -> list[TargetPolicy]:
    buffer = dataset.buffer
    assert isinstance(view.action_space, Discrete)
    rewards = np.roll(dataset.seen_rewards, 1)
    rewards[buffer.first_rows] = np.nan if buffer.first_rewards is None else buffer.first_rewards
    actions = np.roll(view.action_space.labels[dataset.actions], 1)
    rows = HistoryRow(view.observations(buffer.observations), dataset.time == 0, actions, rewards)
    targets = [
        TargetPolicy.of_table(dataset, *_tabulated(np.arange(buffer.steps), found, view), by_state=False)
        for found in along_episodes(policy_calls.remembered_choices, policies, keys, rows, view.action_space)
    ]
    has_history = buffer.steps > buffer.episodes or not np.isnan(rewards).all()
    return [replace(target, uses_history=has_history) for target in targets]


def _tabulated(
    entries: np.ndarray, choices: tuple[np.ndarray, np.ndarray], view: PolicyView
) -> tuple[np.ndarray, tuple[object, ...]]:
    """Average the choices for each entry, with a column for each logged label and then for each other one."""
    assert isinstance(view.action_space, Discrete)
    labels, weights, logged = choices[0][..., 0], choices[1], view.action_space.labels
    unlogged = np.setdiff1d(labels, logged)
    codes = np.concatenate([logged, unlogged])
    columns = np.argsort(codes)[np.searchsorted(np.sort(codes), labels)]
    table = np.zeros((entries.max() + 1, len(codes)), np.float32)
    np.add.at(table, (entries[:, None], columns), weights / np.bincount(entries)[entries, None])
    if (abs(table.sum(axis=1) - 1) > 1e-3)[table.any(axis=1)].any():
        raise InputError("The policy's probabilities must be at least 0 and sum to 1.")
    names = view.action_names
    return table, tuple(names[int(code)] if names else plain_number(code) for code in unlogged)
