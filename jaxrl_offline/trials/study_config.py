"""A config that sweeps over learners or datasets describes a study, and is expanded here into each run's config."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from jaxrl_offline.errors import InputError, shortened
from jaxrl_offline.trials.config import RUN_KEYS, dotted, overridden

MAX_RUNS = 1000
_AXES = {
    "data": "[a.h5, {data: b.h5, env: Hopper-v5}]",
    "learner.name": "[bc, {name: iql, expectile: 0.9}]",
}
"""The settings that a study ranges over, the outer one first, each with an example of its list."""
_MAX_NAME_LENGTH = 60


def run_configs(layers: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return each run's dotted settings, by its folder within the study's. A config that is no study has one, at "".

    Args:
        layers: Dotted settings, of which each overrides those before it, as flags do a file's. What an entry of the
            sweep sets for its own runs overrides the layer that holds the sweep.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        merged = overridden(merged, layer)
    axes = {key: _entries(key, merged[f"sweep.{key}"]) for key in _AXES if f"sweep.{key}" in merged}
    check_study_size(math.prod(map(len, axes.values())))
    layer_of = {key: max(at for at, layer in enumerate(layers) if f"sweep.{key}" in layer) for key in axes}

    learners = axes.get("learner.name", {})
    for entry in axes.get("data", {}).values():
        for key in (key for key in entry if key.partition(".")[0] == "learners"):
            if key.removeprefix("learners.") not in learners or not isinstance(entry[key], dict):
                raise InputError(
                    f'"{shortened(key)}" must give settings to one of the swept learners ({", ".join(learners)}), as '
                    "in learners: {iql: {expectile: 0.9}}."
                )

    configs = {}
    for combination in itertools.product(*axes.values()):
        names, values = dict(zip(axes, combination, strict=True)), dict[str, Any]()
        for at, layer in enumerate(layers):
            values = overridden(values, layer)
            # A dataset's entry comes last, so that it can tune a setting for its own task.
            for key in (key for key in reversed(axes) if layer_of[key] == at):
                values = overridden(values, _for_learner(axes[key][names[key]], names.get("learner.name")))
        configs["/".join(combination)] = values
    return configs


def folder_names(names: Sequence[str]) -> list[str]:
    """Return a safe folder's name for each text. Repeats are numbered, even if only their letter case differs."""
    folders: dict[str, str] = {}
    for name in names:
        plain = re.sub(r"[^\w-]+", "-", name)[-_MAX_NAME_LENGTH:].strip("-") or "log"
        numbered = itertools.chain([plain], (f"{plain}-{number}" for number in itertools.count(2)))
        free = next(each for each in numbered if each.casefold() not in folders)
        folders[free.casefold()] = free
    return list(folders.values())


def check_study_size(runs: int) -> None:
    """Refuse a study with too many runs."""
    if runs > MAX_RUNS:
        raise InputError(f"The study has {runs:,} runs; the limit is {MAX_RUNS:,}. Split it among several folders.")


def _entries(key: str, listed: Any) -> dict[str, dict[str, Any]]:
    """Return the dotted settings of each entry in the sweep of `key`, by the name of its folder."""
    axis = key.removesuffix(".name")
    if not isinstance(listed, list) or not listed:
        raise InputError(f'The sweep of "{axis}" is {shortened(repr(listed))}. Give a list, such as {_AXES[key]}.')
    check_study_size(len(listed))
    entries = [_dotted_entry(key, each) if isinstance(each, dict) else {key: each} for each in listed]
    for each, entry in zip(listed, entries, strict=True):
        if not entry.get(key):
            raise InputError(f"{shortened(repr(each))} in the sweep names no {axis}. Write it as in {_AXES[key]}.")
        if strays := [other for other in _AXES if f"sweep.{other}" in entry or (other != key and other in entry)]:
            raise InputError(f'An entry in the sweep of "{axis}" cannot set or sweep "{strays[0]}".')
        if entries.count(entry) > 1:
            raise InputError(f'The sweep of "{axis}" holds {shortened(repr(each))} twice.')
    names = [entry[key] for entry in entries]
    return dict(zip(folder_names(_file_names(names) if key == "data" else list(map(str, names))), entries, strict=True))


def _for_learner(entry: dict[str, Any], name: str | None) -> dict[str, Any]:
    """Return what an entry sets for all learners, overridden by its section `learners` for the one with this name."""
    shared = {key: value for key, value in entry.items() if not key.startswith("learners.")}
    return overridden(shared, _dotted_entry("learner.name", entry.get(f"learners.{name}", {})))


def _dotted_entry(key: str, entry: dict[Any, Any]) -> dict[str, Any]:
    """Return an entry's settings. A learner's entry is that section of a config, and may also hold a run's settings."""
    if key == "data":
        return dotted(entry)
    return {
        name if name.partition(".")[0] in (*RUN_KEYS, "learner") else f"learner.{name}": value
        for name, value in dotted(entry).items()
    }


def _file_names(datasets: list[Any]) -> list[str]:
    """Return each dataset's file name without its suffix, or its whole path if another file has the same name."""
    paths = [PurePath(str(data[0] if isinstance(data, list) else data)) for data in datasets]
    files = Counter(path.stem for path in set(paths))
    return [path.stem if files[path.stem] == 1 else str(path.parent / path.stem) for path in paths]
