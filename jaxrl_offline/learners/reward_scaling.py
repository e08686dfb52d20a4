"""The unit of reward, for learners whose published settings depend on it."""

from __future__ import annotations

from typing import ClassVar, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_offline.data.buffer import GrowingBuffer, ReplayBuffer, episodes_of
from jaxrl_offline.data.spaces import HostOrDevice
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners.base import State
from jaxrl_offline.learners.neural import NeuralLearner
from jaxrl_offline.settings import static

RewardScaling: TypeAlias = Literal["rms", "none", "return_span"]
RETURN_SPAN = 1000


class RewardScalingLearner(NeuralLearner[State]):
    """This kind of learner weighs values against other terms, so the unit of reward is one of its settings.

    Its state keeps the unit that `init` chose, and `step` reads the log in that unit by `with_reward_unit`.
    """

    kept_on_warm_start: ClassVar[tuple[str, ...]] = ("reward_scaling",)

    reward_scaling: RewardScaling = static("rms")
    """Rescales rewards to a root mean square of 1 (`rms`), to returns 1,000 apart (`return_span`), or not."""

    def prepared(self, buffer: ReplayBuffer) -> ReplayBuffer:
        buffer = super().prepared(buffer)
        if (unit := np.asarray(reward_unit(buffer, self.reward_scaling))) == 0:
            raise InputError(f'{buffer.name}: all episodes have one return, so set learner.reward_scaling to "rms".')
        return with_reward_unit(buffer, unit)

    def with_scaled_rewards(self, buffer: ReplayBuffer) -> ReplayBuffer:
        """Return the log with this learner's unit of reward, whether or not it was `prepared`."""
        return with_reward_unit(buffer, reward_unit(buffer, self.reward_scaling))


def reward_unit(buffer: ReplayBuffer, rule: RewardScaling) -> HostOrDevice:
    """Return the unit that gives rewards a root mean square of 1, keeps them, or puts the returns 1,000 apart."""
    if rule == "rms" or isinstance(buffer, GrowingBuffer):  # The latter has no episodes, and its warm-up set its unit.
        return buffer.scaling.reward_unit
    if rule == "none":
        return np.ones((), np.float32)
    episodes = episodes_of(jnp.arange(buffer.steps), buffer.episode_bounds[1:])
    return jnp.ptp(jax.ops.segment_sum(buffer.rewards, episodes, buffer.episodes, True)) / RETURN_SPAN


def with_reward_unit(buffer: ReplayBuffer, unit: HostOrDevice) -> ReplayBuffer:
    """Return the log with another unit, by which its batches' rewards are divided."""
    return buffer.replace(scaling=buffer.scaling.replace(reward_unit=unit))
