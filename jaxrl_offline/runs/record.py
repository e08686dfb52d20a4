"""`run.json`: what a run folder says about itself."""

import math
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any, Literal, Self

import numpy as np
from pydantic import model_validator

from jaxrl_offline import __version__
from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import logged_value, time_limit
from jaxrl_offline.data.fingerprints import Sketch, fingerprint
from jaxrl_offline.data.hashing import hash_arrays
from jaxrl_offline.data.inspection import RARE_ACTION_ROWS
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.scaling import Scaling, categorical_columns
from jaxrl_offline.data.schema import Schema
from jaxrl_offline.data.spaces import Discrete, space_from_description
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners import Learner, learner_config
from jaxrl_offline.runs.layout import describe, laid_out, shapes_of
from jaxrl_offline.runs.migrations import shapes_without_a_layout, with_newer_settings, with_older_sizes
from jaxrl_offline.settings import settings_of
from jaxrl_offline.trials.chunk import for_devices
from jaxrl_offline.trials.config import RunSettings
from jaxrl_offline.trials.hosts import from_every_host, hosts_agree_on

FORMAT_VERSION = 4
AGENTS = "agent's "
"""In `RunRecord.online`, the prefix of the settings of the agent that a learner followed."""
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")

PROJECTIONS = 8
ROUNDING = 1e-5
"""The root mean square difference in outputs, which are of about unit size, that counts as rounding."""
MOST_ROUNDING = 0.02
"""The most for a whole log, so that another choice at a single row never passes for rounding."""


@dataclass(frozen=True)
class DataRecord:
    """A data record says which log a run was trained on, and how that log was read."""

    path: str | None
    options: DataOptions
    fingerprint: str
    observation_size: int
    """How many numbers a raw observation holds."""
    action_space: dict[str, Any]
    time_limit: int | None
    schema: Schema | None = None
    sketch: Sketch | None = None
    part_of: str | None = None
    """The fingerprint of the log from which `improve` took these episodes."""
    outlier_columns: tuple[int, ...] = ()
    """As in `Scaling`, where they are static, and so in no checkpoint."""
    common_labels: tuple[str, ...] = ()
    """The action labels that so many rows hold that a report may name them."""
    layouts: list[Any] | None = None
    """The layout of the learner's prepared data: one for each group of the sweep, or one for all."""
    older_sizes: dict[str, Any] | None = None
    """What earlier versions recorded in place of layouts."""
    mean_return: float | None = None
    """The undiscounted return of the log's whole episodes. None if they are cut short, and in older runs."""

    @classmethod
    def of(cls, buffer: ReplayBuffer) -> Self:
        """Describe a log."""
        return cls(
            path=buffer.path,
            options=buffer.options,
            fingerprint=fingerprint(buffer),
            observation_size=buffer.scaling.width,
            action_space=buffer.action_space.describe(),
            time_limit=time_limit(buffer),
            schema=buffer.schema,
            sketch=Sketch.of(buffer),
            part_of=buffer.part_of,
            outlier_columns=buffer.scaling.outlier_columns,
            common_labels=_common_labels(buffer),
            mean_return=logged_value(buffer, 1.0, time_limit(buffer)),
        )

    def same_log_as(self, other: "DataRecord") -> bool:
        """Return whether both hold the same rows and columns, whatever their files are called."""
        ours, theirs = (record.schema and record.schema.identity() for record in (self, other))
        return (self.fingerprint, ours) == (other.fingerprint, theirs)

    def scaling(self) -> Scaling:
        """Return a scaling with the log's columns, actions and sign. Its statistics are neutral, not the log's."""
        shares = [np.zeros(len(codes), np.float32) for codes in categorical_columns(self.schema).values()]
        return Scaling(
            observation_mean=np.zeros(self.observation_size, np.float32),
            observation_std=np.ones(self.observation_size, np.float32),
            reward_unit=np.ones((), np.float32),
            action_space=space_from_description(self.action_space),
            category_shares=tuple(shares),
            schema=self.schema,
            minimize=self.options.minimize,
            outlier_columns=self.outlier_columns,
        )

    def prepared_shapes(self, group: int) -> Any:
        """Return the shapes of what the learner's `prepared` returned, for one group of the sweep."""
        if not self.layouts:
            return shapes_without_a_layout(shapes_of(self.scaling()), self.older_sizes or {})
        return laid_out(self.layouts[group if len(self.layouts) > 1 else 0], self._known_parts())

    def with_layouts(self, prepared: Sequence[Any]) -> Self:
        """Return the record with the layout of each group's prepared data, from which `restore` lays out the states."""
        known = self._known_parts()
        layouts = [describe(shapes_of(for_devices(data)), known) for data in prepared]
        return replace(self, layouts=layouts[:1] if layouts.count(layouts[0]) == len(layouts) else layouts)

    def _known_parts(self) -> dict[str, Any]:
        return {"scaling": shapes_of(self.scaling()), "schema": self.schema}

    @model_validator(mode="before")
    @classmethod
    def _from_any_format(cls, data: Any) -> Any:
        return with_older_sizes(data)


@dataclass(frozen=True)
class SourceRecord:
    """A source record says which run a warm start took its states from, and what those had already seen."""

    path: str | None
    step: int | Literal["best"]
    digest: str
    """A hash of the networks that the trials started from, in their order."""
    fingerprints: tuple[str, ...]
    sketches: tuple[Sketch, ...]
    """These two are as in `Provenance`, for all the logs that the run's `data` does not describe."""
    from_improve: bool
    """Whether the source, or a run before it, was made by `improve`."""
    log_path: str | None = None
    log_fingerprint: str | None = None
    """The log that an online agent draws from beside its own steps, if it has one."""

    def conflict_with(self, wanted: "SourceRecord | None") -> str | None:
        """Return why a run with the `wanted` source is another run than the one with this source."""
        start = f"step {self.step} of {self.path or 'a run that was not saved'}"
        if wanted is None:
            return f"a warm start from {start} (--init)"
        if wanted.digest != self.digest:
            advice = f"; pass --init-step {self.step}" * (wanted.path == self.path and wanted.step != self.step)
            return f"another source ({start}, with the trials that it took then{advice})"
        if wanted.log_fingerprint != self.log_fingerprint:
            return f"other data ({self.log_path or 'arrays'})" if self.log_fingerprint else "no --data"
        return None


@dataclass(frozen=True)
class RunRecord:
    """A run record holds all that defines a run but its arrays: the learner, the settings and the data."""

    format_version: int
    learner: dict[str, Any]
    settings: RunSettings
    data: DataRecord
    versions: dict[str, str]
    target: dict[str, Any] | None
    """In an evaluation's folder, what is being evaluated."""
    online: dict[str, Any] | None = None
    """If the logs grew during training, the settings that they follow from."""
    resolved: list[dict[str, Any]] | None = None
    """For each combination of a sweep, the settings that it chose from the log, where those differ between them."""
    source: SourceRecord | None = None
    """After a warm start, what the trials started from."""

    @classmethod
    def of(
        cls,
        learner: Learner,
        buffer: ReplayBuffer,
        settings: RunSettings,
        target: dict[str, Any] | None = None,
        online: dict[str, Any] | None = None,
    ) -> Self:
        """Describe a run that is about to start."""
        versions = {"python": platform.python_version(), "jaxrl-offline": __version__}
        versions |= {name: version(name) for name in _LIBRARIES}
        return cls(FORMAT_VERSION, learner_config(learner), settings, DataRecord.of(buffer), versions, target, online)

    def with_layouts(self, prepared: Sequence[Any]) -> Self:
        """Return the record with the layout of what `prepared` returned for each group, which `restore` needs."""
        return replace(self, data=self.data.with_layouts(prepared))

    def is_complete(self) -> bool:
        """Return whether the parts that are plain dictionaries, which no type checks on reading, have their keys."""
        try:
            space_from_description(self.data.action_space)
        except (KeyError, TypeError, ValueError):
            return False
        has_target = self.target is None or {"signal", "trials", "policy"} <= self.target.keys()
        combinations = math.prod(len(each) for each in (self.settings.sweep or {}).values() if isinstance(each, list))
        if self.resolved and len(self.resolved) != combinations:
            return False
        return has_target and isinstance(self.learner.get("name"), str)

    def conflict_with(self, wanted: "RunRecord") -> str | None:
        """Return why the run `wanted` cannot carry on from this one. Budgets, intervals and file names may change."""
        if conflict := self.conflict_in_config(wanted):
            return conflict
        if self.target and wanted.target and not same_policies(self.target, wanted.target):
            return "other choices by the evaluated policy, beyond what rounding explains"
        return None

    def conflict_in_config(self, wanted: "RunRecord") -> str | None:
        """Return the first difference in data or settings that makes `wanted` another run."""
        ours, theirs = self.identity(), wanted.identity()
        same_job = all(ours.get(key) == theirs.get(key) for key in ("learner.name", "the evaluated signal"))
        if (self.online is None) != (wanted.online is None):
            return "logs that grew during training" if self.online else "a fixed log"
        if wanted.source and not self.source:
            return "networks that were trained from scratch, without --init"
        if self.source and (conflict := self.source.conflict_with(wanted.source)):
            return conflict
        if same_job and not self.online and not self.data.same_log_as(wanted.data):
            return f"other data ({self.data.path or 'arrays'}, as it was and with the options it had then)"
        for key in ours | theirs:
            if theirs.get(key) != ours.get(key):
                return f"another config: {key} is {ours.get(key)} there, and {theirs.get(key)} here"
        return None

    def check_same_on_all_hosts(self) -> None:
        """Refuse hosts that were given different settings or data."""
        inputs = self.data.fingerprint, self.source and self.source.digest
        agreed = hosts_agree_on((self.identity(), replace(self.settings, trials_at_once=None), inputs))
        if agreed and self.target:  # Hosts may round differently, so their policies are compared and not just equated.
            first, *others = from_every_host(self.target)
            agreed = all(same_policies(first, other) for other in others)
        if not agreed:
            raise InputError("The hosts differ in their settings or data. Give them all one command and one log.")

    def identity(self) -> dict[str, Any]:
        """Return, by name, the settings that a run must keep when it resumes."""
        settings, online = settings_of(self.settings), self.online or {}
        agent = {key.removeprefix(AGENTS): value for key, value in online.items() if key.startswith(AGENTS)}
        return (
            {"learner.name": self.learner["name"], "sweep": settings["sweep"]}  # First, as they explain the rest.
            | {"the order of the sweep": list(settings["sweep"] or ())}
            | {f"learner.{name}": value for name, value in with_newer_settings(self.learner).items()}
            | {"what each swept setting chose from the log": self.resolved}
            | {name: settings[name] for name in ("seeds", "first_seed", "env")}
            | {"the action space": self.data.action_space, "minimize": self.data.options.minimize}
            | {"the list of columns scaled without their outliers": list(self.data.outlier_columns)}
            | {f"the evaluated {name}": self.target[name] for name in ("signal", "trials") if self.target}
            | online
            | {AGENTS + name: value for name, value in with_newer_settings(agent).items()}
        )


def policy_fingerprint(outputs: Sequence[np.ndarray], program: str | None) -> dict[str, Any]:
    """Describe policies by what they do, because their code can change while their arrays stay the same.

    Args:
        outputs: Their actions, probabilities or log densities over the log.
        program: A hash of their compiled code and arrays, if they have one.
    """
    # Random projections keep the distance between two sets of outputs (Johnson and Lindenstrauss) in a few numbers.
    # NumPy promises never to change the numbers of this generator.
    generator, sums, size = np.random.RandomState(0), np.zeros(PROJECTIONS), sum(array.size for array in outputs)
    for array in outputs:
        values = np.nan_to_num(array.astype(np.float64).ravel(), neginf=-1e3)
        sums += [values @ (generator.randint(2, size=values.size, dtype=np.int8) * 2 - 1) for _ in sums]
    tolerance = min(ROUNDING * math.sqrt(size), MOST_ROUNDING)
    return {"policy": hash_arrays(outputs)[:16], "projections": (sums / tolerance).tolist(), "program": program}


def same_policies(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Return whether two fingerprints have the same outputs up to rounding, or the same program.

    The program settles it for a policy that takes the best of nearly equal actions, where rounding changes the choice.
    """
    if first["policy"] == second["policy"] or (first.get("program") and first["program"] == second.get("program")):
        return True
    if "projections" not in first or "projections" not in second:  # Run formats before 4.
        return False
    return bool(np.mean(np.subtract(first["projections"], second["projections"]) ** 2) <= 1)


def _common_labels(buffer: ReplayBuffer) -> tuple[str, ...]:
    if not isinstance(space := buffer.action_space, Discrete):
        return ()
    counts = np.bincount(space.positions(buffer.actions), minlength=space.size)
    return tuple(str(space.user_labels[at]) for at in np.flatnonzero(counts >= RARE_ACTION_ROWS))
