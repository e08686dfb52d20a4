"""`evaluate`: from policies and a log to estimates, or to the reasons for giving none."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer, unconfounded_part
from jaxrl_offline.data.episodes import check_first_states, time_limit
from jaxrl_offline.data.io.loading import Data, as_buffer, as_remembered, is_table_source
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.errors import InputError, suggest
from jaxrl_offline.ope.assessment import Assessment
from jaxrl_offline.ope.behaviour import Behaviour
from jaxrl_offline.ope.estimators import MODEL_FREE
from jaxrl_offline.ope.evidence import Evidence
from jaxrl_offline.ope.fqe_estimator import FQEEstimator, check_inputs_fit_memory
from jaxrl_offline.ope.function_target import function_target
from jaxrl_offline.ope.judgement import Request, judge
from jaxrl_offline.ope.policy_calls import program_hash
from jaxrl_offline.ope.ranking import estimated_ranking
from jaxrl_offline.ope.results import RESULTS, Estimate, EvaluatedTrial, Evaluation, assumptions
from jaxrl_offline.ope.seen import has_seen
from jaxrl_offline.ope.target import Target
from jaxrl_offline.ope.target_sources import column_target, policy_targets, uniform_target
from jaxrl_offline.ope.view import PolicyView
from jaxrl_offline.policies import Policy
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.ranking import is_sweep, mean_over_seeds
from jaxrl_offline.runs.run import Run, Trial, resolve_objective, scaling_of, trials_and_policies
from jaxrl_offline.settings import Finite, Refits, validated
from jaxrl_offline.trials.config import RunSettings

Subject: TypeAlias = Run | Policy | Callable[[Any], Any] | str

SIGNALS = ("reward", "cost")
ESTIMATORS = ("fqe", "lstd", "model", "is", "pdis", "wis", "wpdis", "dr", "wdr", "marginal_dr")
_FAILED = Estimate(refused="The trial turned non-finite in training, so it has no policy.")


@dataclass(frozen=True)
class _Options:
    refits: Refits | None
    worst_return: Finite | None


def evaluate(
    subject: Subject,
    data: ReplayBuffer | Data,
    *,
    gamma: float | None = None,
    horizon: float | None = None,
    signal: Literal["reward", "cost"] = "reward",
    estimators: str | Sequence[str] | None = None,
    refits: int | None = None,
    sensitivity: bool = False,
    worst_return: float | None = None,
    assume_unconfounded: bool = False,
    fqe: Mapping[str, Any] | None = None,
    steps: int | None = None,
    seed: int = 0,
    checkpoint_every: int = RunSettings.checkpoint_every,
    keep_checkpoints: int | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Evaluation:
    """Estimate the mean return of a run's trials, a policy, a function, "uniform", or columns such as "pi_*".

    The discount defaults to the run's, and the horizon to the log's time limit; `math.inf` asks for none. `fqe` holds
    settings of `FQE`, and `steps` is its budget. `out` keeps the results, and checkpoints to resume from.
    """
    options, names = validated(_Options(refits, worst_return)), _estimator_names(estimators, refits)
    folder = RunFolder.for_output(out)
    trials, policies = _trials_and_policies(subject)
    settings = validated(
        RunSettings(len(policies), seed, steps, checkpoint_every=checkpoint_every, keep_checkpoints=keep_checkpoints)
    )
    whole = data_for(subject, data)
    logged = unconfounded_part(whole, assume_unconfounded)
    check_first_states(logged)
    buffer = _with_signal(logged, signal)
    objective = resolve_objective(subject, gamma, horizon, time_limit(buffer))
    evidence = Evidence(buffer, objective, seed, seen_rewards=logged.rewards)
    # What stops Bellman methods is an error, unless the user asked for an estimator that does without them.
    strict = estimators is None or not set(names) & set(MODEL_FREE)
    if strict and evidence.bellman_refusal:
        raise InputError(evidence.bellman_refusal)
    if set(names) - set(MODEL_FREE):
        check_inputs_fit_memory(buffer, len(policies) * (1 + (options.refits or 0)))
    minimize = signal == "cost" or any(each and each.minimize for each in (buffer.scaling, scaling_of(subject)))
    _check_worst_return(evidence, options.worst_return, minimize)

    behaviour = Behaviour(evidence)
    view = PolicyView.of(buffer, scaling_of(subject))
    targets = _targets(list(policies.values()), evidence, view, settings.seed_values, progress, folder)
    assessments = {trial: Assessment(behaviour, target) for trial, target in zip(policies, targets, strict=True)}
    own_data = has_seen(subject, whole, logged, view)
    request = Request(names, estimators is not None, bool(own_data), sensitivity, options.worst_return, not minimize)
    fitter = FQEEstimator.prepare(assessments, fqe or {}, settings, options.refits or 0, "fqe" in names, strict)

    is_jax = isinstance(subject, Run | Policy)
    program = program_hash(list(policies.values()), buffer, view) if folder and is_jax else None
    with folder.writing(fitter.record(signal, program, folder)) if folder else nullcontext():
        fitted = fitter.estimate(folder, progress)
        judged = {trial: judge(assessment, request, fitted.get(trial)) for trial, assessment in assessments.items()}
        failed = {"estimates": dict.fromkeys(names, _FAILED)}
        rows = [EvaluatedTrial(**asdict(row), **judged.get(row.trial, failed)) for row in trials]
        source = behaviour.source if any(each.weights for each in assessments.values()) else None
        means = {name: mean_over_seeds([row.estimates[name].value for row in rows]) for name in names}
        unknown_origin = own_data is None and not (isinstance(subject, str) and subject == "uniform")
        result = Evaluation(
            gamma=objective.gamma,
            horizon=objective.horizon,
            signal=signal,
            logged_value=evidence.logged_value,
            same_data_as_training=own_data,
            trials=rows,
            mean_estimates={} if is_sweep(subject) else means,
            episodes=buffer.episodes,
            time_outs=_time_outs(evidence),
            resampled="episodes" if buffer.groups is None else "groups",
            propensities=source,
            assumption=assumptions(source, [row.primary for row in rows], unknown_origin),
            ranking=estimated_ranking(subject, rows, bool(own_data), minimize),
            subject=_named(subject),
            minimize=minimize,
        )
        if folder:
            folder.write_json(RESULTS, asdict(result))
    return result


def data_for(subject: Subject, data: ReplayBuffer | Data, **options: Any) -> ReplayBuffer:
    """A run remembers how its log was read. `options` override that."""
    if isinstance(subject, str) and subject != "uniform":
        has_columns = data.target_probabilities is not None if isinstance(data, ReplayBuffer) else is_table_source(data)
        if not any(mark in subject for mark in "*,") and (not has_columns or RunFolder(subject).holds_a_run()):
            raise InputError(
                f'The target "{subject}" is neither uniform nor columns of a table, such as "pi_*". Give a run\'s '
                "folder without --target, or in Python open it with restore()."
            )
        if not has_columns and not isinstance(data, ReplayBuffer):
            raise InputError("Probability columns need a table, and the data holds arrays.")
        options["columns"] = options.get("columns", {}) | {"target": subject}
    if not isinstance(subject, Run):
        return as_buffer(data, DataOptions.parse(options))
    trained_on = subject.record.data
    # Another log may be too short to show the kind of action.
    return as_remembered(data, trained_on.options, {"actions": trained_on.action_space["kind"]} | options)


def _named(subject: Subject) -> str | None:
    if isinstance(subject, Run):
        return f"{subject.learner.name}{f' in {subject.path}' if subject.path else ''} at step {subject.step:,}"
    return f"the target {subject}" if isinstance(subject, str) else None


def _estimator_names(estimators: str | Sequence[str] | None, refits: int | None) -> list[str]:
    given = ESTIMATORS if estimators is None else estimators.split(",") if isinstance(estimators, str) else estimators
    names = list(dict.fromkeys(str(name).strip().lower() for name in given))
    for name in names or [""]:
        if name not in ESTIMATORS:
            raise InputError(f'Unknown estimator "{name}". {suggest(name, ESTIMATORS)}')
    if refits and "fqe" not in names:
        raise InputError("--refits gives FQE its interval, but fqe is not among the --estimators.")
    return names


def _trials_and_policies(subject: Subject) -> tuple[list[Trial], Mapping[int, Any]]:
    if isinstance(subject, Run | Policy) or not (isinstance(subject, str) or callable(subject)):
        return trials_and_policies(subject)
    return [Trial(0, None, {}, "ok")], {0: subject}


def _targets(
    policies: list[Any],
    evidence: Evidence,
    view: PolicyView,
    seeds: list[int],
    progress: bool,
    folder: RunFolder | None,
) -> list[Target]:
    if isinstance(subject := policies[0], Policy):
        # Before format 4 a folder knew its policies only by their exact outputs, as blocks of 64 rows rounded them.
        earlier = folder.earlier_record() if folder else None
        block_rows = 64 if earlier and earlier.format_version < 4 else None
        return policy_targets(policies, evidence, view, seeds, progress, block_rows)
    if callable(subject):
        return [function_target(subject, evidence)]
    return [uniform_target(evidence, seeds[0]) if subject == "uniform" else column_target(evidence)]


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


def _check_worst_return(evidence: Evidence, worst: float | None, minimize: bool) -> None:
    sign = -1 if minimize else 1
    logged = (sign * evidence.returns[evidence.hidden == 0]).min(initial=np.inf)
    if worst is not None and logged < sign * worst - 1e-6 * abs(worst):
        raise InputError(f"--worst-return is {worst:g}, but a logged episode's is worse: {sign * logged:g}.")


def _time_outs(evidence: Evidence) -> str:
    if evidence.buffer.terminated[evidence.buffer.last_rows].all():
        return "none"
    return "continued" if evidence.hidden[:-1].any() else "at the horizon"
