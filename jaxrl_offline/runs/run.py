"""A trained run: a stack of trials at one step, from which any trial's policy can be taken."""

import logging
import math
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import jax
import numpy as np

from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.errors import InputError, shortened
from jaxrl_offline.learners import LEARNERS, Learner, learner_config, learner_from_config, learner_name
from jaxrl_offline.policies import Policy, forget_traces_of_users_policies
from jaxrl_offline.provenance import Provenance, Verdict, with_provenance
from jaxrl_offline.runs.folder import RECORD, RunFolder
from jaxrl_offline.runs.migrations import default_settings, with_newer_settings
from jaxrl_offline.runs.record import RunRecord
from jaxrl_offline.runs.verdicts import NOT_TESTED, TRAINED_FURTHER, stored_verdict
from jaxrl_offline.settings import Count, Fraction, parse_settings, settings_of, validated
from jaxrl_offline.trials.best import where_chosen
from jaxrl_offline.trials.chunk import Row, TrainState
from jaxrl_offline.trials.footprint import state_shapes
from jaxrl_offline.trials.sweep import Sweep, varied

logger = logging.getLogger(__name__)

LAST_GOOD_ADVICE = "For the last finite weights, pass --step last-good (run.last_good() in Python)."
DEFAULT_GAMMA = 0.99

Step: TypeAlias = int | Literal["best", "last-good"]


@dataclass(frozen=True)
class Trial:
    """A trial is one seed with one setting of a learner."""

    trial: int
    seed: int | None
    settings: dict[str, Any]
    """The learner's name and settings."""
    status: str
    """`ok`; `diverged` if its latest values are impossible; or `failed` if it turned non-finite."""
    failed_at: int | None = None
    step: int | None = None
    """The step of training that its policy is from. None if it has failed, or is not a run's."""


@dataclass(frozen=True, repr=False, eq=False)
class Run:
    """A run is a stack of trained trials at one step, from which any trial's policy can be taken.

    `train` and `restore` return one. Its `metrics` have a row for each trial and chunk of steps.
    """

    learner: Learner
    """In a sweep, that of the first trial."""
    record: RunRecord
    step: int
    progress: TrainState
    metrics: list[Row]
    path: Path | None = None
    verdict: Verdict | None = None
    """What `improve` says of the policy at this step. None for any other run."""
    earlier_steps: dict[int, int] = field(default_factory=dict)
    """After `best` or `last_good`, the step that each trial was taken back to."""
    is_best: bool = False
    """Whether `best` gave this run."""

    def __repr__(self) -> str:
        return f"Run({self.learner.name}, {len(self.trials)} trials, step {self.step}, path {self.path})"

    @property
    def step_text(self) -> str:
        """Return the words for where in training the policies are from, such as "step 1,000"."""
        return f"each trial's best step up to {self.step:,}" if self.is_best else f"step {self.step:,}"

    @cached_property
    def trials(self) -> list[Trial]:
        """Return the trials, by setting and then by seed."""
        steps = dict.fromkeys(range(len(self._recipes)), self.step) | self.earlier_steps
        rows = (row for row in self.metrics if row["step"] <= steps.get(row["trial"], 0))
        latest = {row["trial"]: row.get("status", "ok") for row in rows}
        trials = []
        for trial, (learner, seed) in enumerate(self._recipes):
            failed_at = int(self.progress.failed_at[trial])
            status, step = ("failed", None) if failed_at else (latest.get(trial, "ok"), steps[trial])
            trials.append(Trial(trial, seed, learner_config(learner), status, failed_at or None, step))
        return trials

    def learner_of(self, trial: int | None = None) -> Learner:
        """Return the learner with one trial's settings. `trial` may be left out when the run has only one."""
        return self._recipes[self._checked(trial)][0]

    def state(self, trial: int | None = None) -> Any:
        """Return one trial's state, as the learner's `step` returns it."""
        trial = self._checked(trial)
        if failed_at := self.progress.failed_at[trial]:
            way_out = LAST_GOOD_ADVICE if trial in self.last_good_steps else "Choose another trial or an earlier step."
            raise InputError(
                f"Trial {trial} (seed {self.trials[trial].seed}) turned non-finite by step {failed_at}, "
                f"so it has no policy. {way_out}"
            )
        return self._sweep.state_of(self.progress, trial)

    @cached_property
    def last_good_steps(self) -> dict[int, int]:
        """For each failed trial whose last finite weights were kept, the step of its last finite metrics.

        A trial that failed in its first chunk has only untrained weights, and before run format 4 none were kept.
        """
        steps = {row["trial"]: row["step"] for row in self.metrics if row.get("status") != "failed"}
        return {
            trial: steps[trial]
            for trial in np.flatnonzero(self.progress.failed_at).tolist()
            if trial in steps
            and all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(self._sweep.state_of(self.progress, trial)))
        }

    def last_good(self) -> Self:
        """Return the run with each failed trial as it was before the chunk in which it turned non-finite."""
        for trial, step in self.last_good_steps.items():
            logger.warning("Trial %d has its weights of step %s, after which it turned non-finite.", trial, f"{step:,}")
        return self._taken_back(self.last_good_steps, self.progress.state)

    def best(self) -> Self:
        """Return the run with each trial as it was at its best rollout or score during training.

        The figure that chose a policy flatters it, so measure it anew. `metrics` still covers the whole training.
        """
        if (best := self.progress.best) is None:
            raise InputError(
                f"{self.path or 'The run'} has no best checkpoint, as it has kept no finite rollout or score by step "
                f"{self.step:,}. Leave out --step best, or train with --set rollout_every=N and --env or a score."
            )
        steps = {trial: step for trial, step in enumerate(best.step.tolist()) if step}
        listed = ", ".join(f"trial {trial} at {step:,}" for trial, step in steps.items())
        logger.info("The best steps of %s: %s", self.path or "the run", shortened(f"{listed}."))
        for trial, failed_at in enumerate(self.progress.failed_at.tolist()):
            if trial in steps and failed_at:
                logger.warning("Trial %d turned non-finite after its best step, by step %s.", trial, f"{failed_at:,}")
            elif trial not in steps and not failed_at:
                logger.warning("Trial %d has had no finite score, so it stays at its latest step.", trial)
        # The steps take the place of `failed_at`, so that they too are divided among the groups.
        pairs = zip(*map(self._sweep.parts, (TrainState(best.state, best.step), self.progress)), strict=True)
        parts = [own.replace(state=where_chosen(own.failed_at != 0, own.state, last.state)) for own, last in pairs]
        return replace(self._taken_back(steps, self._sweep.joined(parts).state), is_best=True)

    def policy(self, trial: int | None = None) -> Policy:
        """Return one trial's policy, which carries the run's `provenance`."""
        return with_provenance(self.learner_of(trial).policy(self.state(trial)), self.provenance)

    @property
    def provenance(self) -> Provenance:
        """Return the episodes that the run and any that it started from have seen, and any verdict on it."""
        return provenance_of(self.record, self.verdict)

    def healthy_policies(self) -> dict[int, Policy]:
        """Return the policies of the trials that have not failed, by trial."""
        return {trial.trial: self.policy(trial.trial) for trial in self.trials if trial.status != "failed"}

    @cached_property
    def _sweep(self) -> Sweep:
        return Sweep.of(self.learner, self.record.settings, self.record.resolved)

    @cached_property
    def _recipes(self) -> list[tuple[Learner, int]]:
        return self._sweep.trials

    def _taken_back(self, steps: dict[int, int], state: Any) -> Self:
        """Return the run with a state in which these trials are as they were at these steps, before any failure."""
        failed_at = np.array(self.progress.failed_at)
        failed_at[list(steps)] = 0
        metrics = [row for row in self.metrics if row.get("status") != "failed" or failed_at[row["trial"]]]
        progress = self.progress.replace(state=state, failed_at=failed_at)
        return replace(self, progress=progress, metrics=metrics, earlier_steps=self.earlier_steps | steps)

    def _checked(self, trial: int | None) -> int:
        count = len(self._recipes)
        if (trial is None and count > 1) or not 0 <= (trial or 0) < count:
            raise InputError(f"{self.path or 'The run'} has {count} trial(s). Name one, from 0 to {count - 1}.")
        return trial or 0


def provenance_of(record: RunRecord, verdict: Verdict | None = None) -> Provenance:
    """Return the provenance of a run's policies, given any verdict that `improve` left on them."""
    data, source = record.data, record.source
    fingerprints, sketches = [data.fingerprint], [data.sketch] if data.sketch else []
    if data.part_of:
        fingerprints.append(data.part_of)
        verdict = verdict or NOT_TESTED
    if source:
        fingerprints += source.fingerprints
        sketches += source.sketches
        verdict = TRAINED_FURTHER if source.from_improve else verdict
    return Provenance(tuple(fingerprints), tuple(sketches), verdict)


def trials_and_policies(subject: Run | Policy) -> tuple[list[Trial], dict[int, Policy]]:
    """Return every trial to report on, and the policies of the healthy ones. A lone policy counts as one trial."""
    forget_traces_of_users_policies()
    if isinstance(subject, Policy):
        return [Trial(0, None, {}, "ok")], {0: subject}
    if not isinstance(subject, Run):
        raise InputError(f"Expected a Run or a Policy, not {type(subject).__name__}. Open a folder with restore().")
    if not (policies := subject.healthy_policies()):
        way_out = f" {LAST_GOOD_ADVICE}" if subject.last_good_steps else ""
        raise InputError(f"{subject.path or 'The run'}: every trial turned non-finite, so there is no policy.{way_out}")
    return subject.trials, policies


def one_policy(subject: Run | Policy, trial: int | None) -> Policy:
    """Return one trial's policy, or the subject if that is a policy. Warn if the trial has diverged."""
    if not isinstance(subject, Run):
        return trials_and_policies(subject)[1][0]
    forget_traces_of_users_policies()
    policy = subject.policy(trial)
    if step := subject.earlier_steps.get(trial or 0):
        logger.info("Trial %d is used as it was at step %s.", trial or 0, f"{step:,}")
    if subject.trials[trial or 0].status == "diverged":
        logger.warning("Trial %d of %s has diverged, so do not trust its policy.", trial or 0, subject.learner.name)
    return policy


def scaling_of(subject: object) -> Scaling | None:
    """Return the columns and actions that a run or a policy was trained on, or None for a policy written by hand.

    Only a policy's has the log's statistics.
    """
    scaling = subject.record.data.scaling() if isinstance(subject, Run) else getattr(subject, "scaling", None)
    return jax.device_get(scaling) if isinstance(scaling, Scaling) else None


def restore(
    path: str | os.PathLike[str],
    step: Step | None = None,
    *,
    learner: Learner | type[Learner] | None = None,
) -> Run:
    """Open a saved run. It needs neither the dataset nor the devices that it was trained on.

    Opening a run never imports a module. If it was trained with code of your own, import that first, or pass `learner`.

    Args:
        path: The run's folder.
        step: The checkpoint to open, by default the latest. "best" and "last-good" give `Run.best` and
            `Run.last_good` of the latest.
        learner: The run's learner or its class, if that cannot be imported, as when it was defined in a notebook or
            has moved. The class must have the same name, and an instance the settings that the run recorded.

    Returns:
        The run at that step.
    """
    if step == "best":
        return restore(path, learner=learner).best()
    if step == "last-good":
        return restore(path, learner=learner).last_good()
    folder = RunFolder(path)
    record = folder.read_record()
    if record.target is not None:
        raise InputError(f"{folder.path} holds an evaluation, which has no policy. Give the training run's folder.")
    steps = folder.checkpoints.steps()
    if not steps:
        raise InputError(f"{folder.path} has no checkpoint yet. Repeat the command that made it.")
    if step is not None and step not in steps:
        raise InputError(f"{folder.path} has no checkpoint at step {step}. It has: {', '.join(map(str, steps))}.")
    step = steps[-1] if step is None else step
    record, metrics = folder.record_and_metrics(step)

    if learner is None:
        learner = learner_from_config(with_newer_settings(record.learner))
    else:
        learner = _handed_over(learner, record, folder.path)
    sweep = Sweep.of(learner, record.settings, record.resolved)
    try:
        prepared = [record.data.prepared_shapes(group) for group in range(len(sweep.groups))]
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{folder.path / RECORD}: the layout of the learner's data cannot be rebuilt ({shortened(str(error))}). If "
            "a class that its prepared returns has changed, open the run with the code that trained it."
        ) from None
    template = sweep.template(
        [state_shapes(group[0], data) for group, data in zip(sweep.groups, prepared, strict=True)]
    )
    progress, verdict = folder.checkpoints.load(step, template), stored_verdict(folder, record, step)
    return Run(learner, record, step, progress, metrics, folder.path, verdict)


@dataclass(frozen=True)
class Objective:
    """An objective is the discount and the horizon that define a return."""

    gamma: Fraction
    horizon: Count | None
    """None is infinite."""


def resolve_objective(subject: object, gamma: float | None, horizon: float | None, time_limit: int | None) -> Objective:
    """Return the objective, by default the run's discount and the time limit. A horizon of `math.inf` is no limit."""
    if gamma is None and isinstance(subject, Run) and len((subject.record.settings.sweep or {}).get("gamma", ())) > 1:
        raise InputError("The run sweeps the discount. Pass --gamma, so that all its settings are judged by one.")
    if gamma is None:
        gamma = subject.learner.gamma if isinstance(subject, Run) else DEFAULT_GAMMA
    if horizon is None:
        horizon = time_limit
    return validated(Objective(gamma, None if horizon == math.inf else horizon))  # type: ignore[arg-type]


def _handed_over(given: Learner | type[Learner], record: RunRecord, path: Path) -> Learner:
    """Return the learner of a run's first trial, built from the class or the instance that the user gave for it."""
    cls = given if isinstance(given, type) else type(given)
    if not issubclass(cls, Learner):
        raise InputError(f"restore's learner must be a learner or its class, not {shortened(repr(given))}.")
    stored = default_settings(cls) | record.learner
    name = stored.pop("name")
    # A class may have moved to another module. The short name of a shipped learner stands for that learner alone.
    has_the_name = name.replace(":", ".").rpartition(".")[2] == cls.__name__ if ":" in name else name == cls.name
    if not has_the_name or (name in LEARNERS and LEARNERS[name].is_shipped() and cls is not LEARNERS[name]):
        raise InputError(f'{path} was trained with "{shortened(name)}", not with "{learner_name(cls)}".')
    if isinstance(given, type):
        return parse_settings(cls, stored, prefix="learner.")

    own = settings_of(validated(given, prefix="learner."))
    left_open = [key for key, value in own.items() if value is None and cls.defines("resolved")]
    from_the_run = {key: stored[key] for key in (*left_open, *(record.settings.sweep or ())) if key in own}
    for key, value in stored.items():
        if key not in from_the_run and (key not in own or own[key] != value):
            raise InputError(
                f"{path} was trained with learner.{key} = {value}, but the given learner has "
                f"{own.get(key, 'no such setting')}. Pass the learner as it was trained, or only its class."
            )
    return varied(given, from_the_run)
