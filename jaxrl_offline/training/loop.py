"""All training goes through one loop, which logs, rolls out and checkpoints between compiled chunks of steps."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import jax
import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.errors import refusing_a_full_memory
from jaxrl_offline.learners import Learner
from jaxrl_offline.progress import progress_bar
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.signals import deferred_signals
from jaxrl_offline.training.callbacks import Listener
from jaxrl_offline.training.scoring import Scorer
from jaxrl_offline.trials.chunk import Row, TrainState, WarmStart
from jaxrl_offline.trials.config import RunSettings
from jaxrl_offline.trials.divergence import DivergenceWatch
from jaxrl_offline.trials.footprint import USE_LESS, check_states_fit_host
from jaxrl_offline.trials.host_trials import HostTrials
from jaxrl_offline.trials.hosts import from_every_host, is_first_host
from jaxrl_offline.trials.placement import warn_of_an_idle_gpu
from jaxrl_offline.trials.sweep import Resolved, Sweep

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fit:
    """A fit is what the training loop returns: the step reached, every trial's state, and all the metrics."""

    step: int
    progress: TrainState
    """The trials' states, copied to the host."""
    metrics: list[Row]


def with_defaults(settings: RunSettings, learner: Learner, folder: RunFolder | None) -> RunSettings:
    """Return the settings with any that were left out taken from the learner, or from the run in the folder."""
    earlier = folder.earlier_record() if folder else None
    kept_so_far = earlier.settings.keep_checkpoints if earlier else None
    return replace(
        settings,
        steps=learner.default_steps() if settings.steps is None else settings.steps,
        log_every=settings.log_every or learner.chunk_steps,
        keep_checkpoints=settings.keep_checkpoints or kept_so_far or 3,
    )


@refusing_a_full_memory(USE_LESS)
def fit(
    learner: Learner,
    data: Any,
    settings: RunSettings,
    *,
    inputs: Any = None,
    log: ReplayBuffer | None = None,
    resolved: Resolved = None,
    warm_start: WarmStart | None = None,
    folder: RunFolder | None = None,
    scorer: Scorer | None = None,
    listeners: Sequence[Listener] = (),
    show_progress: bool = False,
    finish: bool = True,
) -> Fit:
    """Train every trial up to `settings.steps`, from the folder's latest checkpoint if it has one.

    Args:
        learner: The learner, with its settings resolved. In a sweep, that of the first trial.
        data: What the learner's `prepared` returned, a list with one such for each group of the sweep, or a
            `DataSource`.
        settings: The run's settings.
        inputs: The trials' own data, with a leading trial axis.
        log: The log that `data` was prepared from, against whose rewards the metric `logged_q` is checked. It may be
            left out if `data` is a log.
        resolved: What the combinations of a sweep chose for themselves, as in `RunRecord.resolved`.
        warm_start: The trained states to begin with, and their scalings.
        folder: Where to resume from and write to. The caller holds it.
        scorer: Adds metrics every `settings.rollout_every` steps, by which each trial's best state is kept.
        listeners: Each is given every chunk's rows of metrics.
        show_progress: Whether to show a bar.
        finish: Whether to call the learner's `finish`. Without it, the states are of no use as policies.
    """
    settings = with_defaults(settings, learner, folder)
    assert settings.steps is not None and settings.log_every and settings.keep_checkpoints
    sweep, keep = Sweep.of(learner, settings, resolved), settings.keep_checkpoints
    trials = HostTrials(sweep, data, inputs, finish=finish and learner.defines("finish"), log=log)
    step, stored, history = folder.resume(trials.template) if folder else (0, None, [])
    if stored and step >= settings.steps:
        logger.info("Already at step %s; nothing to train.", f"{step:,}")
        return Fit(step, stored, history)
    if warm_start and not stored:
        stored = warm_start.progress
        if not settings.steps:
            if folder:
                folder.save_checkpoint(0, stored, keep)
                folder.checkpoints.finish(keep)
            return Fit(0, stored, history)

    if settings.rollout_every:
        check_states_fit_host([trials.template] * 2)  # The best states are a second set.
    intervals = [every for every in (settings.log_every, settings.checkpoint_every, settings.rollout_every) if every]
    scalings = warm_start.scalings if warm_start else None
    trials.start(stored, min(*intervals, settings.steps), settings.trials_at_once, scalings)
    del stored
    if finish:
        _announce(learner, step, trials)

    def save() -> None:
        if folder:
            folder.save_checkpoint(step, trials.for_checkpoint(failed_at), keep)

    seeds, watch = [seed for _, seed in sweep.trials], DivergenceWatch(learner.name, trials.possible_values)
    alone = jax.process_count() == 1  # Other hosts would not join in saving after an error here.
    title, shown = f"{learner.name} on {trials.describe_devices()}", show_progress and is_first_host()
    bar = progress_bar(shown, desc=title, initial=step, total=settings.steps, unit="step")
    with deferred_signals() as stop_signals, bar:
        try:
            finished = False
            while not finished:
                start, step = step, min(settings.steps, *((step // every + 1) * every for every in intervals))
                own_failed_at, metrics = trials.advance(start, step)
                rows = _metric_rows(start, step, seeds, own_failed_at, metrics)
                watch.mark(rows)
                error, due = None, settings.rollout_every and step % settings.rollout_every == 0
                if scorer and due:
                    try:
                        rows = scorer.scored(rows, trials.healthy_states())
                    except Exception as raised:
                        error = raised
                rows, failed_at, stopped = _of_all_hosts(rows, own_failed_at, bool(stop_signals), error)
                if scorer and due:
                    trials.keep_best(step, scorer.merits(rows), scorer.by_score)
                finished = step == settings.steps or stopped or bool(failed_at.all())
                history += rows
                bar.update(step - start)

                if folder:
                    folder.append_metrics(rows)  # First, so that a checkpoint never lacks its rows.
                if saving := finished or step % settings.checkpoint_every == 0:
                    save()
                if error:
                    raise error
                try:
                    for listener in listeners:
                        listener(rows)
                except Exception:
                    if alone and not saving:
                        save()
                    raise
        finally:
            if folder:
                folder.checkpoints.finish(keep)
        if stopped and folder:
            logger.warning("Stopped with a checkpoint at step %s. Repeat the command to resume.", f"{step:,}")
        if stopped and not stop_signals:  # Another host got the signal, or its rollout failed.
            raise KeyboardInterrupt
    return Fit(step, trials.of_all_hosts(failed_at), history)


def _announce(learner: Learner, step: int, trials: HostTrials) -> None:
    verb = f"Resuming from step {step:,}:" if step else "Fitting"
    groups, waves = len(trials.allocations), trials.wave_count
    how = f", in {groups} groups" * (groups > 1) + f", in {waves} waves" * (waves > 1)
    logger.info("%s %s on %s%s.", verb, learner.name, trials.describe_devices(), how)
    warn_of_an_idle_gpu()


def _metric_rows(
    start: int, step: int, seeds: list[int], failed_at: dict[int, int], metrics: dict[int, Row]
) -> list[Row]:
    """Make a row for each of this host's trials that ran in this chunk. A failed trial's last row says so."""
    rows = []
    for trial, failed in failed_at.items():
        row: Row = {"step": step, "trial": trial, "seed": seeds[trial]}
        if failed > start:
            message = "Seed %d (trial %d) turned non-finite by step %s and is stopped."
            logger.warning(message, seeds[trial], trial, f"{step:,}")
            row["status"] = "failed"
        elif failed:
            continue
        rows.append(row | metrics[trial])
    return rows


def _of_all_hosts(
    rows: list[Row], failed_at: dict[int, int], signalled: bool, error: Exception | None
) -> tuple[list[Row], np.ndarray, bool]:
    """Return the chunk's rows and every trial's `failed_at`, in the trials' order, and whether any host must stop."""
    own = (rows, list(failed_at.items()), signalled, error and repr(error))
    all_rows, failures, signals, errors = zip(*from_every_host(own), strict=True)
    for host, cause in enumerate(errors):
        if cause and not error:
            logger.warning("A rollout or a score failed on host %d: %s", host, cause)
    return (
        sorted(chain(*all_rows), key=lambda row: row["trial"]),
        np.array([failed for _, failed in sorted(chain(*failures))], np.int32),
        any(signals) or any(errors),
    )
