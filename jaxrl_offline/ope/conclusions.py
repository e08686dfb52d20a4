"""All that is said of one policy: its estimates, the primary one, its gain over the log, and a bound.

Results that cannot be true together are not given as results.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxrl_offline.ope import diagnostics
from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.ope.estimators import MOST_ROBUST
from jaxrl_offline.ope.estimators.base import CheckedResult, Estimator
from jaxrl_offline.ope.intervals import Allowances, clipped_bernstein, influence_interval, paired_gain
from jaxrl_offline.ope.problem import OPEProblem
from jaxrl_offline.ope.results import NO_CONFOUNDING, Bound, Estimate, EvaluatedTrial
from jaxrl_offline.ope.sensitivity import sensitivity_of
from jaxrl_offline.ope.thresholds import MIN_ESS, PRICE_OF_ASSUMING_LESS
from jaxrl_offline.runs.run import Trial

_OWN_DATA = "The policy was trained on episodes of this log, so this is no independent test. Use held-out episodes."
_BOUND = "the finite-sample bound"


def evaluate_trial(
    trial: Trial,
    problem: OPEProblem,
    estimators: Sequence[Estimator],
    *,
    minimize: bool,
    own_data: bool = False,
    sensitivity: bool = False,
    worst_return: float | None = None,
) -> EvaluatedTrial:
    """Run the estimators on one policy, and conclude what their results allow.

    Args:
        trial: The trial that the policy comes from.
        problem: The policy and the log.
        estimators: The estimators to report.
        minimize: Whether a lower return is better, which makes the bound an upper one.
        own_data: Whether the policy has seen episodes of the log. Nothing then has an interval.
        sensitivity: Whether to work out how much hidden confounding the conclusion survives.
        worst_return: The worst that an episode could return, if the user has said.
    """
    names, users = [each.name for each in estimators], {each.name for each in estimators if not each.is_shipped()}
    # A user's estimator is held against the most robust shipped ones, whether or not those are to be reported.
    references = [each for each in MOST_ROBUST if users and each.name not in names]
    results = {each.name: each.run(problem) for each in (*estimators, *references)}
    estimates = {name: result.estimate for name, result in results.items()}
    if own_data:
        estimates = {name: e if e.refused else Estimate(e.value, withheld=_OWN_DATA) for name, e in estimates.items()}
    bound = None if own_data else finite_sample_bound(problem, worst_return, minimize)

    # The choice is made as if no user's estimator had run, so that a mistake in one can only end in no conclusion.
    shipped = {name: estimates[name] for name in names if name not in users}
    primary = primary_estimator(without_contradictions(shipped, bound, minimize)[0], estimators, problem.has_density)
    estimates, bound = without_contradictions(estimates, bound, minimize, users)
    if primary and estimates[primary].low is None:
        primary = None

    chosen = results[primary] if primary else None
    return EvaluatedTrial(
        **vars(trial),
        estimates={name: estimates[name] for name in names},
        primary=primary,
        overlap=problem.overlap(),
        gain=_gain(chosen, problem.dataset) if chosen and problem.dataset.logged_value is not None else None,
        bound=bound,
        sensitivity=sensitivity_of(chosen, problem) if sensitivity else None,
    )


def primary_estimator(
    estimates: Mapping[str, Estimate], estimators: Iterable[Estimator], has_density: bool
) -> str | None:
    """Return the name of the estimate to go by, which has an interval and assumes as little as it can afford to."""
    widths = {name: e.high - e.low for name, e in estimates.items() if e.low is not None and e.high is not None}
    eligible = [each for each in estimators if each.name in widths and not (each.last_resort and has_density)]
    by_priority = sorted(eligible, key=lambda each: -each.priority)
    trajectory, markov = (
        next((each.name for each in by_priority if each.markov == kind), None) for kind in (False, True)
    )
    if trajectory and markov:
        return trajectory if widths[trajectory] <= PRICE_OF_ASSUMING_LESS * widths[markov] else markov
    return trajectory or markov


def without_contradictions(
    estimates: Mapping[str, Estimate], bound: Bound | None, minimize: bool, users: Collection[str] = ()
) -> tuple[dict[str, Estimate], Bound | None]:
    """Withhold each interval, and the bound, that has no value in common with another.

    Args:
        estimates: The estimates by name.
        bound: The finite-sample bound, if there is one.
        minimize: Whether that is an upper bound.
        users: The names of the user's own estimators.
    """
    claims = {name: (e.low, e.high) for name, e in estimates.items() if e.low is not None and e.high is not None}
    if bound:
        claims[_BOUND] = (-math.inf, bound.value) if minimize else (bound.value, math.inf)
    rivals = {
        name: [other for other, theirs in claims.items() if diagnostics.are_disjoint(ours, theirs)]
        for name, ours in claims.items()
    }
    checked = dict(estimates)
    for name in filter(rivals.get, estimates):
        advice = "Check the propensities, and that the observation holds all that drove the actions and the rewards."
        if suspects := [each for each in (name, *rivals[name]) if each in users]:
            advice = f"First check your own {', '.join(suspects)} for a bias, or for too narrow an interval. {advice}"
        reason = f"It is contradicted by {', '.join(rivals[name])}, so an assumption fails. {advice}"
        checked[name] = Estimate(estimates[name].value, withheld=reason)
    return checked, None if rivals.get(_BOUND) else bound


def logged_estimate(dataset: OPEDataset) -> Estimate:
    """Return the behaviour policy's mean return, with its interval."""
    value = dataset.logged_value
    assert value is not None
    if reason := diagnostics.too_little_data(dataset):
        estimate = Estimate(value, withheld=reason)
    else:
        allowances = Allowances(dataset.buffer.episodes, truncated_share=float(dataset.truncated_discounts.mean()))
        estimate = influence_interval(value, dataset.returns, allowances, dataset)
    # The logged mean is a fact, also where time-outs leave it short of any whole return.
    return replace(diagnostics.within_possible_values(estimate, dataset), value=value, refused=None)


def finite_sample_bound(problem: OPEProblem, worst_return: float | None, minimize: bool) -> Bound | None:
    """Return a value that the policy is no worse than, or None if the weights cannot bear one.

    Each episode's weight times its return's excess over the worst is at least 0, and what the log lacks counts as 0.
    """
    dataset, sign = problem.dataset, -1 if minimize else 1
    sizes = np.bincount(dataset.units)
    caveats = {
        "the propensities are estimated": not problem.behaviour.is_logged,
        "the policy's probabilities are estimated from its draws": problem.target.drawn,
        "the groups differ in size": np.ptp(sizes) > 0,
        "no --worst-return is given, so the worst logged one stands in": worst_return is None,
    }
    reason = " and ".join(text for text, applies in caveats.items() if applies)
    if dataset.logged_value is None or not _weights_bear_a_bound(problem, guaranteed=not reason):
        return None
    worst = (sign * dataset.returns).min() if worst_return is None else sign * worst_return
    excess = problem.episode_weights * (sign * dataset.returns - worst) * (dataset.truncated_discounts == 0)
    lowest = worst + clipped_bernstein(np.bincount(dataset.units, excess) / sizes, np.random.default_rng(dataset.seed))
    if lowest > max(sign * end for end in dataset.possible_values):
        return None
    return Bound(float(sign * lowest), "approximate" if reason else "guaranteed", reason or None)


def assumptions_text(
    propensities: str | None,
    estimators: Sequence[Estimator],
    primaries: Collection[str | None],
    unknown_origin: bool = False,
) -> str:
    """Return the sentences that say what conclusions rest on.

    Args:
        propensities: Where the propensities came from.
        estimators: The estimators that ran.
        primaries: The names of those that were primary.
        unknown_origin: Whether the policy does not show which data it was made from.
    """
    parts = [NO_CONFOUNDING]
    if propensities not in (None, "logged", "counts"):
        parts.append("It also assumes that the estimated propensities or the value model are about right.")
    parts += dict.fromkeys(each.assumptions for each in estimators if each.name in primaries)
    if unknown_origin:
        parts.append("Intervals and bounds need an independent log: one not used to fit, tune or choose the policy.")
    for each in estimators:
        if not each.is_shipped():
            parts += [f"{each.name} is your own estimator, so it is never the one to go by.", str(each.assumptions)]
    return " ".join(filter(None, parts))


def _gain(primary: CheckedResult, dataset: OPEDataset) -> Estimate:
    result, estimate = primary.result, primary.estimate
    if primary.allowances and result.value is not None and result.influence is not None:
        return paired_gain(result.value, result.influence, primary.allowances, dataset)
    # Without an influence function the two margins are added, which holds however the errors are related.
    logged = logged_estimate(dataset)
    ours, theirs = (estimate.value, estimate.low, estimate.high), (logged.value, logged.high, logged.low)
    value, low, high = np.subtract(np.array(ours, float), np.array(theirs, float)).tolist()
    return replace(estimate, value=value, low=low, high=high, standard_error=None)


def _weights_bear_a_bound(problem: OPEProblem, guaranteed: bool) -> bool:
    """Return whether the trajectory weights pass the checks that a finite-sample bound needs.

    A guaranteed bound allows for any lack of overlap, so its weights need only be right. An approximate one has no
    theorem behind it, so they must pass all that an interval asks.
    """
    if not problem.has_density or problem.behaviour.is_fitted or diagnostics.coverage_refusal(problem):
        return False
    if not guaranteed:
        return not (
            diagnostics.too_little_data(problem.dataset)
            or diagnostics.trajectory_weights_refusal(problem)
            or diagnostics.unreliable_trajectory_weights(problem, doubly_robust=True)
        )
    # Without overlap the mean weight falls short of 1 even if every propensity is right.
    weights = problem.weights
    telling = weights.final.mean() > 1 or min(weights.ess, weights.expected_ess) >= MIN_ESS
    return not (telling and diagnostics.mean_weight_is_off(weights.final - 1, problem))
