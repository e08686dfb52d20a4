"""`rollout` measures what a run's policies earn in a simulator."""

import itertools
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import SkipValidation
from scipy.special import stdtrit

from jaxrl_offline.data.scaling import Scaling, scaling_in
from jaxrl_offline.draws import seed_key
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners import Learner
from jaxrl_offline.policies import Policy
from jaxrl_offline.runs.ranking import Ranking, SeedMean, is_sweep, mean_over_seeds, ranking, with_ties
from jaxrl_offline.runs.record import RunRecord
from jaxrl_offline.runs.run import Run, Trial, resolve_objective, scaling_of, trials_and_policies
from jaxrl_offline.settings import UNCHECKED, Count, Fraction, Seed, validating
from jaxrl_offline.trials.chunk import Row

logger = logging.getLogger(__name__)

FIRST_EPISODE = 1_000_000
"""The default seed of a rollout's first episode. Rollouts during training, which pick checkpoints, start at 0."""
RANDOM_AND_EXPERT = {
    "HalfCheetah": (-280.178953, 12135.0),
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
}
"""D4RL's reference returns, which score 0 and 100."""
D4RL_HORIZON = 1000


@dataclass(frozen=True)
class RolloutTrial(Trial):
    """This is one trial's result in a rollout. A trial that failed in training has None for every figure."""

    mean_return: float | None = None
    mean_discounted_return: float | None = None
    discounted_standard_error: float | None = None
    """The standard error of `mean_discounted_return`, from the spread between episodes."""
    normalized_score: float | None = None
    """The D4RL score, for the tasks that have one."""
    critic_estimate: float | None = None
    """What the learner's own critic expects `mean_discounted_return` to be."""
    standard_error: float | None = None
    """The standard error of `mean_return`."""


@dataclass(frozen=True)
class Rollout:
    """A rollout holds each trial's returns in a simulator, and their means over seeds."""

    env: str
    episodes: int
    gamma: float
    horizon: int
    trials: list[RolloutTrial]
    mean_return: SeedMean | None
    mean_discounted_return: SeedMean | None
    normalized_score: SeedMean | None
    ranking: Ranking | None
    """A sweep's settings in order. It stands in place of the three means over seeds, which are then None."""
    minimize: bool = False
    """Whether the policies were trained for the lowest return."""


@validating
def rollout(
    subject: Annotated[Run | Policy, UNCHECKED],
    env: Any = None,
    *,
    episodes: Count = 20,
    gamma: Fraction | None = None,
    horizon: SkipValidation[float | None] = None,
    seed: Seed = FIRST_EPISODE,
) -> Rollout:
    """Play every healthy trial of a run, or one policy, on the same episodes of a simulator.

    Args:
        subject: A run or a policy.
        env: A Gymnasium id, a function that makes a Gymnasium environment, or a pure JAX environment with the interface
            of gymnax, alone or paired with its parameters. By default the run's.
        episodes: How many episodes each trial plays.
        gamma: The discount. By default the run's. A sweep is ranked by undiscounted return unless this is given.
        horizon: The most steps in an episode. By default the time limit of the run's log, or else the environment's,
            which `math.inf` also asks for.
        seed: Episodes are reset with `seed`, `seed + 1` and so on.
    """
    from jaxrl_offline.envs.spaces import check_spaces, step_limit
    from jaxrl_offline.envs.users_envs import given_env, stored_env

    trials, policies = trials_and_policies(subject)
    record = subject.record if isinstance(subject, Run) else None
    if env:
        env = given_env(env)
    elif record and record.settings.env:
        env = stored_env(record.settings.env)
    else:
        raise InputError("No environment is known for this policy. Name one with --env.")
    scaling = scaling_of(subject)
    if record and scaling:
        check_spaces(env, scaling, owner="the run")
        if record.settings.env not in (None, env):
            logger.warning("The run was trained for %s, and plays %s.", record.settings.env, env)
        if record.settings.env and record.settings.rollout_every and seed < record.settings.rollout_episodes:
            logger.warning("Training played these episodes too, so they flatter a checkpoint that was chosen by them.")
    objective = resolve_objective(subject, gamma, horizon, record.data.time_limit if record else None)
    horizon = objective.horizon or step_limit(env)

    def trained(trial: int) -> tuple[Learner, Any] | None:
        return (subject.learner_of(trial), subject.state(trial)) if isinstance(subject, Run) else None

    results = _play(policies, trained, env, range(seed, seed + episodes), horizon, lambda trial: objective.gamma)
    rows = [RolloutTrial(**asdict(trial), **results.get(trial.trial, {})) for trial in trials]

    def mean_of(name: str) -> SeedMean | None:
        mean = mean_over_seeds([getattr(row, name) for row in rows])
        return None if is_sweep(subject) or mean.mean is None else mean

    return Rollout(
        env=env,
        episodes=episodes,
        gamma=objective.gamma,
        horizon=horizon,
        trials=rows,
        mean_return=mean_of("mean_return"),
        mean_discounted_return=mean_of("mean_discounted_return"),
        normalized_score=mean_of("normalized_score"),
        ranking=_ranking(subject, rows, episodes, discounted=gamma is not None and gamma < 1),
        minimize=bool(scaling and scaling.minimize),
    )


def _ranking(subject: Run | Policy, rows: list[RolloutTrial], episodes: int, discounted: bool) -> Ranking | None:
    values = [row.mean_discounted_return if discounted else row.mean_return for row in rows]
    errors = [row.discounted_standard_error if discounted else row.standard_error for row in rows]
    margins = [error and error * float(stdtrit(episodes - 1, 0.975)) for error in errors]
    result = ranking(subject, "discounted return" if discounted else "return", values)
    return result and with_ties(result, margins)


def tracked_metrics(record: RunRecord, trained: Mapping[int, tuple[Learner, Any]]) -> dict[int, Row]:
    """Play a rollout during training, of the trials whose learner and state are given.

    Each trial has its own discount, which is the one that its critic estimates.
    """
    from jaxrl_offline.envs.spaces import step_limit

    env, episodes = record.settings.env, range(record.settings.rollout_episodes)
    assert env
    horizon = record.data.time_limit or step_limit(env)
    # One state at a time goes to the device, where only its policy stays: together they may not fit.
    policies = {trial: learner.policy(jax.device_put(state)) for trial, (learner, state) in trained.items()}
    results = _play(policies, trained.get, env, episodes, horizon, lambda trial: trained[trial][0].gamma)
    for result in results.values():
        result.pop("standard_error", None)
        result.pop("discounted_standard_error", None)
    return results


def _play(
    policies: Mapping[int, Policy],
    learner_and_state: Callable[[int], tuple[Learner, Any] | None],
    env: str,
    episodes: range,
    horizon: int,
    gamma_of: Callable[[int], float],
) -> dict[int, dict[str, Any]]:
    """Play the policies, and return for each trial those fields of `RolloutTrial` that have a value."""
    from jaxrl_offline.envs.jax_simulation import simulate_in_jit
    from jaxrl_offline.envs.simulation import MAX_OPEN_ENVS, simulate
    from jaxrl_offline.envs.users_envs import jax_env_of

    def batch_of(trial: int) -> Any:
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(policies[trial])]
        return jax.tree.structure(policies[trial]), shapes, gamma_of(trial), trial // MAX_OPEN_ENVS

    results = {}
    for (*_, gamma, _), members in itertools.groupby(policies, batch_of):
        batch = list(members)
        players = [policies[trial] for trial in batch]
        if pure := jax_env_of(env):
            played = simulate_in_jit(players, pure, episodes, gamma, horizon)
        else:
            played = simulate(players, env, episodes, gamma, horizon)
        for row, trial in enumerate(batch):
            mean_return, discounted = float(played.returns[row].mean()), played.discounted_returns[row]
            result = results[trial] = {"mean_return": mean_return, "mean_discounted_return": float(discounted.mean())}
            if len(episodes) > 1:
                result["standard_error"] = float(played.returns[row].std(ddof=1) / np.sqrt(len(episodes)))
                result["discounted_standard_error"] = float(discounted.std(ddof=1) / np.sqrt(len(episodes)))
            if (score := normalized_score(env, horizon, mean_return)) is not None:
                result["normalized_score"] = score
            learner, state = learner_and_state(trial) or (None, None)
            # A critic works in the networks' units, so without its scaling there is no estimate in the user's.
            scaling = scaling_in((policies[trial], state))
            knows_ends = not np.isnan(played.last_discounts[row]).any()
            if learner and learner.defines("critic") and gamma == learner.gamma and scaling and knows_ends:
                estimates = _critic_estimates(learner, state, scaling, *played.endpoints(row))
                result["critic_estimate"] = scaling.reward_sign * float(np.mean(np.asarray(estimates, float)))
    return results


@jax.jit
def _critic_estimates(
    learner: Learner,
    state: object,
    scaling: Scaling,
    first_observations: Array,
    first_actions: Array,
    last_observations: Array,
    last_discounts: Array,
) -> Float[Array, " episodes"]:
    """Return the critic's estimate of each episode's return, less what it expects after a time-out."""
    policy = learner.policy(state)

    def value(observations: Array, actions: Array) -> Array:
        return learner.critic(state, scaling.standardize(observations), scaling.action_space.encode(actions))

    last_actions = jax.vmap(lambda row: policy.decide(policy.start(row), seed_key(0)))(last_observations)
    later = value(last_observations, last_actions)
    later = jnp.where(last_discounts > 0, last_discounts * later, 0)
    return (value(first_observations, first_actions) - later) * scaling.reward_unit


def d4rl_references(env_id: str, horizon: int) -> tuple[float, float] | None:
    """Return the returns that D4RL scores 0 and 100, or None if it has none for this task and horizon."""
    return RANDOM_AND_EXPERT.get(re.sub(r"-v\d+$", "", env_id)) if horizon == D4RL_HORIZON else None


def normalized_score(env_id: str, horizon: int, mean_return: float) -> float | None:
    """Return the D4RL score of a mean return, or None unless D4RL has reference returns for this task and horizon."""
    if (references := d4rl_references(env_id, horizon)) is None:
        return None
    random, expert = references
    return 100 * (mean_return - random) / (expert - random)
