"""The command `predict` writes a policy's actions for new rows."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from jaxrl_offline.cli.options import Force, Json, RunPath, Step, Trial, show, with_reading_options
from jaxrl_offline.errors import InputError

if TYPE_CHECKING:
    from jaxrl_offline.runs.record import DataRecord

FOR_NEW_ROWS = ("columns", "decimal", "date_order", "one_step")


@with_reading_options
def predict(
    run: RunPath,
    data: Annotated[
        list[str], Option("--data", metavar="TABLE", help="New rows, with the columns that the run saw. Repeatable.")
    ],
    out: Annotated[Path, Option(metavar="TABLE", help="A CSV, TSV, Parquet or JSON Lines file.")],
    trial: Trial = None,
    seed: Annotated[int | None, Option(help="Repeats a stochastic policy's draws. Default: a fresh one.")] = None,
    step: Step = None,
    force: Force = False,
    as_json: Json = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Write the recommended action for each row of a table."""
    from jaxrl_offline.deploy import prediction
    from jaxrl_offline.report.predictions import prediction_summary, prediction_text
    from jaxrl_offline.runs.run import restore

    restored = restore(run, step)
    _check_settled_options(reading, restored.record.data)
    table = prediction.predict(
        restored,
        data,
        trial=trial,
        seed=seed,
        **{name: reading.get(name) for name in FOR_NEW_ROWS},
        out=out,
        force=force,
    )
    show(prediction_summary(table, out), prediction_text, as_json)


def _check_settled_options(reading: dict[str, Any], trained_on: "DataRecord") -> None:
    """Refuse a reading option that training has settled, unless it only repeats what training had."""
    trained = replace(trained_on.options, actions=trained_on.action_space["kind"])
    for name, value in reading.items():
        if name not in FOR_NEW_ROWS and trained.updated({name: value}) != trained:
            option = f"--{name.replace('_', '-')}"
            raise InputError(
                f"{option} says how to read a training log, and this run's was read otherwise. It cannot change a "
                f"trained policy. Leave it out here, or train again with {option}."
            )
