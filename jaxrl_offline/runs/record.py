"""`run.json`: what a run folder says about itself."""

import math
import platform
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from importlib.metadata import version
from typing import Any, Self

import numpy as np

from jaxrl_offline import __version__
from jaxrl_offline.causal.vocabulary import Sequences
from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import time_limit
from jaxrl_offline.data.fingerprints import Sketch, fingerprint
from jaxrl_offline.data.hashing import hash_arrays
from jaxrl_offline.data.inspection import RARE_ACTION_ROWS
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import Schema
from jaxrl_offline.data.spaces import Discrete, space_from_description
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners import LEARNERS, Learner, learner_config
from jaxrl_offline.learners.fqe import FQE
from jaxrl_offline.settings import settings_of
from jaxrl_offline.tabular.counts import CountedLog
from jaxrl_offline.trials.config import RunSettings
from jaxrl_offline.trials.hosts import from_every_host, hosts_agree_on

FORMAT_VERSION = 4
AGENTS = "agent's "
"""In `RunRecord.online`, the prefix of the settings of the agent that a learner followed."""
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


@dataclass(frozen=True)
class DataRecord:
    path: str | None
    options: DataOptions
    fingerprint: str
    observation_size: int
    """How many numbers a raw observation holds."""
    action_space: dict[str, Any]
    time_limit: int | None
    schema: Schema | None = None
    alphabet_sizes: tuple[int, int, int] | None = None
    """For the causal learner: how many observations, rewards and endings there are."""
    states: int | None = None
    """For a tabular learner."""
    sketch: Sketch | None = None
    part_of: str | None = None
    """The fingerprint of the log from which `improve` took these episodes."""
    outlier_columns: tuple[int, ...] = ()
    """As in `Scaling`, where they are static, and so in no checkpoint."""
    common_labels: tuple[str, ...] = ()
    """The action labels that so many rows hold that a report may name them."""

    @classmethod
    def of(cls, buffer: ReplayBuffer) -> Self:
        return cls(
            path=buffer.path,
            options=buffer.options,
            fingerprint=fingerprint(buffer),
            observation_size=buffer.scaling.width,
            action_space=buffer.action_space.describe(),
            time_limit=time_limit(buffer),
            schema=buffer.schema,
            alphabet_sizes=buffer.sequences.alphabet.sizes if buffer.sequences else None,
            states=buffer.counted.counts.states if buffer.counted else None,
            sketch=Sketch.of(buffer),
            part_of=buffer.part_of,
            outlier_columns=buffer.scaling.outlier_columns,
            common_labels=_common_labels(buffer),
        )

    def same_log_as(self, other: "DataRecord") -> bool:
        ours, theirs = (record.schema and record.schema.identity() for record in (self, other))
        return (self.fingerprint, ours) == (other.fingerprint, theirs)

    def placeholder_buffer(self) -> ReplayBuffer:
        """One empty row with the log's shapes, from which a learner can lay out its state without the log."""
        space, sizes = space_from_description(self.action_space), self.alphabet_sizes
        observations, rewards = np.full((1, self.observation_size), np.nan, np.float32), np.zeros(1, np.float32)
        scaling = Scaling.fit(observations, rewards, space, self.schema, self.options.minimize)
        return ReplayBuffer(
            observations=observations,
            actions=space.labels[:1] if isinstance(space, Discrete) else np.zeros((1, space.size), np.float32),
            rewards=rewards,
            next_observations=observations,
            terminated=np.ones(1, bool),
            has_target=np.ones(1, bool),
            episode_bounds=np.arange(2, dtype=np.int32),
            scaling=scaling.replace(outlier_columns=self.outlier_columns),
            sequences=Sequences.placeholder(sizes, self.observation_size, space.size) if sizes else None,
            counted=CountedLog.placeholder(self.states, self.observation_size) if self.states else None,
        )


def _common_labels(buffer: ReplayBuffer) -> tuple[str, ...]:
    if not isinstance(space := buffer.action_space, Discrete):
        return ()
    counts = np.bincount(space.positions(buffer.actions), minlength=space.size)
    return tuple(str(space.user_labels[at]) for at in np.flatnonzero(counts >= RARE_ACTION_ROWS))


@dataclass(frozen=True)
class RunRecord:
    format_version: int
    learner: dict[str, Any]
    settings: RunSettings
    data: DataRecord
    versions: dict[str, str]
    target: dict[str, Any] | None
    """In an evaluation's folder, what is being evaluated."""
    online: dict[str, Any] | None = None
    """If the logs grew during training, the settings that they follow from."""

    @classmethod
    def of(
        cls,
        learner: Learner,
        buffer: ReplayBuffer,
        settings: RunSettings,
        target: dict[str, Any] | None = None,
        online: dict[str, Any] | None = None,
    ) -> Self:
        versions = {"python": platform.python_version(), "jaxrl-offline": __version__}
        versions |= {name: version(name) for name in _LIBRARIES}
        return cls(FORMAT_VERSION, learner_config(learner), settings, DataRecord.of(buffer), versions, target, online)

    def is_complete(self) -> bool:
        """Return whether the parts that are plain dictionaries, which no type checks on reading, have their keys."""
        try:
            space_from_description(self.data.action_space)
        except (KeyError, TypeError, ValueError):
            return False
        has_target = self.target is None or {"signal", "trials", "policy"} <= self.target.keys()
        return has_target and isinstance(self.learner.get("name"), str)

    def conflict_with(self, wanted: "RunRecord") -> str | None:
        """Why the run `wanted` cannot carry on from this one. Budgets, intervals and file names are free to change."""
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
        if same_job and not self.online and not self.data.same_log_as(wanted.data):
            return f"other data ({self.data.path or 'arrays'}, as it was and with the options it had then)"
        for key in ours | theirs:
            if theirs.get(key) != ours.get(key):
                return f"another config: {key} is {ours.get(key)} there, and {theirs.get(key)} here"
        return None

    def check_same_on_all_hosts(self) -> None:
        agreed = hosts_agree_on((self.identity(), replace(self.settings, trials_at_once=None), self.data.fingerprint))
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
            | {f"learner.{name}": value for name, value in _completed(self.learner).items()}
            | {name: settings[name] for name in ("seeds", "first_seed", "env")}
            | {"the action space": self.data.action_space, "minimize": self.data.options.minimize}
            | {"the list of columns scaled without their outliers": list(self.data.outlier_columns)}
            | {f"the evaluated {name}": self.target[name] for name in ("signal", "trials") if self.target}
            | online
            | {AGENTS + name: value for name, value in _completed(agent).items()}
        )


def _completed(learner: dict[str, Any]) -> dict[str, Any]:
    """Add the settings that a learner has gained since this config was stored.

    A new setting's default is what the learner did before, which is also how `restore` opens such a run.
    """
    cls = (LEARNERS | {FQE.name: FQE}).get(learner.get("name", ""))
    defaults = {each.name: each.default for each in (fields(cls) if cls else ()) if each.default is not MISSING}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in defaults.items()} | learner


PROJECTIONS = 8
ROUNDING = 1e-5
"""The root mean square difference in outputs, which are of about unit size, that counts as rounding."""
MOST_ROUNDING = 0.02
"""The most for a whole log, so that another choice at a single row never passes for rounding."""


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
