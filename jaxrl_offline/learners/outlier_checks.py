"""Tell the user, before training, of outliers in the observations and in the rewards."""

import logging

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.names import listed
from jaxrl_offline.data.naming import column_names
from jaxrl_offline.data.suspicions import outlying_rewards
from jaxrl_offline.errors import InputError

logger = logging.getLogger(__name__)

MAX_REWARD_FLATTENING = 1e4
"""Beyond this, the other rewards' squared errors are lost in float32's rounding of the outliers'."""


def report_outlying_observations(buffer: ReplayBuffer) -> None:
    if columns := buffer.scaling.outlier_columns:
        names = column_names(buffer.scaling)
        logger.warning(
            "%s has outliers in %s. They are left out of the mean and spread, and networks see them compressed. "
            "If they stand for unknown, leave those cells empty.",
            buffer.name,
            listed([names[index] for index in columns]),
        )


def check_outlying_rewards(buffer: ReplayBuffer) -> None:
    """Refuse rewards that drown all the others, and warn of milder outliers.

    They are never clipped: a rare catastrophe may be real, and then the best policy depends on its full size.
    """
    if not (outlying := outlying_rewards(buffer)):
        return
    found, others = f"{buffer.name}: {outlying[0]}", outlying[1]
    if np.sqrt(np.square(buffer.rewards, dtype=np.float64).mean()) > MAX_REWARD_FLATTENING * others:
        raise InputError(
            f"{found} Beside them, nothing can be learned from the others. If they are mistakes, correct them or "
            "remove their episodes. If they are real, set the others to 0."
        )
    logger.warning("%s They count in full, so they may decide the policy. Check that they are real.", found)
