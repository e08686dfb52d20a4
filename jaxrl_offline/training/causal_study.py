"""`train_on_each` fits the causal learner to many logs at once, for studies that draw a fresh log for each seed."""

import logging
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Annotated

import jax
import numpy as np
from pydantic import Field, InstanceOf

from jaxrl_offline.causal.identification import check_has_online
from jaxrl_offline.causal.packing import Packer, SymbolSequences
from jaxrl_offline.causal.policy import BeliefPolicy
from jaxrl_offline.data.episodes import check_first_states
from jaxrl_offline.data.fingerprints import Sketch, fingerprint
from jaxrl_offline.data.io.joining import joined
from jaxrl_offline.data.io.loading import Data, as_buffer
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners.causal import Causal, CausalState
from jaxrl_offline.provenance import Provenance, with_provenance
from jaxrl_offline.settings import MAX_TRIALS, Count, validating
from jaxrl_offline.training.loop import fit
from jaxrl_offline.trials.config import RunSettings
from jaxrl_offline.trials.protocol import checked_learner

logger = logging.getLogger(__name__)


@validating
def train_on_each(
    learner: InstanceOf[Causal],
    logs: Annotated[Sequence[Data], Field(min_length=1, max_length=MAX_TRIALS)],
    *,
    steps: Count | None = None,
    progress: bool = True,
) -> list[BeliefPolicy]:
    """Train the causal learner on each of many logs of one problem, in parallel. Nothing is saved.

    The logs share their horizon and their lists of observations, rewards and actions. Each chooses its own number of
    latent states.

    Args:
        learner: The causal learner.
        logs: The logs, each as anything that `load_dataset` reads.
        steps: How long to train. By default the learner's own budget.
        progress: Whether to show progress bars.

    Returns:
        One policy for each log.
    """
    buffers = [as_buffer(log) for log in logs]
    whole = joined(buffers)
    learner = checked_learner(learner).with_horizon(whole)
    packer = Packer(learner.coded(whole))
    check_first_states(whole)
    if caveat := learner.caveat():
        logger.warning(caveat)
    episodes = np.split(np.arange(whole.episodes), np.cumsum([buffer.episodes for buffer in buffers[:-1]], dtype=int))
    for at, numbers in enumerate(episodes):
        check_has_online(packer.log, numbers, f"Log {at}")
    if learner.latent_states:
        sizes = [learner.latent_states] * len(logs)
    else:
        sizes = learner.chosen_states(packer, whole.scaling, episodes, partial(_fit_each, progress=progress))

    policies = {}
    for size in set(sizes):
        members, sized = [at for at in range(len(logs)) if sizes[at] == size], learner.replace(latent_states=size)
        stacked = sized.sequences(packer, whole.scaling, [episodes[at] for at in members])
        for at, state in zip(members, _fit_each(sized, stacked, progress, steps, members), strict=True):
            provenance = Provenance((fingerprint(buffers[at]),), (Sketch.of(buffers[at]),))
            policies[at] = with_provenance(sized.policy(jax.device_put(state)), provenance)
    return [policies[at] for at in range(len(logs))]


def _fit_each(
    learner: Causal, stacked: SymbolSequences, progress: bool, steps: int | None = None, logs: Sequence[int] = ()
) -> list[CausalState]:
    """Train one trial on each of the stacked logs. Only the final fits, which name their `logs`, are finished."""
    settings = RunSettings(seeds=len(stacked.has_first_rewards), steps=steps)
    fitted = fit(learner, None, settings, inputs=stacked, show_progress=progress, finish=bool(logs)).progress
    for log, failed_at in zip(logs, fitted.failed_at, strict=False):
        if failed_at:
            raise InputError(f"The fit of log {log} turned non-finite. Lower learner.learning_rate.")
    return [jax.tree.map(itemgetter(trial), fitted.state) for trial in range(settings.seeds)]
