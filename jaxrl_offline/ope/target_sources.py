"""Make a `Target` of a `Policy`, of probability columns, or of `uniform`."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from jaxrl_offline.data.names import plain_number
from jaxrl_offline.data.spaces import Box, Discrete
from jaxrl_offline.draws import seed_key
from jaxrl_offline.errors import InputError
from jaxrl_offline.ope import policy_calls
from jaxrl_offline.ope.evidence import Evidence
from jaxrl_offline.ope.target import Choices, Target, check_choices, first_observations
from jaxrl_offline.ope.view import PolicyView
from jaxrl_offline.policies import DensityPolicy, DiscretePolicy, Policy

# Draws for each row, of a discrete policy that is random and does not state its probabilities.
DRAWS = 8
SAME_PROBABILITY = 1e-3


def policy_target(policy: Policy, evidence: Evidence, view: PolicyView, seed: int) -> Target:
    buffer, key = evidence.buffer, seed_key(seed)
    choices = partial(_policy_choices, policy, evidence, view, seed)
    if isinstance(buffer.action_space, Box):
        if policy_calls.has_memory(policy):
            raise InputError("A policy with memory can be evaluated only if its actions are discrete. Use rollout.")
        if not isinstance(policy, DensityPolicy):
            return Target(None, choices)
        return Target(
            policy_calls.log_densities(policy, view.observations(buffer.observations), buffer.actions), choices
        )
    if policy_calls.has_memory(policy):
        return _remembering_target(policy, evidence, view, key)

    states = evidence.states
    entries: np.ndarray = np.arange(states.count)
    if not isinstance(policy, DiscretePolicy):
        entries = np.append(entries, np.tile(states.current, DRAWS if states.count < buffer.steps / 2 else 0))
    seen = view.observations(states.observations)[entries]
    table, unlogged = _tabulated(entries, policy_calls.labelled_choices(policy, view.action_space, seen, key), view)
    drawn = not isinstance(policy, DiscretePolicy) and bool((table.max(axis=1) < 1 - SAME_PROBABILITY).any())
    return replace(Target.of_table(evidence, table, unlogged, by_state=True), make_choices=choices, drawn=drawn)


def uniform_target(evidence: Evidence, seed: int) -> Target:
    """Over the allowed, logged labels, or within the action bounds."""
    buffer, space = evidence.buffer, evidence.buffer.action_space
    if isinstance(space, Discrete):
        allowed = buffer.scaling.allowed(evidence.states.observations)
        flags = np.ones((evidence.states.count, space.size), bool) if allowed is None else allowed
        table = (flags / np.maximum(flags.sum(axis=1, keepdims=True), 1)).astype(np.float32)
        return Target.of_table(evidence, np.asarray(table), (), by_state=True)
    widths, rng = (space.high - space.low).astype(np.float64), np.random.default_rng(seed)
    shapes = (
        (buffer.steps, space.size),
        (buffer.episodes, len(first_observations(buffer)) // buffer.episodes, space.size),
    )
    choices = Choices(*((rng.uniform(-1, 1, shape) * (widths > 0)).astype(np.float32) for shape in shapes))
    return Target(np.full(buffer.steps, -np.log(widths[widths > 0]).sum()), lambda: choices)


def column_target(evidence: Evidence) -> Target:
    buffer, states = evidence.buffer, evidence.states
    if (by_row := buffer.target_probabilities) is None:
        raise InputError(
            f"{buffer.name} has no probability columns. Pass a table by name, or load it with "
            'columns={"target": "pi_*"}.'
        )
    by_state = np.zeros((states.count, by_row.shape[1]), np.float32)
    by_state[states.current] = by_row
    markov = bool(abs(by_state[states.current] - by_row).max() <= SAME_PROBABILITY)
    if markov and evidence.cells:
        return Target.of_table(evidence, by_state, buffer.unlogged_labels, by_state=True)
    target = Target.of_table(evidence, by_row, buffer.unlogged_labels, by_state=False)
    return replace(target, uses_history=not markov and buffer.steps > buffer.episodes)


def _policy_choices(policy: Policy, evidence: Evidence, view: PolicyView, seed: int) -> Choices:
    buffer, space = evidence.buffer, evidence.buffer.action_space
    keys = jax.random.split(jax.random.fold_in(seed_key(seed), 2**31))
    parts = []
    for observations, key in zip((buffer.next_observations, first_observations(buffer)), keys, strict=True):
        parts.append(
            np.asarray(policy_calls.encoded_actions(policy, view.action_space, view.observations(observations), key))
        )
        check_choices(buffer, parts[-1], observations, space.size if isinstance(space, Discrete) else None)
    return Choices(parts[0], parts[1].reshape(buffer.episodes, -1, space.size))


def _remembering_target(policy: Policy, evidence: Evidence, view: PolicyView, key: jax.Array) -> Target:
    buffer = evidence.buffer
    assert isinstance(view.action_space, Discrete)
    rewards = np.roll(evidence.seen_rewards, 1)
    rewards[buffer.first_rows] = np.nan if buffer.first_rewards is None else buffer.first_rewards
    rows = {
        "observation": view.observations(buffer.observations),
        "action": np.roll(view.action_space.labels[evidence.actions], 1),
        "reward": rewards,
        "first": evidence.time == 0,
    }
    found = policy_calls.choices_along_episodes(policy, view.action_space, rows, key)
    target = Target.of_table(evidence, *_tabulated(np.arange(buffer.steps), found, view), by_state=False)
    return replace(target, uses_history=buffer.steps > buffer.episodes)


def _tabulated(
    entries: np.ndarray, choices: tuple[jax.Array, jax.Array], view: PolicyView
) -> tuple[np.ndarray, tuple[object, ...]]:
    """The mean of the choices for each entry, with a column for each logged label and then for each other one."""
    assert isinstance(view.action_space, Discrete)
    labels, weights, logged = np.asarray(choices[0])[..., 0], np.asarray(choices[1]), view.action_space.labels
    unlogged = np.setdiff1d(labels, logged)
    codes = np.concatenate([logged, unlogged])
    columns = np.argsort(codes)[np.searchsorted(np.sort(codes), labels)]
    table = np.zeros((entries.max() + 1, len(codes)), np.float32)
    np.add.at(table, (entries[:, None], columns), weights / np.bincount(entries)[entries, None])
    if (abs(table.sum(axis=1) - 1) > 1e-3)[table.any(axis=1)].any():
        raise InputError("The policy's probabilities must be at least 0 and sum to 1.")
    names = view.action_names
    return table, tuple(names[int(code)] if names else plain_number(code) for code in unlogged)
