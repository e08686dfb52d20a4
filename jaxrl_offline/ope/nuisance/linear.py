"""Q and the occupancy ratio of a policy, linear in a basis. Q is that of LSTD (Bradtke and Barto, 1996)."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrl_offline.data.spaces import HostOrDevice
from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.ope.nuisance.basis import Basis, blocks_of
from jaxrl_offline.ope.nuisance.value_fit import ValueFit
from jaxrl_offline.ope.results import Refusal
from jaxrl_offline.ope.targets.target_policy import TargetPolicy
from jaxrl_offline.ope.thresholds import FOLDS, MAX_TRUNCATED_WITH_A_CLOCK

VALUE_RIDGE = 0.1
OCCUPANCY_RIDGE = 1.0
# Only in fitting the occupancy, where one huge ratio would else decide it.
MAX_RATIO = 50

_dot = partial(jnp.matmul, precision="highest")


class _Rows(NamedTuple):
    observations: HostOrDevice
    times: HostOrDevice
    actions: HostOrDevice
    rewards: HostOrDevice
    next_observations: HostOrDevice
    next_actions: HostOrDevice
    discounts: HostOrDevice
    weights: HostOrDevice
    ratios: HostOrDevice


def linear_fit(dataset: OPEDataset, basis: Basis, target: TargetPolicy, ratios: np.ndarray | None) -> ValueFit:
    """Cross-fit Q and the occupancy ratio, or raise a `Refusal`. Without `ratios` the occupancy means nothing."""
    buffer, timed = dataset.buffer, bool(dataset.horizon or dataset.timed)
    longest = buffer.episode_lengths.max()
    mostly_truncated = dataset.truncated_discounts.mean() > MAX_TRUNCATED_WITH_A_CLOCK
    if timed and mostly_truncated and (dataset.horizon or np.inf) > longest:
        raise Refusal(f"The log shows no step after {longest}, and this model has a clock. Pass --horizon {longest}.")
    weights = dataset.row_weights(timed, target.knows_time_outs)
    log = _Rows(
        buffer.observations,
        dataset.time,
        buffer.actions,
        dataset.rewards / buffer.scaling.reward_unit,
        buffer.next_observations,
        target.actions.next_actions,
        dataset.gamma * ~dataset.ends(timed),
        weights,
        np.ones(buffer.steps) if ratios is None else np.minimum(ratios, MAX_RATIO),
    )
    folds = {fold: np.flatnonzero((dataset.folds == fold) & dataset.within) for fold in range(FOLDS)}
    folds = {fold: rows for fold, rows in folds.items() if rows.size}
    sums = {fold: _summed_moments(basis, log, rows) for fold, rows in folds.items()}
    total = [np.sum(parts, axis=0) for parts in zip(*sums.values(), strict=True)]
    whole = _solved(*total)[0]

    by_row, first_values = np.zeros((3, buffer.steps)), np.zeros((buffer.episodes, 2))
    for fold, rows in folds.items():
        values, visits = _solved(*(all_folds - own for all_folds, own in zip(total, sums[fold], strict=True)))
        for block, count in blocks_of(rows):
            found = np.asarray(_row_estimates(basis, _Rows(*(array[block] for array in log)), values, visits))
            by_row[:, block[:count]] = found[:, :count]
        episodes, draws = dataset.episode[rows[dataset.time[rows] == 0]], target.actions.first_actions.shape[1]
        for block, count in blocks_of(np.arange(len(episodes) * draws)):
            chosen = episodes[block // draws]
            seen, actions = (
                buffer.observations[buffer.first_rows[chosen]],
                target.actions.first_actions[chosen, block % draws],
            )
            found = np.asarray(_first_values(basis, seen, actions, np.column_stack([values, whole])))
            np.add.at(first_values, chosen[:count], found[:count] / draws)
    (q_values, errors, occupancy), unit = by_row, float(buffer.scaling.reward_unit)
    occupancy = weights * _one_step_on(
        np.maximum(occupancy, 0), log.discounts * (1 if ratios is None else ratios), dataset
    )
    q_values, errors, first_values = unit * q_values, unit * errors, unit * first_values
    return ValueFit(
        float(first_values[:, 1].mean()), first_values[:, 0], q_values, errors, occupancy, occupancy * errors
    )


def _one_step_on(occupancy: np.ndarray, onward: np.ndarray, dataset: OPEDataset) -> np.ndarray:
    """Return each row's occupancy weight as the flow from the row before.

    LSTD's errors are orthogonal to the basis, so a weight that lay within it would correct nothing. What flows past a
    time-out is spread as the fitted weights are.
    """
    flow = occupancy * onward
    past_time_outs = flow[dataset.buffer.last_rows].sum() / max(occupancy.sum(), 1)
    return np.where(dataset.time == 0, 1, np.roll(flow, 1)) + past_time_outs * occupancy


def _summed_moments(basis: Basis, log: _Rows, rows: np.ndarray) -> list[np.ndarray]:
    """Add up the moments of blocks of rows, in float64."""
    sums: list[np.ndarray] = []
    for block, count in blocks_of(rows):
        padded = _Rows(*(array[block] for array in log))
        moments = _moments(basis, padded, np.arange(len(block)) < count)
        sums = [np.asarray(part, np.float64) + (sums[index] if sums else 0) for index, part in enumerate(moments)]
    return sums


def _solved(bellman: np.ndarray, rewards: np.ndarray, flow: np.ndarray, starts: np.ndarray) -> list[np.ndarray]:
    """Solve for Q and the occupancy. The constant is all but free, so a lack of data leaves an average."""
    systems = (bellman, rewards, VALUE_RIDGE), (flow, starts, OCCUPANCY_RIDGE)
    return [
        np.linalg.solve(matrix + ridge * np.diag(np.append(1e-4, np.ones(len(source) - 1))), source)
        for matrix, source, ridge in systems
    ]


def _pair_features(basis: Basis, rows: _Rows) -> tuple[Array, Array]:
    """Return the logged pair's features, and those less the discounted ones of the policy's next pair."""
    now = basis.of_pairs(rows.observations, rows.times, basis.scaling.action_space.encode(rows.actions))
    then = basis.of_pairs(rows.next_observations, rows.times + 1, rows.next_actions)
    return now, now - rows.discounts[:, None] * then


@jax.jit
def _moments(basis: Basis, rows: _Rows, real: Array) -> tuple[Array, Array, Array, Array]:
    """Return LSTD's two sums, and the flow equation's: visits are starts plus discounted, reweighted arrivals."""
    weights = (rows.weights * real)[:, None]
    now, differences = _pair_features(basis, rows)
    here, there = (
        basis.of_states(rows.observations, rows.times),
        basis.of_states(rows.next_observations, rows.times + 1),
    )
    flow = _dot((here - (rows.discounts * rows.ratios)[:, None] * there).T, weights * here)
    starts = _dot((real & (rows.times == 0)).astype(jnp.float32), here)
    return _dot((weights * now).T, differences), _dot(rows.rewards, weights * now), flow, starts


@jax.jit
def _row_estimates(basis: Basis, rows: _Rows, values: Array, visits: Array) -> Array:
    """Return each row's Q, Bellman error and occupancy."""
    now, differences = _pair_features(basis, rows)
    errors = rows.rewards - _dot(differences, values)
    return jnp.stack([_dot(now, values), errors, _dot(basis.of_states(rows.observations, rows.times), visits)])


@jax.jit
def _first_values(basis: Basis, observations: Array, actions: Array, values: Array) -> Array:
    return _dot(basis.of_pairs(observations, jnp.zeros(len(actions)), actions), values)
