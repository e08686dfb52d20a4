"""The settings of a run, and how a config file and overrides combine into them."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.errors import InputError, check_known, shortened
from jaxrl_offline.learners import LEARNERS, Learner, learner_from_config
from jaxrl_offline.settings import Budget, CodeName, Count, Seed, TrialCount, parse_settings
from jaxrl_offline.trials.safe_yaml import MAX_SIZE, parse_yaml
from jaxrl_offline.user_code import is_reference, load


@dataclass(frozen=True)
class RunSettings:
    """These are the settings of a run that are not its learner's: seeds, budget, intervals and sweep."""

    seeds: TrialCount = 1
    """How many seeds to train."""
    first_seed: Seed = 0
    """The first seed, from which the others count up."""
    steps: Budget | None = None
    """Total steps that each trial should reach; by default the learner's own budget. 0 is only for a warm start."""
    env: CodeName | None = None
    """A Gymnasium id, or the `MODULE:NAME` of a factory or a JAX environment, for action bounds and rollouts."""
    log_every: Count | None = None
    """Steps in one compiled call and between rows of metrics; by default the learner's own choice."""
    checkpoint_every: Count = 5000
    """The steps between checkpoints."""
    keep_checkpoints: Count | None = None
    """How many of the latest checkpoints to keep; by default 3, or what the folder was last told."""
    rollout_every: Count | None = None
    """The steps between rollouts in `env`, and between calls of `score`; by default there are none."""
    rollout_episodes: Count = 10
    """The episodes in each of those rollouts."""
    score: CodeName | None = None
    """The `MODULE:NAME` of a function that scores a policy, and then chooses each trial's best checkpoint."""
    sweep: dict[str, Any] | None = None
    """A list of values for each of some of the learner's settings. Every combination is trained with every seed. In a
    config, lists for `learner` and `data` make a study, with one run for each pair."""
    trials_at_once: TrialCount | None = None
    """The most that the devices advance together; by default as many as fit their memory."""

    @property
    def seed_values(self) -> list[int]:
        """Return the seeds."""
        return list(range(self.first_seed, self.first_seed + self.seeds))


RUN_KEYS = [field.name for field in fields(RunSettings)]
DATA_KEYS = ["data", *(field.name for field in fields(DataOptions))]
"""The keys of a config that name a log and say how to read it."""


@dataclass(frozen=True)
class TrainConfig:
    """A training config is a checked config file, sorted by what each part configures."""

    learner: Learner
    data: list[str]
    data_options: DataOptions
    settings: RunSettings


def read_config(path: Path) -> dict[str, Any]:
    """Return a YAML file's settings under dotted keys."""
    try:
        with path.open("rb") as file:
            content = parse_yaml(file.read(MAX_SIZE + 1), path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if not isinstance(content, dict):
        raise InputError(f'{path}: a config is a YAML mapping of settings, such as "seeds: 8".')
    return dotted(content)


def parse_overrides(assignments: Iterable[str], flag: str = "--set") -> dict[str, Any]:
    """Return `KEY=VALUE` strings, whose values are YAML, under dotted keys."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        place = f'{flag} "{shortened(assignment)}"'
        if not equals or not text.strip():
            raise InputError(f"{place} needs the form KEY=VALUE.")
        overrides |= dotted({key.strip(): parse_yaml(text, place)})
    return overrides


def overridden(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Apply overrides to settings. One that is given anew, alone or swept, ends any earlier sweep of it."""

    def name_of(key: str) -> str:
        return key.removeprefix("sweep.").removeprefix("learner.")

    given = set(map(name_of, overrides))
    return {
        key: value for key, value in values.items() if not key.startswith("sweep.") or name_of(key) not in given
    } | overrides


def import_named_code(values: dict[str, Any]) -> None:
    """Load each `MODULE:NAME` among dotted settings. Only what the user typed may be passed here."""
    _import_named_modules([value for key, value in values.items() if key.startswith(("learner.", "sweep.", "score"))])


def learner_and_rest(values: dict[str, Any], stored: dict[str, Any] | None = None) -> tuple[Learner, dict[str, Any]]:
    """Return the learner that dotted settings describe, and the settings that are not its own.

    Args:
        values: What the user typed, which may name code to import.
        stored: Defaults from a run's files, for which nothing is ever imported.
    """
    import_named_code(values)
    values = overridden(stored or {}, values)
    if "learner.name" not in values:
        raise InputError(f"No learner is named. Pass --learner with MODULE:CLASS or one of: {', '.join(LEARNERS)}.")
    own = {key.removeprefix("learner."): value for key, value in values.items() if key.startswith("learner.")}
    return learner_from_config(own), {key: value for key, value in values.items() if not key.startswith("learner.")}


def resolve_config(values: dict[str, Any], stored: dict[str, Any] | None = None) -> TrainConfig:
    """Check dotted settings and sort them by what they configure. The arguments are those of `learner_and_rest`."""
    learner, values = learner_and_rest(values, stored)
    if sweep := {key.removeprefix("sweep."): values.pop(key) for key in list(values) if key.startswith("sweep.")}:
        values["sweep"] = sweep

    known = ["learner.name", *(f"learner.{field.name}" for field in fields(learner)), *RUN_KEYS, *DATA_KEYS]
    check_known((key for key in values if not key.startswith("columns.")), known)
    settings = {key: values[key] for key in RUN_KEYS if key in values}
    return TrainConfig(learner, *data_and_options(values), parse_settings(RunSettings, settings))


def data_and_options(values: dict[str, Any]) -> tuple[list[str], DataOptions]:
    """Return the datasets that dotted settings name, and how they are to be read."""
    columns = {key.removeprefix("columns."): value for key, value in values.items() if key.startswith("columns.")}
    if values.get("columns"):
        raise InputError('Setting "columns" maps roles to names, as in "columns: {reward: outcome}".')
    data: list[Any] = values["data"] if isinstance(values.get("data"), list) else [values.get("data")]
    if not data or not all(isinstance(name, str) for name in data):
        raise InputError("No dataset is named. Pass --data with a table, another dataset file or a Minari id.")
    options = {field.name: values[field.name] for field in fields(DataOptions) if field.name in values}
    return data, DataOptions.parse(options | {"columns": columns})


def _import_named_modules(value: Any) -> None:
    if is_reference(value):
        load(value)
    elif isinstance(value, list):
        for item in value:
            _import_named_modules(item)


def dotted(mapping: dict[Any, Any]) -> dict[str, Any]:
    """Return a config's nested settings under dotted keys, such as `learner.hidden`."""
    flat: dict[str, Any] = {}
    for key, value in mapping.items():
        if key == "sweep" and isinstance(value, dict):
            flat |= {f"sweep.{name}": item for name, item in dotted(value).items()}
        elif isinstance(value, dict):
            flat |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            flat[f"{key}.name" if key in ("learner", "sweep.learner") else str(key)] = value
    return flat
