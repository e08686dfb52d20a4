from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from jaxrl_offline.cli import options
from jaxrl_offline.cli.reading import with_reading_options
from jaxrl_offline.errors import InputError, check_known, suggest

_ESTIMATORS = ("fqe",)
_LOOP_SETTINGS = ("steps", "seed", "checkpoint_every", "keep_checkpoints")


@with_reading_options
def evaluate(
    run: options.RunPath,
    data: Annotated[str, Option("--data", metavar="DATA", help="The log to estimate from.")],
    gamma: options.Gamma = None,
    horizon: options.Horizon = None,
    estimators: Annotated[str, Option(metavar="A,B", help=f"Among: {', '.join(_ESTIMATORS)}.")] = "fqe",
    signal: Annotated[Literal["reward", "cost"], Option(help="What to add up.")] = "reward",
    assignments: options.Assignments = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Keep results and checkpoints here.")] = None,
    step: options.Step = None,
    as_json: options.Json = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Estimate what a run's policies are worth from a log alone."""
    from jaxrl_offline.learners.fqe import FQE
    from jaxrl_offline.ope import evaluation
    from jaxrl_offline.report.values import evaluation_text
    from jaxrl_offline.runs.config import parse_overrides
    from jaxrl_offline.runs.run import restore
    from jaxrl_offline.settings import settings_of

    for name in estimators.split(","):
        if name.strip() not in _ESTIMATORS:
            raise InputError(f'Unknown estimator "{name}". {suggest(name, _ESTIMATORS)}')
    values = parse_overrides(assignments or [])
    check_known(values, [*_LOOP_SETTINGS, *(f"learner.{name}" for name in settings_of(FQE()))])
    steps = options.parse_horizon(horizon)

    restored = restore(run, step)
    result = evaluation.evaluate(
        restored,
        evaluation.data_for(restored, data, **reading),
        gamma=gamma,
        horizon=steps,
        signal=signal,
        fqe={key.removeprefix("learner."): value for key, value in values.items() if key not in _LOOP_SETTINGS},
        out=out,
        **{key: value for key, value in values.items() if key in _LOOP_SETTINGS},
    )
    options.show(result, evaluation_text, as_json)
