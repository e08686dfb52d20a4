"""The policies that `improve` tries, the most cautious first."""

import math
from dataclasses import dataclass

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import States, are_countable, are_labels
from jaxrl_offline.learners import BCQL, FQI, MBS, SPIBB, DiscreteBCQ, Learner, ModelBased
from jaxrl_offline.learners.fqe import BACKUPS_PER_HORIZON
from jaxrl_offline.learners.return_range import effective_horizon
from jaxrl_offline.runs.run import Objective

HIDDEN = (64, 64)
TARGET_RATE = 0.02
MIN_UPDATES, MAX_UPDATES = 5000, 100_000


@dataclass(frozen=True)
class Family:
    """A family's learners train alike, and differ only in how they turn the state into a policy."""

    members: dict[str, Learner]
    steps: int


def families(training: ReplayBuffer, objective: Objective, updates: int | None) -> list[Family]:
    """Return the candidates that suit a log. `updates` is the networks' budget, by default by the horizon."""
    gamma = _training_discount(training, objective)
    horizon = effective_horizon(gamma, math.inf, training)
    countable = are_countable(training, States.of(training).count)
    found = []
    if countable:
        tabular: dict[str, Learner] = {
            f"spibb, rare_visits {visits}": SPIBB(gamma, rare_visits=visits) for visits in (100, 20, 5)
        }
        tabular["mbs"], tabular["bcql"] = MBS(gamma), BCQL(gamma)
        tabular["model_based, penalty 0.5"] = ModelBased(gamma, penalty=0.5)
        sweeps = min(100 * math.ceil(horizon / 10), MAX_UPDATES)
        found += [Family({name: learner}, sweeps) for name, learner in tabular.items()]
    if not (countable and are_labels(training)):
        wanted = 1000 * math.ceil(BACKUPS_PER_HORIZON * horizon / TARGET_RATE / 1000)
        steps = updates or min(max(wanted, MIN_UPDATES), MAX_UPDATES)
        bcq = DiscreteBCQ(gamma, learning_rate=1e-3, target_rate=TARGET_RATE, hidden=HIDDEN)
        mixtures = {f"discrete_bcq, follow_log {share}": bcq.replace(follow_log=share) for share in (0.8, 0.5, 0.0)}
        found.append(Family(dict(mixtures), steps))
        found.append(Family({"discrete_bcq, threshold 0.7": bcq.replace(threshold=0.7)}, steps))
        found.append(Family({"fqi": FQI(gamma, hidden=HIDDEN, steps_per_round=100, batch_size=128)}, steps))
    return found


def _training_discount(training: ReplayBuffer, objective: Objective) -> float:
    """Return the discount to train with. Learners know no horizon, so it stands in for one that cuts returns short."""
    horizon, endless = objective.horizon, objective.gamma == 1 and not training.terminated[training.last_rows].all()
    if horizon and (endless or horizon < training.episode_lengths.max()):
        return min(objective.gamma, 1 - 1 / horizon)
    return objective.gamma
