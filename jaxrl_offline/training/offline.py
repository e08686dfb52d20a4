"""`train`: from a learner and a log to a run."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.io.loading import Data, as_buffer
from jaxrl_offline.envs.rollouts import tracked_metrics
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners import LEARNERS, Learner
from jaxrl_offline.learners.causal import Causal
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.record import RunRecord
from jaxrl_offline.runs.run import LAST_GOOD_ADVICE, Run
from jaxrl_offline.settings import parse_settings, validated
from jaxrl_offline.training.callbacks import Callbacks, Listener
from jaxrl_offline.training.causal_setup import CausalSetup
from jaxrl_offline.training.loop import fit, with_defaults
from jaxrl_offline.trials.batch import DataSource
from jaxrl_offline.trials.chunk import Row
from jaxrl_offline.trials.config import RunSettings
from jaxrl_offline.trials.footprint import check_states_fit_host, state_shapes
from jaxrl_offline.trials.sweep import Sweep, checked_grid

logger = logging.getLogger(__name__)


def train(
    learner: Learner,
    data: ReplayBuffer | Data,
    *,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    callback: Callable[[Row], Any] | None = None,
    tensorboard: bool = False,
    profile: bool = False,
    **settings: Any,
) -> Run:
    """Train one trial per seed and swept setting. If `out` already holds this run, resume or extend it.

    `settings` are the fields of `RunSettings`, such as `seeds`, `steps` and `sweep`. Without `out`, nothing is saved.
    `callback` is given each new row of metrics.
    """
    folder = RunFolder.for_output(out)
    learner, run_settings = _with_checked_sweep(checked_learner(learner), parse_settings(RunSettings, settings), folder)
    run_settings, sweep = with_defaults(run_settings, learner, folder), Sweep.of(learner, run_settings)
    listening = Callbacks(callback, tensorboard, profile)
    listening.check(folder, len(sweep.trials))
    buffer = as_buffer(data)
    for group in sweep.groups:
        for each in {each.gamma: each for each in group}.values():
            each.check(buffer)
    if run_settings.env:
        from jaxrl_offline.envs.spaces import adopt_spaces

        buffer = adopt_spaces(buffer, run_settings.env)
    elif run_settings.rollout_every:
        raise InputError('Setting "rollout_every" needs a simulator. Name one with --env.')
    if isinstance(learner, Causal):
        learner, buffer = _prepared(learner, buffer, run_settings, folder, progress)
        sweep = Sweep.of(learner, run_settings)
    elif buffer.offline is not None and buffer.offline.any():
        logger.warning('"%s" does not correct for what offline episodes hide. The learner "causal" does.', learner.name)
    buffers = [group[0].prepared(buffer) for group in sweep.groups]
    shapes = sweep.template([state_shapes(group[0], own) for group, own in zip(sweep.groups, buffers, strict=True)])
    check_states_fit_host(shapes)

    record = RunRecord.of(learner, buffers[0], run_settings)
    if not folder:  # A folder checks this when it is claimed.
        record.check_same_on_all_hosts()
    with (
        folder.writing(record) if folder else nullcontext(),
        listening.started(folder, run_settings.steps or 0) as listeners,
    ):
        return fit_run(learner, buffers, record, folder, progress, listeners)


def checked_learner(learner: Learner) -> Learner:
    if not isinstance(learner, Learner) or LEARNERS.get(learner.name) is not type(learner):
        raise InputError(
            "Training needs an instance of a learner, such as BCQ(), whose class is in jaxrl_offline.LEARNERS under "
            "its own `name`."
        )
    return validated(learner, prefix="learner.")


def fit_run(
    learner: Learner,
    data: list[ReplayBuffer] | DataSource,
    record: RunRecord,
    folder: RunFolder | None,
    progress: bool,
    listeners: Sequence[Listener] = (),
) -> Run:
    """The caller holds the folder."""
    result = fit(
        learner,
        data,
        record.settings,
        folder=folder,
        roll_out=partial(tracked_metrics, record),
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
    if not settings.steps and len({group[0].default_steps() for group in groups}) > 1:
        raise InputError("The swept settings have different default budgets, but all trials share one. Pass --steps.")
    return groups[0][0], settings


def _prepared(
    learner: Causal, buffer: ReplayBuffer, settings: RunSettings, folder: RunFolder | None, progress: bool
) -> tuple[Causal, ReplayBuffer]:
    """A resumed run keeps the latent size that it chose."""
    env_time_limit = None
    if settings.env:
        from jaxrl_offline.envs.spaces import time_limit_of

        env_time_limit = time_limit_of(settings.env)
    setup = CausalSetup.of(learner, buffer, env_time_limit)
    stored = folder.earlier_record_unless_free() if folder else None
    return setup.prepared(settings.seeds, stored.learner.get("latent_states") if stored else None, progress)
