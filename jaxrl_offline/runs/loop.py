"""The one training loop. Between compiled chunks it logs, rolls out and checkpoints."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.learners import Learner
from jaxrl_offline.runs.chunk import Progress, Trials, finish_trials, init_trials
from jaxrl_offline.runs.config import RunSettings
from jaxrl_offline.runs.divergence import DivergenceWatch
from jaxrl_offline.runs.feed import Feed, FixedFeed
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.metrics import Row
from jaxrl_offline.runs.placement import Placement
from jaxrl_offline.runs.progress_bar import progress_bar
from jaxrl_offline.runs.signals import deferred_signals

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fit:
    step: int
    progress: Progress
    """On the host."""
    metrics: list[Row]


def with_defaults(settings: RunSettings, learner: Learner, folder: RunFolder | None) -> RunSettings:
    kept_so_far = folder.read_record().settings.keep_checkpoints if folder and folder.holds_a_run() else None
    return replace(
        settings,
        steps=settings.steps or learner.default_steps(),
        log_every=settings.log_every or learner.chunk_steps,
        keep_checkpoints=settings.keep_checkpoints or kept_so_far or 3,
    )


def stack_trials(learner: Learner, seeds: list[int], inputs: Any = None) -> Trials:
    """One trial per seed. The learner's numeric settings become arrays, so their values are not compiled in."""
    stacked = jax.tree.map(lambda setting: np.full(len(seeds), setting, np.float32), learner)
    return Trials(stacked, jax.numpy.asarray(seeds, np.int32), inputs)


def fit(
    learner: Learner,
    data: ReplayBuffer | Feed,
    settings: RunSettings,
    *,
    inputs: Any = None,
    folder: RunFolder | None = None,
    roll_out: Callable[[Progress], dict[int, Row]] | None = None,
    show_progress: bool = False,
    finish: bool = True,
) -> Fit:
    """Train every seed up to `settings.steps`, from the folder's latest checkpoint if it has one.

    The caller holds the folder. `inputs` has a leading trial axis; `roll_out` gives extra metrics by trial.
    Without `finish`, the states are of no use as policies.
    """
    settings = with_defaults(settings, learner, folder)
    assert settings.steps and settings.log_every and settings.keep_checkpoints
    feed = data if isinstance(data, Feed) else FixedFeed(data, settings.seeds, learner.gamma)
    placement = feed.placement
    trials = placement.split(stack_trials(learner, settings.seed_values, inputs))
    step, progress = _starting_point(trials, feed.buffer, placement, folder)
    history = folder.metrics.rewind(step) if folder else []
    if step >= settings.steps:
        logger.info("Already at step %s; nothing to train.", f"{step:,}")
        return Fit(step, placement.gather(progress), history)
    if finish:
        verb = f"Resuming from step {step:,}:" if step else "Fitting"
        logger.info("%s %s on %s.", verb, learner.name, placement.describe())
    finish = finish and type(learner).finish is not Learner.finish

    watch = DivergenceWatch(learner.name, feed.possible_values)
    intervals = [every for every in (settings.log_every, settings.checkpoint_every, settings.rollout_every) if every]
    length = min(*intervals, settings.steps)
    bar = progress_bar(show_progress, desc=learner.name, initial=step, total=settings.steps, unit="step")
    with deferred_signals() as stop_signals, bar:
        try:
            finished = False
            while not finished:
                start, step = step, min(settings.steps, *((step // every + 1) * every for every in intervals))
                progress, metrics = feed.advance(progress, trials, start, step, length)
                failed_at, metrics = placement.gather((progress.failed_at, metrics))
                finished = step == settings.steps or bool(stop_signals) or failed_at.all()
                saving = folder and (finished or step % settings.checkpoint_every == 0)
                rolling = settings.rollout_every and step % settings.rollout_every == 0
                if finish and (finished or saving or rolling):
                    progress = finish_trials(progress, trials, feed.buffer, placement=placement)
                extras = roll_out(placement.gather(progress)) if roll_out and rolling else {}
                rows = _metric_rows(start, step, settings.seed_values, failed_at, metrics, extras)
                watch.mark(rows)
                history += rows
                bar.update(step - start)

                if folder:
                    folder.metrics.append(rows)  # First, so that a checkpoint never lacks its rows.
                    if saving:
                        folder.checkpoints.save(step, placement.gather(progress), settings.keep_checkpoints)
        finally:
            if folder:
                folder.checkpoints.finish(settings.keep_checkpoints)
        if folder and stop_signals:
            logger.warning("Stopped with a checkpoint at step %s. Repeat the command to resume.", f"{step:,}")
    return Fit(step, placement.gather(progress), history)


def _starting_point(
    trials: Trials, buffer: ReplayBuffer, placement: Placement, folder: RunFolder | None
) -> tuple[int, Progress]:
    if not folder or not (steps := folder.checkpoints.steps()):
        return 0, init_trials(trials, buffer, placement=placement)
    template = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((placement.trials, *leaf.shape[1:]), leaf.dtype),
        init_trials.eval_shape(trials, buffer, placement=placement),
    )
    return steps[-1], placement.split(folder.checkpoints.load(steps[-1], template))


def _metric_rows(
    start: int,
    step: int,
    seeds: list[int],
    failed_at: np.ndarray,
    metrics: dict[str, np.ndarray],
    extras: dict[int, Row],
) -> list[Row]:
    """A row for each trial that ran in this chunk. A failed trial's last row says so."""
    rows = []
    for trial, seed in enumerate(seeds):
        row: Row = {"step": step, "trial": trial, "seed": seed}
        if failed_at[trial] > start:
            logger.warning("Seed %d (trial %d) turned non-finite by step %s and is stopped.", seed, trial, f"{step:,}")
            row["status"] = "failed"
        elif failed_at[trial]:
            continue
        rows.append(row | {name: float(values[trial]) for name, values in metrics.items()} | extras.get(trial, {}))
    return rows
