"""The settings of a run, and how a config file and overrides combine into them."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import yaml

from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.errors import InputError, check_known
from jaxrl_offline.learners import LEARNERS, Learner, learner_from_config
from jaxrl_offline.settings import Count, Seed, TrialCount, parse_settings


@dataclass(frozen=True)
class RunSettings:
    seeds: TrialCount = 1
    """How many seeds to train."""
    first_seed: Seed = 0
    steps: Count | None = None
    """Total steps that each trial should reach; by default the learner's own budget."""
    env: str | None = None
    """A Gymnasium id, for action bounds and rollouts."""
    log_every: Count | None = None
    """Steps in one compiled call and between rows of metrics; by default the learner's own choice."""
    checkpoint_every: Count = 5000
    keep_checkpoints: Count | None = None
    """By default 3, or what the folder was last told, so that leaving it out never discards more."""
    rollout_every: Count | None = None
    rollout_episodes: Count = 10
    sweep: dict[str, Any] | None = None
    """A list of values for each of some of the learner's settings. Every combination is trained with every seed."""
    trials_at_once: TrialCount | None = None
    """The most that the devices advance together; by default as many as fit their memory."""

    @property
    def seed_values(self) -> list[int]:
        return list(range(self.first_seed, self.first_seed + self.seeds))


@dataclass(frozen=True)
class TrainConfig:
    learner: Learner
    data: list[str]
    data_options: DataOptions
    settings: RunSettings


def read_config(path: Path) -> dict[str, Any]:
    """A YAML file's settings under dotted keys."""
    try:
        content = yaml.load(path.read_bytes(), _NoRepeatsLoader)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: {_yaml_problem(error)}") from None
    if not isinstance(content, dict):
        raise InputError(f'{path}: a config is a YAML mapping of settings, such as "seeds: 8".')
    return _dotted(content)


def parse_overrides(assignments: Iterable[str], flag: str = "--set") -> dict[str, Any]:
    """`KEY=VALUE` strings, with YAML values, under dotted keys."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not text.strip():
            raise InputError(f'{flag} "{assignment}" needs the form KEY=VALUE.')
        try:
            overrides |= _dotted({key.strip(): yaml.safe_load(text)})
        except yaml.YAMLError as error:
            raise InputError(f'{flag} "{assignment}": {_yaml_problem(error)}') from None
    return overrides


def overridden(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A setting that is given anew, alone or swept, ends any earlier sweep of it."""

    def name_of(key: str) -> str:
        return key.removeprefix("sweep.").removeprefix("learner.")

    given = set(map(name_of, overrides))
    return {
        key: value for key, value in values.items() if not key.startswith("sweep.") or name_of(key) not in given
    } | overrides


def learner_and_rest(values: dict[str, Any]) -> tuple[Learner, dict[str, Any]]:
    """The learner that dotted settings describe, and the settings that are not its own."""
    if "learner.name" not in values:
        raise InputError(f"No learner is named. Pass --learner with one of: {', '.join(LEARNERS)}.")
    own = {key.removeprefix("learner."): value for key, value in values.items() if key.startswith("learner.")}
    return learner_from_config(own), {key: value for key, value in values.items() if not key.startswith("learner.")}


def resolve_config(values: dict[str, Any]) -> TrainConfig:
    """Check dotted settings and sort them by what they configure."""
    learner, values = learner_and_rest(values)
    if sweep := {key.removeprefix("sweep."): values.pop(key) for key in list(values) if key.startswith("sweep.")}:
        values["sweep"] = sweep

    def section(cls: type) -> dict[str, Any]:
        return {field.name: values[field.name] for field in fields(cls) if field.name in values}

    known = ["data", "learner.name", *(f"learner.{field.name}" for field in fields(learner))]
    known += [field.name for cls in (RunSettings, DataOptions) for field in fields(cls)]
    columns = {key.removeprefix("columns."): value for key, value in values.items() if key.startswith("columns.")}
    check_known((key for key in values if not key.startswith("columns.")), known)
    if values.get("columns"):
        raise InputError('Setting "columns" maps roles to names, as in "columns: {reward: outcome}".')
    data: list[Any] = values["data"] if isinstance(values.get("data"), list) else [values.get("data")]
    if not data or not all(isinstance(name, str) for name in data):
        raise InputError("No dataset is named. Pass --data with a table, another dataset file or a Minari id.")
    return TrainConfig(
        learner=learner,
        data=data,
        data_options=DataOptions.parse(section(DataOptions) | {"columns": columns}),
        settings=parse_settings(RunSettings, section(RunSettings)),
    )


def _dotted(mapping: dict[Any, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in mapping.items():
        if key == "sweep" and isinstance(value, dict):
            flat |= {f"sweep.{name}": item for name, item in _dotted(value).items()}
        elif isinstance(value, dict):
            flat |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            flat["learner.name" if key == "learner" else str(key)] = value
    return flat


def _yaml_problem(error: yaml.YAMLError) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1} is not valid YAML: {error.problem}."
    return f"not valid YAML: {str(error).splitlines()[0]}. A config is UTF-8 text; a dataset goes after --data."


class _NoRepeatsLoader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, which would drop a whole `learner:` block without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f'"{key.value}" is set twice', problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)
