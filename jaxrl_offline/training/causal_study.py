"""`train_on_each`: the causal learner on many logs at once, for studies that draw a fresh log for each seed."""

from collections.abc import Sequence
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_offline.causal.identification import check_has_online
from jaxrl_offline.causal.policy import BeliefPolicy
from jaxrl_offline.data.fingerprints import Sketch, fingerprint
from jaxrl_offline.data.io.joining import joined
from jaxrl_offline.data.io.loading import Data, as_buffer
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners.causal import Causal
from jaxrl_offline.provenance import Provenance, with_provenance
from jaxrl_offline.settings import validated
from jaxrl_offline.training.causal_setup import CausalSetup
from jaxrl_offline.trials.config import RunSettings


def train_on_each(
    learner: Causal, logs: Sequence[Data], *, steps: int | None = None, progress: bool = True
) -> list[BeliefPolicy]:
    """A policy for each log of one problem. Each log chooses its own latent size; nothing is saved.

    The logs share one buffer, and so their horizon and the lists of observations, rewards and actions.
    """
    if not isinstance(learner, Causal) or not isinstance(logs, list | tuple) or not logs:
        raise InputError("train_on_each needs a Causal learner and a list of logs.")
    validated(RunSettings(len(logs), steps=steps))
    buffers = [as_buffer(log) for log in logs]
    setup = CausalSetup.of(validated(learner, prefix="learner."), joined(buffers))
    episodes = np.split(
        np.arange(setup.buffer.episodes), np.cumsum([buffer.episodes for buffer in buffers[:-1]], dtype=int)
    )
    for at, numbers in enumerate(episodes):
        check_has_online(setup.coded, numbers, f"Log {at}")
    sizes = [learner.latent_states] * len(logs) if learner.latent_states else setup.chosen_states(episodes, progress)

    policies = {}
    for states in set(sizes):
        members = [at for at, size in enumerate(sizes) if size == states]
        sized, inputs = setup.learner.replace(latent_states=states), setup.sequences([episodes[at] for at in members])
        fitted = setup.fit_each(sized, inputs, steps, progress, finish=True)
        for trial, at in enumerate(members):
            if fitted.failed_at[trial]:
                raise InputError(f"The fit of log {at} turned non-finite. Lower learner.learning_rate.")
            policy = sized.policy(jax.tree.map(jnp.asarray, jax.tree.map(itemgetter(trial), fitted.state)))
            policies[at] = with_provenance(policy, Provenance((fingerprint(buffers[at]),), Sketch.of(buffers[at])))
    return [policies[at] for at in range(len(logs))]
