"""`train` checks a learner and a log, and trains them into a run."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Annotated, Any

from pydantic import SkipValidation

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.io.loading import Data, as_buffer
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners import Learner
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.migrations import with_newer_settings
from jaxrl_offline.runs.record import RunRecord
from jaxrl_offline.runs.run import LAST_GOOD_ADVICE, Run
from jaxrl_offline.settings import UNCHECKED, Budget, Count, Seed, TrialCount, settings_of, validated, validating
from jaxrl_offline.training.callbacks import Callbacks, Listener
from jaxrl_offline.training.loop import fit, with_defaults
from jaxrl_offline.training.more_seeds import add_seeds, check_takes_seeds
from jaxrl_offline.training.new_log import in_scaling
from jaxrl_offline.training.scoring import Score, Scorer, named_score
from jaxrl_offline.training.warm_start import Init, Source
from jaxrl_offline.trials.batch import DataSource
from jaxrl_offline.trials.chunk import Row, WarmStart
from jaxrl_offline.trials.config import RUN_KEYS, RunSettings
from jaxrl_offline.trials.footprint import check_states_fit_host, state_shapes
from jaxrl_offline.trials.hosts import on_first_host
from jaxrl_offline.trials.protocol import check_pure_functions, checked_learner
from jaxrl_offline.trials.sweep import Resolved, Sweep, checked_grid, combinations, varied

logger = logging.getLogger(__name__)


@validating
def train(
    learner: SkipValidation[Learner | None] = None,
    data: SkipValidation[ReplayBuffer | Data | None] = None,
    *,
    out: SkipValidation[str | os.PathLike[str] | None] = None,
    init: Annotated[Init | None, UNCHECKED] = None,
    init_trial: Seed | None = None,
    seeds: TrialCount | None = None,
    first_seed: Seed | None = None,
    steps: Budget | None = None,
    sweep: dict[str, Any] | None = None,
    env: Any = None,
    rollout_every: Count | None = None,
    rollout_episodes: Count = RunSettings.rollout_episodes,
    score: Annotated[Score | None, UNCHECKED] = None,
    log_every: Count | None = None,
    checkpoint_every: Count = RunSettings.checkpoint_every,
    keep_checkpoints: Count | None = None,
    trials_at_once: TrialCount | None = None,
    progress: bool = True,
    callback: SkipValidation[Callable[[Row], Any] | None] = None,
    tensorboard: bool = False,
    profile: bool = False,
) -> Run:
    """Train one trial for each seed and each combination of swept settings, all at once.

    Args:
        learner: The algorithm with its settings, such as `IQL(expectile=0.9)`. It may be a class of your own.
        data: A log, or anything that `load_dataset` reads.
        out: The run's folder. If it already holds this run, the run is resumed or extended. Without one, nothing is
            saved.
        init: A run or its folder, whose trained states and scaling the trials start from. Its learner, data, seeds,
            sweep and environment are then the defaults.
        init_trial: The one trial of `init` that all trials start from. By default each starts from its counterpart.
        seeds: How many seeds to train. By default 1. More than the run in `out` has are added to it.
        first_seed: The first seed, from which the others count up. By default 0.
        steps: The total that each trial should reach, not counting those of `init`. By default the learner's budget.
        sweep: A list of values for each of some of the learner's settings, such as `{"gamma": [0.9, 0.99]}`.
        env: Any environment that `rollout` takes, for action bounds and rollouts.
        rollout_every: The steps between rollouts in `env`, and between calls of `score`. By default there are none.
            With them, each trial's best state is kept for `Run.best`.
        rollout_episodes: The episodes in each of those rollouts.
        score: A function from a policy to a number or a dictionary of numbers, which join the metrics. The number, or
            the dictionary's `score` or else its first entry, chooses the best state in place of the rollouts' return.
        log_every: The steps in one compiled call, and so between rows of metrics. By default the learner's choice.
        checkpoint_every: The steps between checkpoints.
        keep_checkpoints: How many of the latest checkpoints to keep. By default 3, or what the folder was last told.
        trials_at_once: The most trials that advance together. By default as many as fit the devices' memory.
        progress: Whether to show a progress bar.
        callback: A function that is given each new row of metrics.
        tensorboard: Whether to also write the metrics for TensorBoard, into `out`.
        profile: Whether to write a JAX trace of the first two chunks of steps, into `out`.

    Returns:
        The trained run, which gives each trial's policy.
    """
    source = Source.of(init, init_trial, learner)
    learner = learner_to_train(learner, source)
    settings = run_settings(
        source,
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
        sweep=sweep,
        trials_at_once=trials_at_once,
    )
    folder, callbacks = RunFolder.for_output(out), Callbacks(callback, tensorboard, profile)
    learner, settings = _with_checked_sweep(learner, settings, folder)
    trials = Sweep.of(learner, settings)
    if folder:
        check_takes_seeds(folder, settings)
    callbacks.check(folder, len(trials.trials))
    as_read = _read(data, source)
    if source and source.is_in(folder) and not source.run.record.source:
        source = None  # The run is only extended, and its scaling is that of its own log.
    if source:
        source.check_has_networks()
    log = _checked_log(as_read, trials, settings, source)

    learner, resolved = resolve_open_settings(learner, log, settings, folder)
    trials = Sweep.of(learner, settings, resolved)
    settings = with_defaults(settings, learner, folder)
    prepared = _prepared(trials, log)

    record = replace(RunRecord.of(learner, log, settings), resolved=resolved)
    warm_start = None
    if source:
        warm_start, origin = source.extension() if source.is_in(folder) else source.start(trials, prepared, as_read)
        record = replace(record, source=origin)
    if folder:
        record = record.with_layouts(prepared)
        fit_more = partial(fit_run, learner, prepared, progress=progress, log=log)
        add_seeds(folder, record, learner, prepared, fit_more, callback)
    else:
        record.check_same_on_all_hosts()  # A folder checks this when it is claimed.
    with (
        folder.writing(record) if folder else nullcontext(),
        callbacks.started(folder, settings.steps or 0) as listeners,
    ):
        if source:
            source.announce(folder)
        return fit_run(learner, prepared, record, folder, progress, listeners, log, warm_start)


def check_run(learner: Learner, log: ReplayBuffer, arguments: dict[str, Any]) -> None:
    """Refuse, without training, a learner that does not suit the log or these other arguments of `train`."""
    source = Source.of(arguments.get("init"), arguments.get("init_trial"), learner)
    settings = run_settings(source, **{key: value for key, value in arguments.items() if key in RUN_KEYS})
    learner, settings = _with_checked_sweep(learner_to_train(learner, source), validated(settings), None)
    _checked_log(log, Sweep.of(learner, settings), settings, source)


def learner_to_train(learner: Learner | None, source: Source | None) -> Learner:
    """Return the checked learner of a new run, which by default is the source's."""
    if source:
        return source.continued_by(checked_learner(source.learner if learner is None else learner))
    if learner is None:
        raise InputError("No learner is given. Pass one, such as IQL(), or a run to start from as init.")
    return checked_learner(learner)


def run_settings(source: Source | None, **given: Any) -> RunSettings:
    """Return a new run's settings. Those that are None are the source's, or else have their defaults."""
    given = {name: value for name, value in given.items() if value is not None}
    if "score" in given:
        given["score"] = named_score(given["score"])
        if "rollout_every" not in given:
            raise InputError('A score needs the setting "rollout_every", the number of steps between its calls.')
    if "env" in given or (source and source.defaults["env"]):
        from jaxrl_offline.envs.users_envs import given_env, stored_env

        given["env"] = stored_env(source.defaults["env"]) if source and "env" not in given else given_env(given["env"])
    if not source:
        if given.get("steps") == 0:
            raise InputError('Setting "steps" is 0, which leaves the networks untrained. Give at least 1, or --init.')
        return RunSettings(**given)
    return RunSettings(**source.defaults | given)


def fit_run(
    learner: Learner,
    data: list[Any] | DataSource,
    record: RunRecord,
    folder: RunFolder | None,
    progress: bool,
    listeners: Sequence[Listener] = (),
    log: ReplayBuffer | None = None,
    warm_start: WarmStart | None = None,
) -> Run:
    """Train the run that `record` describes, in a folder that the caller holds. The arguments are those of `fit`."""
    result = fit(
        learner,
        data,
        record.settings,
        log=log,
        resolved=record.resolved,
        warm_start=warm_start,
        folder=folder,
        scorer=Scorer(record),
        listeners=listeners,
        show_progress=progress,
    )
    run = Run(learner, record, result.step, result.progress, result.metrics, folder.path if folder else None)
    if kept := len(run.last_good_steps):
        logger.info("%d failed trial(s) stayed as they were before. %s", kept, LAST_GOOD_ADVICE)
    return run


def _with_checked_sweep(
    learner: Learner, settings: RunSettings, folder: RunFolder | None
) -> tuple[Learner, RunSettings]:
    if not settings.sweep:
        return learner, replace(settings, sweep=None)
    earlier = folder.earlier_record() if folder else None
    stored_order = list(earlier.settings.sweep or ()) if earlier else []
    settings = replace(settings, sweep=checked_grid(learner, settings.sweep, settings.seeds, stored_order))
    groups = Sweep.of(learner, settings).groups
    if settings.steps is None and len({group[0].default_steps() for group in groups}) > 1:
        raise InputError("The swept settings have different default budgets, but all trials share one. Pass --steps.")
    return groups[0][0], settings


def _read(data: ReplayBuffer | Data | None, source: Source | None) -> ReplayBuffer:
    if source:
        return source.read(data)
    if data is None:
        raise InputError("No dataset is given. Pass a log, or anything that load_dataset reads.")
    return as_buffer(data)


def check_log(log: ReplayBuffer, trials: Sweep) -> None:
    """Refuse a log that any learner of the sweep cannot use."""
    for group in trials.groups:
        for learner in {each.gamma: each for each in group}.values():
            learner.check(log)
    if log.offline is not None and log.offline.any() and not learner.deconfounds:
        logger.warning('"%s" does not correct for what offline episodes hide. The learner "causal" does.', learner.name)


def _checked_log(log: ReplayBuffer, trials: Sweep, settings: RunSettings, source: Source | None) -> ReplayBuffer:
    """Return the log with the source's scaling, or else the simulator's action bounds, once it has been accepted."""
    check_log(log, trials)
    if settings.rollout_every and not (settings.env or settings.score):
        raise InputError('Setting "rollout_every" needs a simulator or a score. Name one with --env, or set "score".')
    if settings.env:
        from jaxrl_offline.envs.spaces import adopt_spaces, check_spaces

        if not source:
            return adopt_spaces(log, settings.env)
        check_spaces(settings.env, source.scaling, source.name)
    return in_scaling(log, source.scaling, source.name) if source else log


def resolve_open_settings(
    learner: Learner, log: ReplayBuffer, settings: RunSettings, folder: RunFolder | None
) -> tuple[Learner, Resolved]:
    """Let each combination of the sweep choose its open settings from the log, as it would in a run of its own.

    Returns:
        The first combination's learner, and each combination's values of the settings in which their choices differ.
    """
    if not learner.defines("resolved"):
        return learner, None
    time_limit = None
    if settings.env:
        from jaxrl_offline.envs.spaces import time_limit_of

        time_limit = time_limit_of(settings.env)
    earlier = folder.earlier_record_unless_free() if folder else None

    def choices_of(index: int, open_learner: Learner) -> dict[str, Any]:
        stored = {}
        if earlier:
            stored = with_newer_settings(earlier.learner)
            stored |= dict(enumerate(earlier.resolved or ())).get(index, {})
        kept = {name: stored.get(name) for name in learner.kept_on_resume if getattr(open_learner, name) is None}
        return settings_of(validated(varied(open_learner, kept).resolved(log, time_limit), prefix="learner."))

    # One host chooses for all, as different hardware might round its way to another choice.
    chosen = on_first_host(lambda: list(starmap(choices_of, enumerate(combinations(learner, settings.sweep)))))
    learner = varied(learner, _changes(chosen[0], learner))
    changes = map(_changes, chosen, combinations(learner, settings.sweep))
    differing = sorted({name for each in changes for name in each})
    return learner, [{name: each[name] for name in differing} for each in chosen] if differing else None


def _changes(settings: dict[str, Any], learner: Learner) -> dict[str, Any]:
    """Return the settings whose values are not the learner's."""
    own = settings_of(learner)
    return {name: value for name, value in settings.items() if value != own[name]}


def _prepared(trials: Sweep, log: ReplayBuffer) -> list[Any]:
    """Return each group's prepared data, after checking that the trials can be trained on it and fit in memory."""
    prepared, shapes = [], []
    for learner, *_ in trials.groups:
        prepared.append(learner.prepared(log))
        check_pure_functions(learner, prepared[-1])
        shapes.append(state_shapes(learner, prepared[-1]))
    check_states_fit_host(trials.template(shapes))
    return prepared
