import math

import jaxrl_offline as jo
from jaxrl_offline.ope.assessment import Assessment
from jaxrl_offline.ope.behaviour import Behaviour
from jaxrl_offline.ope.evidence import Evidence
from jaxrl_offline.ope.target_sources import policy_target
from jaxrl_offline.ope.view import PolicyView
from jaxrl_offline.runs.run import Objective

WEIGHTED = ["is", "pdis", "wis", "wpdis", "dr", "wdr"]
MARKOV = ["lstd", "model", "marginal_dr"]


def assessed(policy, log, gamma, horizon=None):
    evidence = Evidence(log, Objective(gamma, horizon))
    return Assessment(Behaviour(evidence), policy_target(policy, evidence, PolicyView.of(log, None), 0))


def judged(policy, log, **options):
    """By every estimator but FQE."""
    return jo.evaluate(policy, log, **{"estimators": WEIGHTED + MARKOV} | options).trials[0]


def on_task(name, policy, log, **options):
    """With the policy as a function, which needs no compiling."""
    task = jo.known_task(name)
    table = task.tables[policy]
    return judged(lambda seen: table[int(seen[0])], log, gamma=task.gamma, horizon=task.horizon or math.inf, **options)


def covers(estimate, truth):
    return estimate.low <= truth <= estimate.high
