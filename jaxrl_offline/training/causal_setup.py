"""Get the causal learner ready for a log: check it, code it, and settle the settings that were left to it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import jax
import numpy as np

from jaxrl_offline.causal.fitting import choose_states, fewest_states
from jaxrl_offline.causal.identification import check_has_online, check_overlap, pairs_in
from jaxrl_offline.causal.model import POMDPParameters
from jaxrl_offline.causal.packing import Packer
from jaxrl_offline.causal.planning import BELIEFS, PlanningHorizon
from jaxrl_offline.causal.vocabulary import UNKNOWN, CodedLog, Sequences
from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import check_first_states, deadline, time_limit
from jaxrl_offline.data.limits import check_fits_memory
from jaxrl_offline.learners.causal import Causal, CausalState
from jaxrl_offline.training.loop import fit
from jaxrl_offline.trials.chunk import TrainState
from jaxrl_offline.trials.config import RunSettings

logger = logging.getLogger(__name__)

SIZING_RESTARTS = 4


@dataclass(frozen=True)
class CausalSetup:
    """A log here is a set of the buffer's episodes, by number."""

    learner: Causal
    buffer: ReplayBuffer
    coded: CodedLog
    packer: Packer

    @classmethod
    def of(cls, learner: Causal, buffer: ReplayBuffer, env_time_limit: int | None = None) -> Self:
        horizon = None if learner.horizon == "inf" else learner.horizon or _evident_horizon(buffer, env_time_limit)
        coded = CodedLog.of(buffer, horizon)
        check_first_states(buffer)
        if learner.estimator == "naive" and coded.offline.any():
            logger.warning("The naive estimator takes offline episodes at face value, confounded or not.")
            coded = replace(coded, offline=np.zeros_like(coded.offline))
        lookahead = learner.lookahead
        if lookahead is None and horizon is None and buffer.terminated[buffer.last_rows].all():
            # Far beyond the longest episode, the model has nothing to go on.
            lookahead = min(
                max(20, 4 * int(buffer.episode_lengths.max())), PlanningHorizon.of(None, learner.gamma).lookahead
            )
        outlook = PlanningHorizon.of(horizon, learner.gamma, lookahead)
        learner = learner.replace(horizon=horizon or "inf", lookahead=outlook.lookahead)
        return cls(learner, buffer, coded, Packer(coded))

    def prepared(self, seeds: int, stored_states: int | None, progress: bool) -> tuple[Causal, ReplayBuffer]:
        """The learner with every setting settled, and the buffer with the sequences that all its trials share."""
        everything = [np.arange(self.buffer.episodes)]
        check_has_online(self.coded, everything[0], self.buffer.name)
        check_overlap(self.coded, self.buffer.name, self.buffer.action_space.describe()["labels"])
        states = self.learner.latent_states or stored_states or self.chosen_states(everything, progress)[0]
        if states < (fewest := fewest_states(self.coded.alphabet)):
            logger.warning("With fewer than %d latent states, the model may have no room for a confounder.", fewest)
        sequences = jax.tree.map(lambda array: array[0], self.sequences(everything))
        learner = self.learner.replace(latent_states=states)
        self.check_memory(learner, seeds, sequences)
        logger.info("Using %d latent states, and planning for the horizon %s.", states, self.learner.horizon)
        return learner, self.buffer.replace(sequences=sequences)

    def sequences(self, logs: Sequence[np.ndarray]) -> Sequences:
        """Stacked, one for each log."""
        coded, used = self.coded, [self._used(episodes) for episodes in logs]
        online = [episodes[~coded.offline[episodes]] for episodes in used]
        first_rewards = coded.rewards[coded.bounds[:-1]] != UNKNOWN
        return Sequences(
            alphabet=jax.tree.map(lambda array: np.stack([array] * len(logs)), coded.alphabet),
            has_first_rewards=np.array([first_rewards[episodes].any() for episodes in used]),
            tried=np.array([pairs_in(coded, episodes) for episodes in online]),
            lanes=self.packer.pack_each(used, for_fitting=True),
            online_lanes=self.packer.pack_each(online),
        )

    def chosen_states(self, logs: Sequence[np.ndarray], progress: bool) -> list[int]:
        used = [self._used(episodes) for episodes in logs]
        return choose_states(self.packer, used, fewest_states(self.coded.alphabet), partial(self._mixtures, progress))

    def check_memory(self, learner: Causal, trials: int, sequences: Sequences) -> None:
        """Counts roughly the floats for each latent state: tables and plans, and the working arrays of each device."""
        assert sequences.lanes and learner.latent_states and learner.lookahead
        states, actions = learner.latent_states, self.coded.action_count
        plan = 0 if learner.planner == "actor_critic" else learner.lookahead * BELIEFS
        stored = 8 * actions * states + (0 if learner.horizon == "inf" else plan)
        working = max(4 * math.prod(sequences.lanes.event.shape[-2:]), 4 * plan)
        floats = learner.restarts * states * (trials * stored + min(trials, jax.local_device_count()) * working)
        check_fits_memory(4 * floats, f"{trials} trial(s) of {learner.restarts} x {states} states would take")

    def fit_each(
        self, learner: Causal, inputs: Sequences, steps: int | None, progress: bool, finish: bool
    ) -> TrainState:
        """One trial for each of the stacked `inputs`."""
        trials = len(inputs.has_first_rewards)
        self.check_memory(learner, trials, inputs)
        # The inputs hold all that is read, and the rows' shapes would only compile anew.
        rows = ("observations", "actions", "rewards", "next_observations", "terminated", "has_target", "episode_bounds")
        buffer, settings = self.buffer.replace(**dict.fromkeys(rows)), RunSettings(trials, steps=steps)
        return fit(learner, buffer, settings, inputs=inputs, show_progress=progress, finish=finish).progress

    def _used(self, episodes: np.ndarray) -> np.ndarray:
        return episodes[~self.coded.offline[episodes]] if self.learner.estimator == "no_obs" else episodes

    def _mixtures(self, progress: bool, states: int, logs: list[np.ndarray]) -> POMDPParameters:
        restarts = min(self.learner.restarts, SIZING_RESTARTS)
        # With the shortest lookahead, as nothing is planned.
        learner = self.learner.replace(latent_states=states, restarts=restarts, method="em", lookahead=1)
        inputs = self.sequences(logs)
        return _mixtures(learner, self.fit_each(learner, inputs, None, progress, finish=False).state, inputs)


@jax.jit
def _mixtures(learner: Causal, states: CausalState, inputs: Sequences) -> POMDPParameters:
    return jax.vmap(lambda state, own: learner.mixture(state, None, own).tables)(states, inputs)  # type: ignore[arg-type]


def _evident_horizon(buffer: ReplayBuffer, env_time_limit: int | None) -> int | None:
    lengths = buffer.episode_lengths
    same_length = int(lengths[0]) if lengths.min() == lengths.max() else None
    return time_limit(buffer) or env_time_limit or deadline(buffer) or same_length
