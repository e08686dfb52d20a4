"""The command `compare` puts runs side by side."""

import logging
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from jaxrl_offline.cli.options import Json, Step, show
from jaxrl_offline.errors import InputError, shortened

logger = logging.getLogger(__name__)


def compare(
    runs: Annotated[
        list[str],
        Argument(
            metavar="RUN...",
            help="Folders written by train or online, or folders that hold several. NAME=RUN names a run's method.",
        ),
    ],
    out: Annotated[
        list[str] | None,
        Option(
            metavar="DIR|FILE",
            help="A folder for every table and figure, or a .json, .csv, .tex, .pdf or .png file. Repeatable.",
        ),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files of --out that exist.")] = False,
    episodes: Annotated[
        int, Option(help="Episodes to play for each trial. 0 takes the last rollout during training.")
    ] = 20,
    env: Annotated[
        str | None, Option(metavar="ID|MODULE:NAME", help="One environment for all runs. Default: each run's.")
    ] = None,
    horizon: Annotated[
        int | None, Option(help="The most steps in an episode. Default: the log's or the environment's time limit.")
    ] = None,
    step: Step = None,
    reference: Annotated[
        list[str] | None,
        Option(
            metavar="TASK=ZERO,HUNDRED",
            help="The returns that score 0 and 100 in a task or environment. Default: D4RL's, if any. Repeatable.",
        ),
    ] = None,
    normalize: Annotated[
        Literal["min-max"] | None, Option(help="Score each task from its worst trial, 0, to its best, 100.")
    ] = None,
    baseline: Annotated[
        str | None, Option(metavar="METHOD", help="Give probabilities of improvement over this method only.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Put runs side by side, as tables and figures."""
    from jaxrl_offline.comparison import comparing
    from jaxrl_offline.report.comparison.files import planned_files, write_comparison
    from jaxrl_offline.report.comparison.text import comparison_text

    if reference and normalize:
        raise InputError("Pass either --reference or --normalize, not both.")
    places = list(dict.fromkeys(out or ()))
    for place in places:  # Before the rollouts, which can take minutes.
        planned_files(place, overwrite)
    result = comparing.compare(
        [_named(run) for run in runs],
        episodes=episodes,
        env=env,
        horizon=horizon,
        step=step,
        normalize=normalize or dict(map(_parse_reference, reference or ())),
        baseline=baseline,
    )
    show(result, comparison_text, as_json)
    for place in places:
        write_comparison(result, place, overwrite=overwrite)
        logger.info("Wrote %s.", place)


def _named(argument: str) -> str | dict[str, str]:
    """Return NAME=RUN as a dictionary. A folder's own name may hold an equals sign too, so one that exists wins."""
    name, _, path = argument.partition("=")
    return {name: path} if path and not Path(argument).expanduser().exists() else argument


def _parse_reference(text: str) -> tuple[str, tuple[float, float]]:
    task, _, returns = text.rpartition("=")
    try:
        zero, hundred = map(float, returns.split(","))
    except ValueError:
        task = ""
    if not task:
        raise InputError(
            f'--reference "{shortened(text)}" needs the form TASK=ZERO,HUNDRED, such as Pendulum-v1=-1200,-150.'
        )
    return task, (zero, hundred)
