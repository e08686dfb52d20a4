import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxrl_offline.cli.options import Assignments, Json, given, show
from jaxrl_offline.cli.reading import DATA_HELP, with_reading_options

_LEARNERS = "bcq, discrete_bcq, fqi, causal, or the tabular model_based, bcql, spibb and mbs."


@with_reading_options
def train(
    out: Annotated[Path, Option(metavar="RUN", help="The run's folder. Repeat the command to resume it.")],
    config: Annotated[Path | None, Argument(metavar="[CONFIG]", help="A YAML file. Flags override it.")] = None,
    learner: Annotated[str | None, Option(metavar="NAME", help=_LEARNERS)] = None,
    data: Annotated[list[str] | None, Option("--data", metavar="DATA", help=f"{DATA_HELP} Repeat to join.")] = None,
    env: Annotated[str | None, Option(metavar="ID", help="A Gymnasium id, for action bounds and rollouts.")] = None,
    seeds: Annotated[int | None, Option(help="How many seeds to train. Default: 1.")] = None,
    first_seed: Annotated[int | None, Option(help="Seeds count up from this one. Default: 0.")] = None,
    steps: Annotated[int | None, Option(help="Total steps that each seed should reach.")] = None,
    assignments: Assignments = None,
    as_json: Json = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Train many seeds at once from a dataset, or resume or extend a run."""
    from jaxrl_offline.data.loading import as_buffer
    from jaxrl_offline.report.training import training_summary, training_text
    from jaxrl_offline.runs import training
    from jaxrl_offline.runs.config import parse_overrides, read_config, resolve_config

    values = read_config(config) if config else {}
    values |= parse_overrides(assignments or [])
    values |= given(
        **{"learner.name": learner}, data=data or None, env=env, seeds=seeds, first_seed=first_seed, steps=steps
    )
    values |= {f"columns.{role}": names for role, names in reading.pop("columns", {}).items()} | reading
    resolved = resolve_config(values)

    buffer = as_buffer(resolved.data, resolved.data_options)
    run = training.train(resolved.learner, buffer, out=out, **asdict(resolved.settings))
    show(training_summary(run), training_text, as_json)
    if run.progress.failed_at.all():
        sys.exit("Every seed turned non-finite. Lower learner.learning_rate and train into a new folder.")
