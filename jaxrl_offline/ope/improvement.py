"""`improve`: train candidates on some episodes, choose on others, and test the one choice once on the rest."""

import logging
import os
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import check_bellman_targets, check_first_states, logged_value, time_limit
from jaxrl_offline.data.loading import Data, as_buffer
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.data.subsets import sampling_units, select_episodes, unconfounded_part
from jaxrl_offline.data.summary import fingerprint
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners import Learner
from jaxrl_offline.ope.assessment import Assessment
from jaxrl_offline.ope.behaviour import Behaviour
from jaxrl_offline.ope.candidates import families
from jaxrl_offline.ope.estimators import MARKOV, TRAJECTORY, logged_estimate
from jaxrl_offline.ope.evidence import Evidence
from jaxrl_offline.ope.judgement import Request, judge
from jaxrl_offline.ope.results import Estimate, EvaluatedTrial, Overlap, Sensitivity, assumptions
from jaxrl_offline.ope.target_sources import policy_target
from jaxrl_offline.ope.verdict import verdict_on
from jaxrl_offline.ope.view import PolicyView
from jaxrl_offline.policies import Policy
from jaxrl_offline.runs.config import RunSettings
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.objective import Objective, resolve_objective
from jaxrl_offline.runs.run import Run
from jaxrl_offline.runs.training import train
from jaxrl_offline.settings import validated

logger = logging.getLogger(__name__)

RESULTS = "improvement.json"
PARTS = ("training", "training", "validation", "test", "test")
ROBUST = (TRAJECTORY[0], MARKOV[0])


@dataclass(frozen=True)
class Improvement:
    verdict: str
    """`better`, `not_better` or `inconclusive`."""
    reason: str
    episodes_needed: int | None
    """If inconclusive, roughly how large a log would settle it. None if more of the same would not."""
    gamma: float
    horizon: int | None
    baseline: Estimate
    candidate: Estimate
    gain: Estimate
    """These three are from the test episodes."""
    chosen: str
    estimator: str | None
    overlap: Overlap
    sensitivity: Sensitivity | None
    propensities: str
    episodes: dict[str, int]
    validation_gains: dict[str, Estimate]
    """By candidate. The chosen one's is flattered by the choice."""
    assumption: str
    run: Run = field(compare=False)
    """Holds the policy that was tested."""

    def as_json(self) -> dict[str, Any]:
        return asdict(replace(self, run=str(self.run.path)))  # type: ignore[arg-type]


def improve(
    data: ReplayBuffer | Data,
    *,
    gamma: float | None = None,
    horizon: float | None = None,
    assume_unconfounded: bool = False,
    steps: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Improvement:
    """Look for a policy that beats the logged return, and say whether the log shows that it does.

    `seed` fixes the split and the training, and `steps` is the budget of each network.
    """
    settings = validated(RunSettings(first_seed=seed, steps=steps))
    whole = as_buffer(data)
    buffer = unconfounded_part(whole, assume_unconfounded).replace(offline=None, part_of=fingerprint(whole))
    objective = resolve_objective(None, gamma, horizon, time_limit(buffer))
    _check(buffer, objective, RunFolder.for_output(out))
    units = sampling_units(buffer)
    parts = np.resize(PARTS, units.max() + 1)[np.random.default_rng(seed).permutation(units.max() + 1)][units]

    def behaviour_in(part: str) -> Behaviour:
        return Behaviour(Evidence(select_episodes(buffer, parts == part), objective, seed))

    def trained(learner: Learner, episodes: np.ndarray, steps: int, **options: Any) -> Run:
        return train(
            learner, select_episodes(buffer, episodes), first_seed=seed, steps=steps, progress=progress, **options
        )

    validation, gains, recipes = behaviour_in("validation"), {}, {}
    for family in families(select_episodes(buffer, parts == "training"), objective, settings.steps):
        run = trained(next(iter(family.members.values())), parts == "training", family.steps)
        for name, learner in family.members.items():
            if run.trials[0].status != "failed":
                gains[name], recipes[name] = (
                    _gain(_judged(learner.policy(run.state()), validation)),
                    (learner, family.steps),
                )
    chosen = max(gains, key=lambda name: _promise(gains[name]))

    logger.info("Chose %s. Training it again with the validation episodes, and testing it.", chosen)
    run = trained(recipes[chosen][0], parts != "test", recipes[chosen][1], out=out)
    test = behaviour_in("test")
    tested = _judged(run.policy(), test, sensitivity=True)
    verdict, reason, needed = verdict_on(_gain(tested), tested.overlap, buffer.episodes)
    assumption = assumptions(test.source, [tested.primary])
    result = Improvement(
        verdict=verdict,
        reason=f"{reason} {assumption}",
        episodes_needed=needed,
        gamma=objective.gamma,
        horizon=objective.horizon,
        baseline=logged_estimate(test.evidence),
        candidate=tested.estimates[tested.primary or ROBUST[-1]],
        gain=_gain(tested),
        chosen=chosen,
        estimator=tested.primary,
        overlap=tested.overlap,
        sensitivity=tested.sensitivity,
        propensities=test.source,
        episodes={part: int((parts == part).sum()) for part in PARTS},
        validation_gains=gains,
        assumption=assumption,
        run=run,
    )
    if out is not None:
        RunFolder(out).write_json(RESULTS, result.as_json())
    return result


def _check(buffer: ReplayBuffer, objective: Objective, folder: RunFolder | None) -> None:
    if not isinstance(buffer.action_space, Discrete):
        raise InputError(
            f"{buffer.name} has continuous actions, but improve needs discrete ones. Use train and evaluate."
        )
    check_first_states(buffer)
    check_bellman_targets(buffer, objective.gamma, objective.horizon)
    if logged_value(buffer, objective.gamma, objective.horizon) is None:
        cut = buffer.episode_lengths[:-1][~buffer.terminated[buffer.last_rows[:-1]]]
        raise InputError(
            f"{buffer.name}: time-outs hide part of the logged return, so there is nothing to compare with. Pass "
            f"--horizon {cut.min(initial=buffer.steps)}, or --episode-end terminal if the episodes really end there. "
            "Otherwise use train and evaluate, whose Markov estimators continue past time-outs."
        )
    if (units := sampling_units(buffer).max() + 1) < 2 * len(PARTS):
        raise InputError(f"{buffer.name} has {units} episode(s) or group(s). Splitting it needs {2 * len(PARTS)}.")
    if folder and (stored := folder.earlier_record_unless_free()) and stored.data.part_of != buffer.part_of:
        raise InputError(f"{folder.path} holds a run that improve did not make from this log. Choose another --out.")


def _judged(policy: Policy, behaviour: Behaviour, sensitivity: bool = False) -> EvaluatedTrial:
    evidence = behaviour.evidence
    target = policy_target(policy, evidence, PolicyView(evidence.buffer.action_space), evidence.seed)
    return EvaluatedTrial(
        0, None, {}, "ok", **judge(Assessment(behaviour, target), Request(ROBUST, sensitivity=sensitivity))
    )


def _gain(trial: EvaluatedTrial) -> Estimate:
    last = trial.estimates[ROBUST[-1]]
    return trial.gain or Estimate(refused=last.refused or last.withheld)


def _promise(gain: Estimate) -> float:
    """The lower end that the test would find, as it has more episodes. Ties go to the more cautious candidate."""
    if gain.value is None or gain.low is None:
        return -np.inf
    return gain.value - (gain.value - gain.low) * (PARTS.count("validation") / PARTS.count("test")) ** 0.5
