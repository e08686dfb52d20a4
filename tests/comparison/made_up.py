"""Runs with chosen returns. They hold no networks, so they are compared with `episodes=0`."""

from dataclasses import replace
from functools import cache

import numpy as np

import jaxrl_offline as jo
from jaxrl_offline.runs.record import RunRecord
from jaxrl_offline.trials.chunk import TrainState
from jaxrl_offline.trials.config import RunSettings
from tests.logs import random_log

FAILED = None


@cache
def _record():
    return RunRecord.of(jo.BC(), random_log("continuous"), RunSettings())


def made_up(returns, learner=None, env="A-v0", *, first_seed=0, diverged=(), steps=20, online=None, **data):
    """Return a run whose trials earn half of `returns` (0 if they fail) halfway, and `returns` at the end."""
    sweep, minimize = data.pop("sweep", None), data.pop("minimize", False)
    seeds = len(returns) // (len(*sweep.values()) if sweep else 1)
    settings = RunSettings(seeds=seeds, first_seed=first_seed, env=env, sweep=sweep)
    data = {"time_limit": 1000, "options": replace(_record().data.options, minimize=minimize)} | data
    record = replace(_record(), settings=settings, data=replace(_record().data, **data), online=online)
    rows = [
        {"step": steps // 2, "trial": trial, "mean_return": (value or 0) / 2} for trial, value in enumerate(returns)
    ]
    for trial, value in enumerate(returns):
        status = "failed" if value is FAILED else "diverged" if trial in diverged else "ok"
        rows.append({"step": steps, "trial": trial, "status": status, "mean_return": value})
    failed_at = np.array([steps * (value is FAILED) for value in returns])
    return jo.Run(learner or jo.BC(), record, steps, TrainState(None, failed_at), rows)


def compared(runs, **options):
    return jo.compare(runs, episodes=0, progress=False, **options)
