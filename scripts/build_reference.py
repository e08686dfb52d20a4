"""Write docs/reference/ from the code. Run it after changing a command, a setting, a threshold or a public name."""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import griffe
import typer
from pydantic.fields import FieldInfo

import jaxrl_offline as jo
from jaxrl_offline.cli import app
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.learners.neural import NeuralLearner
from jaxrl_offline.ope import thresholds
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import meanings_of
from jaxrl_offline.training.exploration import Exploration
from jaxrl_offline.trials.config import RunSettings

ROOT = Path(__file__).parents[1]
NOTICE = "<!-- Written by scripts/build_reference.py. Change the code, and run that. -->"
LEARNERS = {**jo.LEARNERS, jo.FQE.name: jo.FQE}
TYPE_NAMES = {bool: "true or false", int: "integer", float: "number", str: "text", dict: "mapping", Path: "path"}
COMPARISONS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤", "max_length": "of length ≤"}


def pages() -> dict[Path, str]:
    """Return the text of each page of the reference."""
    blocks = {"api": api_page(), "commands": commands_page(), "settings": settings_page()}
    blocks["thresholds"] = thresholds_page()
    return {
        ROOT / "docs/reference" / f"{name}.md": "\n\n".join([NOTICE, *page]) + "\n" for name, page in blocks.items()
    }


def api_page() -> Iterator[str]:
    yield "# API"
    yield (
        "After `import jaxrl_offline as jo`, each name below is `jo.NAME`. `help(jo.NAME)` gives its arguments and "
        "fields, and so does the rest of this page on the built site."
    )
    functions, learners, bases, records, others = [], [], [], [], []
    for name in sorted(jo.__all__, key=str.lower):
        value, row = getattr(jo, name), [f"`{name}`", summary(name)]
        if not inspect.isclass(value):
            (functions if callable(value) else others).append(row)
        elif issubclass(value, jo.Learner):
            (learners if value in LEARNERS.values() else bases).append(row)
        elif dataclasses.is_dataclass(value) and not issubclass(value, (PyTreeNode, jo.Ensemble, jo.CNN)):
            records.append([*row, ", ".join(f"`{field.name}`" for field in dataclasses.fields(value))])
        else:
            others.append(row)
    yield from ("## Functions", table(["Name", "What it does"], functions))
    yield from ("## Learners", table(["Name", "What it is"], learners))
    yield from ("## Base classes of learners", table(["Name", "What it is"], bases))
    yield from ("## Results and records", "A result's fields are also the keys that its command prints with `--json`.")
    yield table(["Name", "What it is", "Fields"], records)
    yield from ("## Other names", table(["Name", "What it is"], others))
    yield from ("## In full", "::: jaxrl_offline.api")


def commands_page() -> Iterator[str]:
    commands = typer.main.get_command(app).commands
    yield from ("# Commands", "`jaxrl-offline COMMAND --help` prints the same.")
    shared: dict[str, list[tuple[str, str]]] = {}
    for name, command in commands.items():
        hints = get_type_hints(command.callback)
        panels: dict[str | None, list[tuple[str, str]]] = {}
        for parameter in command.params:
            row = (f"`{usage(parameter, hints[parameter.name])}`", parameter_help(parameter))
            panels.setdefault(parameter.rich_help_panel, []).append(row)
        own = panels.pop(None)
        shared |= panels
        needed = [
            usage(parameter, hints[parameter.name])
            for parameter in sorted(command.params, key=lambda parameter: parameter.param_type_name)
            if parameter.required or parameter.param_type_name == "argument"
        ]
        yield from (f"## {name}", command.help, f"```text\n{' '.join(['jaxrl-offline', name, *needed])} [OPTIONS]\n```")
        yield table(["Argument", "Meaning"], own)
        for title in panels:
            yield f"It also takes the options for [{title.lower()}](#{title.lower().replace(' ', '-')})."
    for title, rows in shared.items():
        yield from (f"## {title}", table(["Option", "Meaning"], rows))


def settings_page() -> Iterator[str]:
    yield "# Settings"
    yield (
        "Each setting is a key in a config file and for `--set`, and a keyword in Python. A default of `null`, or "
        "`None` in Python, turns the setting off or leaves the choice to the package."
    )
    yield from ("## A run", "These are keywords of `jo.train`.", settings_table(RunSettings))
    yield "## Reading a log"
    yield "These are keywords of `jo.load_dataset`, and also [flags](commands.md#reading-the-data)."
    yield settings_table(DataOptions)
    yield from ("## Exploration", "These are for `online` and `jo.train_online`.", settings_table(Exploration))
    yield "## Learners"
    yield (
        "In a config and for `--set`, these take the prefix `learner.`. In a [sweep](../training.md#sweeps), all "
        "values of a setting share one compilation, unless it is marked with a star."
    )
    yield from ("### Every learner", settings_table(jo.Learner))
    yield from ("### Every neural learner", settings_table(NeuralLearner, jo.Learner))
    for name, learner in LEARNERS.items():
        parent = NeuralLearner if issubclass(learner, NeuralLearner) else jo.Learner
        yield f"### {name}"
        facts = [
            summary(learner.__name__),
            f"`jo.{learner.__name__}` takes {' or '.join(learner.action_kinds)} actions.",
        ]
        if name in jo.LEARNERS:  # FQE's budget depends on the log.
            facts.append(f"Its default budget is {learner().default_steps():,} steps.")
        if parent is NeuralLearner:
            facts.append("It also has the [neural learners' settings](#every-neural-learner).")
        yield " ".join(facts)
        yield settings_table(learner, parent)


def thresholds_page() -> Iterator[str]:
    yield "# Thresholds"
    yield (
        "These constants of `jaxrl_offline.ope.thresholds` decide when a value is refused, an interval withheld or a "
        "verdict given. [Evaluating](../evaluation.md#when-it-refuses) explains the checks."
    )
    module = source_of(thresholds.__name__)

    def heading(constant: griffe.Attribute) -> str:
        return [line for line in module.lines[: constant.lineno] if line.startswith("# ")][-1].removeprefix("# ")

    for title, constants in groupby(module.attributes.values(), heading):
        rows = [(f"`{each.name}`", literal(getattr(thresholds, each.name)), docstring(each)) for each in constants]
        yield from (f"## {title}", table(["Name", "Value", "What it decides"], rows))


@cache
def package_source() -> griffe.Module:
    """Return the package as parsed from its files, since Python itself keeps no docstrings of attributes."""
    return griffe.load("jaxrl_offline", search_paths=[ROOT], allow_inspection=False)


def source_of(path: str) -> Any:
    return package_source()[path.removeprefix("jaxrl_offline.")]


def docstring(source: Any) -> str:
    return source.docstring.value if source.docstring else ""


def summary(public_name: str) -> str:
    """Return the first sentence of a public name's own docstring, or nothing if it has none."""
    paragraph = docstring(source_of(f"api.{public_name}")).partition("\n\n")[0].replace("\n", " ")
    return re.split(r"(?<=\.) (?=[A-Z`])", paragraph)[0]


def settings_table(cls: type, parent: type | None = None) -> str:
    """Tabulate a dataclass's fields, but for those that it takes unchanged from `parent`."""
    inherited = dataclasses.fields(parent) if parent else ()
    hints = get_type_hints(cls, include_extras=True)
    rows = [
        (
            f"`{field.name}`" + ("" if field.metadata.get("pytree_node", True) else "\\*"),
            literal(field.default_factory() if field.default is dataclasses.MISSING else field.default),
            allowed_values(hints[field.name]),
            meanings_of(cls).get(field.name, ""),
        )
        for field in dataclasses.fields(cls)
        if field not in inherited
    ]
    return table(["Setting", "Default", "Values", "Meaning"], rows)


def allowed_values(annotation: Any) -> str:
    """Say in words which values an annotation lets through."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        limits = {
            sign: f"{sign} {getattr(limit, kind):,}"
            for field in arguments[1:]
            if isinstance(field, FieldInfo)
            for limit in field.metadata
            for kind, sign in COMPARISONS.items()
            if hasattr(limit, kind) and getattr(limit, kind) < 10**9  # A larger limit only guards against overflow.
        }
        return f"{allowed_values(arguments[0])} {' and '.join(limits.values())}".strip()
    if origin in (Union, UnionType):
        return ", or ".join(dict.fromkeys(allowed_values(each) for each in arguments if each is not NoneType))
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin is tuple:
        return f"list ({allowed_values(arguments[0])})"
    return TYPE_NAMES.get(origin or annotation, "see its meaning")


def usage(parameter: Any, annotation: Any) -> str:
    """Return an argument or option as it is typed."""
    if parameter.param_type_name == "argument":
        return parameter.metavar
    if parameter.is_flag:
        return " / ".join([*parameter.opts, *parameter.secondary_opts])
    kind = get_args(annotation)[0] if NoneType in get_args(annotation) else annotation
    value = "|".join(get_args(kind)) if get_origin(kind) is Literal else TYPE_NAMES.get(kind, "value").upper()
    return f"{parameter.opts[0]} {parameter.metavar or value}"


def parameter_help(parameter: Any) -> str:
    text = parameter.help.replace("*", "\\*")
    if parameter.required or parameter.default is None or parameter.default is False:
        return text
    return f"{text} Default: {parameter.default}."


def literal(value: Any) -> str:
    """Write a value as in a config file."""
    if callable(value):
        return f"`{value.__module__.partition('.')[0]}:{value.__name__}`"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def cell(text: str) -> str:
        # GitHub needs a bar escaped even within code, where MkDocs would show the backslash.
        text = re.sub(r"`([^`]*)`", lambda code: f"<code>{code[1]}</code>" if "|" in code[1] else code[0], text)
        return text.replace("|", "&#124;").replace("\n", " ")

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
