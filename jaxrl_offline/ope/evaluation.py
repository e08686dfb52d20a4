"""`evaluate`: from policies and a log to estimates, or to the reasons for giving none."""

import logging
import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any, Literal

from jaxrl_offline.causal.agent import BeliefPolicy
from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import check_first_states, logged_value, time_limit
from jaxrl_offline.data.loading import Data, as_buffer, as_remembered, is_table_source
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.summary import fingerprint
from jaxrl_offline.errors import InputError, suggest
from jaxrl_offline.ope.fqe_estimator import FQEEstimator
from jaxrl_offline.ope.results import Estimate, EvaluatedTrial, Evaluation
from jaxrl_offline.ope.view import PolicyView
from jaxrl_offline.policies import Policy
from jaxrl_offline.runs.config import RunSettings
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.loop import with_defaults
from jaxrl_offline.runs.objective import resolve_objective
from jaxrl_offline.runs.record import RunRecord
from jaxrl_offline.runs.run import Run, scaling_of, trials_and_policies
from jaxrl_offline.runs.statistics import mean_over_seeds
from jaxrl_offline.settings import validated

logger = logging.getLogger(__name__)

RESULTS = "evaluation.json"
SIGNALS = ("reward", "cost")


def evaluate(
    subject: Run | Policy,
    data: ReplayBuffer | Data,
    *,
    gamma: float | None = None,
    horizon: float | None = None,
    signal: Literal["reward", "cost"] = "reward",
    fqe: Mapping[str, Any] | None = None,
    steps: int | None = None,
    seed: int = 0,
    checkpoint_every: int = RunSettings.checkpoint_every,
    keep_checkpoints: int | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Evaluation:
    """Estimate each policy's mean return from the log's first states, with one FQE fit per healthy trial.

    The discount defaults to the run's, and the horizon to the log's time limit; `math.inf` asks for none. `fqe` holds
    settings of `FQE`, and `steps` is its budget. `out` keeps the results, and checkpoints to resume from.
    """
    trials, policies = trials_and_policies(subject)
    if any(isinstance(policy, BeliefPolicy) for policy in policies.values()):
        raise InputError("FQE cannot evaluate a policy that holds a belief. Use rollout, or model_value in Python.")
    logged = data_for(subject, data)
    if logged.offline is not None and logged.offline.any():
        logger.warning("Some episodes are offline. The estimate does not correct for what their observations hide.")
    check_first_states(logged)
    buffer = _with_signal(logged, signal)
    objective = resolve_objective(subject, gamma, horizon, time_limit(buffer))
    settings = validated(
        RunSettings(len(policies), seed, steps, checkpoint_every=checkpoint_every, keep_checkpoints=keep_checkpoints)
    )
    view = PolicyView.of(buffer, scaling_of(subject))
    estimator = FQEEstimator.prepare(list(policies.values()), buffer, view, objective, fqe or {}, settings, progress)
    target = {"signal": signal, "trials": list(policies), "policy": estimator.policy_fingerprint()}

    folder = None if out is None else RunFolder(out)
    record = RunRecord.of(estimator.fqe, buffer, with_defaults(estimator.settings, estimator.fqe, folder), target)
    with folder.writing(record) if folder else nullcontext():
        estimates = dict(zip(policies, estimator.estimate(folder, progress), strict=True))
        failed = Estimate(refused="The trial turned non-finite in training, so it has no policy.")
        rows = [EvaluatedTrial(**asdict(row), estimates={"fqe": estimates.get(row.trial, failed)}) for row in trials]
        result = Evaluation(
            gamma=objective.gamma,
            horizon=objective.horizon,
            signal=signal,
            logged_value=logged_value(buffer, objective.gamma, objective.horizon),
            same_data_as_training=(
                subject.record.data.fingerprint == fingerprint(logged) if isinstance(subject, Run) else None
            ),
            trials=rows,
            mean_estimates={"fqe": mean_over_seeds([row.estimates["fqe"].value for row in rows])},
        )
        if folder:
            folder.write_json(RESULTS, asdict(result))
    return result


def data_for(subject: Run | Policy, data: ReplayBuffer | Data, **options: Any) -> ReplayBuffer:
    """A run remembers how its log was read. `options` override that."""
    if not isinstance(subject, Run):
        return as_buffer(data, DataOptions.parse(options))
    trained_on = subject.record.data
    if is_table_source(data):  # A smaller table may be too short to show the kind of action.
        options = {"actions": trained_on.action_space["kind"]} | options
    return as_remembered(data, trained_on.options, options)


def _with_signal(buffer: ReplayBuffer, signal: str) -> ReplayBuffer:
    if signal not in SIGNALS:
        raise InputError(f'Unknown signal "{signal}". {suggest(signal, SIGNALS)}')
    if signal == "reward":
        return buffer
    if buffer.costs is None:
        raise InputError(
            f'{buffer.name} has no costs to evaluate. Store them under the key "costs", or in a column "cost".'
        )
    return buffer.with_rewards(buffer.costs)
