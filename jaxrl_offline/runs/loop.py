"""The one training loop. Between compiled chunks it logs, rolls out and checkpoints."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.learners import Learner
from jaxrl_offline.runs.chunk import Progress
from jaxrl_offline.runs.config import RunSettings
from jaxrl_offline.runs.divergence import DivergenceWatch
from jaxrl_offline.runs.feed import Feed, FixedFeed
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.footprint import has_tiny_steps, trials_that_fit
from jaxrl_offline.runs.hosts import from_every_host, is_first_host
from jaxrl_offline.runs.listeners import Listener
from jaxrl_offline.runs.metrics import Row
from jaxrl_offline.runs.placement import Placement, warn_of_an_idle_gpu
from jaxrl_offline.runs.progress_bar import progress_bar
from jaxrl_offline.runs.signals import deferred_signals
from jaxrl_offline.runs.stack import Stack
from jaxrl_offline.runs.sweep import Sweep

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


def fit(
    learner: Learner,
    data: ReplayBuffer | list[ReplayBuffer] | Feed,
    settings: RunSettings,
    *,
    inputs: Any = None,
    folder: RunFolder | None = None,
    roll_out: Callable[[Progress], dict[int, Row]] | None = None,
    listeners: Sequence[Listener] = (),
    show_progress: bool = False,
    finish: bool = True,
) -> Fit:
    """Train every trial up to `settings.steps`, from the folder's latest checkpoint if it has one.

    The caller holds the folder. A list of logs has one for each group of the sweep. `inputs` has a leading trial
    axis; `roll_out` gives extra metrics by trial. Without `finish`, the states are of no use as policies.
    """
    settings = with_defaults(settings, learner, folder)
    assert settings.steps and settings.log_every and settings.keep_checkpoints
    sweep = Sweep.of(learner, settings)
    stacks = _stacks(sweep, data, inputs, settings.trials_at_once)

    def on_host(finish: bool) -> Progress:
        for stack in stacks if finish else ():
            stack.finish()
        return sweep.joined([stack.on_host() for stack in stacks])

    step = _start(stacks, sweep, folder)
    history = folder.rewind_metrics(step) if folder else []
    if step >= settings.steps:
        logger.info("Already at step %s; nothing to train.", f"{step:,}")
        return Fit(step, on_host(finish=False), history)
    if finish:
        _announce(learner, step, stacks)
    finish = finish and type(learner).finish is not Learner.finish

    seeds = [seed for _, seed in sweep.trials]
    watch = DivergenceWatch(learner.name, lambda: [each for stack in stacks for each in stack.feed.possible_values()])
    intervals = [every for every in (settings.log_every, settings.checkpoint_every, settings.rollout_every) if every]
    length = min(*intervals, settings.steps)
    alone = jax.process_count() == 1  # Other hosts would not join in saving after an error here.
    shown = show_progress and is_first_host()
    title = f"{learner.name} on {stacks[0].feed.placement.describe()}"
    bar = progress_bar(shown, desc=title, initial=step, total=settings.steps, unit="step")
    with deferred_signals() as stop_signals, bar:
        try:
            finished = False
            while not finished:
                start, step = step, min(settings.steps, *((step // every + 1) * every for every in intervals))
                failed_at, metrics = _side_by_side([stack.advance(start, step, length) for stack in stacks])
                stopped = any(from_every_host(len(stop_signals)))
                finished = step == settings.steps or stopped or bool(failed_at.all())
                saving = folder and (finished or step % settings.checkpoint_every == 0)
                rolling = settings.rollout_every and step % settings.rollout_every == 0
                current = on_host(finish) if finished or saving or rolling else None
                rows = _metric_rows(start, step, seeds, failed_at, metrics)
                watch.mark(rows)
                try:
                    extras = roll_out(current) if roll_out and rolling and current else {}
                except Exception:
                    if folder and alone:
                        folder.append_metrics(rows)
                        folder.checkpoints.save(step, current, settings.keep_checkpoints)
                    raise
                rows = [row | extras.get(row["trial"], {}) for row in rows]
                history += rows
                bar.update(step - start)

                if folder:
                    folder.append_metrics(rows)  # First, so that a checkpoint never lacks its rows.
                    if saving:
                        folder.checkpoints.save(step, current, settings.keep_checkpoints)
                try:
                    for listener in listeners:
                        listener(rows)
                except Exception:
                    if folder and alone and not saving:
                        folder.checkpoints.save(step, on_host(finish), settings.keep_checkpoints)
                    raise
        finally:
            if folder:
                folder.checkpoints.finish(settings.keep_checkpoints)
        if stopped and folder:
            logger.warning("Stopped with a checkpoint at step %s. Repeat the command to resume.", f"{step:,}")
        if stopped and not stop_signals:  # Another host got the signal.
            raise KeyboardInterrupt
    assert current
    return Fit(step, current, history)


def _stacks(
    sweep: Sweep, data: ReplayBuffer | list[ReplayBuffer] | Feed, inputs: Any, at_once: int | None
) -> list[Stack]:
    if isinstance(data, Feed):
        return [Stack(sweep.stacked(0), data)]
    stacks, placed = [], dict[Any, Any]()
    for index, (group, log) in enumerate(zip(sweep.groups, data if isinstance(data, list) else [data], strict=True)):
        gammas = [learner.gamma for learner in group for _ in sweep.seeds]
        most = at_once or trials_that_fit(group[0], log, inputs, shares=len(sweep.groups)) or len(gammas)
        waves = math.ceil(len(gammas) / min(from_every_host(most)))
        placement = Placement.for_trials(math.ceil(len(gammas) / waves), has_tiny_steps(group[0], log, inputs))
        stacks.append(Stack(sweep.stacked(index, inputs), FixedFeed(log, placement, gammas, placed)))
    return stacks


def _start(stacks: list[Stack], sweep: Sweep, folder: RunFolder | None) -> int:
    step, parts = folder.latest_step() if folder else 0, list[Progress | None]([None] * len(stacks))
    if folder and step:
        parts[:] = sweep.parts(folder.checkpoints.load(step, sweep.template([each.state_shapes() for each in stacks])))
    for stack, part in zip(stacks, parts, strict=True):
        stack.start(part)
    return step


def _announce(learner: Learner, step: int, stacks: list[Stack]) -> None:
    verb = f"Resuming from step {step:,}:" if step else "Fitting"
    waves = max(stack.wave_count for stack in stacks)
    how = f", in {len(stacks)} groups" * (len(stacks) > 1) + f", in {waves} waves" * (waves > 1)
    logger.info("%s %s on %s%s.", verb, learner.name, stacks[0].feed.placement.describe(), how)
    warn_of_an_idle_gpu()


def _side_by_side(results: list[tuple[np.ndarray, dict[str, np.ndarray]]]) -> tuple[np.ndarray, list[Row]]:
    """Every trial's `failed_at` and metrics, from those of each stack."""
    metrics = [
        {name: float(values[index]) for name, values in by_name.items()}
        for failed_at, by_name in results
        for index in range(len(failed_at))
    ]
    return np.concatenate([failed_at for failed_at, _ in results]), metrics


def _metric_rows(start: int, step: int, seeds: list[int], failed_at: np.ndarray, metrics: list[Row]) -> list[Row]:
    """A row for each trial that ran in this chunk. A failed trial's last row says so."""
    rows = []
    for trial, seed in enumerate(seeds):
        row: Row = {"step": step, "trial": trial, "seed": seed}
        if failed_at[trial] > start:
            logger.warning("Seed %d (trial %d) turned non-finite by step %s and is stopped.", seed, trial, f"{step:,}")
            row["status"] = "failed"
        elif failed_at[trial]:
            continue
        rows.append(row | metrics[trial])
    return rows
