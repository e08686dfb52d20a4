"""`improve`: train candidates on some episodes, choose on others, and test the one choice once on the rest."""

import logging
import os
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
from pydantic import SkipValidation, TypeAdapter, ValidationError

from jaxrl_offline.data.buffer import ReplayBuffer, sampling_units, select_episodes, unconfounded_part
from jaxrl_offline.data.episodes import check_bellman_targets, check_first_states, logged_value, time_limit
from jaxrl_offline.data.fingerprints import Sketch, fingerprint
from jaxrl_offline.data.hashing import hash_arrays
from jaxrl_offline.data.io.loading import Data, as_buffer
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.errors import InputError
from jaxrl_offline.improvement.candidates import families
from jaxrl_offline.improvement.folder import OTHER_COLUMNS, check_folder, holding
from jaxrl_offline.improvement.verdict import Cost, CostLimit, promise, verdict_on
from jaxrl_offline.ope.conclusions import assumptions_text, evaluate_trial, logged_estimate
from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.ope.estimators import MOST_ROBUST
from jaxrl_offline.ope.nuisance.behaviour import BehaviourModel
from jaxrl_offline.ope.problem import OPEProblem
from jaxrl_offline.ope.results import Estimate, EvaluatedTrial, Overlap, Sensitivity
from jaxrl_offline.ope.targets.subjects import targets_of
from jaxrl_offline.ope.thresholds import MIN_UNITS_TO_SPLIT, PARTS
from jaxrl_offline.policies import Policy
from jaxrl_offline.provenance import Verdict
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.record import RunRecord
from jaxrl_offline.runs.run import Objective, Run, Trial, resolve_objective
from jaxrl_offline.runs.verdicts import RESULTS
from jaxrl_offline.runs.view import PolicyView
from jaxrl_offline.settings import Count, Finite, Fraction, Seed, validating
from jaxrl_offline.training.loop import with_defaults
from jaxrl_offline.training.offline import fit_run, train
from jaxrl_offline.trials.config import RunSettings
from jaxrl_offline.trials.protocol import checked_learner

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Improvement:
    """An improvement is the verdict of `improve`, with the figures that it rests on."""

    verdict: str
    """`better`, `not_better` or `inconclusive`."""
    reason: str
    episodes_needed: int | None
    """If inconclusive, roughly how large a log would settle it. None if more of the same would not."""
    gamma: float
    horizon: int | None
    minimize: bool
    """Whether a lower return, and so a negative gain, is better."""
    max_cost: CostLimit
    """A number, `logged`, or None for no limit."""
    baseline: Estimate
    """The logging policy's mean return on the test episodes."""
    candidate: Estimate
    """The chosen policy's mean return, estimated from the test episodes."""
    gain: Estimate
    """The candidate less the baseline, paired by episode."""
    cost: Cost | None
    """The same three estimates of the cost, if the log has costs."""
    chosen: str
    """The name of the candidate that was tested."""
    estimator: str | None
    """The primary estimator, if any had an interval."""
    overlap: Overlap
    sensitivity: Sensitivity | None
    propensities: str
    episodes: dict[str, int]
    validation_gains: dict[str, Estimate]
    """Each candidate's gain on the validation episodes. The chosen one's is flattered by the choice."""
    validation_costs: dict[str, Estimate]
    assumption: str
    step: int
    """The step of the checkpoint that was tested."""
    run: Run = field(compare=False)
    """The run that holds the tested policy."""

    def as_json(self) -> dict[str, Any]:
        """Return the result as plain values, with the run's folder in place of the run."""
        return asdict(replace(self, run=str(self.run.path)))  # type: ignore[arg-type]


@validating
def improve(
    data: SkipValidation[ReplayBuffer | Data],
    *,
    gamma: Fraction | None = None,
    horizon: SkipValidation[float | None] = None,
    max_cost: SkipValidation[float | str | None] = None,
    assume_unconfounded: bool = False,
    steps: Count | None = None,
    seed: Seed = 0,
    out: SkipValidation[str | os.PathLike[str] | None] = None,
    progress: bool = True,
) -> Improvement:
    """Look for a policy that beats the logged return, and say whether the log shows that it does.

    Args:
        data: The log. If it was read with `minimize`, a lower return is better.
        gamma: The discount, by default 0.99.
        horizon: The steps that a return covers, by default the log's time limit. `math.inf` asks for none.
        max_cost: The most that the policy may cost in a mean episode. The default for a log whose costs vary is
            "logged", the logging policy's cost. `math.inf` asks for no limit.
        assume_unconfounded: Whether to use episodes whose regime is offline.
        steps: The budget of each network.
        seed: Fixes the split and the training.
        out: A folder for the tested policy and its verdict.
        progress: Whether to show progress bars.

    Returns:
        The verdict with its figures, and the run that holds the tested policy.
    """
    settings, folder = RunSettings(first_seed=seed, steps=steps), RunFolder.for_output(out)
    whole = as_buffer(data)
    whole.refuse_images("improve", "Split it with data.split, train on one part, and evaluate on the other.")
    buffer = unconfounded_part(whole, assume_unconfounded).replace(offline=None, part_of=fingerprint(whole))
    objective = resolve_objective(None, gamma, horizon, time_limit(buffer))
    limit, minimize = _cost_limit(max_cost, buffer), buffer.scaling.minimize
    _check(buffer, objective)
    units = sampling_units(buffer)
    parts = np.resize(PARTS, units.max() + 1)[np.random.default_rng(seed).permutation(units.max() + 1)][units]
    not_tested = select_episodes(buffer, parts != "test")
    other_columns = (buffer.costs, buffer.propensities, buffer.groups)
    request = {
        "seed": settings.first_seed,
        "gamma": objective.gamma,
        "horizon": objective.horizon,
        "steps": settings.steps,
        "minimize": minimize,
        "assume_unconfounded": whole.offline is not None and bool(assume_unconfounded),
        OTHER_COLUMNS: hash_arrays(np.zeros(0) if column is None else column for column in other_columns),
        "max_cost": limit,
    }
    if folder:
        check_folder(folder, request, not_tested)
    if contradiction := BehaviourModel(OPEDataset(buffer, objective, seed)).contradiction:
        raise InputError(f"{buffer.name}: {contradiction}")

    training = select_episodes(buffer, parts == "training")
    validation = _HeldOut.of(select_episodes(buffer, parts == "validation"), objective, seed)
    gains, costs, recipes = {}, {}, {}
    for family in families(training, objective, settings.steps):
        first = next(iter(family.members.values()))
        run = train(first, training, first_seed=seed, steps=family.steps, progress=progress)
        for name, learner in family.members.items() if run.trials[0].status != "failed" else ():
            policy, recipes[name] = learner.policy(run.state()), (learner, family.steps)
            gains[name], costs[name] = _gain(_evaluated(policy, validation.rewards)), validation.cost_of(policy)
    if not gains:
        raise InputError(f"{buffer.name}: every candidate turned non-finite. Look for extreme values with inspect.")
    shrinkage = (PARTS.count("validation") / PARTS.count("test")) ** 0.5
    # Ties go to the earlier candidate, which is the more cautious.
    chosen = max(gains, key=lambda name: promise(gains[name], minimize, costs[name], limit, shrinkage))

    logger.info("Chose %s. Training it again with the validation episodes, and testing it.", chosen)
    learner, budget = checked_learner(recipes[chosen][0]), recipes[chosen][1]
    learner.check(not_tested)
    prepared = learner.prepared(not_tested)
    record = RunRecord.of(learner, not_tested, with_defaults(replace(settings, steps=budget), learner, folder))
    record = record.with_layouts([prepared])
    # The test episodes count as seen too: a policy that is kept because it passed on them is flattered by them.
    record = replace(record, data=replace(record.data, sketch=Sketch.of(buffer)))
    if not folder:  # A folder checks this when it is claimed.
        record.check_same_on_all_hosts()
    with holding(folder, record, request) if folder else nullcontext():
        run = fit_run(learner, [prepared], record, folder, progress)
        test, policy = _HeldOut.of(select_episodes(buffer, parts == "test"), objective, seed), run.policy()
        tested, cost = _evaluated(policy, test.rewards, sensitivity=True), test.cost_of(policy)
        verdict, reason, needed = verdict_on(_gain(tested), tested.overlap, buffer.episodes, minimize, cost, limit)
        assumption = assumptions_text(
            test.rewards.source, MOST_ROBUST, [tested.primary, cost.estimator if cost else None]
        )
        reason = f"{reason} {assumption}"
        result = Improvement(
            verdict=verdict,
            reason=reason,
            episodes_needed=needed,
            gamma=objective.gamma,
            horizon=objective.horizon,
            minimize=minimize,
            max_cost=limit,
            baseline=logged_estimate(test.rewards.dataset),
            candidate=_value(tested),
            gain=_gain(tested),
            cost=cost,
            chosen=chosen,
            estimator=tested.primary,
            overlap=tested.overlap,
            sensitivity=tested.sensitivity,
            propensities=test.rewards.source,
            episodes={part: int((parts == part).sum()) for part in PARTS},
            validation_gains=gains,
            validation_costs={name: each.candidate for name, each in costs.items() if each},
            assumption=assumption,
            step=run.step,
            run=replace(run, verdict=Verdict(verdict, reason)),
        )
        if folder:
            folder.write_json(RESULTS, result.as_json())
    return result


@dataclass(frozen=True)
class _HeldOut:
    """Policies are evaluated on these held-out episodes, once for their rewards and once for any costs."""

    rewards: BehaviourModel
    costs: BehaviourModel | None

    @classmethod
    def of(cls, part: ReplayBuffer, objective: Objective, seed: int) -> Self:
        rewards = BehaviourModel(OPEDataset(part, objective, seed))
        if part.costs is None:
            return cls(rewards, None)
        of_costs = part.replace(scaling=part.scaling.replace(minimize=True)).with_rewards(part.costs)
        return cls(rewards, BehaviourModel(OPEDataset(of_costs, objective, seed, seen_rewards=part.rewards)))

    def cost_of(self, policy: Policy) -> Cost | None:
        if self.costs is None:
            return None
        trial = _evaluated(policy, self.costs)
        return Cost(logged_estimate(self.costs.dataset), _value(trial), _gain(trial), trial.primary)


def _cost_limit(max_cost: float | str | None, buffer: ReplayBuffer) -> CostLimit:
    if max_cost is None:
        # If every episode cost the same, the log shows no cost that a policy could raise, and no test could pass.
        varies = buffer.costs is not None and np.ptp(np.add.reduceat(buffer.costs, buffer.first_rows)) > 0
        return "logged" if varies else None
    try:
        limit: CostLimit = TypeAdapter(Literal["logged"] | Finite).validate_python(max_cost)
    except ValidationError:
        if str(max_cost).lower() == "inf":
            return None
        raise InputError(f'--max-cost is "{max_cost}". Give a number, logged or inf.') from None
    if buffer.costs is None:
        raise InputError(f"{buffer.name} has no costs for --max-cost to limit. Name them with --column cost=NAME.")
    return limit


def _check(buffer: ReplayBuffer, objective: Objective) -> None:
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
    if (units := sampling_units(buffer).max() + 1) < MIN_UNITS_TO_SPLIT:
        raise InputError(f"{buffer.name} has {units} episode(s) or group(s). Splitting it needs {MIN_UNITS_TO_SPLIT}.")


def _evaluated(policy: Policy, behaviour: BehaviourModel, sensitivity: bool = False) -> EvaluatedTrial:
    dataset = behaviour.dataset
    (target,) = targets_of([policy], dataset, PolicyView(dataset.buffer.action_space))
    problem, minimize = OPEProblem(behaviour, target), dataset.buffer.scaling.minimize
    return evaluate_trial(Trial(0, None, {}, "ok"), problem, MOST_ROBUST, minimize=minimize, sensitivity=sensitivity)


def _gain(trial: EvaluatedTrial) -> Estimate:
    last = trial.estimates[MOST_ROBUST[-1].name]
    return trial.gain or Estimate(refused=last.refused or last.withheld)


def _value(trial: EvaluatedTrial) -> Estimate:
    return trial.estimates[trial.primary or MOST_ROBUST[-1].name]
