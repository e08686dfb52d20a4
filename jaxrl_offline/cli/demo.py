"""The command `demo` goes from a log to an evaluated policy, and needs no download."""

import logging
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Option

from jaxrl_offline.cli.options import Json, show

logger = logging.getLogger(__name__)

EPISODES = 100
SEEDS = 4
STEPS = 4000
GAMMA = 0.98


def demo(
    out: Annotated[Path | None, Option(metavar="RUN", help="Keep the run, with its log as log.npz.")] = None,
    as_json: Json = False,
) -> None:
    """Log a noisy Pendulum controller, train BCQ on the log, and compare FQE with the simulator."""
    import numpy as np

    import jaxrl_offline as jo
    from jaxrl_offline.envs.pendulum import ENV_ID, log_noisy_swing_up
    from jaxrl_offline.report.rollouts import DemoResult, demo_text

    logger.info("Logging %d episodes of a noisy scripted controller on %s.", EPISODES, ENV_ID)
    arrays = log_noisy_swing_up(EPISODES)
    data = jo.load_dataset(arrays)
    # A wide perturbation suits a log this noisy: it has tried most actions everywhere.
    learner = jo.BCQ(hidden=(64, 64), gamma=GAMMA, target_rate=0.02, max_perturbation=0.3, acting_candidates=10)

    with nullcontext(out) if out else TemporaryDirectory() as folder:
        jo.train(learner, data, env=ENV_ID, seeds=SEEDS, steps=STEPS, out=folder)
        if not (log := Path(folder, "log.npz")).exists():
            np.savez(log, allow_pickle=False, **arrays)
        run = jo.restore(folder)
    evaluation = jo.evaluate(run, data, estimators="fqe")
    logger.info("Simulating the restored policies from the log's first states.")
    show(DemoResult(evaluation, jo.rollout(run, episodes=EPISODES, seed=0)), demo_text, as_json)
