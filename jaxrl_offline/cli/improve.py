"""The command `improve` looks for a better policy than the log's, and gives a verdict on it."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from jaxrl_offline.cli.options import (
    DATA_HELP,
    AssumeUnconfounded,
    Horizon,
    Json,
    parse_horizon,
    show,
    with_reading_options,
)


@with_reading_options
def improve(
    data: Annotated[list[str], Option("--data", metavar="DATA", help=f"{DATA_HELP} Repeat to join.")],
    out: Annotated[Path, Option(metavar="RUN", help="Keep the tested policy and the verdict here.")],
    gamma: Annotated[float | None, Option(help="The discount. Default: 0.99.")] = None,
    horizon: Horizon = None,
    max_cost: Annotated[
        str | None,
        Option(metavar="X|logged|inf", help="The most that a mean episode may cost. Default, with costs: logged."),
    ] = None,
    assume_unconfounded: AssumeUnconfounded = False,
    steps: Annotated[int | None, Option(help="Updates of each network. Default: by the horizon.")] = None,
    seed: Annotated[int, Option(help="Fixes the split. Trying several voids the test.")] = 0,
    as_json: Json = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Look for a policy that beats the log's, and test it once on untouched episodes."""
    from jaxrl_offline.data.io.loading import load_dataset
    from jaxrl_offline.improvement import search
    from jaxrl_offline.report.improvement import improvement_text

    limit = parse_horizon(horizon)
    result = search.improve(
        load_dataset(data, **reading),
        gamma=gamma,
        horizon=limit,
        max_cost=max_cost,
        assume_unconfounded=assume_unconfounded,
        steps=steps,
        seed=seed,
        out=out,
    )
    show(result.as_json(), lambda _: improvement_text(result), as_json)
