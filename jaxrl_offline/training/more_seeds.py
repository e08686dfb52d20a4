"""Adding seeds trains them as a run of their own, and then merges that into the run that lacked them.

Every checkpoint that the run has kept gains the new trials, so the result is the run that all the seeds would have
made together. Until the merged files are whole, the folder holds the run as it was.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrl_offline.errors import InputError
from jaxrl_offline.learners import Learner
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.record import RunRecord
from jaxrl_offline.runs.run import Run
from jaxrl_offline.runs.verdicts import RESULTS
from jaxrl_offline.trials.best import Best
from jaxrl_offline.trials.chunk import Row, TrainState
from jaxrl_offline.trials.config import RunSettings
from jaxrl_offline.trials.footprint import state_shapes
from jaxrl_offline.trials.hosts import on_first_host
from jaxrl_offline.trials.sweep import Sweep

logger = logging.getLogger(__name__)


def check_takes_seeds(folder: RunFolder, settings: RunSettings) -> None:
    """Refuse to add seeds to a run that cannot take them, and say how to get them."""
    if not (stored := folder.earlier_record()) or settings.seeds <= (held := stored.settings.seeds):
        return
    for name in ("rollout_every", "rollout_episodes", "score"):
        if (theirs := getattr(stored.settings, name)) != (ours := getattr(settings, name)):
            raise InputError(
                f"{folder.path} was trained with {name} = {theirs}, and here it is {ours}. New seeds must be measured "
                "like the old ones, so keep that setting until they have been added."
            )
    if stored.source:
        cause = "it is a warm start"
    elif stored.data.part_of or on_first_host((folder.path / RESULTS).exists):
        cause = "improve's verdict would not cover them"
    elif jax.process_count() > 1:
        cause = "that takes a command on one host"
    else:
        return
    raise InputError(
        f"{folder.path} has {held} seed(s) and cannot gain more, as {cause}. Train them into another --out, with "
        f"--first-seed {stored.settings.first_seed + held} --seeds {settings.seeds - held}; compare pools the two runs."
    )


def add_seeds(
    folder: RunFolder,
    record: RunRecord,
    learner: Learner,
    prepared: Sequence[Any],
    fit_run: Callable[..., Run],
    callback: Callable[[Row], Any] | None,
) -> None:
    """Bring any seeds of `record` that the folder's run lacks up to that run's step.

    Args:
        folder: Where the run is.
        record: The run that is wanted.
        learner: Its learner.
        prepared: The data of each group of its sweep.
        fit_run: Takes a record, a held folder and `listeners`, and trains that run.
        callback: Is given each of the new trials' rows of metrics.
    """
    settings = record.settings
    if not (stored := folder.earlier_record()) or (held := stored.settings.seeds) >= settings.seeds:
        return

    def with_settings(**changes: Any) -> RunRecord:
        return replace(record, settings=replace(settings, **changes))

    def renumbered(rows: list[Row], seeds: int, first: int) -> list[Row]:
        """Give each row its trial's number in the merged run, where all the seeds of a setting are neighbours."""
        return [row | {"trial": row["trial"] // seeds * settings.seeds + row["trial"] % seeds + first} for row in rows]

    def pass_on(rows: list[Row]) -> None:
        if callback:
            for row in renumbered(rows, added, held):
                callback(row)

    added, steps = settings.seeds - held, folder.checkpoints.steps()
    old_record = with_settings(seeds=held, steps=folder.latest_step())
    old_trials = Sweep.of(learner, old_record.settings, record.resolved)
    template = old_trials.template([state_shapes(g[0], d) for g, d in zip(old_trials.groups, prepared, strict=True)])
    whole = with_settings(steps=max(settings.steps or 0, folder.latest_step()))
    with (
        folder.writing(old_record),
        folder.replacing(whole, f"{settings.seeds}-seeds-at-{folder.latest_step()}") as (merged, own_folder),
    ):
        merged.metrics.path.touch()  # Without a checkpoint, the run's rows so far must still be replaced.
        logger.info("Adding %d seed(s) to the %d of %s.", added, held, folder.path)
        # One checkpoint at a time, because the new trials' own folder keeps only its latest.
        for step in (step for step in steps if step > merged.latest_step()):
            old_state = folder.checkpoints.load(step, template)
            old_rows = folder.record_and_metrics(step)[1]
            own = with_settings(seeds=added, first_seed=settings.first_seed + held, steps=step, keep_checkpoints=1)
            with own_folder.writing(own):
                new = fit_run(own, own_folder, listeners=[pass_on])
            rows = renumbered(old_rows, held, 0) + renumbered(new.metrics, added, held)
            merged.metrics.rewrite(sorted(rows, key=lambda row: (row["step"], row["trial"])))
            merged.save_checkpoint(step, _interleaved(old_state, held, new.progress), len(steps))
            merged.checkpoints.finish(len(steps))
    if settings.sweep:
        logger.warning("Trials go setting by setting, so those after the first %d now have other numbers.", held)


def _interleaved(old: TrainState, old_seeds: int, new: TrainState) -> TrainState:
    """Join the states of two runs with the same settings, so that each setting's new seeds follow its old ones."""

    def join(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        settings = len(first) // old_seeds
        pairs = zip(np.split(first, settings), np.split(second, settings), strict=True)
        return np.concatenate([part for pair in pairs for part in pair])

    if old.best or new.best:
        old, new = (each.replace(best=each.best or _no_best(each)) for each in (old, new))
    joined = map(join, jax.tree.leaves(old), jax.tree.leaves(new))
    return jax.tree.unflatten(jax.tree.structure(old), list(joined))


def _no_best(progress: TrainState) -> Best:
    return Best.blank(len(progress.failed_at), jax.tree.map(np.zeros_like, progress.state))
