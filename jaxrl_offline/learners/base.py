"""The learner protocol. A learner knows nothing of seeds, devices or disks."""

from __future__ import annotations

import inspect
import logging
from typing import Any, ClassVar, Generic, Self, TypeAlias, TypeVar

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
from jaxrl_offline.settings import DocstringWithSettings, Fraction
from jaxrl_offline.user_code import name_of

logger = logging.getLogger(__name__)

Metrics: TypeAlias = dict[str, Array]
State = TypeVar("State")
"""The pytree of arrays that a learner trains, and that checkpoints hold."""

MAX_REWARD_FLATTENING = 1e4
"""The most by which outliers may raise the rewards' size. Beyond it, float32 rounds the other rewards' errors away."""


class Learner(PyTreeNode, Generic[State]):
    """A learner is an algorithm together with its settings, as a frozen dataclass.

    A subclass declares `action_kinds` and its settings, and defines `init`, `step` and `policy`. Numeric settings are
    pytree leaves, so a sweep over them compiles once. Declare those that change shapes or control flow with `static`.

    Training calls `check`, `resolved` and `prepared` on the host. All the other methods are pure, and may be used
    under `jit`, `vmap` and `scan`:

    ```python
    data = learner.prepared(log)
    state = learner.init(key, data)
    state, metrics = learner.step(key, state, data)
    policy = learner.policy(learner.finish(state, data))
    ```
    """

    name: ClassVar[str]
    """What messages call the learner. It is never inherited: without one, a class is named `MODULE:CLASS`."""
    action_kinds: ClassVar[tuple[str, ...]]
    """The actions that the learner supports: "discrete", "continuous" or both."""
    chunk_steps: ClassVar[int] = 1000
    """The default number of steps in one compiled call, and so between two rows of metrics."""
    bootstraps: ClassVar[bool] = True
    """True if the learner makes Bellman targets, which not every log can give."""
    deconfounds: ClassVar[bool] = False
    """True if the learner allows for what the agent of offline episodes saw and the log does not hold."""
    learns_online: ClassVar[bool] = False
    """True if `train_online` may use the learner as an agent, which gathers its own data."""
    needs_whole_log: ClassVar[bool] = False
    """True if the learner cannot follow a log that grows during training."""
    takes_images: ClassVar[bool] = False
    """True if the learner can make sense of images, as a network with an encoder does."""
    kept_on_resume: ClassVar[tuple[str, ...]] = ()
    """The settings that `resolved` chooses at some cost. A resumed run takes them from its folder instead."""
    kept_on_warm_start: ClassVar[tuple[str, ...]] = ()
    """The settings that a warm start may not change, besides those that shape the state."""

    gamma: Fraction = 0.99
    """The discount."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options | {"kw_only": True})  # Inheritance decides their order, so nobody knows it.
        cls.__doc__ = DocstringWithSettings(cls.__doc__)  # type: ignore[assignment]
        if "name" not in vars(cls):
            cls.name = name_of(cls)
        declared = {name for base in cls.__mro__ for name in inspect.get_annotations(base)}
        for name, value in vars(cls).items():
            if isinstance(value, int | float | tuple) and name[0].islower() and name not in declared:
                kind = type(value).__name__
                raise InputError(
                    f'{cls.__name__} sets "{name}" without a type, so it would not be a setting. Write '
                    f'"{name}: {kind} = ..." for a setting, or "{name}: ClassVar[{kind}] = ..." for a constant.'
                )

    def default_steps(self) -> int:
        """Return how many steps to train for when the user does not say."""
        raise InputError(f'"{self.name}" does not define default_steps. Define it, or pass --steps (steps= in Python).')

    def check(self, buffer: ReplayBuffer) -> None:
        """Refuse a log that this learner cannot use, with an `InputError`. It runs before anything is written."""
        if buffer.action_space.kind not in self.action_kinds:
            raise InputError(
                f'{buffer.name} has {buffer.action_space.kind} actions, but "{self.name}" needs '
                f"{' or '.join(self.action_kinds)} ones."
            )
        if not self.takes_images:
            own = "" if self.is_shipped() else " If yours encodes them, set takes_images = True."
            buffer.refuse_images(f'"{self.name}"', f"Use a neural learner, such as iql.{own}")
        if self.bootstraps:
            check_bellman_targets(buffer, self.gamma)
            check_outlying_rewards(buffer)
        report_outlying_observations(buffer)

    def resolved(self, buffer: ReplayBuffer, time_limit: int | None = None) -> Self:
        """Return the learner with a value for each setting that was left to be chosen from the log.

        Args:
            buffer: The log.
            time_limit: The most steps that an episode has in the run's simulator, if it has one.
        """
        return self

    def prepared(self, buffer: ReplayBuffer) -> Any:
        """Return what `init` and `step` read: the log itself, or any pytree of arrays that is worked out from it.

        It runs on the host. Trials that differ only in numeric settings share the result, so it may read only static
        settings.
        """
        return buffer

    def init(self, key: PRNGKeyArray, buffer: Any, inputs: Any = None) -> State:
        """Return the state before the first step.

        Args:
            key: The source of all randomness.
            buffer: What `prepared` returned.
            inputs: One trial's own read-only data, which is never checkpointed. `train` passes None.
        """
        raise NotImplementedError

    def step(self, key: PRNGKeyArray, state: State, buffer: Any, inputs: Any = None) -> tuple[State, Metrics]:
        """Make one update.

        Args:
            key: The source of all randomness, new at each step.
            state: What `init` or the last step returned.
            buffer: What `prepared` returned.
            inputs: As in `init`.

        Returns:
            The next state, with the same structure, shapes and types, and scalar metrics by name. Training averages
            the metrics over each chunk of steps.
        """
        raise NotImplementedError

    def policy(self, state: State) -> Policy:
        """Return the policy that a state stands for. Call `finish` on the state first."""
        raise NotImplementedError

    def measure(self, state: State, buffer: Any, inputs: Any = None) -> Metrics:
        """Return the metrics that are too costly for every step. Training takes them at the end of each chunk."""
        return {}

    def finish(self, state: State, buffer: Any, inputs: Any = None) -> State:
        """Do the work that only the policy needs, such as planning.

        Training calls it before each checkpoint and carries on from the result, so `step` must not read what it sets.
        """
        return state

    def critic(self, state: State, observations: Array, actions: Array) -> Array:
        """Return the learner's own Q values, with everything in the networks' units. Defining it is optional."""
        raise NotImplementedError

    def caveat(self) -> str | None:
        """Return a warning that should go with this learner's predictions, if its settings call for one."""
        return None

    @classmethod
    def defines(cls, method: str) -> bool:
        """Return whether the learner has its own version of a method of the protocol, such as "finish" or "critic"."""
        return getattr(cls, method) is not getattr(Learner, method)

    @classmethod
    def is_shipped(cls) -> bool:
        """Return whether the class is part of this package, and not a user's own."""
        return cls.__module__.startswith("jaxrl_offline.")

    def _runs_users_code(self) -> bool:
        return not self.is_shipped()


def report_outlying_observations(buffer: ReplayBuffer) -> None:
    """Warn of the observation columns whose outliers the scaling compresses."""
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
