"""Measuring reduces a run to its trials' returns, so that a comparison holds one run's networks at a time."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl_offline.comparison.results import ComparedTrial
from jaxrl_offline.envs.rollouts import Rollout, RolloutTrial, rollout
from jaxrl_offline.errors import InputError
from jaxrl_offline.runs.record import RunRecord
from jaxrl_offline.runs.run import Run
from jaxrl_offline.trials.chunk import Row


class TaskKey(NamedTuple):
    """This is what two runs must share for their raw returns to be comparable."""

    env: str
    horizon: int
    minimize: bool
    log: str
    """The log's fingerprint. It is empty for a run that gathered its own experience."""


@dataclass(frozen=True)
class MeasuredTrial:
    """A measured trial is a trial's return, with all that decides which method and task it belongs to."""

    name: str
    """The name that the user gave its run, or else its learner's."""
    settings: dict[str, Any]
    task: TaskKey
    log_path: str | None
    logged_return: float | None
    result: ComparedTrial
    curve: dict[int, float]


def check_has_simulator(record: RunRecord, path: Path | None, env: str | None) -> str:
    """Return the environment in which a run is to be played, and refuse a run that has none."""
    if record.target is not None:
        raise InputError(f"{path} holds an evaluation, which report can show. Give compare the training run's folder.")
    if not (env := env or record.settings.env):
        raise InputError(
            f"{path or 'A run'} has no simulator, so its returns cannot be measured. Name one with --env. If there is "
            "none, evaluate --out estimates a policy's value from a log, and report shows several such on one page."
        )
    return env


def played(run: Run, episodes: int, env: str | None = None, horizon: int | None = None) -> Rollout:
    """Return a run's undiscounted returns, even if every trial failed.

    Args:
        run: A run.
        episodes: How many each trial plays. With 0, the returns are those of the rollout at the run's step in training.
        env: By default the run's.
        horizon: By default the time limit of the run's log, or else the environment's.
    """
    if run.is_best and not episodes:
        raise InputError(
            "The rollouts during training flatter the best checkpoints, which were chosen among them. Leave out "
            "--episodes 0, so that those policies are played on new episodes."
        )
    healthy = [trial for trial in run.trials if trial.status != "failed"]
    if episodes and healthy:
        return rollout(run, env, episodes=episodes, gamma=1, horizon=horizon)

    result, curves = unplayed(run, env, horizon), by_trial_and_step(run.metrics, "mean_return")
    if any(run.step not in curves[trial.trial] for trial in healthy):
        raise InputError(
            f"{run.path or 'A run'} has no rollout from its training at step {run.step:,}. Leave out --episodes 0, so "
            "that its policies are played now."
        )
    trials = [replace(trial, mean_return=curves[trial.trial].get(run.step)) for trial in result.trials]
    return replace(result, episodes=episodes, trials=trials)


def unplayed(run: Run, env: str | None, horizon: int | None) -> Rollout:
    """Return a rollout with the environment, the horizon and the trials of `played`, but with no returns."""
    from jaxrl_offline.envs.spaces import step_limit
    from jaxrl_offline.envs.users_envs import stored_env

    own, data = check_has_simulator(run.record, run.path, env), run.record.data
    if not (env or data.time_limit):  # Then the environment must be made, to learn its limit.
        own = stored_env(own)
    horizon, trials = horizon or data.time_limit or step_limit(own), [RolloutTrial(**vars(each)) for each in run.trials]
    return Rollout(own, 0, 1.0, horizon, trials, None, None, None, None, data.options.minimize)


def measured(run: Run, result: Rollout, name: str | None = None) -> list[MeasuredTrial]:
    """Return a run's trials with their returns in `result`."""
    from jaxrl_offline.envs.spaces import time_limit_of

    record, data = run.record, run.record.data
    log, log_path = _log_of(record)
    task = TaskKey(result.env, result.horizon, data.options.minimize, log)
    # The log and the rollouts during training say nothing of another environment or horizon.
    same_env = record.settings.env in (None, result.env)
    as_trained = same_env and result.horizon == (data.time_limit or time_limit_of(result.env) or result.horizon)
    curves = by_trial_and_step(run.metrics if as_trained else [], "mean_return")
    logged_return = data.mean_return if as_trained and not record.online else None
    training = _training(run)
    trials = []
    for trial in result.trials:
        finite = trial.status != "failed" and trial.mean_return is not None and math.isfinite(trial.mean_return)
        status, value = (trial.status, trial.mean_return) if finite else ("failed", None)
        settings = {"learner": trial.settings["name"], **trial.settings, **training}
        del settings["name"]
        outcome = ComparedTrial(str(run.path) if run.path else None, trial.trial, trial.seed, status, value, trial.step)
        own_name = name or settings["learner"]
        trials.append(MeasuredTrial(own_name, settings, task, log_path, logged_return, outcome, curves[trial.trial]))
    return trials


def _log_of(record: RunRecord) -> tuple[str, str | None]:
    """Return the fingerprint and the path of a run's log. That of an online run is the one that it also drew from."""
    if record.online is None:
        return record.data.fingerprint, record.data.path
    return (record.source.log_fingerprint or "", record.source.log_path) if record.source else ("", None)


def _training(run: Run) -> dict[str, Any]:
    """Return what sets a run's training apart, besides its learner's settings."""
    online, source = run.record.online, run.record.source
    training: dict[str, Any] = {"steps": run.step, "online": online is not None, "warm_start": source is not None}
    if run.is_best:
        training["step"] = "best"
    if source:
        training |= {"init": source.path or source.digest[:8], "init_step": source.step}
    if source and source.log_fingerprint:
        training["data"] = source.log_path or source.log_fingerprint[:8]
    return training | (online or {})


def by_trial_and_step(rows: Iterable[Row], metric: str) -> defaultdict[int, dict[int, float]]:
    """Return one metric's finite values during training."""
    values: defaultdict[int, dict[int, float]] = defaultdict(dict)
    for row in rows:
        if (value := row.get(metric)) is not None and math.isfinite(value):
            values[row["trial"]][row["step"]] = value
    return values
