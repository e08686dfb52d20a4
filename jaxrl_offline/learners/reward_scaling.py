"""The unit of reward, for learners whose published settings depend on it."""

from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_offline.data.buffer import GrowingBuffer, ReplayBuffer, episodes_of
from jaxrl_offline.data.spaces import HostOrDevice
from jaxrl_offline.errors import InputError

RewardScaling: TypeAlias = Literal["rms", "none", "return_span"]
RETURN_SPAN = 1000


def reward_unit(buffer: ReplayBuffer, rule: RewardScaling) -> HostOrDevice:
    """Return the unit that gives rewards a root mean square of 1, keeps them, or puts the returns 1,000 apart.

    It can be traced, so `init` applies the rule itself, whether or not `prepared` was called.
    """
    if rule == "rms" or isinstance(buffer, GrowingBuffer):  # The latter has no episodes, and its warm-up set its unit.
        return buffer.scaling.reward_unit
    if rule == "none":
        return np.ones((), np.float32)
    episodes = episodes_of(jnp.arange(buffer.steps), buffer.episode_bounds[1:])
    return jnp.ptp(jax.ops.segment_sum(buffer.rewards, episodes, buffer.episodes, True)) / RETURN_SPAN


def with_reward_unit(buffer: ReplayBuffer, unit: HostOrDevice) -> ReplayBuffer:
    """Return the log with another unit, by which its batches' rewards are divided."""
    return buffer.replace(scaling=buffer.scaling.replace(reward_unit=unit))


def with_checked_reward_unit(buffer: ReplayBuffer, rule: RewardScaling) -> ReplayBuffer:
    """Apply the rule on the host, and refuse a log for which it gives no unit."""
    if (unit := np.asarray(reward_unit(buffer, rule))) == 0:
        raise InputError(f'{buffer.name}: all episodes have one return, so set learner.reward_scaling to "rms".')
    return with_reward_unit(buffer, unit)
