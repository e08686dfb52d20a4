"""The options that several commands share are declared here once, with the printing of a result."""

import inspect
import math
from collections.abc import Callable
from dataclasses import asdict, is_dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from jaxrl_offline.errors import InputError
from jaxrl_offline.user_code import import_module

Command = Callable[..., None]

DATA_HELP = "A table (CSV, TSV, Parquet, JSON Lines), an HDF5 or NPZ file, a Minari id or folder, or a BCQ buffer."


def _parse_step(text: str) -> int | str:
    if not text.isdecimal() and text not in ("best", "last-good"):
        raise BadParameter(f'"{text}" is not a step\'s number, best or last-good.')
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
        metavar="N|best|last-good",
        help="Use the checkpoint at this step, not the latest; or each trial's best; or failed trials' last finite "
        "weights.",
    ),
]
Init = Annotated[
    str | None,
    Option(metavar="RUN", help="Start from this run's networks and scaling, by default with its learner and seeds."),
]
InitStep = Annotated[
    Any,
    Option(
        parser=_parse_step, metavar="N|best|last-good", help="Start from this checkpoint of --init, not its latest."
    ),
]
InitTrial = Annotated[
    int | None, Option(min=0, help="Start every trial from this one of --init. Default: each from its counterpart.")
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
Force = Annotated[bool, Option("--force", help="Deploy the policy even if the verdict of improve is not_better.")]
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
    """Return the options that the user passed, which are those that are not None."""
    return {name: value for name, value in values.items() if value is not None}


def parse_horizon(text: str | None) -> float | None:
    """Return the value of --horizon as a number of steps, `math.inf`, or None if it was not given."""
    if text is None:
        return None
    if text.lower() == "inf":
        return math.inf
    if not text.isdecimal():
        raise InputError(f'--horizon is "{text}". Give a whole number of steps, or inf.')
    return int(text)


def show(result: Any, as_text: Callable[[Any], str], as_json: bool) -> None:
    """Print a command's result, either as JSON or in the words of `as_text`."""
    from jaxrl_offline.runs.metrics import strict_json

    content = asdict(result) if as_json and is_dataclass(result) and not isinstance(result, type) else result
    print(strict_json(content, indent=2) if as_json else as_text(result), flush=True)


_reading = partial(Option, rich_help_panel="Reading the data", show_default=False)


def _reading_options(
    column: Annotated[
        list[str] | None,
        _reading(
            metavar="ROLE=NAMES",
            help="A table's columns for a role, with commas and *. Repeatable. Roles: episode, step, obs, next_obs, "
            "action, reward, cost, terminated, truncated, propensity, regime, first_reward, allowed, group.",
        ),
    ] = None,
    categorical: Annotated[
        list[str] | None, _reading(metavar="NAMES", help="Columns whose numbers are labels of categories. Repeatable.")
    ] = None,
    one_step: Annotated[
        bool | None, _reading("--one-step/--no-one-step", help="Each row is a decision on its own, as in a bandit.")
    ] = None,
    actions: Annotated[
        Literal["discrete", "continuous"] | None, _reading(help="The kind of action, where the file does not show it.")
    ] = None,
    episode_end: Annotated[
        Literal["terminal", "timeout"] | None, _reading(help="What an episode's end is when not flagged as terminated.")
    ] = None,
    time_limit: Annotated[
        int | None, _reading(help="Cut episodes at this length, if time-outs are not marked.")
    ] = None,
    decimal: Annotated[
        Literal["point", "comma"] | None, _reading(help="The decimal mark, where 1,234 is in doubt.")
    ] = None,
    date_order: Annotated[
        Literal["dmy", "mdy", "ymd"] | None, _reading(help="The order of day, month and year, as in 01/02/2024.")
    ] = None,
    minimize: Annotated[
        bool | None,
        _reading("--minimize/--no-minimize", help="A lower return is better. Outputs stay in the log's own sign."),
    ] = None,
    rewards: Annotated[
        Literal["steps", "final"] | None,
        _reading(help="Each row holds its own reward (steps), or the episode's outcome, which counts once (final)."),
    ] = None,
    costs: Annotated[
        Literal["steps", "final"] | None,
        _reading(help="Each row holds its own cost (steps), or the episode's total, which counts once (final)."),
    ] = None,
    ids: Annotated[
        Literal["shared", "separate"] | None,
        _reading(help="An episode's or group's id means the same in all tables (shared), or not (separate)."),
    ] = None,
    all_rows: Annotated[
        bool | None, _reading("--all-rows/--no-all-rows", help="Keep rows that look like padding, resets or overlap.")
    ] = None,
) -> dict[str, Any]:
    """Return the options that the user passed, as keywords of `load_dataset`."""
    return given(
        columns=_columns_by_role(column) if column else None,
        categorical=",".join(categorical) if categorical else None,
        one_step=one_step,
        actions=actions,
        episode_end=episode_end,
        time_limit=time_limit,
        decimal=decimal,
        date_order=date_order,
        minimize=minimize,
        rewards=rewards,
        costs=costs,
        ids=ids,
        all_rows=all_rows,
    )


with_reading_options = option_group(_reading_options, result_as="reading")


def _columns_by_role(assignments: list[str]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for assignment in assignments:
        role, equals, names = assignment.partition("=")
        if not equals:
            raise InputError(f'--column "{assignment}" needs the form ROLE=NAMES, such as reward=outcome.')
        role = role.strip().lower()
        columns[role] = f"{columns.get(role, '')},{names}"
    return columns
