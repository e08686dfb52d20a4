"""FQE as an estimator: the fit of each policy and of its bootstrap refits, and the reasons not to believe a fit."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from pydantic import InstanceOf

from jaxrl_offline.data.buffer import ReplayBuffer, observations_seen
from jaxrl_offline.data.episodes import time_steps
from jaxrl_offline.data.limits import size_text, usable_memory
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners.fqe import FQE, FQEInputs, FQEState, rows_at_once
from jaxrl_offline.learners.return_range import discounted_steps, effective_horizon
from jaxrl_offline.ope import diagnostics
from jaxrl_offline.ope.estimators.base import EstimatorResult
from jaxrl_offline.ope.estimators.markov import MarginalDR, MarkovEstimator, history_refusal, unobserved_inputs_refusal
from jaxrl_offline.ope.neighbours import NeighbourRollouts
from jaxrl_offline.ope.problem import OPEProblem
from jaxrl_offline.ope.resampling import resampled_counts
from jaxrl_offline.ope.support import action_text, observation_text
from jaxrl_offline.ope.thresholds import (
    ALARM,
    MAX_DRIFT,
    MAX_NOT_NEARBY_AT_ONCE,
    MAX_NOT_NEARBY_OVERALL,
    MAX_SATURATED,
    MAX_SATURATION_GAP,
    MAX_SUMMED_ERROR,
    MAX_UNSUPPORTED,
    MAX_WANDER,
    MAX_WANDER_IN_SPREADS,
    MIN_BACKUPS_PER_HORIZON,
    SATURATION_ZONE,
    WARM_UP_UPDATES,
)
from jaxrl_offline.pytree import forget_traces_of_users_code
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.run import resolve_objective
from jaxrl_offline.settings import parse_settings, validated
from jaxrl_offline.training.loop import fit
from jaxrl_offline.trials.config import RunSettings

MIN_READINGS = 40
PROBES = 8192


FQESettings: TypeAlias = InstanceOf[FQE] | Mapping[str, Any] | None


@dataclass(frozen=True)
class FQEEstimator(MarkovEstimator):
    """Fitted Q evaluation trains a Q network for the policy. It is the only estimator that needs no density."""

    name = "fqe"
    last_resort = True

    training: "FQETraining | None" = None
    """The training that holds the fits. `evaluate` plans one for all its policies together."""

    def refusal(self, problem: OPEProblem) -> str | None:
        """Return why FQE is not fitted. It reads no propensities, so their checks withhold only its interval."""
        assert self.training
        return self.training.refused or unlogged_actions(problem)

    def estimate(self, problem: OPEProblem) -> EstimatorResult:
        """Return the value of a fit that passes its checks, with the values of any refits."""
        assert self.training
        whole, *refits = self.training.fits_of(problem)
        if reason := whole.refusal(problem):
            return EstimatorResult(refused=reason)
        value = whole.corrected_value(problem)
        if reason := whole.summed_error_refusal(problem, value) or unobserved_inputs_refusal(problem, value):
            return EstimatorResult(refused=reason)
        if not refits:
            return EstimatorResult(value, withheld="FQE's interval needs --refits N.")
        if any(each.failed_at for each in refits):
            return EstimatorResult(value, withheld="Some refits turned non-finite.")
        return EstimatorResult(value, refits=[each.corrected_value(problem) for each in refits])

    def reason_for_no_interval(self, problem: OPEProblem) -> str | None:
        """Return the reason of `marginal_dr` where weights exist, since refits share the log's blind spots."""
        if not (problem.has_density and problem.has_value_model):
            return diagnostics.unsupported_actions(problem)
        robust = MarginalDR().run(problem).estimate
        return diagnostics.unsupported_actions(problem) or robust.refused or robust.withheld


@dataclass(frozen=True)
class FQETraining:
    """This training fits several policies, and their refits, as the trials of one run. It starts when first read."""

    fqe: FQE
    buffer: ReplayBuffer
    settings: RunSettings
    problems: Sequence[OPEProblem]
    inputs: Sequence[FQEInputs] = ()
    """One for each policy, then one for each policy in every resample. There are none if nothing is to be fitted."""
    refused: str | None = None
    folder: RunFolder | None = None
    progress: bool = False

    def planned(self, refits: int = 0, strict: bool = True) -> Self:
        """Return the training with its budget and inputs, for which each policy is called over the log.

        With `strict`, a horizon that the log cannot support is an error, and otherwise a refusal of FQE alone.
        """
        first = self.problems[0]
        dataset, buffer = first.dataset, training_log(first)
        try:
            fqe = self.fqe.with_clock_of(self.buffer)
        except InputError as reason:
            if strict:
                raise
            return self.skipped(str(reason))
        if refused := history_refusal(first) or dataset.bellman_refusal:
            return self.skipped(refused)

        fqe.check(buffer)
        steps = self.settings.steps or fqe.decay_steps or fqe.steps_needed(buffer)
        fqe = fqe.replace(decay_steps=fqe.decay_steps or steps)
        log_every = min(fqe.chunk_steps, -(-steps // MIN_READINGS))
        settings = replace(self.settings, seeds=len(self.problems) * (1 + refits), steps=steps, log_every=log_every)
        inputs = [fqe.inputs(buffer, *problem.target.actions) for problem in self.problems]
        if refits:
            counts = resampled_counts(dataset.units.max() + 1, refits, np.random.default_rng(dataset.seed))
            counts = np.vstack([np.ones_like(counts[:1]), counts])[:, dataset.units].astype(np.int32)
            inputs = [each.replace(bootstrap_counts=resample) for resample in counts for each in inputs]
        return replace(self, fqe=fqe, buffer=buffer, settings=validated(settings), inputs=inputs)

    def skipped(self, refused: str | None = None) -> Self:
        """Return a training that fits nothing. Its settings still describe the evaluation in a folder."""
        fqe = self.fqe
        with suppress(InputError):
            fqe = fqe.with_clock_of(self.buffer)
        return replace(self, fqe=fqe, settings=replace(self.settings, steps=1), refused=refused)

    def fits_of(self, problem: OPEProblem) -> list["FQEFit"]:
        """Return the fits for one policy: the first is to the log itself, and any refits follow."""
        return self._fits[self.problems.index(problem) :: len(self.problems)]

    @cached_property
    def _fits(self) -> list["FQEFit"]:
        stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *self.inputs)
        run = fit(self.fqe, self.buffer, self.settings, inputs=stacked, folder=self.folder, show_progress=self.progress)
        readings: list[dict[int, float]] = [{} for _ in self.inputs]
        for row in run.metrics:
            readings[row["trial"]][row["step"]] = row["estimate"]
        fits = []
        for trial, inputs in enumerate(self.inputs):
            state, failed_at = jax.tree.map(itemgetter(trial), (run.progress.state, run.progress.failed_at))
            fits.append(FQEFit(self.fqe, self.buffer, inputs, state, run.step, readings[trial], int(failed_at)))
        return fits


@dataclass(frozen=True)
class FQEFit:
    """An FQE fit is one trained Q network, with what its checks need."""

    fqe: FQE
    buffer: ReplayBuffer
    inputs: FQEInputs
    state: FQEState
    step: int
    readings: Mapping[int, float]
    """The estimate after each chunk of training, by step."""
    failed_at: int = 0

    def refusal(self, problem: OPEProblem) -> str | None:
        """Refuse a fit that has turned non-finite, has not converged, or has diverged to an end of its range."""
        if self.failed_at:
            return f"FQE turned non-finite by step {self.failed_at:,}. Lower learner.learning_rate."
        horizon = effective_horizon(self.fqe.gamma, self.fqe.full_horizon, self.buffer)
        reason = not_converged(self.fqe, self.readings, self.step, horizon, self._spread)
        return reason or self._saturated(problem.rollouts, horizon)

    def corrected_value(self, problem: OPEProblem) -> float:
        """Return the estimate, with the log's mean Bellman error added as often as it enters the value.

        That is the policy's discounted number of steps. But the error is measured on the log, where one made only at
        the end of each episode looks the same, so the count is no more than the log's.
        """
        fqe, buffer = self.fqe, self.buffer
        ends_early = buffer.terminated & (time_steps(buffer) + 1 < fqe.full_horizon)
        logged = float(discounted_steps(fqe.gamma * (1 - ends_early.mean()), fqe.full_horizon))
        repeats = min(logged, problem.rollouts.discounted_length(fqe.gamma))
        return float(fqe.corrected(self.readings[self.step], self.state, buffer.for_learners(), self.inputs, repeats))

    def summed_error_refusal(self, problem: OPEProblem, value: float) -> str | None:
        """Refuse `value`, the fit's estimate with any correction, if Bellman errors on the policy's path belie it.

        An estimate's error is the discounted sum of the Bellman errors that the policy meets. The loss weighs the log's
        states alike, so errors that are small for it can all have one sign in the few states where the policy stays.
        """
        probes = self._probes(problem.rollouts)
        rows, buffer = problem.rollouts.rows[probes.steps], self.buffer.for_learners()
        errors = np.asarray(_bellman_errors(self.fqe, self.state, buffer, self.inputs, rows, probes.steps_left))
        terms = probes.has_target * errors * probes.length / PROBES * buffer.scaling.reward_unit
        # A row's noise is the same however often the rollouts pass it.
        total, noise = terms.sum() - (value - self.readings[self.step]), np.linalg.norm(np.bincount(rows, terms))
        if abs(total) <= max(ALARM * noise, MAX_SUMMED_ERROR * max(abs(value), self._spread)):
            return None
        hint = "" if problem.target.by_state else " If the policy acts on more than the observation, use wdr."
        return (
            f"FQE fits badly where the policy goes: its Bellman errors there add up to {total:+.3g}. Try more updates "
            f"or a larger network, with --set steps=N or --set learner.hidden=[256,256].{hint}"
        )

    @property
    def _spread(self) -> float:
        """Return the spread of the logged returns, in the user's units."""
        return float(self.inputs.value_scale * self.buffer.scaling.reward_unit)

    def _saturated(self, rollouts: NeighbourRollouts, horizon: float) -> str | None:
        """Refuse values at an end of the possible range, unless the rewards logged there would keep them there."""
        steps, steps_left, has_target, length = self._probes(rollouts)
        visited = (
            observations_seen(self.buffer, rollouts.places[steps]),
            rollouts.target_actions[steps],
            rollouts.rows[steps],
        )
        values, targets, ends, width = jax.device_get(
            _values_and_targets(self.fqe, self.state, self.buffer, self.inputs, *visited, steps_left, horizon)
        )
        for name, end, outward in (("lowest", ends[0], -1), ("highest", ends[1], 1)):
            at_end = has_target & (outward * (values - end) > -SATURATION_ZONE * width)
            if width == 0 or at_end.mean() <= MAX_SATURATED:
                continue
            # Summed along a rollout, Bellman errors give the gap between the values and the logged rewards.
            gaps = outward * (values - targets)[at_end] * length
            noise = gaps.std() / np.sqrt(np.unique(steps[at_end]).size)
            if gaps.mean() - 2 * noise > MAX_SATURATION_GAP * width:
                return (
                    f"FQE's values run into the {name} possible return on {at_end.mean():.0%} of the policy's steps, "
                    "and the rewards logged there do not bear that out. The fit may have diverged, as happens when a "
                    "policy strays far from the log."
                )
        return None

    def _probes(self, rollouts: NeighbourRollouts) -> "_Probes":
        fqe, weights = self.fqe, self.fqe.gamma ** rollouts.time.astype(float)
        steps = np.random.default_rng(0).choice(len(weights), PROBES, p=weights / weights.sum())
        times = time_steps(self.buffer)[rollouts.rows[steps]] if fqe.logged_time else rollouts.time[steps]
        steps_left = np.maximum(fqe.full_horizon - times.astype(np.float32), 1)
        has_target = (self.buffer.has_target[rollouts.rows[steps]] | (steps_left == 1)) & (times < fqe.full_horizon)
        return _Probes(steps, steps_left, has_target, rollouts.discounted_length(fqe.gamma))


def fqe_for(
    subject: object, given: FQESettings, gamma: float | None, horizon: float | None, time_limit: int | None
) -> FQE:
    """Return the user's FQE, checked, with the discount and the horizon of the value that is asked for.

    Args:
        subject: What is being evaluated. A run's discount is the default.
        given: A learner or its settings. A learner's own discount and horizon count as asked for, unless they are the
            class's defaults.
        gamma: The discount that was asked for, if any.
        horizon: The horizon that was asked for, if any.
        time_limit: The log's, which is the default horizon.
    """
    if given is None or isinstance(given, Mapping):
        for name in {"gamma", "horizon"} & set(given or ()):
            raise InputError(f'"learner.{name}" names the value, not how it is fitted. Pass --{name} instead.')
        if "steps" in (given or ()):
            raise InputError("The budget is not among FQE's own settings. Pass it as steps=N.")
        given = parse_settings(FQE, given or {}, prefix="learner.")
    fqe, asked = validated(given, prefix="learner."), {"gamma": gamma, "horizon": horizon}
    for name, value in asked.items():
        if (own := getattr(fqe, name)) == getattr(FQE, name):
            continue
        if value not in (None, own):
            raise InputError(f"The call has {name}={value}, but its FQE has {name}={own}. Give only one of them.")
        asked[name] = own
    forget_traces_of_users_code()
    return fqe.replace(**vars(resolve_objective(subject, asked["gamma"], asked["horizon"], time_limit)))


def training_log(problem: OPEProblem) -> ReplayBuffer:
    """Return the log without the Bellman targets that need the policy's action where that is unknown."""
    buffer = problem.data
    if problem.target.knows_time_outs:
        return buffer
    has_target = buffer.has_target.copy()
    has_target[buffer.last_rows] = buffer.terminated[buffer.last_rows]
    return buffer.replace(has_target=has_target)


def check_inputs_fit_memory(buffer: ReplayBuffer, trials: int) -> None:
    """Refuse so many trials that their actions over the log would crowd the host's memory."""
    size, limit = 4 * trials * buffer.steps * buffer.action_space.size, usable_memory() // 8
    if size > limit:
        raise InputError(
            f"The actions of {trials} policies and refits over {buffer.steps:,} rows take {size_text(size)}; the "
            f"limit is an eighth of this machine's memory, or of its job's or container's: {size_text(limit)}. "
            "Evaluate fewer of them at a time."
        )


def unlogged_actions(problem: OPEProblem) -> str | None:
    """Refuse a policy whose actions the network would have to extrapolate to. Each step counts by its discount."""
    if problem.target.relied_on_labels() and (reason := diagnostics.unsupported_actions(problem)):
        return reason
    rollouts = problem.rollouts
    weights = problem.gamma ** rollouts.time.astype(float) / rollouts.count
    never = weights[rollouts.never_logged].sum()
    if never > MAX_UNSUPPORTED:
        return (
            f"The policy relies on actions that were never logged: about {never:.0%} of its episodes take one, "
            f"{_example(problem, rollouts.never_logged)}. The log cannot say what follows them."
        )
    by_time = np.bincount(rollouts.time, weights * rollouts.not_logged_nearby)
    overall = by_time.sum() / weights.sum()
    if overall > MAX_NOT_NEARBY_OVERALL:
        extent = f"{overall:.0%} of its steps"
    elif by_time.max() > MAX_NOT_NEARBY_AT_ONCE:
        extent = f"step {by_time.argmax()} of most episodes"
    else:
        return None
    return (
        f"The policy relies on actions that were never logged in similar states: at {extent}, "
        f"{_example(problem, rollouts.not_logged_nearby)}. The log cannot say what follows them."
    )


def not_converged(fqe: FQE, readings: Mapping[int, float], steps: int, horizon: float, spread: float) -> str | None:
    """Refuse a fit whose budget was too short, or whose estimate was still moving.

    Args:
        fqe: The settings.
        readings: The estimates during training, by step.
        steps: How long it trained.
        horizon: The effective horizon.
        spread: The spread of the logged returns.
    """
    needed = round(MIN_BACKUPS_PER_HORIZON * horizon / fqe.target_rate) + WARM_UP_UPDATES
    if steps < needed:
        return (
            f"FQE has not converged: {steps:,} updates cannot carry rewards back over {horizon:,.0f} steps. "
            "Leave the budget at its default, or raise it with --set steps=N."
        )
    late = [estimate for step, estimate in readings.items() if step >= 0.75 * steps]
    if steps not in readings or len(late) < 2:
        return "FQE's readings are missing from metrics.jsonl, so it cannot be checked. Evaluate into a new folder."
    if max(late) - min(late) > MAX_DRIFT * max(abs(late[-1]), spread):
        return (
            f"FQE has not converged: over its last quarter the estimate moved by {max(late) - min(late):.3g}. "
            f"Try --set steps={4 * steps}, or a lower --gamma or --horizon."
        )
    # The falling learning rate freezes a fit wherever it has wandered to, so the last quarter can look calm.
    second_half = [estimate for step, estimate in readings.items() if step >= steps / 2]
    backups, travelled = fqe.target_rate * steps / 2, abs(late[-1] - readings[min(readings)])
    still_due = travelled * np.exp(-backups / horizon) if backups < fqe.full_horizon else 0
    if np.ptp(second_half) > max(MAX_WANDER * abs(late[-1]), MAX_WANDER_IN_SPREADS * spread) + still_due:
        return (
            f"FQE has not converged: over its second half the estimate wandered by {np.ptp(second_half):.3g}. "
            f"The log does not fix this policy's value over so many steps. Try --horizon {max(horizon / 2, 1):.0f}, "
            "or a policy nearer the logged one."
        )
    return None


class _Probes(NamedTuple):
    """Probes are steps of the nearest-neighbour rollouts, drawn by their discount, at which a fit is checked."""

    steps: np.ndarray
    steps_left: np.ndarray
    has_target: np.ndarray
    length: float
    """The mean discounted length of a rollout."""


def _example(problem: OPEProblem, flagged: np.ndarray) -> str:
    step, rollouts = int(flagged.argmax()), problem.rollouts
    action, seen = action_text(rollouts, step, problem.data, problem.target), rollouts.observations[step]
    return f"such as action {action} at the observation {observation_text(seen, problem.data.schema)}"


@jax.jit
def _values_and_targets(
    fqe: FQE,
    state: FQEState,
    buffer: ReplayBuffer,
    inputs: FQEInputs,
    observations: Array,
    actions: Array,
    rows: Array,
    steps_left: Array,
    horizon: float,
) -> tuple[Array, Array, tuple[Array, Array], Array]:
    """Return values, the Bellman targets of the rows that stand in for them, their range, and a finite width for it."""
    ends, scaling = inputs.extremes.return_range(fqe.gamma, steps_left), buffer.scaling

    def of_block(observations: Array, actions: Array, rows: Array, steps_left: Array) -> tuple[Array, Array]:
        values = fqe.q_values(state.target_q, scaling, inputs, scaling.standardize(observations), actions, steps_left)
        return values, fqe.targets(state, buffer, inputs, rows, steps_left)

    values, targets = _in_blocks(of_block, buffer, observations, actions, rows, steps_left)
    low, high = inputs.extremes.return_range(fqe.gamma, jnp.minimum(fqe.full_horizon, 3 * horizon))
    return jnp.clip(values, *ends), targets, ends, high - low


@jax.jit
def _bellman_errors(
    fqe: FQE, state: FQEState, buffer: ReplayBuffer, inputs: FQEInputs, rows: Array, steps_left: Array
) -> Array:
    return _in_blocks(partial(fqe.bellman_errors, state, buffer, inputs), buffer, rows, steps_left)


def _in_blocks(function: Callable[..., Any], buffer: ReplayBuffer, *probes: Any) -> Any:
    """Apply a function to arrays over the probes, in as many blocks as the size of an observation calls for."""
    size = rows_at_once(buffer, PROBES)
    blocks = jax.tree.map(lambda array: array.reshape(-1, size, *array.shape[1:]), probes)
    return jax.tree.map(jnp.ravel, jax.lax.map(lambda block: function(*block), blocks))
