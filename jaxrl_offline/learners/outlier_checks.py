"""Tell the user, before training, of outliers in the observations and in the rewards."""

import logging

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.names import listed
from jaxrl_offline.data.naming import column_names
from jaxrl_offline.data.outliers import outliers_by_column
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
    rewards = np.asarray(buffer.rewards, np.float64)
    far = outliers_by_column(rewards[:, None], rewards.min(keepdims=True), rewards.max(keepdims=True)).get(0)
    if far is None:
        return
    row, others = int(np.argmax(np.abs(rewards) * far)), np.sqrt(np.mean(rewards[~far] ** 2))
    found = (
        f"{buffer.name}: {far.sum():,} reward(s) are outliers, such as {rewards[row]:.4g} at step {row:,} (from 0), "
        f"while the others have a root mean square of {others:.4g}."
    )
    if np.sqrt(np.mean(rewards**2)) > MAX_REWARD_FLATTENING * others:
        raise InputError(
            f"{found} Beside them, nothing can be learned from the others. If they are mistakes, correct them or "
            "remove their episodes. If they are real, set the others to 0."
        )
    logger.warning("%s They count in full, so they may decide the policy. Check that they are real.", found)
