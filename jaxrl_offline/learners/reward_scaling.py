"""The unit of reward, for learners whose published settings depend on it."""

from typing import Literal, TypeAlias

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import episode_returns
from jaxrl_offline.errors import InputError

RewardScaling: TypeAlias = Literal["rms", "none", "return_span"]
RETURN_SPAN = 1000


def with_reward_unit(buffer: ReplayBuffer, rule: RewardScaling) -> ReplayBuffer:
    """Rewards get a root mean square of 1, stay as they are, or put the best and worst episodes 1,000 apart."""
    if rule == "rms":
        return buffer
    unit = 1.0 if rule == "none" else np.ptp(episode_returns(buffer)) / RETURN_SPAN
    if unit == 0:
        raise InputError(f'{buffer.name}: all episodes have one return, so set learner.reward_scaling to "rms".')
    return buffer.replace(scaling=buffer.scaling.replace(reward_unit=np.asarray(unit, np.float32)))
