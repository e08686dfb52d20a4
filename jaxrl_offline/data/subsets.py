"""Parts of a log, by whole episodes."""

import logging

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.errors import InputError

logger = logging.getLogger(__name__)

_BY_ROW = (
    "observations",
    "actions",
    "rewards",
    "next_observations",
    "terminated",
    "has_target",
    "costs",
    "propensities",
    "target_probabilities",
)
_BY_EPISODE = ("groups", "offline", "first_rewards", "final_observed")


def select_episodes(buffer: ReplayBuffer, chosen: np.ndarray) -> ReplayBuffer:
    """The flagged episodes, scaled afresh. Labels and bounds stay those of the whole log."""
    rows = np.repeat(chosen, buffer.episode_lengths)
    parts = {
        name: array[flags]
        for names, flags in ((_BY_ROW, rows), (_BY_EPISODE, chosen))
        for name in names
        if (array := getattr(buffer, name)) is not None
    }
    return buffer.replace(
        **parts,
        episode_bounds=np.append(0, buffer.episode_lengths[chosen].cumsum()).astype(np.int32),
        scaling=buffer.scaling.refit(parts["observations"], parts["rewards"]),
    )


def unconfounded_part(buffer: ReplayBuffer, assume_unconfounded: bool) -> ReplayBuffer:
    """Without offline episodes, whose agent saw more than the log holds."""
    if buffer.offline is None or not buffer.offline.any() or assume_unconfounded:
        return buffer
    if buffer.offline.all():
        raise InputError(
            f"{buffer.name}: every episode is offline, so its actions may be confounded. Add online episodes, see "
            "the bounds of the command confounding, or pass --assume-unconfounded."
        )
    logger.warning("%s offline episode(s) are left out, as they may be confounded.", f"{buffer.offline.sum():,}")
    return select_episodes(buffer, ~buffer.offline)


def sampling_units(buffer: ReplayBuffer) -> np.ndarray:
    """By episode, the number from 0 of the independent unit that it belongs to: its group, or else itself."""
    return np.arange(buffer.episodes) if buffer.groups is None else np.unique_inverse(buffer.groups).inverse_indices
