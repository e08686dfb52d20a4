"""The options that say how to read a dataset, declared once for every command that takes one."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Annotated, Any, Literal

from typer import Option

from jaxrl_offline.cli.options import given
from jaxrl_offline.errors import InputError

DATA_HELP = "A table (CSV, TSV, Parquet, JSON Lines), an HDF5 or NPZ file, a Minari id or folder, or a BCQ buffer."

_option = partial(Option, rich_help_panel="Reading the data", show_default=False)
_OPTIONS = {
    "column": Annotated[
        list[str] | None,
        _option(
            metavar="ROLE=NAMES",
            help="A table's columns for a role, with commas and *. Repeatable. Roles: episode, step, obs, next_obs, "
            "action, reward, cost, terminated, truncated, propensity, regime, first_reward, allowed, group.",
        ),
    ],
    "categorical": Annotated[list[str] | None, _option(metavar="NAMES", help="Columns whose numbers are labels.")],
    "one_step": Annotated[bool | None, _option("--one-step/--no-one-step", help="Each row is a decision on its own.")],
    "actions": Annotated[
        Literal["discrete", "continuous"] | None, _option(help="The kind of action, where the file does not show it.")
    ],
    "episode_end": Annotated[
        Literal["terminal", "timeout"] | None, _option(help="What an episode's end is when not flagged as terminated.")
    ],
    "time_limit": Annotated[int | None, _option(help="Cut episodes at this length, if time-outs are not marked.")],
    "decimal": Annotated[Literal["point", "comma"] | None, _option(help="The decimal mark, where 1,234 is in doubt.")],
    "date_order": Annotated[Literal["dmy", "mdy", "ymd"] | None, _option(help="How to read 01/02/2024.")],
    "minimize": Annotated[bool | None, _option("--minimize/--no-minimize", help="A lower return is better.")],
    "rewards": Annotated[
        Literal["steps", "final"] | None,
        _option(help="Each row holds its own reward, or the episode's final outcome, which counts once."),
    ],
    "costs": Annotated[Literal["steps", "final"] | None, _option(help="The same choice for the cost column.")],
    "ids": Annotated[
        Literal["shared", "separate"] | None,
        _option(help="Whether an episode's or group's id means the same in each of several tables."),
    ],
    "all_rows": Annotated[
        bool | None, _option("--all-rows/--no-all-rows", help="Keep rows that look like padding, resets or overlap.")
    ],
}


def with_reading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command these options. It gets the ones that were passed in `reading`, as `load_dataset`'s keywords."""

    @wraps(command)
    def wrapper(**values: Any) -> None:
        reading = given(**{name: values.pop(name) for name in _OPTIONS})
        if "column" in reading:
            reading["columns"] = _columns_by_role(reading.pop("column"))
        if "categorical" in reading:
            reading["categorical"] = ",".join(reading["categorical"])
        command(**values, reading=reading)

    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "reading"]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _OPTIONS.items()
    ]
    wrapper.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
    return wrapper


def _columns_by_role(assignments: list[str]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for assignment in assignments:
        role, equals, names = assignment.partition("=")
        if not equals:
            raise InputError(f'--column "{assignment}" needs the form ROLE=NAMES, such as reward=outcome.')
        role = role.strip().lower()
        columns[role] = f"{columns.get(role, '')},{names}"
    return columns
