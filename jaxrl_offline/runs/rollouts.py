"""`rollout`: what a run's policies earn in a simulator."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from jaxrl_offline.envs.reference_returns import normalized_score
from jaxrl_offline.errors import InputError
from jaxrl_offline.policies import Policy
from jaxrl_offline.runs.objective import resolve_objective
from jaxrl_offline.runs.run import Run, Trial, trials_and_policies
from jaxrl_offline.runs.statistics import SeedMean, mean_over_seeds
from jaxrl_offline.runs.tracking import claimed_returns, has_critic
from jaxrl_offline.settings import Count, Seed, validated


@dataclass(frozen=True)
class RolloutTrial(Trial):
    mean_return: float | None = None
    mean_discounted_return: float | None = None
    discounted_standard_error: float | None = None
    """Of `mean_discounted_return`, from the spread between episodes."""
    normalized_score: float | None = None
    critic_estimate: float | None = None
    """What the learner's own critic expects `mean_discounted_return` to be."""


@dataclass(frozen=True)
class Rollout:
    env: str
    episodes: int
    gamma: float
    horizon: int
    trials: list[RolloutTrial]
    mean_return: SeedMean
    mean_discounted_return: SeedMean
    normalized_score: SeedMean | None


@dataclass(frozen=True)
class _Episodes:
    episodes: Count
    seed: Seed


def rollout(
    subject: Run | Policy,
    env: str | None = None,
    *,
    episodes: int = 20,
    gamma: float | None = None,
    horizon: float | None = None,
    seed: int = 0,
) -> Rollout:
    """Play every healthy trial on the same episodes, which are reset with `seed`, `seed + 1` and so on.

    A run supplies the defaults: its environment, its discount, and its log's time limit as the horizon. Where the
    log has no time limit, the horizon is the environment's.
    """
    from jaxrl_offline.envs.simulation import simulate
    from jaxrl_offline.envs.spaces import check_spaces, step_limit

    validated(_Episodes(episodes, seed))
    trials, policies = trials_and_policies(subject)
    record = subject.record if isinstance(subject, Run) else None
    env = env or (record.settings.env if record else None)
    if env is None:
        raise InputError("No environment is known for this policy. Name one with --env.")
    if record:
        check_spaces(env, record.data.placeholder_buffer().scaling, owner="the run")
    objective = resolve_objective(subject, gamma, horizon, record.data.time_limit if record else None)
    horizon = objective.horizon or step_limit(env)

    played = simulate(list(policies.values()), env, range(seed, seed + episodes), objective.gamma, horizon)
    results: dict[int, dict[str, Any]] = {}
    for row, trial in enumerate(policies):
        mean_return, discounted = float(played.returns[row].mean()), played.discounted_returns[row]
        results[trial] = {
            "mean_return": mean_return,
            "normalized_score": normalized_score(env, horizon, mean_return),
            "mean_discounted_return": float(discounted.mean()),
            "discounted_standard_error": float(discounted.std(ddof=1) / np.sqrt(episodes)) if episodes > 1 else None,
        }
        if isinstance(subject, Run) and has_critic(subject.learner) and objective.gamma == subject.learner.gamma:
            ends = (played.first_observations, played.first_actions, played.last_observations, played.last_discounts)
            claims = claimed_returns(subject.learner, subject.state(trial), *(each[row] for each in ends))
            results[trial]["critic_estimate"] = float(np.mean(np.asarray(claims, float)))
    rows = [RolloutTrial(**asdict(trial), **results.get(trial.trial, {})) for trial in trials]
    scores = mean_over_seeds([row.normalized_score for row in rows])
    return Rollout(
        env=env,
        episodes=episodes,
        gamma=objective.gamma,
        horizon=horizon,
        trials=rows,
        mean_return=mean_over_seeds([row.mean_return for row in rows]),
        mean_discounted_return=mean_over_seeds([row.mean_discounted_return for row in rows]),
        normalized_score=None if scores.mean is None else scores,
    )
