"""The learner protocol. A learner knows nothing of seeds, devices or disks."""

import logging
from typing import Any, ClassVar, TypeAlias

import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import check_bellman_targets
from jaxrl_offline.data.inspection import outlying_rewards
from jaxrl_offline.data.names import listed
from jaxrl_offline.data.naming import column_names
from jaxrl_offline.errors import InputError
from jaxrl_offline.policies import Policy
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import Fraction

Metrics: TypeAlias = dict[str, Array]


class Learner(PyTreeNode):
    """A frozen dataclass that is its own config. Numeric settings are leaves; those that change shapes are static.

    `init`, `step`, `measure`, `finish`, `policy` and `critic` are pure. State holds arrays only. `inputs` is one
    trial's read-only data, which is rebuilt on resume and never checkpointed.
    """

    name: ClassVar[str]
    action_kinds: ClassVar[tuple[str, ...]]
    chunk_steps: ClassVar[int] = 1000
    """Default number of steps in one compiled call, and so between two rows of metrics."""
    bootstraps: ClassVar[bool] = True
    """Whether it makes Bellman targets, which not every log can give."""

    gamma: Fraction = 0.99
    """The discount."""

    def default_steps(self) -> int:
        """How long to train when the user does not say."""
        raise NotImplementedError

    def check(self, buffer: ReplayBuffer) -> None:
        """Refuse data that this learner cannot use. Runs on the host, before anything is written."""
        if buffer.action_space.kind not in self.action_kinds:
            raise InputError(
                f'{buffer.name} has {buffer.action_space.kind} actions, but "{self.name}" needs '
                f"{' or '.join(self.action_kinds)} ones."
            )
        if self.bootstraps:
            check_bellman_targets(buffer, self.gamma)
            check_outlying_rewards(buffer)
        report_outlying_observations(buffer)

    def prepared(self, buffer: ReplayBuffer) -> ReplayBuffer:
        """Add what is worked out once from the log, on the host, and shared by all trials."""
        return buffer

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: Any) -> Any:
        raise NotImplementedError

    def step(self, key: PRNGKeyArray, state: Any, buffer: ReplayBuffer, inputs: Any) -> tuple[Any, Metrics]:
        """One update. Its scalar metrics are averaged over each chunk."""
        raise NotImplementedError

    def measure(self, state: Any, buffer: ReplayBuffer, inputs: Any) -> Metrics:
        """Metrics too costly for every step, taken at the end of each chunk."""
        return {}

    def finish(self, state: Any, buffer: ReplayBuffer, inputs: Any) -> Any:
        """Work that only the policy needs, such as planning. It precedes each checkpoint, and `step` never reads it."""
        return state

    @classmethod
    def has_finish(cls) -> bool:
        return cls.finish is not Learner.finish

    def policy(self, state: Any) -> Policy:
        raise NotImplementedError

    def critic(self, state: Any, observations: Array, actions: Array) -> Array:
        """What the learner believes that actions are worth, all in the networks' units. Optional."""
        raise NotImplementedError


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
