import math

import jaxrl_offline as jo
from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.ope.nuisance.behaviour import BehaviourModel
from jaxrl_offline.ope.problem import OPEProblem
from jaxrl_offline.ope.targets.subjects import targets_of
from jaxrl_offline.runs.run import Objective
from jaxrl_offline.runs.view import PolicyView

WEIGHTED = ["is", "pdis", "wis", "wpdis", "dr", "wdr"]
MARKOV = ["lstd", "model", "marginal_dr"]


def problem_of(policy, log, gamma, horizon=None):
    dataset = OPEDataset(log, Objective(gamma, horizon))
    return OPEProblem(BehaviourModel(dataset), *targets_of([policy], dataset, PolicyView.of(log, None)))


def evaluated(policy, log, **options):
    """By every estimator but FQE."""
    return jo.evaluate(policy, log, **{"estimators": WEIGHTED + MARKOV} | options).trials[0]


def on_task(name, policy, log, **options):
    """With the policy as a function, which needs no compiling."""
    task = jo.known_task(name)
    table = task.tables[policy]
    return evaluated(
        lambda seen: table[int(seen[0])], log, gamma=task.gamma, horizon=task.horizon or math.inf, **options
    )


def covers(estimate, truth):
    return estimate.low <= truth <= estimate.high
