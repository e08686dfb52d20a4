"""`train_online` and `train_beside`: learn from logs while they grow."""

import logging
import os
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import jax

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.io.writing import Destination
from jaxrl_offline.errors import InputError, check_known
from jaxrl_offline.learners import DDPG, DQN, Causal, Learner
from jaxrl_offline.learners.tabular import TabularLearner
from jaxrl_offline.runs.folder import RECORD, RunFolder
from jaxrl_offline.runs.record import DataRecord, RunRecord
from jaxrl_offline.runs.run import Run
from jaxrl_offline.settings import parse_settings, settings_of
from jaxrl_offline.training.experience import FILE, Experience
from jaxrl_offline.training.exploration import Exploration
from jaxrl_offline.training.growing_log import GrowingSource
from jaxrl_offline.training.loop import with_defaults
from jaxrl_offline.training.offline import checked_learner, fit_run
from jaxrl_offline.trials.config import RunSettings

logger = logging.getLogger(__name__)

MAX_SEEDS = 128
SETTINGS = [
    each.name
    for cls in (RunSettings, Exploration)
    for each in fields(cls)
    if each.name not in ("sweep", "trials_at_once")
]


@dataclass(frozen=True, eq=False)
class OnlineRun:
    run: Run
    logs: list[ReplayBuffer] = field(repr=False)
    """By trial, every step that it took."""
    experience: Experience = field(repr=False)
    exploration: Exploration


def train_online(
    learner: Learner, env: str, *, out: str | os.PathLike[str] | None = None, progress: bool = True, **settings: Any
) -> OnlineRun:
    """Train DDPG or DQN in a Gymnasium environment, with one update for each step. Each seed keeps its own log.

    `settings` are the fields of `RunSettings` and `Exploration`. If `out` already holds this run, resume or extend it.
    """
    from jaxrl_offline.envs.spaces import action_space_of, make_env, observation_schema, time_limit_of
    from jaxrl_offline.training.explorers import Explorers

    if not isinstance(learner := checked_learner(learner), DDPG | DQN):
        raise InputError(f'The online agents are "ddpg" and "dqn", not "{learner.name}".')
    if jax.process_count() > 1:
        raise InputError("An online agent runs on one host.")
    check_known(settings, SETTINGS)
    exploring = {each.name: settings.pop(each.name) for each in fields(Exploration) if each.name in settings}
    folder = RunFolder.for_output(out)
    run_settings = with_defaults(parse_settings(RunSettings, settings | {"env": env}), learner, folder)
    if run_settings.seeds > MAX_SEEDS:
        raise InputError(f"Each seed keeps an environment open, so the limit is {MAX_SEEDS} seeds.")

    with ExitStack() as stack:
        envs = [stack.enter_context(make_env(env)) for _ in range(run_settings.seeds)]
        actions = action_space_of(envs[0])
        exploration = parse_settings(Exploration, exploring).resolved(actions)
        steps = max(run_settings.steps or 0, _latest_step(folder))
        experience = Experience(*observation_schema(envs[0]), actions, len(envs), exploration.rows_for(steps))
        blank = experience.blank_log().replace(path=env)
        learner.check(blank)
        record = RunRecord.of(learner, blank, run_settings, online=settings_of(exploration))
        record = replace(record, data=replace(record.data, time_limit=time_limit_of(env)))
        if folder and (stored := folder.stored_record_matching(record)):
            record = replace(record, data=stored.data)
        if folder:
            stack.enter_context(folder.writing(record))
        start = _latest_step(folder)
        if folder:
            experience.continue_file(folder.path / FILE, exploration.rows_for(start) if start else 0)

        explorers = Explorers(envs, run_settings.seed_values, exploration, experience)
        if not start:
            explorers.take_steps(exploration.warmup, policies=None)
        feed = GrowingSource(learner, experience, exploration, start, steps, explorers)
        run = fit_run(learner, feed, record, folder, progress)

        logs = [experience.log_of(rows) for rows in experience.rows.T]
        # So that `evaluate` knows these episodes again.
        seen = DataRecord.of(experience.log_of(experience.rows.T.ravel()))
        record = replace(record, data=replace(record.data, fingerprint=seen.fingerprint, sketch=seen.sketch))
        if folder:
            folder.write_json(RECORD, asdict(replace(folder.read_record(), data=record.data)))
            _write_logs(folder, run, logs)
    return OnlineRun(replace(run, record=record), logs, experience, exploration)


def train_beside(
    learner: Learner,
    online: OnlineRun,
    *,
    first_seed: int | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Run:
    """Train a learner that never acts. At every update, each trial has the very buffer that the agent's then had.

    It has the agent's budget and intervals. Its seeds by default follow the agent's, so that it starts elsewhere.
    """
    if not isinstance(online, OnlineRun):
        raise InputError("train_beside needs what train_online returns. Repeating that call reopens a finished run.")
    if isinstance(learner := checked_learner(learner), TabularLearner | Causal):
        raise InputError(f'"{learner.name}" needs a whole log at once. Give one of the agent\'s logs to train.')
    agent = online.run.record
    learner.check(online.experience.blank_log().replace(path=agent.settings.env))
    first_seed = agent.settings.first_seed + agent.settings.seeds if first_seed is None else first_seed
    changes = {"first_seed": first_seed, "steps": online.run.step}
    settings = parse_settings(RunSettings, settings_of(agent.settings) | changes)
    followed = {f"agent's {key}": value for key, value in agent.learner.items()}
    followed["agent's first seed"] = agent.settings.first_seed
    record = RunRecord.of(learner, online.logs[0], settings, online=settings_of(online.exploration) | followed)
    record = replace(record, data=agent.data)

    folder = RunFolder.for_output(out)
    if _latest_step(folder) > online.run.step:
        raise InputError(f"{out} is past the agent's step {online.run.step:,}. Choose another out.")
    with folder.writing(record) if folder else nullcontext():
        feed = GrowingSource(learner, online.experience, online.exploration, _latest_step(folder), online.run.step)
        return fit_run(learner, feed, record, folder, progress)


def _latest_step(folder: RunFolder | None) -> int:
    return folder.latest_step() if folder else 0


def _write_logs(folder: RunFolder, run: Run, logs: list[ReplayBuffer]) -> None:
    """Under the step's number, so that extending the run changes no log that something was trained on."""
    place = folder.path / "logs" / str(run.step)
    for trial, log in zip(run.trials, logs, strict=True):
        if not (path := place / f"seed-{trial.seed}.h5").exists():
            Destination.of(path).write(log, env=None)
    logger.info("Each seed's log is in %s.", place)
    if logs[0].scaling.category_shares:
        logger.info("The files do not say which observations are categories: read them with --categorical.")
