"""The command `train` builds a run's settings from a config and flags, and trains it."""

import sys
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from jaxrl_offline.cli.options import (
    DATA_HELP,
    Assignments,
    Config,
    FirstSeed,
    Init,
    InitStep,
    InitTrial,
    Json,
    Out,
    Seeds,
    given,
    show,
    with_reading_options,
)
from jaxrl_offline.errors import InputError

if TYPE_CHECKING:
    from jaxrl_offline.data.buffer import ReplayBuffer
    from jaxrl_offline.data.options import DataOptions
    from jaxrl_offline.runs.folder import RunFolder
    from jaxrl_offline.runs.run import Run
    from jaxrl_offline.training.study import PlannedRun
    from jaxrl_offline.training.warm_start import Source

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
    env: Annotated[
        str | None, Option(metavar="ID|MODULE:NAME", help="An environment, for action bounds and rollouts.")
    ] = None,
    init: Init = None,
    init_step: InitStep = None,
    init_trial: InitTrial = None,
    seeds: Seeds = None,
    first_seed: FirstSeed = None,
    steps: Annotated[int | None, Option(help="Total steps that each seed should reach.")] = None,
    assignments: Assignments = None,
    sweep: Annotated[
        list[str] | None,
        Option(metavar="KEY=[V1,V2]", help="Train each learner, data or value of a setting. Repeatable."),
    ] = None,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also write metrics to RUN/tensorboard.")] = False,
    profile: Annotated[bool, Option("--profile", help="Write a JAX trace of two chunks to RUN/profile.")] = False,
    as_json: Json = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Train many seeds at once from a dataset, or resume or extend a run, or start a new one from it."""
    from jaxrl_offline.data.io.saving import output_path
    from jaxrl_offline.runs.folder import RunFolder
    from jaxrl_offline.training import offline
    from jaxrl_offline.training.study import PlannedRun
    from jaxrl_offline.trials.config import overridden, parse_overrides, read_config, resolve_config
    from jaxrl_offline.trials.hosts import sharing_refusals
    from jaxrl_offline.trials.study_config import run_configs

    latest_log: dict[str, ReplayBuffer] = {}

    def planned(values: dict[str, Any], folder: RunFolder) -> PlannedRun:
        extends = init is None and "learner.name" not in values and folder.holds_a_run()
        stored: dict[str, Any] = {}
        if source := open_source(str(folder.path) if extends else init, init_step, init_trial, values):
            stored = stored_settings(source, values, extending=source.is_in(folder)) | {"data": source.data}
        resolved = resolve_config(values, stored)
        # A study's learners follow each other on one log, which is read once for them all.
        if (reading := repr((resolved.data, resolved.data_options, source))) not in latest_log:
            latest_log.clear()
            latest_log[reading] = read_data(resolved.data, resolved.data_options, values, source)
        settings = asdict(replace(resolved.settings, sweep=resolved.settings.sweep or {}))  # None would inherit one.
        settings |= {"init": source.run, "init_trial": init_trial} if source else {}
        settings |= {"tensorboard": tensorboard, "profile": profile}
        return PlannedRun(resolved.learner, latest_log[reading], settings)

    with sharing_refusals():
        if len(swept := parse_overrides(sweep or [], "--sweep")) < len(sweep or []):
            raise InputError("--sweep names one setting twice. Put all its values in one list.")
        flags = given(
            **{"learner.name": learner}, data=data or None, env=env, seeds=seeds, first_seed=first_seed, steps=steps
        )
        typed = overridden(parse_overrides(assignments or []), flags | dotted_reading(reading))
        typed = overridden(typed, {f"sweep.{key}": each for key, each in swept.items()})
        configs, folder = run_configs([read_config(config) if config else {}, typed]), RunFolder(output_path(out))
        if "" in configs and "learner.name" not in configs[""] and init is None and folder.holds_a_study():
            configs = dict.fromkeys(_started_runs(folder), configs[""])
        plans = {name: partial(planned, values, RunFolder(folder.path / name)) for name, values in configs.items()}
        if "" not in plans:
            return _train_study(plans, folder, as_json)
        plan = plans[""]()
        run = offline.train(plan.learner, plan.log, out=out, **plan.settings)
    show_run(run, as_json)


def _started_runs(study: "RunFolder") -> list[str]:
    """Return a study's runs, which must all have started, as only then do their folders hold their settings."""
    from jaxrl_offline.runs.folder import RunFolder

    names = study.runs_of_study()
    if waiting := [name for name in names if not RunFolder(study.path / name).checkpoints.steps()]:
        raise InputError(
            f"{len(waiting)} of the {len(names)} runs in {study.path}, such as {waiting[0]}, have no checkpoint yet. "
            "Repeat the whole command that made the study, with any new --steps or --seeds."
        )
    return names


def _train_study(plans: "dict[str, partial[PlannedRun]]", folder: "RunFolder", as_json: bool) -> None:
    """Train a study and print where its runs stand. Exit with an error if every trial of one has failed."""
    from jaxrl_offline.report.training import study_text, training_summary
    from jaxrl_offline.training.study import train_in_turn
    from jaxrl_offline.trials.hosts import is_first_host

    runs = list(map(training_summary, train_in_turn(plans, folder)))
    if is_first_host():
        show({"study": str(folder.path), "runs": runs}, study_text, as_json)
    if failed := [run["run"] for run in runs if all(trial["status"] == "failed" for trial in run["trials"])]:
        sys.exit(f"Every seed turned non-finite in {', '.join(failed)}.")


def dotted_reading(reading: dict[str, Any]) -> dict[str, Any]:
    """Return the flags on reading a log under the keys that they have in a config."""
    columns = {f"columns.{role}": names for role, names in reading.get("columns", {}).items()}
    return columns | {name: value for name, value in reading.items() if name != "columns"}


def open_source(init: str | None, step: Any, trial: int | None, values: dict[str, Any]) -> "Source | None":
    """Open the run that --init names, once any code among the user's own settings is loaded."""
    from jaxrl_offline.runs.run import restore
    from jaxrl_offline.training.warm_start import Source
    from jaxrl_offline.trials.config import import_named_code

    if init is None and step is not None:
        raise InputError("--init-step chooses among the checkpoints of a source. Name that run with --init.")
    import_named_code(values)
    return Source.of(None if init is None else restore(init, step), trial)


def stored_settings(source: "Source", values: dict[str, Any], extending: bool = False) -> dict[str, Any]:
    """Return the dotted settings that the source lends to a new run. A run that is being extended keeps all its own."""
    from jaxrl_offline.learners import learner_class, learner_config
    from jaxrl_offline.settings import settings_of

    if "learner.name" in values:
        source.check_continued_by(learner_class(str(values["learner.name"])))
    stored = settings_of(source.run.record.settings) if extending else dict(source.defaults)
    stored |= {f"sweep.{name}": each for name, each in (stored.pop("sweep") or {}).items()}
    stored |= {f"learner.{name}": value for name, value in learner_config(source.learner).items()}
    del stored["env"]  # Training takes it from the source, after making sure that it imports nothing.
    return stored


def read_data(data: Any, options: "DataOptions", values: dict[str, Any], source: "Source | None") -> "ReplayBuffer":
    """Read a log with the options among `values`, and for the others with the source's."""
    from jaxrl_offline.data.io.loading import as_buffer
    from jaxrl_offline.settings import settings_of

    if source is None:
        return as_buffer(data, options)
    changes = {key: each for key, each in settings_of(options).items() if key in (*values, "columns")}
    return source.read(data if "data" in values else None, changes)


def show_run(run: "Run", as_json: bool) -> None:
    """Print where a run stands, on the first host alone, and exit with an error if every trial has failed."""
    from jaxrl_offline.report.training import training_summary, training_text
    from jaxrl_offline.trials.hosts import is_first_host

    if is_first_host():
        show(training_summary(run), lambda _: training_text(run), as_json)
    if run.progress.failed_at.all():
        sys.exit("Every seed turned non-finite. Lower learner.learning_rate and train into a new folder.")
