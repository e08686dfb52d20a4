"""`known_task` builds the tasks on which estimators are tested against true values."""

from collections.abc import Callable
from functools import cache
from importlib import metadata

import numpy as np

from jaxrl_offline.envs.tasks.dosing import Dosing
from jaxrl_offline.envs.tasks.mdp import MDP
from jaxrl_offline.errors import InputError, suggest


def _river() -> MDP:
    """Build a river of six places. Drifting (0) down pays little; swimming (1) up often fails, but pays 1."""
    places = np.arange(6)
    down, stay, up = (np.eye(6)[np.clip(places + move, 0, 5)] for move in (-1, 0, 1))
    transition = np.stack([0.9 * down + 0.1 * stay, 0.1 * down + 0.3 * stay + 0.6 * up], axis=1)
    start, reward = np.array([0.5, 0.5, 0, 0, 0, 0]), np.array([0.05, 0, 0, 0, 0, 1])
    task = MDP(start, transition, reward, np.zeros(6, bool), places, gamma=0.95, horizon=20, time_limit=20)
    return task.with_policies(np.tile([0.4, 0.6], (6, 1)), near_share=0.2)


def _random() -> MDP:
    """Build 30 states with sparse random moves, whose episodes are cut long before the discount has run out."""
    rng = np.random.default_rng(0)
    transition = rng.dirichlet(np.full(30, 0.1), (30, 4))
    start, reward = np.full(30, 1 / 30), rng.normal(size=30)
    task = MDP(start, transition, reward, np.zeros(30, bool), np.arange(30), gamma=0.9, time_limit=10)
    return task.with_policies(rng.dirichlet(np.full(4, 3), 30), near_share=0.2)


def _treatment() -> MDP:
    """Build a task whose states run from recovery (0) to death (6).

    The actions are to wait, a drug that helps the mildly ill, surgery for the gravely ill, and a new drug that is
    better than all of them and is never logged.
    """
    severity = np.arange(7)
    improves = np.stack([np.full(7, 0.3), 0.6 - 0.08 * severity, 0.1 + 0.09 * severity, np.full(7, 0.6)], axis=1)
    better, same, worse = (np.eye(7)[np.clip(severity + move, 0, 6), None] for move in (-1, 0, 1))
    transition = improves[..., None] * better + 0.3 * same + (0.7 - improves[..., None]) * worse
    start = np.array([0, 0.1, 0.3, 0.3, 0.2, 0.1, 0])
    task = MDP(start, transition, (severity == 0) * 1.0, severity % 6 == 0, severity, gamma=1.0)
    best_logged = np.eye(4)[improves[:, :3].argmax(axis=1)]
    return task.with_policies(np.tile([0.4, 0.4, 0.2, 0], (7, 1)), near_share=0.2, best=best_logged)


def _aliased() -> MDP:
    """Build two steps, whose first action leads to one of two rooms that look alike, where repeating it pays."""
    first, rooms, lost, won = 0, [1, 2], 3, 4
    transition = np.zeros((5, 2, 5))
    transition[first, :, rooms] = np.eye(2)
    transition[rooms, :, won] = [[0.5, 0.1], [0.1, 0.9]]
    transition[1:, :, lost] = 1 - transition[1:, :, won]
    states = np.arange(5)
    task = MDP(np.eye(5)[first], transition, np.eye(5)[won], states >= lost, np.array([0, 1, 1, 2, 2]), gamma=1.0)
    return task.with_policies(np.full((3, 2), 0.5), near_share=0.2, best=np.eye(2)[[1, 1, 1]])


def _icu_sepsis() -> MDP:
    """Read the tables of Choudhary, Gupta and Thomas (2024). Importing their package would load the old gym."""
    try:
        file = metadata.distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz")
    except metadata.PackageNotFoundError:
        raise InputError("This task needs the extra sepsis: pip install 'jaxrl-offline[sepsis]'.") from None
    with np.load(str(file)) as tables:
        start, transition, clinicians = tables["d_0"], tables["tx_mat"], tables["expert_policy"]
    states, death, survival = np.arange(len(start)), 713, 714
    clinicians[death:] = 1 / clinicians.shape[1]
    task = MDP(start, transition, (states == survival) * 1.0, states >= death, states, gamma=1.0)
    return task.with_policies(clinicians, near_share=0.1)


_BUILDERS: dict[str, Callable[[], MDP | Dosing]] = {
    "river": _river,
    "random": _random,
    "treatment": _treatment,
    "aliased": _aliased,
    "icu-sepsis": _icu_sepsis,
    "dosing": Dosing,
}


@cache
def known_task(name: str) -> MDP | Dosing:
    """Return a task on which any policy's true value is known, to check an estimator against.

    Args:
        name: `"river"`, `"random"`, `"treatment"`, `"aliased"`, `"dosing"`, or `"icu-sepsis"` with the extra `sepsis`.

    Returns:
        A task with `sample(episodes, policy)`, `policy(name)`, `value(policy)`, `gamma` and `horizon`. Its policies are
        named logging, near, halfway, best and uniform.
    """
    if name not in _BUILDERS:
        raise InputError(f'Unknown task "{name}". {suggest(name, _BUILDERS)}')
    return _BUILDERS[name]()
