"""A warm start gives each new trial the trained state of a trial of an earlier run, its source."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeAlias

import jax
import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.fingerprints import Sketch, fingerprint
from jaxrl_offline.data.hashing import hash_arrays
from jaxrl_offline.data.io.loading import Data, as_remembered
from jaxrl_offline.data.scaling import Scaling, scaling_in
from jaxrl_offline.descriptions import describe
from jaxrl_offline.errors import InputError, shortened
from jaxrl_offline.learners import Learner, learner_config
from jaxrl_offline.networks import Trainable
from jaxrl_offline.networks.optimizers import AbsentOptimizer
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.record import SourceRecord
from jaxrl_offline.runs.run import Run, restore
from jaxrl_offline.settings import settings_of
from jaxrl_offline.trials.chunk import TrainState, WarmStart
from jaxrl_offline.trials.footprint import state_shapes
from jaxrl_offline.trials.sweep import Sweep, varied

logger = logging.getLogger(__name__)

Init: TypeAlias = Run | str | os.PathLike[str]
MAX_LOGS = 200
"""The most training logs that one run can remember. With more, their sketches would outgrow `run.json`."""
_ONE_TRIAL = "start every trial from one with --init-trial N (init_trial= in Python)"


@dataclass(frozen=True)
class Source:
    """A source is the run that a warm start takes its states from."""

    run: Run
    trial: int | None = None
    """The one trial from which all new ones start. Without it, each starts from its counterpart."""

    @classmethod
    def of(cls, init: Init | None, trial: int | None, learner: Learner | None = None) -> Self | None:
        """Return the source that the arguments `init` and `init_trial` name, or None if there is to be none."""
        if init is None:
            if trial is not None:
                raise InputError("--init-trial chooses among the trials of a source. Name that run with --init.")
            return None
        if not isinstance(init, Run | str | os.PathLike):
            raise InputError(f"init must be a run or its folder, not {shortened(repr(init))}.")
        if isinstance(learner, Learner):
            learner_config(learner)  # Once described, its class, encoder and optimiser serve to open the source.
        source = cls(init if isinstance(init, Run) else restore(init), trial)
        if trial is not None and trial >= (count := len(source.run.trials)):
            raise InputError(f"{source.name} has {count} trial(s). Give an --init-trial from 0 to {count - 1}.")
        return source

    @property
    def name(self) -> str:
        """Return what messages call the source."""
        return str(self.run.path or "the source run")

    @property
    def learner(self) -> Learner:
        """Return the learner of the chosen trial, or else of the first."""
        return self.run.learner_of(self.trial or 0)

    @property
    def defaults(self) -> dict[str, Any]:
        """Return the settings that a new run has unless it is given others: the source's trials and environment."""
        settings = self.run.record.settings
        trials = {"seeds": settings.seeds, "first_seed": settings.first_seed, "sweep": settings.sweep}
        if self.trial is not None:
            trials = {"seeds": 1, "first_seed": self.run.trials[self.trial].seed, "sweep": None}
        return trials | {"env": settings.env}

    @property
    def data(self) -> list[str]:
        """Return the names of the files that the source was trained on. A log that came as arrays has none."""
        record = self.run.record
        names = record.data.path.split(" + ") if record.data.path and record.online is None else []
        return [] if "arrays" in names else names

    @cached_property
    def scaling(self) -> Scaling:
        """Return the scaling of one trial. Those of the others differ from it at most in their statistics."""
        healthy = int(self.run.progress.failed_at.argmin())
        return self._scaling_of(self._state_of(healthy if self.trial is None else self.trial))

    def is_in(self, folder: RunFolder | None) -> bool:
        """Return whether this is the very folder that is to be written, so that its run is only being extended."""
        return bool(folder and self.run.path and folder.path.resolve() == self.run.path.resolve())

    def read(self, data: ReplayBuffer | Data | None, changes: Mapping[str, Any] | None = None) -> ReplayBuffer:
        """Read a log, by default the source's own, with the source's options but for any `changes` to those."""
        if data is None and not self.data:
            raise InputError(f"No dataset is given, and {self.name} was not trained on a file. Pass a log as data.")
        log = as_remembered(self.data if data is None else data, self.run.record.data.options, changes or {})
        # The file may have changed, or the source may have had only a part of it, with the rest held out.
        if data is None and fingerprint(log) not in self.run.provenance.fingerprints:
            raise InputError(
                f"{log.name} holds other rows than those that {self.name} was trained on. Name the log to use with "
                "--data."
            )
        return log

    def check_has_networks(self) -> None:
        """Refuse a source whose state means nothing on another log."""
        if self.learner.needs_whole_log:
            raise InputError(
                f'{self.name} was trained with "{self.learner.name}", whose state is a model of that very log, so '
                "nothing can start from it. Train anew on the old and the new log together, by repeating --data."
            )

    def check_continued_by(self, learner: type[Learner]) -> None:
        """Refuse a learner that is neither the source's nor a subclass of it."""
        if not issubclass(learner, type(self.learner)):
            raise InputError(
                f'{self.name} was trained with "{self.learner.name}", so "{learner.name}" cannot start from its '
                "networks. Leave --learner out, or name a subclass of that learner."
            )

    def continued_by(self, learner: Learner) -> Learner:
        """Return the learner with the source's choices for the settings that it leaves open."""
        self.check_continued_by(type(learner))
        left_open = [name for name in self.learner.kept_on_resume if getattr(learner, name) is None]
        return varied(learner, {name: getattr(self.learner, name) for name in left_open})

    def no_sweep_online(self) -> InputError:
        """Return the refusal of a swept source of which no setting was chosen for an online run."""
        name = next(iter(self.defaults["sweep"]))
        return InputError(
            f"{self.name} is a sweep, and an online run has one setting. Choose it, as in --set learner.{name}=VALUE, "
            f"or {_ONE_TRIAL}."
        )

    def start(self, trials: Sweep, prepared: list[Any], log: ReplayBuffer | None) -> tuple[WarmStart, SourceRecord]:
        """Return what the new trials start from, with the record of it. Refuse trials that the states do not fit.

        Args:
            trials: The new run's.
            prepared: What each of their groups reads, with the source's scaling.
            log: The log as it was read, if there is one.
        """
        parts, scalings, leaves = [], [], []
        for group, data in zip(trials.groups, prepared, strict=True):
            shapes, states = state_shapes(group[0], data), []
            for learner in group:
                numbers = self._trials_for(learner, len(trials.seeds))
                self._check_settings(self.run.learner_of(numbers[0]), learner, data)
                trained = {number: self._state_of(number) for number in dict.fromkeys(numbers)}
                fitted = {number: self._fitted(state, shapes, learner) for number, state in trained.items()}
                states += [fitted[number] for number in numbers]
                leaves += jax.tree.leaves([_without_optimizers(trained[number]) for number in numbers])
            stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *states)
            parts.append(TrainState(stacked, np.zeros(len(states), np.int32)))
            scalings.append(self._scaling_of(stacked))
        return WarmStart(trials.joined(parts), scalings), self._record(hash_arrays(leaves), log)

    def extension(self) -> tuple[WarmStart, SourceRecord | None]:
        """Return what `start` does, for a run that goes on in the source's own folder and so keeps its record."""
        run = self.run
        parts = Sweep.of(run.learner, run.record.settings, run.record.resolved).parts(run.progress)
        return WarmStart(run.progress, [self._scaling_of(part.state) for part in parts]), run.record.source

    def with_log(self, record: SourceRecord, log: ReplayBuffer) -> SourceRecord:
        """Return the record of an online agent that also draws from this log, which has the source's columns."""
        sketches = self._not_too_many((*record.sketches, Sketch.of(log)))
        return replace(record, sketches=sketches, log_path=log.path, log_fingerprint=fingerprint(log))

    def announce(self, folder: RunFolder | None) -> None:
        """Say what a run that is not being resumed starts from, and warn of trials that had diverged."""
        if folder and folder.checkpoints.steps():
            return
        logger.info("Starting from %s at %s, with its scaling.", self.name, self.run.step_text)
        for each in self.run.trials:
            if each.status == "diverged" and self.trial in (None, each.trial):
                logger.warning("Trial %d of %s has diverged, so distrust what starts from it.", each.trial, self.name)

    def _record(self, digest: str, log: ReplayBuffer | None) -> SourceRecord:
        seen = self.run.provenance
        return SourceRecord(
            path=str(self.run.path) if self.run.path else None,
            step="best" if self.run.is_best else self.run.step,
            digest=digest,
            # The run's own record has the log with the source's columns and codes, and so under another fingerprint.
            fingerprints=tuple(dict.fromkeys([*seen.fingerprints, *([fingerprint(log)] if log else [])])),
            sketches=self._not_too_many(seen.sketches),
            from_improve=seen.verdict is not None,
        )

    def _not_too_many(self, sketches: tuple[Sketch, ...]) -> tuple[Sketch, ...]:
        if len(sketches := tuple(dict.fromkeys(sketches))) > MAX_LOGS:
            raise InputError(
                f"{self.name} has been trained on {MAX_LOGS} logs in turn, and a run can remember no more. Train "
                "anew on them together, by repeating --data."
            )
        return sketches

    def _trials_for(self, learner: Learner, seeds: int) -> list[int]:
        """Return the source's trial for each seed of one setting: those with its swept values, seed by seed."""
        if self.trial is not None:
            return [self.trial] * seeds
        own = settings_of(learner)
        wanted = {name: own[name] for name in self.run.record.settings.sweep or ()}
        alike = [each.trial for each in self.run.trials if all(each.settings[key] == wanted[key] for key in wanted)]
        if not alike:
            values = ", ".join(f"learner.{name} = {value}" for name, value in wanted.items())
            raise InputError(f"{self.name} is a sweep with no trial at {values}. Keep its values, or {_ONE_TRIAL}.")
        if len(alike) not in (1, seeds):
            raise InputError(
                f"{self.name} has {len(alike)} seeds, so {seeds} cannot start from them one to one. Leave --seeds "
                f"out, or {_ONE_TRIAL}."
            )
        return alike * (seeds // len(alike))

    def _state_of(self, trial: int) -> Any:
        if self.run.trials[trial].status == "failed":
            kept = "take its last finite weights with --init-step last-good, or " * (trial in self.run.last_good_steps)
            raise InputError(f"Trial {trial} of {self.name} turned non-finite. Either {kept}{_ONE_TRIAL}.")
        return jax.device_get(self.run.state(trial))

    def _scaling_of(self, state: Any) -> Scaling:
        if (scaling := scaling_in(state)) is None:
            raise InputError(
                f'The state of "{self.learner.name}" holds no scaling, so the units that its networks were trained in '
                "are unknown. Keep buffer.scaling in the state, and train the source again."
            )
        return scaling

    def _check_settings(self, trained: Learner, learner: Learner, data: Any) -> None:
        """Refuse a changed setting that would give the state another layout, or the data another scaling."""

        def layout(each: Learner) -> Any:
            leaves, structure = jax.tree.flatten(_without_optimizers(state_shapes(each, data)))
            return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]

        theirs, ours = settings_of(trained), settings_of(learner)
        for name in (name for name in theirs if theirs[name] != ours[name]):
            changed = trained.replace(**{name: getattr(learner, name)})
            if len({jax.tree.structure(changed), jax.tree.structure(trained)}) == 1:  # A traced number shapes nothing.
                continue
            if name in learner.kept_on_warm_start or layout(changed) != layout(trained):
                raise InputError(
                    f"{self.name} was trained with learner.{name} = {theirs[name]}, so its networks do not fit "
                    f"{ours[name]}. Keep that setting, or train without --init."
                )

    def _fitted(self, state: Any, shapes: Any, learner: Learner) -> Any:
        """Return a trained state in the new learner's layout, in which only another optimiser starts afresh."""

        def with_optimizer(trained: Any, wanted: Any) -> Any:
            if not _is_trainable(trained) or not _is_trainable(wanted):
                return trained
            if isinstance(trained.optimizer, AbsentOptimizer) or (
                describe(trained.optimizer) != describe(wanted.optimizer)
            ):
                return Trainable.create(trained.model, wanted.optimizer, getattr(learner, "learning_rate", 1e-3))
            return trained

        wanted = dict(jax.tree.leaves_with_path(shapes, is_leaf=_is_trainable))
        state = jax.tree.map_with_path(
            lambda path, node: with_optimizer(node, wanted.get(path)), state, is_leaf=_is_trainable
        )
        theirs, ours = (
            {jax.tree_util.keystr(path): list(leaf.shape) for path, leaf in jax.tree.leaves_with_path(tree)}
            for tree in (state, shapes)
        )
        for place in theirs | ours:
            if theirs.get(place) != ours.get(place):
                raise InputError(
                    f"state{place} is {theirs.get(place, 'absent')} in {self.name}, but {ours.get(place, 'absent')} "
                    f'for "{learner.name}" on this data. A warm start needs the same shapes, so train without --init.'
                )
        return jax.tree.unflatten(jax.tree.structure(shapes), jax.tree.leaves(state))


def _is_trainable(node: Any) -> bool:
    return isinstance(node, Trainable)


def _without_optimizers(state: Any) -> Any:
    return jax.tree.map(lambda node: node.model if _is_trainable(node) else node, state, is_leaf=_is_trainable)
