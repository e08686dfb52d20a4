"""`train`: from a learner and a log to a run."""

import logging
import os
from contextlib import nullcontext
from typing import Any

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.loading import Data, as_buffer
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners import LEARNERS, Learner
from jaxrl_offline.learners.causal import Causal
from jaxrl_offline.runs.causal_setup import CausalSetup
from jaxrl_offline.runs.chunk import Progress
from jaxrl_offline.runs.config import RunSettings
from jaxrl_offline.runs.feed import Feed
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.loop import fit, with_defaults
from jaxrl_offline.runs.metrics import Row
from jaxrl_offline.runs.record import RunRecord
from jaxrl_offline.runs.rollouts import rollout
from jaxrl_offline.runs.run import Run
from jaxrl_offline.settings import parse_settings, validated

logger = logging.getLogger(__name__)

_TRACKED = ("mean_return", "normalized_score", "mean_discounted_return", "critic_estimate")


def train(
    learner: Learner,
    data: ReplayBuffer | Data,
    *,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train one trial per seed. If `out` already holds this run, resume or extend it.

    `settings` are the fields of `RunSettings`, such as `seeds`, `steps` and `env`. Without `out`, nothing is saved.
    """
    learner = checked_learner(learner)
    folder = None if out is None else RunFolder(out)
    run_settings = with_defaults(parse_settings(RunSettings, settings), learner, folder)
    buffer = as_buffer(data)
    learner.check(buffer)
    if run_settings.env:
        from jaxrl_offline.envs.spaces import adopt_spaces

        buffer = adopt_spaces(buffer, run_settings.env)
    elif run_settings.rollout_every:
        raise InputError('Setting "rollout_every" needs a simulator. Name one with --env.')
    if isinstance(learner, Causal):
        learner, buffer = _prepared(learner, buffer, run_settings, folder, progress)
    elif buffer.offline is not None and buffer.offline.any():
        logger.warning('"%s" does not correct for what offline episodes hide. The learner "causal" does.', learner.name)
    buffer = learner.prepared(buffer)
    record = RunRecord.of(learner, buffer, run_settings)
    with folder.writing(record) if folder else nullcontext():
        return fit_run(learner, buffer, record, folder, progress)


def checked_learner(learner: Learner) -> Learner:
    if not isinstance(learner, Learner) or LEARNERS.get(learner.name) is not type(learner):
        raise InputError("Training needs an instance of a learner in jaxrl_offline.LEARNERS, such as BCQ().")
    return validated(learner, prefix="learner.")


def fit_run(
    learner: Learner, data: ReplayBuffer | Feed, record: RunRecord, folder: RunFolder | None, progress: bool
) -> Run:
    """The caller holds the folder."""

    def roll_out(current: Progress) -> dict[int, Row]:
        if current.failed_at.all():
            return {}
        result = rollout(Run(learner, record, 0, current, []), episodes=record.settings.rollout_episodes)
        return {
            trial.trial: {name: value for name in _TRACKED if (value := getattr(trial, name)) is not None}
            for trial in result.trials
        }

    result = fit(learner, data, record.settings, folder=folder, roll_out=roll_out, show_progress=progress)
    return Run(learner, record, result.step, result.progress, result.metrics, folder.path if folder else None)


def _prepared(
    learner: Causal, buffer: ReplayBuffer, settings: RunSettings, folder: RunFolder | None, progress: bool
) -> tuple[Causal, ReplayBuffer]:
    """A resumed run keeps the latent size that it chose."""
    env_time_limit = None
    if settings.env:
        from jaxrl_offline.envs.spaces import time_limit_of

        env_time_limit = time_limit_of(settings.env)
    setup = CausalSetup.of(learner, buffer, env_time_limit)
    if folder and not folder.holds_a_run():  # Refuses a folder that is in use, before the slow choice of a size.
        folder.stored_record_matching(RunRecord.of(learner, buffer, settings))
    stored = folder.read_record().learner if folder and folder.holds_a_run() else {}
    return setup.prepared(settings.seeds, stored.get("latent_states"), progress)
