"""What a log's online episodes can and cannot correct."""

import logging
from collections.abc import Sequence

import numpy as np

from jaxrl_offline.causal.agreement import start_p_value
from jaxrl_offline.causal.coding import CodedLog
from jaxrl_offline.causal.packing import spans
from jaxrl_offline.data.names import listed
from jaxrl_offline.errors import InputError

logger = logging.getLogger(__name__)

DIFFERENT_STARTS = 0.001
"""The p-value below which the regimes are said to start differently."""


def pairs_in(log: CodedLog, episodes: np.ndarray) -> np.ndarray:
    """By observation and action, whether these episodes hold the pair."""
    positions = spans(log.bounds[episodes], log.bounds[episodes + 1] - log.bounds[episodes] - 1)
    pairs = np.zeros((log.alphabet.sizes[0], log.action_count), bool)
    pairs[log.observations[positions], log.actions[positions]] = True
    return pairs


def check_has_online(log: CodedLog, episodes: np.ndarray, name: str) -> None:
    if log.offline[episodes].all():
        raise InputError(
            f"{name} has only offline episodes, from which the effect of an action is not identified. Add online "
            "episodes. Until then, the command confounding gives the bounds that this log supports."
        )


def check_overlap(log: CodedLog, name: str, action_labels: Sequence[object]) -> None:
    offline, online = pairs_in(log, np.flatnonzero(log.offline)), pairs_in(log, np.flatnonzero(~log.offline))
    if (start_p_value(log, np.arange(len(log.offline)), np.random.default_rng(0)) or 1) < DIFFERENT_STARTS:
        if not (offline.any(axis=1) & online.any(axis=1)).any():
            raise InputError(
                f"{name}: offline and online episodes share no observation, so the online ones cannot correct the "
                "offline ones. Check that both spell their observations alike."
            )
        logger.warning("Offline and online episodes differ in how they start. The model assumes that they start alike.")
    if untried := [label for label, tried in zip(action_labels, online.T, strict=True) if not tried.any()]:
        message = "No online episode tries the action(s) %s, so what the model says of them is not identified."
        logger.warning(message, listed(untried))
    elif count := (offline & ~online).sum():
        message = "%d of %d offline pairs of observation and action never occur online, so are not identified."
        logger.warning(message, count, offline.sum())
