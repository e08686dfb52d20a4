"""The command `export` writes one trial's policy as a `jax.export` artifact."""

from pathlib import Path
from typing import Annotated

from typer import Option

from jaxrl_offline.cli.options import Force, Json, RunPath, Step, Trial, show


def export(
    run: RunPath,
    out: Annotated[Path, Option(metavar="FILE", help="The artifact. Its schema goes to FILE.json.")],
    trial: Trial = None,
    step: Step = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a policy as a file that runs with JAX alone."""
    from jaxrl_offline.deploy import exporting
    from jaxrl_offline.report.predictions import export_text
    from jaxrl_offline.runs.run import restore

    schema = exporting.export(restore(run, step), out, trial=trial, force=force)
    show(schema, lambda _: export_text(schema, out), as_json)
