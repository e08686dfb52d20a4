"""The options that say how to read a dataset, declared once for every command that takes one."""

from functools import partial
from typing import Annotated, Any, Literal

from typer import Option

from jaxrl_offline.cli.options import given, option_group
from jaxrl_offline.errors import InputError

DATA_HELP = "A table (CSV, TSV, Parquet, JSON Lines), an HDF5 or NPZ file, a Minari id or folder, or a BCQ buffer."

_option = partial(Option, rich_help_panel="Reading the data", show_default=False)


def _reading_options(
    column: Annotated[
        list[str] | None,
        _option(
            metavar="ROLE=NAMES",
            help="A table's columns for a role, with commas and *. Repeatable. Roles: episode, step, obs, next_obs, "
            "action, reward, cost, terminated, truncated, propensity, regime, first_reward, allowed, group.",
        ),
    ] = None,
    categorical: Annotated[
        list[str] | None, _option(metavar="NAMES", help="Columns whose numbers are labels of categories. Repeatable.")
    ] = None,
    one_step: Annotated[
        bool | None, _option("--one-step/--no-one-step", help="Each row is a decision on its own, as in a bandit.")
    ] = None,
    actions: Annotated[
        Literal["discrete", "continuous"] | None, _option(help="The kind of action, where the file does not show it.")
    ] = None,
    episode_end: Annotated[
        Literal["terminal", "timeout"] | None, _option(help="What an episode's end is when not flagged as terminated.")
    ] = None,
    time_limit: Annotated[int | None, _option(help="Cut episodes at this length, if time-outs are not marked.")] = None,
    decimal: Annotated[
        Literal["point", "comma"] | None, _option(help="The decimal mark, where 1,234 is in doubt.")
    ] = None,
    date_order: Annotated[
        Literal["dmy", "mdy", "ymd"] | None, _option(help="The order of day, month and year, as in 01/02/2024.")
    ] = None,
    minimize: Annotated[
        bool | None,
        _option("--minimize/--no-minimize", help="A lower return is better. Outputs stay in the log's own sign."),
    ] = None,
    rewards: Annotated[
        Literal["steps", "final"] | None,
        _option(help="Each row holds its own reward (steps), or the episode's outcome, which counts once (final)."),
    ] = None,
    costs: Annotated[
        Literal["steps", "final"] | None,
        _option(help="Each row holds its own cost (steps), or the episode's total, which counts once (final)."),
    ] = None,
    ids: Annotated[
        Literal["shared", "separate"] | None,
        _option(help="An episode's or group's id means the same in all tables (shared), or not (separate)."),
    ] = None,
    all_rows: Annotated[
        bool | None, _option("--all-rows/--no-all-rows", help="Keep rows that look like padding, resets or overlap.")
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
