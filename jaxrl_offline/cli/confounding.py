"""The command `confounding` tests a log for confounding, or bounds its effects."""

from typing import Annotated, Any

from typer import Option

from jaxrl_offline.cli.options import Json, show, with_reading_options


@with_reading_options
def confounding(
    data: Annotated[list[str], Option("--data", metavar="DATA", help="A log with regimes. Repeat it to join logs.")],
    level: Annotated[float, Option(help="The test's chance of a false alarm.")] = 0.05,
    steps: Annotated[int, Option(help="For an offline log, how many steps the bounds cover.")] = 1,
    seed: Annotated[int, Option(help="Fixes the test's shuffles.")] = 0,
    as_json: Json = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Test whether offline and online episodes agree, or bound what offline ones leave open."""
    from jaxrl_offline.causal.confounding import confounding
    from jaxrl_offline.data.io.loading import load_dataset
    from jaxrl_offline.report.confounding import confounding_text

    show(confounding(load_dataset(data, **reading), level=level, steps=steps, seed=seed), confounding_text, as_json)
