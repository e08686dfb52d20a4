"""`compare` opens runs one at a time, plays them, and summarises their returns."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import NonNegativeInt

from jaxrl_offline.comparison.grouping import printable
from jaxrl_offline.comparison.measuring import check_has_simulator, measured, played, unplayed
from jaxrl_offline.comparison.results import Comparison
from jaxrl_offline.comparison.summary import summary
from jaxrl_offline.errors import InputError, shortened
from jaxrl_offline.progress import progress_bar
from jaxrl_offline.runs.folder import RECORD, RunFolder
from jaxrl_offline.runs.run import Run, Step, restore
from jaxrl_offline.settings import UNCHECKED, Count, Finite, validating

Source: TypeAlias = Run | str | os.PathLike[str]
Named: TypeAlias = Mapping[str, Source | Iterable[Source]]
Runs: TypeAlias = Source | Named | Iterable[Source | Named]


@validating
def compare(
    runs: Annotated[Runs, UNCHECKED],
    *,
    episodes: NonNegativeInt = 20,
    env: Any = None,
    horizon: Count | None = None,
    step: Step | None = None,
    normalize: Literal["min-max"] | Mapping[str, tuple[Finite, Finite]] | None = None,
    baseline: str | None = None,
    progress: bool = True,
) -> Comparison:
    """Put runs side by side, by their returns in a simulator and the statistics of Agarwal and others (2021).

    Runs of one method pool their seeds, and each setting of a sweep is a method of its own.

    Args:
        runs: Runs, their folders, or folders that hold several. A dictionary gives names to the runs in it, in place
            of their learners' names.
        episodes: How many episodes each trial plays. 0 plays none, and takes the last rollout during training.
        env: Any environment that `rollout` takes, in which every run is played. By default each run's own.
        horizon: The most steps in an episode. By default the time limit of a run's log, or else the environment's.
        step: The checkpoint to open in each folder, as in `restore`. By default the latest.
        normalize: By the name of a task or an environment, the two returns that score 0 and 100; or "min-max" for each
            task's worst and best trial. By default D4RL's, and tasks that lack those are not pooled.
        baseline: A method's name. Probabilities of improvement are then over it alone, and not for every pair.
        progress: Whether to show a progress bar.

    Returns:
        The comparison. `to_pandas`, `write_comparison` and `plot_comparison` turn it into tables and figures.
    """
    from jaxrl_offline.envs.users_envs import given_env

    env = env and given_env(env)
    if not episodes and (env or horizon):
        raise InputError("--episodes 0 takes the rollouts from training, which --env and --horizon cannot change.")
    if not (sources := list(dict.fromkeys(_sources(runs, None)))):
        raise InputError("Name at least one run to compare.")
    for _, source in sources:  # Before any is played, which can take minutes.
        if isinstance(source, Run):
            check_has_simulator(source.record, source.path, env)
            if step not in (None, "best" if source.is_best else source.step):
                raise InputError(f"step opens folders, and {source!r} is open already. Give its folder.")
        else:
            check_has_simulator(RunFolder(source).read_record(), source, env)

    def opened(source: Run | Path) -> Run:
        return source if isinstance(source, Run) else restore(source, step)

    references = normalize if isinstance(normalize, Mapping) else None
    if episodes and (baseline or references):  # A rehearsal without returns finds a misspelt name at once.
        rehearsed = ((name, opened(source)) for name, source in sources)
        blank = [trial for name, run in rehearsed for trial in measured(run, unplayed(run, env, horizon), name)]
        summary(blank, episodes, references, baseline)

    trials = []
    with progress_bar(progress, desc="Comparing", total=len(sources), unit="run") as bar:
        for name, source in sources:
            run = opened(source)
            trials += measured(run, played(run, episodes, env, horizon), name)
            bar.update()
    return summary(trials, episodes, normalize, baseline)


def _sources(runs: Runs, name: str | None) -> Iterator[tuple[str | None, Run | Path]]:
    """Yield each run or run's folder, with the name that it was given."""
    if isinstance(runs, Run):
        yield name, runs
    elif isinstance(runs, str | os.PathLike):
        yield from ((name, folder) for folder in _run_folders(Path(runs).expanduser()))
    elif isinstance(runs, Mapping):
        for own_name, own in runs.items():
            if not isinstance(own_name, str) or not printable(own_name):
                raise InputError(f"A method's name must be some text, not {shortened(repr(own_name))}.")
            yield from _sources(own, own_name)
    elif isinstance(runs, Iterable) and not isinstance(runs, bytes):
        for each in runs:
            yield from _sources(each, name)
    else:
        raise InputError(f"compare takes runs or their folders, not {type(runs).__name__}.")


def _run_folders(path: Path) -> list[Path]:
    """Return the training runs below a folder. Without any, return the folder, whose reading will say what it is."""
    found = []
    for place, subfolders, files in os.walk(path):
        subfolders[:] = [] if RECORD in files else sorted(subfolders)
        if RECORD in files and RunFolder(place).read_record().target is None:
            found.append(Path(place))
    return found or [path]
