from pathlib import Path
from typing import Annotated

from typer import Option

from jaxrl_offline.cli.options import Json, RunPath, Step, Trial, show


def export(
    run: RunPath,
    out: Annotated[Path, Option(metavar="FILE", help="The artifact. Its schema goes to FILE.json.")],
    trial: Trial = None,
    step: Step = None,
    as_json: Json = False,
) -> None:
    """Write a policy as a file that runs with JAX alone."""
    from jaxrl_offline.runs import exporting
    from jaxrl_offline.runs.run import restore

    schema = exporting.export(restore(run, step), out, trial=trial)
    lifetime = f"It runs with jax {schema['jax']}, and with versions up to six months newer. Keep the run's folder."
    show(schema, lambda _: f"Wrote {out}, and its schema to {out}.json.\n{lifetime}", as_json)
