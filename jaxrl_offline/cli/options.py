"""Options that several commands share, and printing a result."""

import inspect
import math
from collections.abc import Callable
from dataclasses import asdict, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from jaxrl_offline.errors import InputError
from jaxrl_offline.user_code import import_module

Command = Callable[..., None]


def _parse_step(text: str) -> int | str:
    if not text.isdecimal() and text != "last-good":
        raise BadParameter(f'"{text}" is neither a step\'s number nor last-good.')
    return int(text) if text.isdecimal() else text


RunPath = Annotated[Path, Argument(metavar="RUN", help="A folder written by train.", show_default=False)]
# Not a Path, which Typer would look up: on NFS, a host that looks for a folder too early misses it for a minute.
Out = Annotated[str, Option(metavar="RUN", help="The run's folder. Repeat the command to resume it.")]
Config = Annotated[Path | None, Argument(metavar="[CONFIG]", help="A YAML file. Flags override it.")]
Seeds = Annotated[int | None, Option(help="How many seeds to train. Default: 1.")]
FirstSeed = Annotated[int | None, Option(help="Seeds count up from this one. Default: 0.")]
Step = Annotated[
    Any,  # Typer takes no union of types.
    Option(
        parser=_parse_step,
        metavar="N|last-good",
        help="Use the checkpoint at this step, not the latest; or failed trials' last finite weights.",
    ),
]
Trial = Annotated[int | None, Option(help="Which trial, from 0. Needed if the run has several.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object in place of the table.")]
Gamma = Annotated[float | None, Option(help="The discount. Default: the run's, or else 0.99.")]
Horizon = Annotated[
    str | None, Option(metavar="N|inf", help="Steps that a return covers. Default: the log's time limit, if any.")
]
AssumeUnconfounded = Annotated[
    bool, Option("--assume-unconfounded", help="Use the offline episodes too, though their agent saw more.")
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any setting, such as learner.batch_size=64. Repeatable."),
]


def option_group(handle: Callable[..., Any], result_as: str | None = None) -> Callable[[Command], Command]:
    """Make a decorator that adds `handle`'s parameters to a command as options, and calls `handle` before the command.

    Args:
        handle: A function whose parameters are annotated as a command's are.
        result_as: The command's keyword that takes what `handle` returns, if it has one.
    """
    added = {
        name: parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name, parameter in inspect.signature(handle).parameters.items()
    }

    def decorate(command: Command) -> Command:
        @wraps(command)
        def wrapper(**values: Any) -> None:
            result = handle(**{name: values.pop(name) for name in added})
            command(**values, **({result_as: result} if result_as else {}))

        own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != result_as]
        parameters = [*own, *added.values()]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


@option_group
def with_import_option(
    modules: Annotated[
        list[str] | None,
        Option(
            "--import",
            metavar="MODULE",
            help="Import a module of your own first, such as the one that defines a run's learner or environment. "
            "A run never imports code by itself. Repeatable.",
        ),
    ] = None,
) -> None:
    """Import the modules that the user names, before the command opens a run that needs them."""
    for module in modules or ():
        import_module(module)


def given(**values: Any) -> dict[str, Any]:
    """The options that the user passed."""
    return {name: value for name, value in values.items() if value is not None}


def parse_horizon(text: str | None) -> float | None:
    if text is None:
        return None
    if text.lower() == "inf":
        return math.inf
    if not text.isdecimal():
        raise InputError(f'--horizon is "{text}". Give a whole number of steps, or inf.')
    return int(text)


def show(result: Any, as_text: Callable[[Any], str], as_json: bool) -> None:
    from jaxrl_offline.runs.metrics import strict_json

    content = asdict(result) if is_dataclass(result) and not isinstance(result, type) else result
    print(strict_json(content, indent=2) if as_json else as_text(result), flush=True)
