"""Take a policy that holds a belief through the episodes of a table."""

import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl_offline.causal.policy import BeliefPolicy
from jaxrl_offline.causal.simulation import BeliefState
from jaxrl_offline.causal.vocabulary import distinct_rows
from jaxrl_offline.data.limits import check_fits_memory
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.schema import EMPTY_CELL
from jaxrl_offline.draws import seed_key
from jaxrl_offline.errors import InputError
from jaxrl_offline.trials.policy_pass import HistoryRow, along_episodes

logger = logging.getLogger(__name__)


def beliefs(policy: BeliefPolicy, data: Any, **options: Any) -> np.ndarray:
    """The belief at each row of a table, given its episode's rows up to there. `options` are `load_dataset`'s."""
    if not isinstance(policy, BeliefPolicy):
        raise InputError("beliefs needs a causal run's policy, as in restore(RUN).policy(trial).")
    return _at_each_row(policy, data, DataOptions.parse(options), _belief)[1]


def recommendations(policy: BeliefPolicy, data: Any, options: DataOptions) -> tuple[np.ndarray, ...]:
    """For each row: its observation, the action, the probabilities, and each action's expected reward, or NaN."""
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
    histories, order = read_histories(data, scaling, options, needs_episodes=policy.plan.outlook.horizon != 1)
    width = policy.model.tables.start.size if answer is _belief else 2 * scaling.action_space.size
    check_fits_memory(4 * len(order) * width, "The results take")

    alphabet = jax.device_get(policy.model.alphabet)
    _, ranks = distinct_rows(np.vstack([alphabet.observations, np.nan_to_num(histories.observations, nan=EMPTY_CELL)]))
    rewards = histories.rewards.astype(np.float32)
    unseen = {
        "an observation": ~np.isin(ranks[alphabet.sizes[0] :], ranks[: alphabet.sizes[0]]),
        "a preceding reward": ~np.isin(rewards, alphabet.rewards) & ~np.isnan(rewards),
    }
    for what, rows in unseen.items():
        if rows.any():
            message = "%s row(s) have %s never seen in training, which counts as unknown (first: row %d, from 0)."
            logger.warning(message, f"{rows.sum():,}", what, order[rows].min())
    horizon = policy.plan.outlook.horizon
    if horizon and np.diff(np.flatnonzero(histories.firsts), append=len(order)).max() > horizon:
        logger.warning("Some episodes go on past the policy's horizon of %d step(s).", horizon)
    steps = HistoryRow(
        histories.observations, histories.firsts, histories.actions, histories.rewards, (histories.privileged,)
    )
    (results,) = along_episodes(answer, [policy], [seed_key(0)], steps)
    return jax.tree.map(lambda array: array[np.argsort(order)], (histories.observations, results))
