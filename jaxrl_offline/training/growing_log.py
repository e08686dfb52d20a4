"""A growing log feeds each trial its own replay buffer: a round of environment steps, then as many updates."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrl_offline.data.buffer import COLUMNS, GrowingBuffer, ReplayBuffer
from jaxrl_offline.data.scaling import MUTING_SPREAD, Scaling
from jaxrl_offline.learners.base import Learner, Metrics
from jaxrl_offline.learners.return_range import RewardExtremes
from jaxrl_offline.policies import Policy
from jaxrl_offline.training.experience import Experience
from jaxrl_offline.training.exploration import Exploration
from jaxrl_offline.trials.batch import DataSource
from jaxrl_offline.trials.chunk import TrainState, Trials, finish_trials, for_devices
from jaxrl_offline.trials.divergence import PossibleValues
from jaxrl_offline.trials.placement import Placement

if TYPE_CHECKING:
    from jaxrl_offline.training.explorers import Explorers

LARGE_FEATURE = 10


class GrowingSource(DataSource):
    """A growing source gives each trial a replay buffer of its own, which gains a round of steps at a time.

    Args:
        learner: The learner of all the trials.
        experience: The steps so far, which include the warm-up.
        exploration: How steps alternate with updates.
        start: The updates that have been made.
        steps: The updates that there will be in all.
        explorers: With them, the trials take the steps themselves. Without, they follow a finished experience.
        scalings: Each trial's, stacked, if the trials have been trained before. By default the warm-up sets them.
        log: A log that all trials also draw from.
    """

    def __init__(
        self,
        learner: Learner,
        experience: Experience,
        exploration: Exploration,
        start: int,
        steps: int,
        explorers: "Explorers | None" = None,
        scalings: Scaling | None = None,
        log: ReplayBuffer | None = None,
    ) -> None:
        self._learner, self._experience, self._exploration = learner, experience, exploration
        self._explorers = explorers
        # Taking trials in turn would copy each one's buffer for every round.
        self.placement = replace(Placement.for_trials(experience.rows.shape[1]), vectorized=True)
        self._added = exploration.rows_for(start)
        self._scalings = scalings or _warmup_scalings(learner, experience, exploration.warmup)
        self._watched = 0
        self._extremes = [
            log and RewardExtremes.of_rewards(log.rewards / unit, log.terminated) for unit in self._scalings.reward_unit
        ]
        own = self.placement.split(self._first_buffer(exploration.rows_for(max(steps, start))))
        self.buffer = own.replace(log=self.placement.share(for_devices(log)))

    def advance(
        self, progress: TrainState, trials: Trials, start: int, stop: int, length: int
    ) -> tuple[TrainState, Metrics]:
        """Make updates `start` up to `stop`, and add a round of steps to the buffers whenever one is due."""
        round_steps, counts, parts = self._exploration.steps_per_round, [], []
        while start < stop:
            if start % round_steps == 0:
                progress = self._add_round(progress, trials)
            end = min(stop, start - start % round_steps + round_steps)
            progress, metrics = super().advance(progress, trials, start, end, round_steps)
            counts.append(end - start)
            parts.append(jax.device_get(metrics))
            start = end
        return progress, jax.tree.map(lambda *values: np.average(values, axis=0, weights=counts), *parts)

    def possible_values(self) -> list[PossibleValues]:
        """Return, for each trial, the values that the rewards it has seen so far allow."""
        values = []
        for trial, (unit, known) in enumerate(zip(self._scalings.reward_unit, self._extremes, strict=True)):
            rows = self._experience.rows[min(self._watched, self._added - 1) : self._added, trial]
            fresh = RewardExtremes.of_rewards(rows["rewards"] / unit, rows["terminated"])
            extremes = self._extremes[trial] = jax.tree.map(np.maximum, known or fresh, fresh)
            values.append(PossibleValues.of(extremes, float(unit), self._learner.gamma))
        self._watched = self._added
        return values

    def shapes_for_a_trial(self) -> GrowingBuffer:
        """Return the shapes of one trial's buffer, without any log."""
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), self.buffer.replace(log=None)
        )

    def _first_buffer(self, last_row: int) -> GrowingBuffer:
        capacity, seeds = min(self._exploration.capacity or last_row, last_row), self.placement.trials
        latest = np.arange(max(0, self._added - capacity), self._added)
        rows = np.zeros((capacity, seeds), self._experience.rows.dtype)
        rows[latest % capacity] = self._experience.rows[latest]
        return GrowingBuffer(
            **_by_trial(rows),
            has_target=np.ones((seeds, capacity), bool),
            episode_bounds=None,
            scaling=self._scalings,
            added=np.full(seeds, self._added, np.int32),
            log_share=self._exploration.log_share or 0.0,
        )

    def _add_round(self, progress: TrainState, trials: Trials) -> TrainState:
        first, self._added = self._added, self._added + self._exploration.steps_per_round
        if self._explorers:
            if self._learner.defines("finish"):
                progress = finish_trials(progress, trials, self.buffer, placement=self.placement)
            policies = jax.device_put(self.placement.gather(policies_of(self._learner, progress.state)))
            self._explorers.take_steps(self._exploration.steps_per_round, policies)
        rows = self.placement.split(_by_trial(self._experience.rows[first : self._added]))
        self.buffer = _with_rows(self.buffer.replace(log=None), rows).replace(log=self.buffer.log)
        return progress


@jax.jit
def policies_of(learner: Learner, states: Any) -> Policy:
    """Return the stacked policies of stacked states."""
    return jax.vmap(learner.policy)(states)


def _warmup_scalings(learner: Learner, experience: Experience, warmup: int) -> Scaling:
    logs = map(experience.log_of, experience.rows[:warmup].T)
    scalings = [_provisional_scaling(learner.prepared(log).scaling) for log in logs]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *scalings)


def _provisional_scaling(warmup: Scaling) -> Scaling:
    """Standardise only large features: a random policy's spread is narrow, and dividing by it blows values up."""
    mean, spread = warmup.observation_mean, warmup.observation_std
    spread = np.where(spread < MUTING_SPREAD, np.maximum(spread, 1), 1)  # What was constant may vary later.
    large = np.hypot(mean, spread) > LARGE_FEATURE
    # All trials share one compiled step, so none can compress columns of its own.
    return warmup.replace(
        observation_mean=np.where(large, mean, 0), observation_std=np.where(large, spread, 1), outlier_columns=()
    )


def _by_trial(rows: np.ndarray) -> dict[str, Any]:
    return {name: rows[name].swapaxes(0, 1) for name in COLUMNS}


@partial(jax.jit, donate_argnums=0)
@jax.vmap
def _with_rows(buffer: GrowingBuffer, rows: dict[str, jax.Array]) -> GrowingBuffer:
    return buffer.with_rows(rows)
