"""`predict` gives a policy's action for each row of a table."""

import logging
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from pydantic import SkipValidation

from jaxrl_offline.causal.policy import BeliefPolicy
from jaxrl_offline.data.io.loading import ColumnNames, Data
from jaxrl_offline.data.io.saving import output_path
from jaxrl_offline.data.limits import check_fits_memory
from jaxrl_offline.data.names import folded, listed, matches
from jaxrl_offline.data.naming import action_names
from jaxrl_offline.data.observations.parts import Observations, Part, as_one_batch
from jaxrl_offline.data.options import DataOptions, DateOrder, DecimalMark
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import HISTORY_ROLES
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.deploy.beliefs import recommendations
from jaxrl_offline.draws import seed_key
from jaxrl_offline.errors import InputError
from jaxrl_offline.policies import DiscretePolicy, Policy, as_observed
from jaxrl_offline.runs.run import Run, one_policy, scaling_of
from jaxrl_offline.runs.verdicts import deployable_verdict
from jaxrl_offline.settings import UNCHECKED, Seed, validating
from jaxrl_offline.trials.policy_pass import over_rows

if TYPE_CHECKING:
    from pyarrow import Table
else:
    Table = Any  # `validating` reads the annotations, and Arrow is slow to import.

logger = logging.getLogger(__name__)

FRESH_SEEDS = 10**9


@validating
def predict(
    subject: Annotated[Run | Policy, UNCHECKED],
    data: Data,
    *,
    trial: SkipValidation[int | None] = None,
    seed: Seed | None = None,
    columns: Mapping[str, ColumnNames] | None = None,
    decimal: DecimalMark | None = None,
    date_order: DateOrder | None = None,
    one_step: bool | None = None,
    out: SkipValidation[str | os.PathLike[str] | None] = None,
    force: bool = False,
) -> Table:
    """Recommend an action for each row of a table.

    Args:
        subject: A run or a trained policy.
        data: A file, a frame, a dictionary of columns, or a list of files whose rows follow one another. It may also be
            images, or an environment's dictionary observation, alone or in a batch. A policy that holds a belief also
            reads each episode's earlier rows.
        trial: Which of a run's trials to use, if it has several.
        seed: Repeats a stochastic policy's draws: row i, from 0, uses `jax.random.fold_in(jax.random.key(seed), i)`. By
            default each call takes a fresh one.
        columns: Column names by role, as in `load_dataset`. This and the next three default to the run's own.
        decimal: The decimal mark, for numbers such as 1,234.
        date_order: The order of day, month and year, for dates such as 01/02/2024.
        one_step: Treat each row as the start of its own episode.
        out: A CSV, TSV, Parquet or JSON Lines file to write. Only earlier predictions are replaced.
        force: Accept a policy whose verdict from `improve` is `not_better`.

    Returns:
        An Arrow table of the actions, with a discrete policy's probabilities, and a belief policy's expected reward of
        each action. Its `schema.metadata` holds the `seed`, and any `verdict` and `verdict_reason`.
    """
    import pyarrow as pa

    from jaxrl_offline.data.io.tables.new_rows import NewRows
    from jaxrl_offline.data.io.tables.writing import write_table

    # With a fixed default, a caller that sends one row at a time would get the same draw for every row.
    used_seed = secrets.randbelow(FRESH_SEEDS) if seed is None else seed
    policy = one_policy(subject, trial)
    verdict = deployable_verdict(policy, force)
    scaling = scaling_of(policy) or scaling_of(subject)  # A run's has the columns, but not the statistics.
    if scaling is None:
        raise InputError("predict needs a trained policy, which knows its columns. Call your own policy's act.")
    path = None if out is None else output_path(out)
    if path:
        _check_out(path, scaling, data)
    options = subject.record.data.options if isinstance(subject, Run) else DataOptions()
    changes = {"columns": columns, "decimal": decimal, "date_order": date_order, "one_step": one_step}
    trained, options = options, options.updated({name: value for name, value in changes.items() if value is not None})
    _check_roles_are_used(options, trained, scaling, isinstance(policy, BeliefPolicy))

    if isinstance(subject, Run) and (caveat := subject.learner_of(trial).caveat()):
        logger.warning(caveat)
    expected = {}
    if isinstance(policy, BeliefPolicy):
        observations, actions, probabilities, rewards = recommendations(policy, data, options)
        for label, values in zip(policy.model.action_labels, rewards.T, strict=True):
            expected[f"expected_reward_{label}"] = pa.array(values, mask=np.isnan(values))
    else:
        if (observed := as_observed(data, scaling)) is None:
            observations = NewRows(data, scaling, options).read_and_report()
        else:
            observations = as_one_batch(observed, scaling.parts or (Part("", (scaling.width,)),))
        rows = len(jax.tree.leaves(observations)[0])
        check_fits_memory(4 * rows * scaling.action_space.size, "The predictions take")
        ((actions, probabilities),) = over_rows(_decision, [policy], [seed_key(used_seed)], observations)
    certain = probabilities is not None and (np.count_nonzero(probabilities, axis=1) == 1).all()
    metadata = {} if certain and seed is None else {"seed": str(used_seed)}
    if verdict:
        metadata |= {"verdict": verdict.verdict, "verdict_reason": verdict.reason}
    table = pa.table(_columns(scaling, observations, actions, probabilities) | expected, metadata=metadata)
    if path:
        write_table(table, path)
    return table


def _decision(policy: Policy, observation: Array, key: PRNGKeyArray) -> tuple[Array, Array | None]:
    probabilities = policy.probabilities(observation) if isinstance(policy, DiscretePolicy) else None
    return policy.act(observation, key), probabilities


def _columns(
    scaling: Scaling, observations: Observations, actions: np.ndarray, probabilities: np.ndarray | None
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


def _check_roles_are_used(options: DataOptions, trained: DataOptions, scaling: Scaling, has_belief: bool) -> None:
    """Refuse new names for the policy's inputs, which it would not heed, and warn of roles that it never reads."""
    schema = scaling.schema
    inputs = {
        "obs": [column.name for column in schema.observations] if schema else None,  # Otherwise taken by position.
        "allowed": schema.allowed if schema else (),
    }
    for role, names in options.columns.items():
        if names == trained.columns.get(role):
            continue
        if role not in inputs and not (has_belief and role in HISTORY_ROLES):
            logger.warning("--column %s= has no effect, as this policy reads no such column.", role)
        elif (known := inputs.get(role)) is not None:
            # A name may also stand for a column of lists or records, whose parts the policy takes.
            spellings = [(name, f"{name}_*", f"{name}.*") for name in names]
            matched = [[each for each in known if any(matches(way, each) for way in ways)] for ways in spellings]
            if not all(matched) or set(known) != set().union(*matched):
                raise InputError(
                    f"--column {role}= is {listed(names) or 'empty'}, but the policy finds these columns by the names "
                    f"that they had in training: {listed(known) or 'it had none'}. Leave the option out, and rename "
                    "the table's columns if they differ."
                )


def _check_out(path: Path, scaling: Scaling, data: Any) -> None:
    """Refuse to replace any file but earlier predictions, because it could be the user's only copy of a log."""
    from jaxrl_offline.data.io.tables.sources import open_table
    from jaxrl_offline.data.io.tables.writing import check_table_name

    check_table_name(path)
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    ours = [folded(name) for name in action_names(scaling)]
    try:
        header = [folded(name).removeprefix("'") for name in open_table(path, [*ours, "prob_*"]).header]
    except InputError:
        header = []
    space = scaling.action_space
    labels = {folded(f"prob_{label}") for label in space.user_labels} if isinstance(space, Discrete) else set()
    actions = [name for name in header if not name.startswith(("prob_", "expected_reward_"))]
    if actions != ours or (header != ours and labels.isdisjoint(header)):
        raise InputError(f"{path} exists and does not hold predictions, so it is kept. Choose another --out.")
    for source in data if isinstance(data, list | tuple) else [data]:
        if (
            isinstance(source, str | os.PathLike)
            and (read := Path(source).expanduser()).exists()
            and read.samefile(path)
        ):
            raise InputError(f"{path} is the input, {source}, so it is kept. Choose another --out.")
