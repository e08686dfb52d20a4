"""Fine-tuning is a warm start in a simulator, which must fit the source as a new log must."""

import logging

import jax
import numpy as np

from jaxrl_offline.data.buffer import COLUMNS, ReplayBuffer
from jaxrl_offline.data.io.loading import Data
from jaxrl_offline.data.names import listed
from jaxrl_offline.data.spaces import Box, Discrete
from jaxrl_offline.draws import seed_key
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners import Learner
from jaxrl_offline.runs.record import SourceRecord
from jaxrl_offline.training.new_log import BOUND_SLACK, in_scaling
from jaxrl_offline.training.offline import check_log
from jaxrl_offline.training.warm_start import Source
from jaxrl_offline.trials.chunk import WarmStart
from jaxrl_offline.trials.config import RunSettings
from jaxrl_offline.trials.protocol import check_pure_functions
from jaxrl_offline.trials.sweep import Sweep

logger = logging.getLogger(__name__)


def fine_tuning(
    source: Source, learner: Learner, settings: RunSettings, blank: ReplayBuffer, data: ReplayBuffer | Data | None
) -> tuple[ReplayBuffer, ReplayBuffer | None, WarmStart, SourceRecord]:
    """Check that the source can be fine-tuned in the environment, and on any data, and set that up.

    Args:
        source: The run to start from.
        learner: The new run's learner.
        settings: The new run's settings.
        blank: A log with the environment's columns and actions.
        data: The log to draw from as well, if there is one.

    Returns:
        The blank log and the log to draw from, both in the source's scaling; the states to start from; their record.
    """
    from jaxrl_offline.envs.spaces import check_spaces

    assert settings.env
    check_spaces(settings.env, source.scaling, source.name)
    _check_actions(source, settings.env, blank)
    learner.check(blank)
    trials, as_read, log = Sweep.of(learner, settings), None if data is None else source.read(data), None
    if as_read:
        check_log(as_read, trials)
        log = in_scaling(as_read, source.scaling, source.name)
    _check_reads_plain_rows(learner, source, log)

    blank = blank.replace(scaling=source.scaling, options=log.options if log else source.run.record.data.options)
    check_pure_functions(learner, blank)
    warm_start, record = source.start(trials, [blank], as_read)
    # A policy that needs a memory is refused here, before anything is written.
    state = trials.state_of(warm_start.progress, 0)
    jax.eval_shape(learner.policy(state).act, blank.observations[0], seed_key(0))
    return blank, log, warm_start, source.with_log(record, log) if log else record


def _check_actions(source: Source, env: str, blank: ReplayBuffer) -> None:
    """Refuse an environment in which exploration could take an action that the networks cannot value."""
    offered, trained = blank.action_space, source.scaling.action_space
    if isinstance(offered, Discrete) and isinstance(trained, Discrete):
        if strays := np.setdiff1d(offered.labels, trained.labels).tolist():
            raise InputError(
                f"{env} has the action(s) {listed(strays)}, and the networks of {source.name} have outputs only for "
                f"{listed(trained.user_labels)}. Train the source on a log that holds every action."
            )
    elif isinstance(offered, Box) and isinstance(trained, Box):
        covered = trained.high - trained.low >= (1 - 2 * BOUND_SLACK) * (offered.high - offered.low)
        if not covered.all():
            message = "%s took narrower action bounds than %s's from its log, and keeps them. Train it with --env."
            logger.warning(message, source.name, env)


def _check_reads_plain_rows(learner: Learner, source: Source, log: ReplayBuffer | None) -> None:
    """Refuse a learner whose `prepared` makes more of a log than a scaling, as new steps do not pass through it."""
    plain = isinstance(source.run.record.data.prepared_shapes(0), ReplayBuffer)
    if plain and log:
        prepared = learner.prepared(log)
        plain = all(np.array_equal(getattr(prepared, name), getattr(log, name), equal_nan=True) for name in COLUMNS)
    if not plain:
        raise InputError(
            f'"{learner.name}" prepares a whole log before it learns, which a growing one never is. Collect a log '
            "with its policy, and give that to train --init."
        )
