"""The command `evaluate` estimates the value of a run's policies, or of a table's, from a log."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from jaxrl_offline.cli.options import (
    Assignments,
    AssumeUnconfounded,
    Gamma,
    Horizon,
    Json,
    Step,
    parse_horizon,
    show,
    with_reading_options,
)
from jaxrl_offline.errors import InputError, check_known

_ESTIMATORS = "fqe, lstd, model, is, pdis, wis, wpdis, dr, wdr, marginal_dr"
_LOOP_SETTINGS = ("steps", "seed", "checkpoint_every", "keep_checkpoints")


@with_reading_options
def evaluate(
    data: Annotated[list[str], Option("--data", metavar="DATA", help="The log to estimate from. Repeat to join.")],
    run: Annotated[Path | None, Argument(metavar="[RUN]", help="A folder written by train or improve.")] = None,
    target: Annotated[
        str | None,
        Option(
            "--target",
            metavar="TARGET",
            help="In place of a run: uniform, probability columns ('pi_*') or a column of actions.",
        ),
    ] = None,
    gamma: Gamma = None,
    horizon: Horizon = None,
    estimators: Annotated[
        str | None,
        Option(metavar="A,B", help=f"Among {_ESTIMATORS}, or MODULE:CLASS for your own. Default: all the named ones."),
    ] = None,
    signal: Annotated[Literal["reward", "cost"], Option(help="What to add up.")] = "reward",
    refits: Annotated[int | None, Option(help="Refit FQE on this many resamples, for its interval.")] = None,
    sensitivity: Annotated[
        bool, Option("--sensitivity", help="Say how much hidden confounding would overturn the conclusion.")
    ] = False,
    worst_return: Annotated[
        float | None, Option(help="The worst that an episode could return. A guaranteed bound needs it.")
    ] = None,
    assume_unconfounded: AssumeUnconfounded = False,
    assignments: Assignments = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Keep results and checkpoints here.")] = None,
    step: Step = None,
    as_json: Json = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Estimate what a policy is worth from a log alone."""
    from jaxrl_offline.learners.fqe import FQE
    from jaxrl_offline.ope import evaluation
    from jaxrl_offline.ope.targets.subjects import data_for
    from jaxrl_offline.report.evaluation import evaluation_text
    from jaxrl_offline.runs.run import restore
    from jaxrl_offline.settings import settings_of
    from jaxrl_offline.trials.config import parse_overrides
    from jaxrl_offline.user_code import is_reference, load

    if (run is None) == (target is None) or (run is None and step is not None):
        raise InputError("Name one policy: a run's folder (with any --step), or --target uniform, or --target 'pi_*'.")
    values = parse_overrides(assignments or [])
    check_known(values, [*_LOOP_SETTINGS, *(f"learner.{name}" for name in settings_of(FQE()))])
    for name in filter(is_reference, values.values()):
        load(name)
    steps = parse_horizon(horizon)

    subject = str(target) if run is None else restore(run, step)
    result = evaluation.evaluate(
        subject,
        data_for(subject, data, reading),
        gamma=gamma,
        horizon=steps,
        signal=signal,
        estimators=estimators,
        refits=refits,
        sensitivity=sensitivity,
        worst_return=worst_return,
        assume_unconfounded=assume_unconfounded,
        fqe={key.removeprefix("learner."): value for key, value in values.items() if key not in _LOOP_SETTINGS},
        out=out,
        **{key: value for key, value in values.items() if key in _LOOP_SETTINGS},
    )
    show(result, evaluation_text, as_json)
