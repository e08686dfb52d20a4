"""These functions take a policy that holds a belief through the episodes of a table."""

import logging
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl_offline.causal.policy import BeliefPolicy
from jaxrl_offline.causal.simulation import BeliefState
from jaxrl_offline.causal.vocabulary import distinct_rows
from jaxrl_offline.data.io.loading import ColumnNames, Data
from jaxrl_offline.data.limits import check_fits_memory
from jaxrl_offline.data.options import DataOptions, DateOrder, DecimalMark
from jaxrl_offline.data.schema import EMPTY_CELL
from jaxrl_offline.draws import seed_key
from jaxrl_offline.errors import InputError
from jaxrl_offline.settings import UNCHECKED, validating
from jaxrl_offline.trials.policy_pass import HistoryRow, along_episodes

logger = logging.getLogger(__name__)


@validating
def beliefs(
    policy: Annotated[BeliefPolicy, UNCHECKED],
    data: Data,
    *,
    columns: Mapping[str, ColumnNames] | None = None,
    decimal: DecimalMark | None = None,
    date_order: DateOrder | None = None,
    one_step: bool = False,
) -> np.ndarray:
    """Return a causal policy's belief at each row of a table, given the episode's rows up to there.

    Args:
        policy: A causal run's policy.
        data: A table of histories, as `predict` reads it.
        columns: Column names by role, as in `load_dataset`.
        decimal: The decimal mark, for numbers such as 1,234.
        date_order: The order of day, month and year, for dates such as 01/02/2024.
        one_step: Treat each row as the start of its own episode.

    Returns:
        Probabilities by row, restart and hidden state, in the order of the table's rows.
    """
    if not isinstance(policy, BeliefPolicy):
        raise InputError("beliefs needs a causal run's policy, as in restore(RUN).policy(trial).")
    options = {"columns": columns or {}, "decimal": decimal, "date_order": date_order, "one_step": one_step}
    return _at_each_row(policy, data, DataOptions.parse(options), _belief)[1]


def recommendations(policy: BeliefPolicy, data: Any, options: DataOptions) -> tuple[np.ndarray, ...]:
    """Return each row's observation, action, probabilities and expected rewards, with NaN where unidentified."""
    observations, (actions, probabilities, rewards) = _at_each_row(policy, data, options, _recommendation)
    if (rows := np.flatnonzero((np.isnan(rewards) & np.asarray(policy.model.allowed(observations))).any(axis=1))).size:
        logger.warning(
            "On %s row(s), some action was never tried online at that observation (first: row %d, from 0). Its effect "
            "is not identified, so its expected reward is left empty and the recommendation may be confounded.",
            f"{rows.size:,}",
            rows[0],
        )
    return observations, actions, probabilities, rewards


def _belief(policy: BeliefPolicy, now: tuple[BeliefState, Array], key: PRNGKeyArray) -> Any:
    return now[0].belief


def _recommendation(policy: BeliefPolicy, now: tuple[BeliefState, Array], key: PRNGKeyArray) -> Any:
    memory, observation = now
    probabilities = policy.probabilities_given(memory)
    rewards = jnp.where(policy.model.identified(observation), policy.model.expected_rewards(memory.belief), jnp.nan)
    return policy.model.actions[probabilities.argmax()], probabilities, rewards


def _at_each_row(policy: BeliefPolicy, data: Any, options: DataOptions, answer: Callable) -> tuple[np.ndarray, Any]:
    from jaxrl_offline.data.io.tables.new_rows import read_histories

    scaling = jax.device_get(policy.scaling)
    histories, order = read_histories(data, scaling, options, needs_episodes=policy.plan.planning_horizon.horizon != 1)
    width = policy.model.tables.start.size if answer is _belief else 2 * scaling.action_space.size
    check_fits_memory(4 * len(order) * width, "The results take")

    vocabulary = jax.device_get(policy.model.alphabet)
    _, ranks = distinct_rows(
        np.vstack([vocabulary.observations, np.nan_to_num(histories.observations, nan=EMPTY_CELL)])
    )
    rewards = histories.rewards.astype(np.float32)
    unseen = {
        "an observation": ~np.isin(ranks[vocabulary.sizes[0] :], ranks[: vocabulary.sizes[0]]),
        "a preceding reward": ~np.isin(rewards, vocabulary.rewards) & ~np.isnan(rewards),
    }
    for what, rows in unseen.items():
        if rows.any():
            message = "%s row(s) have %s never seen in training, which counts as unknown (first: row %d, from 0)."
            logger.warning(message, f"{rows.sum():,}", what, order[rows].min())
    horizon = policy.plan.planning_horizon.horizon
    if horizon and np.diff(np.flatnonzero(histories.firsts), append=len(order)).max() > horizon:
        logger.warning("Some episodes go on past the policy's horizon of %d step(s).", horizon)
    steps = HistoryRow(
        histories.observations, histories.firsts, histories.actions, histories.rewards, (histories.privileged,)
    )
    (results,) = along_episodes(answer, [policy], [seed_key(0)], steps)
    return jax.tree.map(lambda array: array[np.argsort(order)], (histories.observations, results))
