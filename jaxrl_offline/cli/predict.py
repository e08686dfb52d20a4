from pathlib import Path
from typing import Annotated, Any

from typer import Option

from jaxrl_offline.cli.options import Json, RunPath, Step, Trial, show
from jaxrl_offline.cli.reading import with_reading_options


@with_reading_options
def predict(
    run: RunPath,
    data: Annotated[str, Option("--data", metavar="TABLE", help="New rows, with the columns that the run saw.")],
    out: Annotated[Path, Option(metavar="TABLE", help="A CSV, TSV, Parquet or JSON Lines file.")],
    trial: Trial = None,
    seed: Annotated[int, Option(help="With the row number, fixes a stochastic policy's draws.")] = 0,
    step: Step = None,
    as_json: Json = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Write the recommended action for each row of a table."""
    from jaxrl_offline.report.predictions import prediction_summary, prediction_text
    from jaxrl_offline.runs import prediction
    from jaxrl_offline.runs.run import restore

    table = prediction.predict(
        restore(run, step),
        data,
        trial=trial,
        seed=seed,
        **{name: reading.get(name) for name in ("columns", "decimal", "date_order", "one_step")},
        out=out,
    )
    show(prediction_summary(table, out), prediction_text, as_json)
