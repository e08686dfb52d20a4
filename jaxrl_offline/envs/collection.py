"""`collect` logs a policy's episodes in a simulator."""

import logging
import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import SkipValidation

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.io.writing import Destination
from jaxrl_offline.errors import InputError, suggest
from jaxrl_offline.policies import Policy
from jaxrl_offline.progress import progress_bar
from jaxrl_offline.runs.run import Run, one_policy, scaling_of
from jaxrl_offline.settings import UNCHECKED, Count, Fraction, NonNegative, Seed, validating
from jaxrl_offline.signals import deferred_signals

logger = logging.getLogger(__name__)


@validating
def collect(
    env: Any,
    policy: Annotated[Run | Policy | Callable[[Any], Any] | str | None, UNCHECKED] = None,
    *,
    steps: Count | None = None,
    episodes: Count | None = None,
    seed: Seed = 0,
    noise: NonNegative = 0.0,
    epsilon: Fraction = 0.0,
    time_limit: Count | None = None,
    regime: Literal["offline", "online"] | None = None,
    trial: SkipValidation[int | None] = None,
    out: SkipValidation[str | os.PathLike[str] | None] = None,
    progress: bool = True,
) -> ReplayBuffer:
    """Log a policy in a Gymnasium environment, for a number of either steps or episodes.

    Args:
        env: The name of one of `TASKS`, or any environment that `rollout` takes.
        policy: A run, a policy, or a function from the environment's observation to an action or to the probabilities
            of discrete ones. A name stands for one of a task's experts, who see the hidden state and so log offline
            episodes. Without a policy, actions are uniform.
        steps: How many steps to log.
        episodes: How many episodes to log.
        seed: Fixes the episodes and the noise.
        noise: The standard deviation of Gaussian noise on continuous actions, in their own units.
        epsilon: The chance of a uniform action at each step.
        time_limit: The most steps in an episode. By default the environment's limit.
        regime: Marks the episodes as offline or online, for the causal learner.
        trial: Which of a run's trials to play, if it has several.
        out: An HDF5 file, a table, or a Minari id or folder to write. Ctrl-C and SIGTERM then take effect once the
            steps so far are written.
        progress: Whether to show a progress bar.

    Returns:
        The log, with the propensities of its actions where those are defined.
    """
    from jaxrl_offline.data.structured import FlatObservations
    from jaxrl_offline.envs.behaviour import Behaviour
    from jaxrl_offline.envs.recording import record
    from jaxrl_offline.envs.spaces import check_spaces, make_env
    from jaxrl_offline.envs.task_env import Expert
    from jaxrl_offline.envs.users_envs import given_env

    env = given_env(env)
    if (steps is None) == (episodes is None):
        raise InputError("Say how much to collect, with either --steps or --episodes.")
    destination = None if out is None else Destination.of(out)
    if isinstance(policy, Run | Policy):
        if scaling := scaling_of(policy):
            check_spaces(env, scaling, owner="the policy")
        policy = one_policy(policy, trial)
    elif not isinstance(policy, str | None) and not callable(policy):
        raise InputError(f"The policy must be a Run, a Policy, a function or a name, not {type(policy).__name__}.")

    unit = "step" if steps else "episode"
    signals = deferred_signals() if destination else nullcontext(list[int]())
    with make_env(env, time_limit) as simulator, signals as stops:
        if destination and FlatObservations(simulator.observation_space).has_images:
            destination.check_holds_images()
        acting, regime = _policy_and_regime(policy, regime, simulator.unwrapped)
        behaviour = Behaviour(acting, simulator, noise, epsilon, seed)
        with progress_bar(progress, desc="collecting", total=steps or episodes, unit=unit) as bar:
            buffer = record(simulator, behaviour, steps, episodes, seed, bar.update, lambda: bool(stops))
        if regime:
            buffer = buffer.replace(offline=np.full(buffer.episodes, regime == "offline"))
        if isinstance(acting, Expert):  # They depend on the hidden state, so a real log would not have them.
            buffer = buffer.replace(propensities=None)
        elif buffer.propensities is None:
            logger.info("Propensities are not defined for this policy and noise, so none are recorded.")
        if destination:
            destination.write(buffer, simulator)
            logger.info("Wrote %s.", destination.path)
            if (done := buffer.steps if steps else buffer.episodes) < (asked := steps or episodes or 0):
                logger.warning(
                    "Stopped after %s of %s %ss, which the log holds. For more, collect with another --seed and "
                    "--out, and give --data both logs.",
                    f"{done:,}",
                    f"{asked:,}",
                    unit,
                )
            if buffer.scaling.category_shares and not destination.minari_id:
                logger.info("The file does not say which observations are categories: read it with --categorical.")
    return buffer


def _policy_and_regime(policy: Any, regime: Any, env: Any) -> tuple[Any, Any]:
    from jaxrl_offline.envs.task_env import Expert, TaskEnv

    experts = env.task.experts if isinstance(env, TaskEnv) else {}
    if policy is None and regime == "offline":
        policy = next(iter(experts), None)
        if policy:
            logger.info('Logging the expert "%s".', policy)
    if policy == "random" and (regime != "offline" or policy not in experts):
        policy = None
    if not isinstance(policy, str):
        return policy, regime or ("online" if isinstance(env, TaskEnv) else None)
    if policy not in experts:
        raise InputError(
            f'The policy "{policy}" is not a run\'s folder, a FILE.py:FUNCTION or an expert of this environment. '
            + suggest(policy, {"random", *experts})
        )
    if regime == "online":
        raise InputError(f'The expert "{policy}" sees the hidden state, so its episodes are offline, not online.')
    return Expert(env, policy), "offline"
