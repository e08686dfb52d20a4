"""`predict`: a policy's action for each row of a table."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl_offline.causal.agent import BeliefPolicy
from jaxrl_offline.data.limits import check_fits_memory
from jaxrl_offline.data.names import folded
from jaxrl_offline.data.naming import action_names
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.saving import output_path
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.draws import seed_key
from jaxrl_offline.errors import InputError
from jaxrl_offline.policies import DiscretePolicy, Policy
from jaxrl_offline.runs.beliefs import recommendations
from jaxrl_offline.runs.policy_pass import over_rows
from jaxrl_offline.runs.run import Run, one_policy, scaling_of
from jaxrl_offline.settings import Seed, validated

if TYPE_CHECKING:
    import pyarrow as pa

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Draws:
    seed: Seed


def predict(
    subject: Run | Policy,
    data: Any,
    *,
    trial: int | None = None,
    seed: int = 0,
    columns: Mapping[str, str | Sequence[str] | None] | None = None,
    decimal: Literal["point", "comma"] | None = None,
    date_order: Literal["dmy", "mdy", "ymd"] | None = None,
    one_step: bool | None = None,
    out: str | os.PathLike[str] | None = None,
) -> "pa.Table":
    """An Arrow table with one row for each row of `data`: the action, and a discrete policy's probabilities.

    Row i, counting from 0, is drawn with `jax.random.fold_in(jax.random.key(seed), i)`. A policy that holds a belief
    reads each episode's earlier rows too, and adds the reward that it expects of each action.
    """
    import pyarrow as pa

    from jaxrl_offline.data.tables.new_rows import NewRows
    from jaxrl_offline.data.tables.writing import write_table

    validated(_Draws(seed))
    policy = one_policy(subject, trial)
    scaling = scaling_of(policy) or scaling_of(subject)  # A run's has the columns, but not the statistics.
    if scaling is None:
        raise InputError("predict needs a trained policy, which knows its columns. Call your own policy's act.")
    path = None if out is None else output_path(out)
    if path:
        _check_out(path, scaling)
    options = subject.record.data.options if isinstance(subject, Run) else DataOptions()
    changes = {"columns": columns, "decimal": decimal, "date_order": date_order, "one_step": one_step}
    options = options.updated({name: value for name, value in changes.items() if value is not None})

    expected = {}
    if isinstance(policy, BeliefPolicy):
        if isinstance(subject, Run) and subject.record.learner["estimator"] == "naive":
            logger.warning("The run's estimator is naive: its expected rewards are causal only without confounding.")
        observations, actions, probabilities, rewards = recommendations(policy, data, options)
        for label, values in zip(policy.model.action_labels, rewards.T, strict=True):
            expected[f"expected_reward_{label}"] = pa.array(values, mask=np.isnan(values))
    else:
        observations = NewRows(data, scaling, options).read_and_report()
        check_fits_memory(4 * len(observations) * scaling.action_space.size, "The predictions take")
        ((actions, probabilities),) = over_rows(_decision, [policy], [seed_key(seed)], observations)
    table = pa.table(_columns(scaling, observations, actions, probabilities) | expected)
    if path:
        write_table(table, path)
    return table


def _decision(policy: Policy, observation: Array, key: PRNGKeyArray) -> tuple[Array, Array | None]:
    probabilities = policy.probabilities(observation) if isinstance(policy, DiscretePolicy) else None
    return policy.act(observation, key), probabilities


def _columns(
    scaling: Scaling, observations: np.ndarray, actions: np.ndarray, probabilities: np.ndarray | None
) -> dict[str, Any]:
    import pyarrow as pa

    space, rows = scaling.action_space, np.arange(len(actions))
    if not isinstance(space, Discrete):
        _refuse(~np.isfinite(actions).reshape(len(rows), -1).all(axis=1), "a finite action")
        return dict(zip(action_names(scaling), actions.reshape(len(rows), -1).T, strict=True))

    # A learner of the user's own might not heed the labels or the allowed columns.
    _refuse(~np.isin(actions, space.labels), "one of the logged actions")
    positions = np.searchsorted(space.labels, actions)
    if (allowed := scaling.allowed(observations)) is not None:
        _refuse(~allowed[rows, positions], "an allowed action")
    columns = {"action": pa.array(space.user_labels).take(positions)}
    if probabilities is not None:
        columns |= {f"prob_{label}": values for label, values in zip(space.user_labels, probabilities.T, strict=True)}
    return columns


def _refuse(wrong: Any, wanted: str) -> None:
    if wrong.any():
        raise InputError(f"The policy does not give {wanted} for row {wrong.argmax()} (counting from 0).")


def _check_out(path: Path, scaling: Scaling) -> None:
    """Earlier predictions may be replaced. Any other file could be the user's only copy of a log."""
    from jaxrl_offline.data.tables.sources import open_table
    from jaxrl_offline.data.tables.writing import check_table_name

    check_table_name(path)
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    ours = [folded(name) for name in action_names(scaling)]
    try:
        header = [folded(name).removeprefix("'") for name in open_table(path, [*ours, "prob_*"]).header]
    except InputError:
        header = []
    if [name for name in header if not name.startswith(("prob_", "expected_reward_"))] != ours:
        raise InputError(f"{path} exists and does not hold predictions, so it is kept. Choose another --out.")
