"""`collect`: log a policy in a simulator."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.writing import Destination
from jaxrl_offline.errors import InputError
from jaxrl_offline.policies import Policy
from jaxrl_offline.runs.progress_bar import progress_bar
from jaxrl_offline.runs.run import Run, one_policy, scaling_of
from jaxrl_offline.settings import Count, Fraction, NonNegative, Seed, validated

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Settings:
    steps: Count | None
    episodes: Count | None
    seed: Seed
    noise: NonNegative
    epsilon: Fraction
    time_limit: Count | None


def collect(
    env: str,
    policy: Run | Policy | Callable[[Any], Any] | None = None,
    *,
    steps: int | None = None,
    episodes: int | None = None,
    seed: int = 0,
    noise: float = 0.0,
    epsilon: float = 0.0,
    time_limit: int | None = None,
    trial: int | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> ReplayBuffer:
    """Log `steps` steps or `episodes` episodes of a Gymnasium environment. Without a policy, actions are uniform.

    A function takes the environment's observation, and gives an action or the probabilities of discrete ones.
    `noise` is the standard deviation of Gaussian noise, and `epsilon` the chance of a uniform action.
    """
    from jaxrl_offline.envs.behaviour import Behaviour
    from jaxrl_offline.envs.recording import record
    from jaxrl_offline.envs.spaces import check_spaces, make_env

    settings = validated(_Settings(steps, episodes, seed, noise, epsilon, time_limit))
    if (steps is None) == (episodes is None):
        raise InputError("Say how much to collect, with either --steps or --episodes.")
    destination = None if out is None else Destination.of(out)
    if isinstance(policy, Run | Policy):
        if scaling := scaling_of(policy):
            check_spaces(env, scaling, owner="the policy")
        policy = one_policy(policy, trial)
    elif policy is not None and not callable(policy):
        raise InputError(f"The policy must be a Run, a Policy, a function or None, not {type(policy).__name__}.")

    unit = "step" if steps else "episode"
    with make_env(env, settings.time_limit) as simulator:
        behaviour = Behaviour(policy, simulator, settings.noise, settings.epsilon, settings.seed)
        with progress_bar(progress, desc="collecting", total=settings.steps or settings.episodes, unit=unit) as bar:
            buffer = record(simulator, behaviour, settings.steps, settings.episodes, settings.seed, bar.update)
        if buffer.propensities is None:
            logger.info("Propensities are not defined for this policy and noise, so none are recorded.")
        if destination:
            destination.write(buffer, simulator)
            logger.info("Wrote %s.", destination.path)
            if buffer.scaling.category_shares and not destination.minari_id:
                logger.info("The file does not say which observations are categories: read it with --categorical.")
    return buffer
