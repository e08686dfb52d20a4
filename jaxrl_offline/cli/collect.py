"""The command `collect` loads the policy that the user names, and logs it in a simulator."""

import pkgutil
import runpy
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from jaxrl_offline.cli.options import Json, Step, Trial, show
from jaxrl_offline.errors import InputError


def collect(
    env: Annotated[
        str, Option(metavar="ID|MODULE:NAME", help="A Gymnasium id, a built-in task such as door, or your own.")
    ],
    out: Annotated[str, Option(metavar="DATA", help="An HDF5 file, a table, or a Minari id or folder ending in -v0.")],
    policy: Annotated[
        str | None,
        Option(
            "--policy",
            metavar="POLICY",
            help="random (the default), a run's folder, FILE.py:FUNCTION, MODULE:FUNCTION or a task's expert.",
        ),
    ] = None,
    regime: Annotated[
        Literal["offline", "online"] | None, Option(help="Marks the episodes. Offline ones default to a task's expert.")
    ] = None,
    steps: Annotated[int | None, Option(help="Log this many steps.")] = None,
    episodes: Annotated[int | None, Option(help="Log this many episodes.")] = None,
    noise: Annotated[float, Option(help="Standard deviation of Gaussian noise, in the action's units.")] = 0.0,
    epsilon: Annotated[float, Option(help="The chance of a uniformly random action.")] = 0.0,
    seed: Annotated[int, Option(help="Fixes the episodes and the noise.")] = 0,
    time_limit: Annotated[int | None, Option(help="Cut episodes here. Default: the environment's limit.")] = None,
    trial: Trial = None,
    step: Step = None,
    as_json: Json = False,
) -> None:
    """Log a policy in a Gymnasium environment."""
    from jaxrl_offline.data.inspection import inspect
    from jaxrl_offline.envs import collection
    from jaxrl_offline.report.dataset import dataset_text

    buffer = collection.collect(
        env,
        _policy_named(policy, step),
        steps=steps,
        episodes=episodes,
        seed=seed,
        noise=noise,
        epsilon=epsilon,
        time_limit=time_limit,
        regime=regime,
        trial=trial,
        out=out,
    )
    show(inspect(buffer), dataset_text, as_json)


def _policy_named(name: str | None, step: int | None) -> Any:
    from jaxrl_offline.runs.run import restore

    if name is None or name == "random" or (name.isidentifier() and not Path(name).exists()):
        return name
    place, colon, function = name.rpartition(":")
    if name.endswith(".py"):
        raise InputError(f'--policy "{name}" lacks the function. Write it as {name}:FUNCTION.')
    if not colon or Path(name).exists():
        return restore(name, step)
    # As when Python runs a script, the policy's neighbours can be imported.
    sys.path.insert(0, str(Path(place).parent))
    try:
        return runpy.run_path(place)[function] if place.endswith(".py") else pkgutil.resolve_name(name)
    except (OSError, ImportError, KeyError, AttributeError, ValueError) as error:
        raise InputError(f'--policy "{name}" cannot be loaded: {type(error).__name__}: {error}') from None
