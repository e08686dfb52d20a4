"""`train_online` and `train_beside` learn from logs while those grow."""

import logging
import os
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Annotated, Any

import jax
from pydantic import SkipValidation

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.io.loading import Data, as_buffer
from jaxrl_offline.data.io.writing import Destination
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners import LEARNERS, Learner
from jaxrl_offline.runs.folder import RECORD, RunFolder
from jaxrl_offline.runs.record import AGENTS, DataRecord, RunRecord
from jaxrl_offline.runs.run import Run
from jaxrl_offline.settings import (
    UNCHECKED,
    Budget,
    Count,
    Fraction,
    NonNegative,
    Seed,
    Size,
    TrialCount,
    settings_of,
    validating,
)
from jaxrl_offline.training.experience import FILE, Experience
from jaxrl_offline.training.exploration import Exploration
from jaxrl_offline.training.fine_tuning import fine_tuning
from jaxrl_offline.training.growing_log import GrowingSource, policies_of
from jaxrl_offline.training.loop import with_defaults
from jaxrl_offline.training.offline import fit_run, learner_to_train, resolve_open_settings, run_settings
from jaxrl_offline.training.scoring import Score
from jaxrl_offline.training.warm_start import Init, Source
from jaxrl_offline.trials.config import RunSettings
from jaxrl_offline.trials.protocol import check_pure_functions, checked_learner

logger = logging.getLogger(__name__)

MAX_SEEDS = 128
SETTINGS = [
    each.name
    for cls in (RunSettings, Exploration)
    for each in fields(cls)
    if each.name not in ("sweep", "trials_at_once")
]
"""The keywords of `train_online` that a config may hold."""


@dataclass(frozen=True, eq=False)
class OnlineRun:
    """An online run is what `train_online` returns: the trained agents, and the logs that they gathered."""

    run: Run
    logs: list[ReplayBuffer] = field(repr=False)
    """Each trial's log of every step that it took."""
    experience: Experience = field(repr=False)
    exploration: Exploration


@validating
def train_online(
    learner: SkipValidation[Learner | None] = None,
    env: Any = None,
    *,
    out: SkipValidation[str | os.PathLike[str] | None] = None,
    init: Annotated[Init | None, UNCHECKED] = None,
    init_trial: Seed | None = None,
    data: SkipValidation[ReplayBuffer | Data | None] = None,
    log_share: Fraction | None = None,
    seeds: TrialCount | None = None,
    first_seed: Seed | None = None,
    steps: Budget | None = None,
    noise: NonNegative | None = None,
    epsilon: Fraction | None = None,
    warmup: Count = Exploration.warmup,
    steps_per_round: Size = Exploration.steps_per_round,
    capacity: Count | None = None,
    rollout_every: Count | None = None,
    rollout_episodes: Count = RunSettings.rollout_episodes,
    score: Annotated[Score | None, UNCHECKED] = None,
    log_every: Count | None = None,
    checkpoint_every: Count = RunSettings.checkpoint_every,
    keep_checkpoints: Count | None = None,
    progress: bool = True,
) -> OnlineRun:
    """Train an agent in a Gymnasium environment, with one update for each step. Each seed keeps its own log.

    Args:
        learner: `DDPG`, `DQN`, or a learner of your own that sets `learns_online`. With `init`, any neural
            learner that learns values.
        env: Any environment that `rollout` takes.
        out: The run's folder. If it already holds this run, the run is resumed or extended.
        init: A run or its folder, whose trained states and scaling the agents start from. Its learner, seeds and
            environment are then the defaults.
        init_trial: The one trial of `init` that all agents start from. By default each starts from its counterpart.
        data: With `init`, a log that batches are drawn from as well, or anything that `load_dataset` reads.
        log_share: The share of each batch that comes from that log. By default half.
        seeds: How many agents to train, each in an environment of its own. By default 1.
        first_seed: The first seed, from which the others count up. By default 0.
        steps: The steps of each agent after its warm-up. By default the learner's own budget.
        noise: The standard deviation of Gaussian exploration noise, in the action's units. By default a tenth of half
            the narrowest action range.
        epsilon: The chance of a uniformly random action. By default 0.1 for discrete actions, and 0 for continuous.
        warmup: The steps before the first update. They are uniformly random, or with `init` its policies' own.
        steps_per_round: The agent takes this many steps, and then makes as many updates.
        capacity: How many of its latest steps the agent learns from. By default all.
        rollout_every: The steps between rollouts without exploration. By default there are none.
        rollout_episodes: The episodes in each of those rollouts.
        score: A function that scores a policy at each of those rollouts, as in `train`.
        log_every: The steps between rows of metrics. By default the learner's choice.
        checkpoint_every: The steps between checkpoints.
        keep_checkpoints: How many of the latest checkpoints to keep. By default 3, or what the folder was last told.
        progress: Whether to show a progress bar.

    Returns:
        The trained run, with each agent's log.
    """
    from jaxrl_offline.envs.spaces import action_space_of, make_env, observation_schema, time_limit_of
    from jaxrl_offline.training.explorers import Explorers

    source = Source.of(init, init_trial, learner)
    learner = _agent(learner, source, has_log=data is not None)
    if jax.process_count() > 1:
        raise InputError("An online agent runs on one host.")
    settings = run_settings(
        source,
        sweep={},
        seeds=seeds,
        first_seed=first_seed,
        steps=steps,
        env=env,
        log_every=log_every,
        checkpoint_every=checkpoint_every,
        keep_checkpoints=keep_checkpoints,
        rollout_every=rollout_every,
        rollout_episodes=rollout_episodes,
        score=score,
    )
    if not (env := settings.env):
        raise InputError("No environment is named. Pass --env with a Gymnasium id.")
    exploration = Exploration(noise, epsilon, warmup, steps_per_round, capacity, log_share)
    folder = RunFolder.for_output(out)
    settings = with_defaults(replace(settings, sweep=None), learner, folder)
    if settings.seeds > MAX_SEEDS:
        raise InputError(f"Each seed keeps an environment open, so the limit is {MAX_SEEDS} seeds.")

    with ExitStack() as stack:
        envs = [stack.enter_context(make_env(env)) for _ in range(settings.seeds)]
        actions = action_space_of(envs[0])
        exploration = exploration.resolved(actions, has_log=data is not None)
        steps = max(settings.steps or 0, _latest_step(folder))
        experience = Experience(*observation_schema(envs[0]), actions, len(envs), exploration.rows_for(steps))
        blank = experience.blank_log().replace(path=env)
        warm_start, origin, log = None, None, None
        if source:
            blank, log, warm_start, origin = fine_tuning(source, learner, settings, blank, data)
        else:
            _check_follows_a_growing_log(learner, blank)
        record = RunRecord.of(learner, blank, settings, online=settings_of(exploration)).with_layouts([blank])
        record = replace(record, data=replace(record.data, time_limit=time_limit_of(env)), source=origin)
        if folder and (stored := folder.stored_record_matching(record)):
            record = replace(record, data=stored.data)
        if folder:
            stack.enter_context(folder.writing(record))
        start = _latest_step(folder)
        if folder:
            experience.continue_file(folder.path / FILE, exploration.rows_for(start) if start else 0)

        explorers = Explorers(envs, settings.seed_values, exploration, experience)
        if source:
            source.announce(folder)
        if not start:
            explorers.take_steps(exploration.warmup, warm_start and policies_of(learner, warm_start.progress.state))
        scalings = warm_start.scalings[0] if warm_start else None
        feed = GrowingSource(learner, experience, exploration, start, steps, explorers, scalings, log)
        run = fit_run(learner, feed, record, folder, progress, warm_start=warm_start)

        sign = DataOptions(minimize=blank.scaling.minimize)
        logs = [as_buffer(experience.log_of(rows), sign) for rows in experience.rows.T]
        # So that `evaluate` knows these episodes again.
        seen = DataRecord.of(experience.log_of(experience.rows.T.ravel()))
        record = replace(record, data=replace(record.data, fingerprint=seen.fingerprint, sketch=seen.sketch))
        if folder:
            folder.write_json(RECORD, asdict(replace(folder.read_record(), data=record.data)))
            _write_logs(folder, run, logs)
    return OnlineRun(replace(run, record=record), logs, experience, exploration)


@validating
def train_beside(
    learner: SkipValidation[Learner],
    online: SkipValidation[OnlineRun],
    *,
    first_seed: Seed | None = None,
    out: SkipValidation[str | os.PathLike[str] | None] = None,
    progress: bool = True,
) -> Run:
    """Train a learner that never acts, on the very data that an online agent had at each of its updates.

    This is the "concurrent" experiment of Fujimoto, Meger and Precup (2019). It has the agent's budget and intervals.

    Args:
        learner: Any learner that samples from a log.
        online: What `train_online` returned.
        first_seed: The first seed. By default the seeds follow the agent's, so that the networks start elsewhere.
        out: The run's folder. If it already holds this run, the run is resumed.
        progress: Whether to show a progress bar.

    Returns:
        The trained run, with one trial for each of the agent's.
    """
    if not isinstance(online, OnlineRun):
        raise InputError("train_beside needs what train_online returns. Repeating that call reopens a finished run.")
    learner, agent = checked_learner(learner), online.run.record
    if agent.source:
        raise InputError("A fine-tuned agent learned from more than its own steps, so nothing can train beside it.")
    first_seed = agent.settings.first_seed + agent.settings.seeds if first_seed is None else first_seed
    settings = replace(agent.settings, first_seed=first_seed, steps=online.run.step)
    folder, blank = RunFolder.for_output(out), online.experience.blank_log().replace(path=agent.settings.env)
    if not learner.needs_whole_log:
        learner, _ = resolve_open_settings(learner, online.logs[0], settings, folder)
    _check_follows_a_growing_log(learner, blank, online.logs[0])
    followed = {AGENTS + key: value for key, value in agent.learner.items()}
    followed["agent's first seed"] = agent.settings.first_seed
    record = RunRecord.of(learner, online.logs[0], settings, online=settings_of(online.exploration) | followed)
    record = replace(record, data=agent.data)

    if _latest_step(folder) > online.run.step:
        raise InputError(f"{out} is past the agent's step {online.run.step:,}. Choose another out.")
    with folder.writing(record) if folder else nullcontext():
        source = GrowingSource(learner, online.experience, online.exploration, _latest_step(folder), online.run.step)
        return fit_run(learner, source, record, folder, progress)


def _agent(learner: Learner | None, source: Source | None, has_log: bool) -> Learner:
    """Return the checked learner, and refuse one that has nothing to gain from a simulator."""
    if has_log and not source:
        raise InputError("--data is for fine-tuning. Train on the log first, and pass that run as --init.")
    if source:
        source.check_has_networks()
        if learner is None and source.defaults["sweep"]:
            raise source.no_sweep_online()
    learner = learner_to_train(learner, source)
    if learner.learns_online or (source and learner.bootstraps):
        return learner
    if source:
        cause = f'"{learner.name}" learns no values, so in a simulator it would only imitate itself.'
    else:
        agents = " and ".join(f'"{name}"' for name, cls in LEARNERS.items() if cls.learns_online)
        cause = f'The online agents are {agents}, not "{learner.name}". To fine-tune a trained run, pass --init.'
    raise InputError(f"{cause} A class of your own may set learns_online = True.")


def _check_follows_a_growing_log(learner: Learner, blank: ReplayBuffer, example: ReplayBuffer | None = None) -> None:
    """Refuse a learner that cannot learn from a log while that grows.

    Args:
        learner: An agent, or a learner that is to follow one.
        blank: A log with the environment's columns and actions.
        example: One of the agent's finished logs, if there is one yet.
    """
    reads_a_summary = learner.needs_whole_log or (example is None and learner.defines("resolved"))
    if not reads_a_summary:
        learner.check(blank)
        reads_a_summary = example is not None and not isinstance(learner.prepared(example), ReplayBuffer)
    if reads_a_summary:
        raise InputError(f'"{learner.name}" needs a whole log at once. Give one of the agent\'s logs to train.')
    check_pure_functions(learner, blank)


def _latest_step(folder: RunFolder | None) -> int:
    return folder.latest_step() if folder else 0


def _write_logs(folder: RunFolder, run: Run, logs: list[ReplayBuffer]) -> None:
    """Write the logs under the step's number, so that extending the run changes none that is already in use."""
    place = folder.path / "logs" / str(run.step)
    for trial, log in zip(run.trials, logs, strict=True):
        if not (path := place / f"seed-{trial.seed}.h5").exists():
            Destination.of(path).write(log, env=None)
    logger.info("Each seed's log is in %s.", place)
    if logs[0].scaling.category_shares:
        logger.info("The files do not say which observations are categories: read them with --categorical.")
