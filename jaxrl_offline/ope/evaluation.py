"""`evaluate`: from policies and a log to estimates, or to the reasons for giving none."""

import os
from contextlib import nullcontext
from dataclasses import asdict

import numpy as np
from pydantic import SkipValidation

from jaxrl_offline.data.buffer import ReplayBuffer, unconfounded_part
from jaxrl_offline.data.episodes import time_limit
from jaxrl_offline.data.io.loading import Data
from jaxrl_offline.errors import InputError
from jaxrl_offline.ope.conclusions import assumptions_text, evaluate_trial
from jaxrl_offline.ope.dataset import OPEDataset, Signal
from jaxrl_offline.ope.estimators import Estimators, chosen_estimators
from jaxrl_offline.ope.estimators.fqe import FQEEstimator, FQESettings, FQETraining, check_inputs_fit_memory, fqe_for
from jaxrl_offline.ope.folder import RESULTS, evaluation_record
from jaxrl_offline.ope.nuisance.behaviour import BehaviourModel
from jaxrl_offline.ope.problem import OPEProblem
from jaxrl_offline.ope.ranking import estimated_ranking
from jaxrl_offline.ope.results import Estimate, EvaluatedTrial, Evaluation
from jaxrl_offline.ope.targets.policy_calls import program_hash
from jaxrl_offline.ope.targets.seen import has_seen
from jaxrl_offline.ope.targets.subjects import Subject, data_for, name_of, policies_of, targets_of
from jaxrl_offline.policies import Policy
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.ranking import is_sweep, mean_over_seeds
from jaxrl_offline.runs.run import Objective, Run, scaling_of
from jaxrl_offline.runs.view import PolicyView
from jaxrl_offline.settings import Count, Finite, Fraction, Refits, Seed, validating
from jaxrl_offline.trials.config import RunSettings

_FAILED = Estimate(refused="The trial turned non-finite in training, so it has no policy.")


@validating
def evaluate(
    subject: Subject,
    data: SkipValidation[ReplayBuffer | Data],
    *,
    gamma: Fraction | None = None,
    horizon: SkipValidation[float | None] = None,
    signal: Signal = "reward",
    estimators: SkipValidation[Estimators | None] = None,
    refits: Refits | None = None,
    sensitivity: bool = False,
    worst_return: Finite | None = None,
    assume_unconfounded: bool = False,
    fqe: FQESettings = None,
    steps: Count | None = None,
    seed: Seed = 0,
    checkpoint_every: Count = RunSettings.checkpoint_every,
    keep_checkpoints: Count | None = None,
    out: SkipValidation[str | os.PathLike[str] | None] = None,
    progress: bool = True,
) -> Evaluation:
    """Estimate a policy's mean return from a log alone, with intervals wherever the log supports them.

    Args:
        subject: A run, each of whose trials is evaluated; a policy; a function from one observation to an action or
            to probabilities; "uniform"; or columns of the log, such as "pi_*".
        data: A log, or anything that `load_dataset` reads.
        gamma: The discount. By default it is the run's, or else 0.99.
        horizon: The steps that a return covers, by default the log's time limit. `math.inf` asks for none.
        signal: Whether to add up the log's rewards or its costs.
        estimators: Names such as "wdr", `Estimator`s of your own, or those as "MODULE:CLASS". By default all the
            shipped ones run.
        refits: How many times to refit FQE on a resample of the log, for its interval.
        sensitivity: Whether to work out how much hidden confounding would overturn the conclusion.
        worst_return: The worst that an episode could return. A guaranteed bound needs it.
        assume_unconfounded: Whether to use episodes whose regime is offline.
        fqe: How FQE is fitted: a learner such as `FQE(hidden=(256, 256))`, or a dictionary of its settings.
        steps: FQE's budget. By default it follows the effective horizon.
        seed: Fixes the folds, the resamples, the policy's draws and FQE's training.
        checkpoint_every: The steps between FQE's checkpoints.
        keep_checkpoints: How many of the latest checkpoints to keep. By default 3, or what the folder was last told.
        out: A folder for the results, and for the checkpoints from which a repeated call resumes.
        progress: Whether to show progress bars.

    Returns:
        Each trial's estimates, the one to go by, and what they assume.
    """
    chosen, folder = chosen_estimators(estimators), RunFolder.for_output(out)
    names = [each.name for each in chosen]
    if refits and FQEEstimator.name not in names:
        raise InputError("--refits gives FQE its interval, but fqe is not among the --estimators.")
    trials, policies = policies_of(subject)
    whole = data_for(subject, data)
    logged = unconfounded_part(whole, assume_unconfounded)
    learner = fqe_for(subject, fqe, gamma, horizon, time_limit(logged))
    dataset = OPEDataset.of(logged, signal, Objective(learner.gamma, learner.horizon), seed)
    buffer = dataset.buffer

    # What stops Bellman methods is an error, unless the user asked for an estimator that does without them.
    need_values = [each.markov or each.doubly_robust for each in chosen]
    strict = estimators is None or all(need_values)
    if strict and dataset.bellman_refusal:
        raise InputError(dataset.bellman_refusal)
    if any(need_values):
        check_inputs_fit_memory(buffer, len(policies) * (1 + (refits or 0)))
    minimize = signal == "cost" or any(each and each.minimize for each in (buffer.scaling, scaling_of(subject)))
    _check_worst_return(dataset, worst_return, minimize)

    behaviour, view = BehaviourModel(dataset), PolicyView.of(buffer, scaling_of(subject))
    targets = targets_of(list(policies.values()), dataset, view, progress, _block_rows(folder))
    problems = {trial: OPEProblem(behaviour, target) for trial, target in zip(policies, targets, strict=True)}
    own_data = has_seen(subject, whole, logged, view)

    settings = RunSettings(
        len(policies), seed, steps, checkpoint_every=checkpoint_every, keep_checkpoints=keep_checkpoints
    )
    training = FQETraining(learner, buffer, settings, list(problems.values()), folder=folder, progress=progress)
    training = training.planned(refits or 0, strict) if FQEEstimator.name in names else training.skipped()
    chosen = [FQEEstimator(training) if each.name == FQEEstimator.name else each for each in chosen]

    program = (
        program_hash(list(policies.values()), buffer, view) if folder and isinstance(subject, Run | Policy) else None
    )
    with (
        folder.writing(evaluation_record(folder, training, signal, list(policies), program))
        if folder
        else nullcontext()
    ):
        rows = [
            evaluate_trial(
                trial,
                problems[trial.trial],
                chosen,
                minimize=minimize,
                own_data=bool(own_data),
                sensitivity=sensitivity,
                worst_return=worst_return,
            )
            if trial.trial in problems
            else EvaluatedTrial(**vars(trial), estimates=dict.fromkeys(names, _FAILED))
            for trial in trials
        ]
        source = behaviour.source if any(each.has_density for each in problems.values()) else None
        means = {name: mean_over_seeds([row.estimates[name].value for row in rows]) for name in names}
        unknown_origin = own_data is None and not (isinstance(subject, str) and subject == "uniform")
        result = Evaluation(
            gamma=dataset.gamma,
            horizon=dataset.horizon,
            signal=signal,
            logged_value=dataset.logged_value,
            same_data_as_training=own_data,
            trials=rows,
            mean_estimates={} if is_sweep(subject) else means,
            episodes=buffer.episodes,
            time_outs=_time_outs(dataset),
            resampled="episodes" if buffer.groups is None else "groups",
            propensities=source,
            assumption=assumptions_text(source, chosen, [row.primary for row in rows], unknown_origin),
            ranking=estimated_ranking(subject, rows, bool(own_data), minimize),
            subject=name_of(subject),
            minimize=minimize,
        )
        if folder:
            folder.write_json(RESULTS, asdict(result))
    return result


def _block_rows(folder: RunFolder | None) -> int | None:
    # Before format 4 a folder knew its policies only by their exact outputs, as blocks of 64 rows rounded them.
    earlier = folder.earlier_record() if folder else None
    return 64 if earlier and earlier.format_version < 4 else None


def _check_worst_return(dataset: OPEDataset, worst: float | None, minimize: bool) -> None:
    sign = -1 if minimize else 1
    logged = (sign * dataset.returns[dataset.truncated_discounts == 0]).min(initial=np.inf)
    if worst is not None and logged < sign * worst - 1e-6 * abs(worst):
        raise InputError(f"--worst-return is {worst:g}, but a logged episode's is worse: {sign * logged:g}.")


def _time_outs(dataset: OPEDataset) -> str:
    if dataset.buffer.terminated[dataset.buffer.last_rows].all():
        return "none"
    return "continued" if dataset.truncated_discounts[:-1].any() else "at the horizon"
