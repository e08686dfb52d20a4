from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from jaxrl_offline.cli import options
from jaxrl_offline.errors import InputError, suggest

_ESTIMATORS = ("fqe",)
_LOOP_SETTINGS = ("steps", "seed", "checkpoint_every", "keep_checkpoints")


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
    actions: options.Actions = None,
    episode_end: options.EpisodeEnd = None,
    time_limit: options.TimeLimit = None,
    as_json: options.Json = False,
) -> None:
    """Estimate what a run's policies are worth from a log alone."""
    from jaxrl_offline.data.loading import load_dataset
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
    known = [*_LOOP_SETTINGS, *(f"learner.{name}" for name in settings_of(FQE()))]
    for key in values:
        if key not in known:
            raise InputError(f'Unknown setting "{key}". {suggest(key, known)}')
    steps = options.parse_horizon(horizon)

    restored = restore(run, step)
    reading = options.given(actions=actions, episode_end=episode_end, time_limit=time_limit)
    result = evaluation.evaluate(
        restored,
        load_dataset(data, **asdict(restored.record.data.options) | reading),
        gamma=gamma,
        horizon=steps,
        signal=signal,
        fqe={key.removeprefix("learner."): value for key, value in values.items() if key not in _LOOP_SETTINGS},
        out=out,
        **{key: value for key, value in values.items() if key in _LOOP_SETTINGS},
    )
    options.show(result, evaluation_text, as_json)
