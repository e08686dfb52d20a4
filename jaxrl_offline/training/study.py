"""A study trains each of several learners on each of several logs, into a folder that holds one run for each pair."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.io.loading import Data, as_buffer
from jaxrl_offline.errors import InputError, refusing_for, shortened
from jaxrl_offline.learners import Learner, learner_name
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.run import Run
from jaxrl_offline.training.offline import check_run, train
from jaxrl_offline.trials.hosts import on_first_host
from jaxrl_offline.trials.protocol import checked_learner
from jaxrl_offline.trials.study_config import check_study_size, folder_names

logger = logging.getLogger(__name__)


class PlannedRun(NamedTuple):
    """A planned run holds the arguments of one call of `train`."""

    learner: Learner
    log: ReplayBuffer
    settings: dict[str, Any]


def train_study(
    learners: Sequence[Learner],
    datasets: Mapping[str, ReplayBuffer | Data],
    *,
    env: Any = None,
    out: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> list[Run]:
    """Train every learner on every log, one run after another. `compare` takes the result, or the folder.

    All pairs are checked before the first is trained, and repeating the call resumes the study.

    Args:
        learners: The algorithms with their settings.
        datasets: By name, the logs, or anything that `load_dataset` reads.
        env: The environment of all the logs, or a dictionary that gives one for each of their names.
        out: The study's folder, in which each run is `DATASET/LEARNER`. Without one, nothing is saved.
        **settings: Other arguments of `train`, for every run.

    Returns:
        The runs, log by log and then learner by learner.
    """
    if not isinstance(learners, Sequence) or isinstance(learners, str) or not learners:
        raise InputError(f"learners must be a list such as [BC(), IQL()], not {shortened(repr(learners))}.")
    if not isinstance(datasets, Mapping) or not datasets:
        raise InputError('datasets must give each log a name, as in {"hopper": log}.')
    check_study_size(len(learners) * len(datasets))
    envs = env if isinstance(env, Mapping) else dict.fromkeys(datasets, env)
    if envs.keys() != datasets.keys():
        raise InputError(f"env names {list(envs)}, but the datasets are {list(datasets)}. Give one for each, or None.")
    learners = [checked_learner(learner) for learner in learners]
    learner_folders = folder_names([learner_name(type(learner)) for learner in learners])
    plans = {}
    for (name, data), place in zip(datasets.items(), folder_names(list(map(str, datasets))), strict=True):
        with refusing_for(place):
            log, own = as_buffer(data), settings | {"env": envs[name]}
        for learner, folder in zip(learners, learner_folders, strict=True):
            plans[f"{place}/{folder}"] = partial(PlannedRun, learner, log, own)
    return list(train_in_turn(plans, RunFolder.for_output(out)))


def train_in_turn(plans: Mapping[str, Callable[[], PlannedRun]], study: RunFolder | None) -> Iterator[Run]:
    """Check all of a study's runs, and then train and yield each.

    Args:
        plans: For each run's folder within the study's, a function that gives its arguments. They are made only when
            needed, so that the logs need not all fit in memory together.
        study: Where to save the runs.
    """
    if study:
        on_first_host(study.check_free_for_a_study)
    for name, plan in plans.items():
        with refusing_for(name):
            check_run(*plan())
    if study:
        on_first_host(partial(study.add_to_study, list(plans)))
    for number, (name, plan) in enumerate(plans.items(), start=1):
        logger.info("Run %d of %d: %s", number, len(plans), name)
        with refusing_for(name):
            learner, log, settings = plan()
            run = train(learner, log, out=study.path / name if study else None, **settings)
        yield run
