"""FQE as an estimator: fit one per policy in the common loop, then check each fit before giving its value."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.summary import hash_arrays
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners.fqe import FQE, FQEInputs
from jaxrl_offline.ope import refusals
from jaxrl_offline.ope.fqe_setup import (
    check_inputs_fit_memory,
    default_budget,
    effective_horizon,
    fqe_inputs,
    with_clock,
)
from jaxrl_offline.ope.neighbours import Neighbours
from jaxrl_offline.ope.results import Estimate
from jaxrl_offline.ope.view import PolicyView
from jaxrl_offline.ope.walks import Walks, walk
from jaxrl_offline.policies import Policy
from jaxrl_offline.runs.config import RunSettings
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.loop import Fit, fit
from jaxrl_offline.runs.objective import Objective
from jaxrl_offline.runs.progress_bar import progress_bar
from jaxrl_offline.settings import parse_settings

MIN_READINGS = 40


@dataclass(frozen=True)
class FQEEstimator:
    fqe: FQE
    buffer: ReplayBuffer
    settings: RunSettings
    inputs: list[FQEInputs]

    @classmethod
    def prepare(
        cls,
        policies: list[Policy],
        buffer: ReplayBuffer,
        view: PolicyView,
        objective: Objective,
        overrides: Mapping[str, Any],
        settings: RunSettings,
        show_progress: bool,
    ) -> Self:
        """Check the settings and the data, settle the budget, and call each policy over the log."""
        for name in {"gamma", "horizon"} & set(overrides):
            raise InputError(f'"learner.{name}" names the value, not how it is fitted. Pass --{name} instead.')
        if "steps" in overrides:
            raise InputError("The budget is not among FQE's own settings. Pass it as evaluate(..., steps=N).")
        named = {"gamma": objective.gamma, "horizon": objective.horizon}
        fqe = with_clock(parse_settings(FQE, {**overrides, **named}, prefix="learner."), buffer)
        fqe.check(buffer)
        check_inputs_fit_memory(buffer, len(policies))
        steps = settings.steps or fqe.decay_steps or default_budget(fqe, buffer)
        fqe = fqe.replace(decay_steps=fqe.decay_steps or steps)
        settings = replace(settings, steps=steps, log_every=min(fqe.chunk_steps, -(-steps // MIN_READINGS)))
        bar = progress_bar(show_progress, iterable=policies, desc="policy actions", unit="trial")
        inputs = [
            fqe_inputs(fqe, policy, buffer, view, seed) for policy, seed in zip(bar, settings.seed_values, strict=True)
        ]
        return cls(fqe, buffer, settings, inputs)

    def policy_fingerprint(self) -> str:
        """Of what the policies do, because a policy's code can change while its arrays stay the same."""
        return hash_arrays(array for trial in self.inputs for array in (trial.next_actions, trial.first_actions))[:16]

    def estimate(self, folder: RunFolder | None, show_progress: bool) -> list[Estimate]:
        neighbours = Neighbours(self.buffer)
        reach = min(self.fqe.full_horizon, 3 * effective_horizon(self.fqe, self.buffer))
        walks = [walk(self.buffer, neighbours, inputs, reach) for inputs in self.inputs]
        unlogged = [refusals.unlogged_actions(trial, self.buffer, self.fqe.gamma) for trial in walks]
        if all(unlogged):
            return [Estimate(refused=reason) for reason in unlogged]

        stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *self.inputs)
        result = fit(self.fqe, self.buffer, self.settings, inputs=stacked, folder=folder, show_progress=show_progress)
        return [
            Estimate(refused=reason) if reason else self._checked_estimate(result, trial, walks[trial])
            for trial, reason in enumerate(unlogged)
        ]

    def _checked_estimate(self, result: Fit, trial: int, walks: Walks) -> Estimate:
        if failed_at := result.progress.failed_at[trial]:
            return Estimate(refused=f"FQE turned non-finite by step {failed_at:,}. Lower learner.learning_rate.")
        inputs, horizon = self.inputs[trial], effective_horizon(self.fqe, self.buffer)
        state = jax.tree.map(lambda array: array[trial], result.progress.state)
        readings = {row["step"]: row["estimate"] for row in result.metrics if row["trial"] == trial}
        spread = float(inputs.value_scale * self.buffer.scaling.reward_unit)
        reason = refusals.unsettled(self.fqe, readings, result.step, horizon, spread) or refusals.pinned(
            self.fqe, state, self.buffer, inputs, walks, horizon
        )
        if reason:
            return Estimate(refused=reason)
        return Estimate(value=float(self.fqe.corrected(readings[result.step], state, self.buffer, inputs)))
