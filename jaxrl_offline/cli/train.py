"""The command `train` builds a run's settings from a config and flags, and trains it."""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from jaxrl_offline.cli.options import (
    DATA_HELP,
    Assignments,
    Config,
    FirstSeed,
    Json,
    Out,
    Seeds,
    given,
    show,
    with_reading_options,
)
from jaxrl_offline.errors import InputError

if TYPE_CHECKING:
    from jaxrl_offline.runs.run import Run

_LEARNERS = (
    "rebrac, td3_bc, iql, fql, edac, bcq, discrete_bcq, cql, fqi, causal; the baselines bc, vae_bc, ddpg and dqn; "
    "the tabular model_based, bcql, spibb and mbs; or MODULE:CLASS for a learner of your own."
)


@with_reading_options
def train(
    out: Out,
    config: Config = None,
    learner: Annotated[str | None, Option(metavar="NAME|MODULE:CLASS", help=_LEARNERS)] = None,
    data: Annotated[list[str] | None, Option("--data", metavar="DATA", help=f"{DATA_HELP} Repeat to join.")] = None,
    env: Annotated[str | None, Option(metavar="ID", help="A Gymnasium id, for action bounds and rollouts.")] = None,
    seeds: Seeds = None,
    first_seed: FirstSeed = None,
    steps: Annotated[int | None, Option(help="Total steps that each seed should reach.")] = None,
    assignments: Assignments = None,
    sweep: Annotated[
        list[str] | None, Option(metavar="KEY=[V1,V2]", help="Train each value of a learner's setting. Repeatable.")
    ] = None,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also write metrics to RUN/tensorboard.")] = False,
    profile: Annotated[bool, Option("--profile", help="Write a JAX trace of two chunks to RUN/profile.")] = False,
    as_json: Json = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Train many seeds at once from a dataset, or resume or extend a run."""
    from jaxrl_offline.data.io.loading import as_buffer
    from jaxrl_offline.training import offline
    from jaxrl_offline.trials.config import overridden, parse_overrides, read_config, resolve_config
    from jaxrl_offline.trials.hosts import sharing_refusals

    with sharing_refusals():
        values = read_config(config) if config else {}
        values = overridden(values, parse_overrides(assignments or []))
        if len(swept := parse_overrides(sweep or [], "--sweep")) < len(sweep or []):
            raise InputError("--sweep names one setting twice. Put all its values in one list.")
        values = overridden(values, {f"sweep.{key}": each for key, each in swept.items()})
        values |= given(
            **{"learner.name": learner}, data=data or None, env=env, seeds=seeds, first_seed=first_seed, steps=steps
        )
        values |= {f"columns.{role}": names for role, names in reading.pop("columns", {}).items()} | reading
        resolved = resolve_config(values)

        buffer = as_buffer(resolved.data, resolved.data_options)
        settings = asdict(resolved.settings)
        run = offline.train(resolved.learner, buffer, out=out, tensorboard=tensorboard, profile=profile, **settings)
    show_run(run, as_json)


def show_run(run: "Run", as_json: bool) -> None:
    """Print where a run stands, on the first host alone, and exit with an error if every trial has failed."""
    from jaxrl_offline.report.training import training_summary, training_text
    from jaxrl_offline.trials.hosts import is_first_host

    if is_first_host():
        show(training_summary(run), lambda _: training_text(run), as_json)
    if run.progress.failed_at.all():
        sys.exit("Every seed turned non-finite. Lower learner.learning_rate and train into a new folder.")
