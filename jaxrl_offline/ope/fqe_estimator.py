"""FQE as an estimator: fit each policy and its bootstrap refits in the common loop, then check each fit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np
from scipy.special import stdtrit

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import time_steps
from jaxrl_offline.data.hashing import hash_arrays
from jaxrl_offline.data.limits import size_text, usable_memory
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners.fqe import FQE, FQEInputs
from jaxrl_offline.learners.return_range import discounted_steps, effective_horizon
from jaxrl_offline.ope import fqe_refusals, rules
from jaxrl_offline.ope.assessment import Assessment
from jaxrl_offline.ope.intervals import TAIL, resampled_counts
from jaxrl_offline.ope.results import RESULTS, Estimate
from jaxrl_offline.ope.stored import stored_evaluation
from jaxrl_offline.ope.walks import Walks
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.record import RunRecord, policy_fingerprint
from jaxrl_offline.settings import parse_settings, validated
from jaxrl_offline.training.loop import Fit, fit, with_defaults
from jaxrl_offline.trials.config import RunSettings
from jaxrl_offline.trials.hosts import on_first_host

MIN_READINGS = 40


@dataclass(frozen=True)
class FQEEstimator:
    fqe: FQE
    buffer: ReplayBuffer
    settings: RunSettings
    assessments: Mapping[int, Assessment]
    inputs: list[FQEInputs]
    """One for each policy, then one for each in every resample. Empty if FQE is not to be fitted."""
    refused: str | None = None

    @classmethod
    def prepare(
        cls,
        assessments: Mapping[int, Assessment],
        overrides: Mapping[str, Any],
        settings: RunSettings,
        refits: int,
        wanted: bool,
        strict: bool,
    ) -> Self:
        """Check the settings, settle the budget, and call each policy over the log.

        With `strict`, a horizon that the log cannot support is an error, and otherwise a refusal of FQE alone.
        """
        first = next(iter(assessments.values()))
        evidence, buffer = first.evidence, first.evidence.buffer
        for name in {"gamma", "horizon"} & set(overrides):
            raise InputError(f'"learner.{name}" names the value, not how it is fitted. Pass --{name} instead.')
        if "steps" in overrides:
            raise InputError("The budget is not among FQE's own settings. Pass it as evaluate(..., steps=N).")
        named = {"gamma": evidence.gamma, "horizon": evidence.horizon}
        fqe = parse_settings(FQE, {**overrides, **named}, prefix="learner.")
        refused = rules.history_refusal(first) or evidence.bellman_refusal if wanted else None
        try:
            fqe = fqe.with_clock_of(buffer)
        except InputError as reason:
            if strict and wanted:
                raise
            refused = str(reason)
        if refused or not wanted:
            return cls(fqe, buffer, replace(settings, steps=1), assessments, [], refused)

        if not first.target.knows_time_outs:
            has_target = buffer.has_target.copy()
            has_target[buffer.last_rows] = buffer.terminated[buffer.last_rows]
            buffer = buffer.replace(has_target=has_target)
        fqe.check(buffer)
        steps = settings.steps or fqe.decay_steps or fqe.steps_needed(buffer)
        fqe = fqe.replace(decay_steps=fqe.decay_steps or steps)
        log_every = min(fqe.chunk_steps, -(-steps // MIN_READINGS))
        settings = validated(replace(settings, seeds=len(assessments) * (1 + refits), steps=steps, log_every=log_every))
        inputs = [fqe.inputs(buffer, *assessment.target.choices) for assessment in assessments.values()]
        if refits:
            counts = resampled_counts(evidence.units.max() + 1, refits, np.random.default_rng(evidence.seed))
            copies = np.vstack([np.ones_like(counts[:1]), counts])[:, evidence.units].astype(np.int32)
            inputs = [each.replace(bootstrap_counts=resample) for resample in copies for each in inputs]
        return cls(fqe, buffer, settings, assessments, inputs)

    def record(self, signal: str, program: str | None, folder: RunFolder) -> RunRecord:
        """Describe this evaluation for its folder. `program` is the policies' `program_hash`, if they have one."""
        targets = [assessment.target for assessment in self.assessments.values()]
        outputs = [target.log_probabilities for target in targets if target.log_probabilities is not None]
        if self.inputs or not outputs:
            outputs = [array for target in targets for array in target.choices]
        target = {"signal": signal, "trials": list(self.assessments)} | policy_fingerprint(outputs, program)
        if self.inputs and self.inputs[0].bootstrap_counts is not None:
            target["resampled"] = self._checked_units(folder)
        return RunRecord.of(self.fqe, self.buffer, with_defaults(self.settings, self.fqe, folder), target)

    def estimate(self, folder: RunFolder | None, show_progress: bool) -> dict[int, Estimate]:
        if not self.inputs:
            return dict.fromkeys(self.assessments, Estimate(refused=self.refused)) if self.refused else {}
        unlogged = {trial: fqe_refusals.unlogged_actions(each) for trial, each in self.assessments.items()}
        if all(unlogged.values()):
            return {trial: Estimate(refused=reason) for trial, reason in unlogged.items()}

        stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *self.inputs)
        result = fit(self.fqe, self.buffer, self.settings, inputs=stacked, folder=folder, show_progress=show_progress)
        return {
            trial: Estimate(refused=reason)
            if reason
            else self._checked_estimate(result, index, self.assessments[trial])
            for index, (trial, reason) in enumerate(unlogged.items())
        }

    def _checked_units(self, folder: RunFolder) -> str:
        """Name the units that the refits resample, and refuse a folder whose refits resampled others."""
        units = next(iter(self.assessments.values())).evidence.units
        wanted = "episodes" if self.buffer.groups is None else f"groups {hash_arrays([units])[:16]}"
        earlier = folder.earlier_record()
        if earlier and earlier.target and earlier.settings.seeds == self.settings.seeds:
            # Before format 4 only the finished result said which units these were, and not which groups.
            stored = earlier.target.get("resampled") or on_first_host(lambda: _resampled_in_result(folder))
            if stored not in (wanted, wanted.split()[0]):
                ours, theirs = wanted.split()[0], stored.split()[0]
                raise InputError(
                    f"{folder.path} holds refits that resampled {'other ' * (ours == theirs)}{theirs}, and this log "
                    f"needs refits on its {ours}. Choose another --out."
                )
        return wanted

    def _checked_estimate(self, result: Fit, index: int, assessment: Assessment) -> Estimate:
        if failed_at := result.progress.failed_at[index]:
            return Estimate(refused=f"FQE turned non-finite by step {failed_at:,}. Lower learner.learning_rate.")
        inputs, horizon = self.inputs[index], effective_horizon(self.fqe.gamma, self.fqe.full_horizon, self.buffer)
        state, readings = self._outcome(result, index)
        spread = float(inputs.value_scale * self.buffer.scaling.reward_unit)
        reason = fqe_refusals.unsettled(self.fqe, readings, result.step, horizon, spread) or fqe_refusals.pinned(
            self.fqe, state, self.buffer, inputs, assessment.walks, horizon
        )
        if reason:
            return Estimate(refused=reason)

        repeats = error_repeats(self.fqe, self.buffer, assessment.walks)
        value = self._value(result, index, repeats)
        added, scale = value - readings[result.step], max(abs(value), spread)
        if reason := fqe_refusals.errors_add_up(self.fqe, state, self.buffer, inputs, assessment.walks, added, scale):
            hint = "" if assessment.target.by_state else " If the policy acts on more than the observation, use wdr."
            return Estimate(refused=reason + hint)

        refits = range(index, len(self.inputs), len(self.assessments))[1:]
        if not refits or result.progress.failed_at[refits].any():
            doubt = "Some refits turned non-finite." if refits else "FQE's interval needs --refits N."
            return Estimate(value, withheld=doubt)
        refitted = [self._value(result, each, repeats) for each in refits]
        # About the estimate, not about their own mean: a gap between the two is error too.
        error = float(np.sqrt(np.mean(np.square(np.subtract(refitted, value)))))
        freedom = min(len(refitted), max(assessment.evidence.resampler.effective_units - 1, 1))
        margin = float(stdtrit(freedom, 1 - TAIL)) * error
        return Estimate(value, value - margin, value + margin, interval="approximate", standard_error=error)

    def _value(self, result: Fit, index: int, repeats: float) -> float:
        (state, readings), buffer = self._outcome(result, index), self.buffer.for_learners()
        return float(self.fqe.corrected(readings[result.step], state, buffer, self.inputs[index], repeats))

    def _outcome(self, result: Fit, index: int) -> tuple[Any, dict[int, float]]:
        """A fit's last state, and its estimates by step."""
        state = jax.tree.map(lambda array: array[index], result.progress.state)
        return state, {row["step"]: row["estimate"] for row in result.metrics if row["trial"] == index}


def error_repeats(fqe: FQE, buffer: ReplayBuffer, walks: Walks) -> float:
    """Return how many times a Bellman error that is the same everywhere enters the value.

    That is the policy's discounted number of steps. But the error is measured on the log, where one made only at the
    end of each episode looks the same, so the count is no more than the log's.
    """
    ends_early = buffer.terminated & (time_steps(buffer) + 1 < fqe.full_horizon)
    logged = float(discounted_steps(fqe.gamma * (1 - ends_early.mean()), fqe.full_horizon))
    return min(logged, walks.discounted_length(fqe.gamma))


def check_inputs_fit_memory(buffer: ReplayBuffer, trials: int) -> None:
    size, limit = 4 * trials * buffer.steps * buffer.action_space.size, usable_memory() // 8
    if size > limit:
        raise InputError(
            f"The actions of {trials} policies and refits over {buffer.steps:,} rows take {size_text(size)}; the "
            f"limit is an eighth of this machine's memory, or of its job's or container's: {size_text(limit)}. "
            "Evaluate fewer of them at a time."
        )


def _resampled_in_result(folder: RunFolder) -> str:
    return stored_evaluation(folder).resampled if (folder.path / RESULTS).exists() else "episodes"
