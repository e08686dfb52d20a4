"""The settings of a run, and how a config file and overrides combine into them."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import yaml

from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.errors import InputError, check_known, shortened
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
        with path.open("rb") as file:
            content = parse_yaml(file.read(MAX_SIZE + 1), path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if not isinstance(content, dict):
        raise InputError(f'{path}: a config is a YAML mapping of settings, such as "seeds: 8".')
    return _dotted(content)


def parse_overrides(assignments: Iterable[str], flag: str = "--set") -> dict[str, Any]:
    """`KEY=VALUE` strings, with YAML values, under dotted keys."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        place = f'{flag} "{shortened(assignment)}"'
        if not equals or not text.strip():
            raise InputError(f"{place} needs the form KEY=VALUE.")
        overrides |= _dotted({key.strip(): parse_yaml(text, place)})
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


MAX_SIZE = 200_000
"""In characters, both as written and with every alias replaced by what it stands for."""
MAX_DEPTH = 20
_MAX_NUMBER_LENGTH = 100


def parse_yaml(text: str | bytes, place: object) -> Any:
    """Return the value that `text` holds. Refusals start with `place`."""
    if len(text) > MAX_SIZE:
        raise InputError(f"{place}: settings take at most {MAX_SIZE // 1000} kB. A dataset goes after --data.")
    try:
        return yaml.load(text, _Loader)
    except _PastALimit as error:
        raise InputError(
            f"{place}: line {error.mark.line + 1} {error.cause}. Write the settings out plainly."
        ) from None
    except yaml.YAMLError as error:
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            problem = f"line {error.problem_mark.line + 1} is not valid YAML: {shortened(str(error.problem))}."
        else:
            problem = (
                f"not valid YAML: {str(error).splitlines()[0]}. A config is UTF-8 text; a dataset goes after --data."
            )
        raise InputError(f"{place}: {problem}") from None


class _PastALimit(Exception):
    def __init__(self, cause: str, mark: Any) -> None:
        self.cause, self.mark = cause, mark


class _Loader(yaml.SafeLoader):
    """A safe loader that measures each node as if its aliases were written out, before any value is built."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._open_nodes = 0
        self._sizes: dict[yaml.Node, int] = {}
        self._depths: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        too_deep = _PastALimit(f"is nested over {MAX_DEPTH} deep", mark)
        if self._open_nodes > MAX_DEPTH:
            raise too_deep
        self._open_nodes += 1
        node = super().compose_node(parent, index)
        self._open_nodes -= 1
        assert node
        if not is_alias:
            self._measure(node)
        if node not in self._sizes:
            raise _PastALimit("has an alias inside what it stands for", mark)
        if self._depths[node] > MAX_DEPTH:
            raise too_deep
        if self._sizes[node] > MAX_SIZE:
            raise _PastALimit(f"has aliases that stand for over {MAX_SIZE:,} characters", mark)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            return super().construct_object(node, deep)
        if node.tag != self.DEFAULT_SCALAR_TAG and len(node.value) > _MAX_NUMBER_LENGTH:
            raise _PastALimit(f"has a number of over {_MAX_NUMBER_LENGTH} characters", node.start_mark)
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # PyYAML converts text such as 2024-13-01 without checks.
            problem = f'"{node.value}" is no {node.tag.rpartition(":")[2]}; put a text in quotes'
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # PyYAML keeps the last of two equal keys, which would drop a whole `learner:` block without a word.
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f'"{key.value}" is set twice', problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def _measure(self, node: yaml.Node) -> None:
        if isinstance(node, yaml.ScalarNode):
            self._sizes[node], self._depths[node] = max(1, len(node.value)), 0
            return
        parts = [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value
        self._sizes[node] = 1 + sum(self._sizes[part] for part in parts)
        self._depths[node] = 1 + max((self._depths[part] for part in parts), default=0)
