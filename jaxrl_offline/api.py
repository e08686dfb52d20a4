"""The public names, reached as `jaxrl_offline.<name>`."""

from jaxrl_offline.causal.confounding import confounding
from jaxrl_offline.causal.model import CausalModel
from jaxrl_offline.causal.policy import BeliefPolicy
from jaxrl_offline.causal.queries import js_divergence, model_value, plan, sample_episodes
from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.inspection import inspect
from jaxrl_offline.data.io.arrays import from_arrays
from jaxrl_offline.data.io.loading import load_dataset
from jaxrl_offline.deploy.beliefs import beliefs
from jaxrl_offline.deploy.exporting import export
from jaxrl_offline.deploy.prediction import predict
from jaxrl_offline.envs.collection import collect
from jaxrl_offline.envs.rollouts import rollout
from jaxrl_offline.envs.tasks.confounded import TASKS
from jaxrl_offline.envs.tasks.known import known_task
from jaxrl_offline.envs.tasks.pomdp import Task
from jaxrl_offline.errors import InputError
from jaxrl_offline.improvement.search import improve
from jaxrl_offline.learners import (
    BC,
    BCQ,
    BCQL,
    CQL,
    DDPG,
    DQN,
    FQI,
    IQL,
    LEARNERS,
    MBS,
    SPIBB,
    TD3BC,
    VAEBC,
    Causal,
    DiscreteBCQ,
    Learner,
    ModelBased,
)
from jaxrl_offline.learners.fqe import FQE
from jaxrl_offline.ope.evaluation import evaluate
from jaxrl_offline.policies import DensityPolicy, DiscretePolicy, Policy
from jaxrl_offline.report.page.writing import write_report
from jaxrl_offline.runs.run import Run, restore
from jaxrl_offline.training.causal_study import train_on_each
from jaxrl_offline.training.offline import train
from jaxrl_offline.training.online import train_beside, train_online

__all__ = [
    "BC",
    "BCQ",
    "BCQL",
    "CQL",
    "DDPG",
    "DQN",
    "FQE",
    "FQI",
    "IQL",
    "LEARNERS",
    "MBS",
    "SPIBB",
    "TASKS",
    "TD3BC",
    "VAEBC",
    "BeliefPolicy",
    "Causal",
    "CausalModel",
    "DensityPolicy",
    "DiscreteBCQ",
    "DiscretePolicy",
    "InputError",
    "Learner",
    "ModelBased",
    "Policy",
    "ReplayBuffer",
    "Run",
    "Task",
    "beliefs",
    "collect",
    "confounding",
    "evaluate",
    "export",
    "from_arrays",
    "improve",
    "inspect",
    "js_divergence",
    "known_task",
    "load_dataset",
    "model_value",
    "plan",
    "predict",
    "restore",
    "rollout",
    "sample_episodes",
    "train",
    "train_beside",
    "train_on_each",
    "train_online",
    "write_report",
]
