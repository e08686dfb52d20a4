"""The public names, reached as `jaxrl_offline.<name>`."""

from jaxrl_offline.causal.agent import BeliefPolicy
from jaxrl_offline.causal.confounding import confounding
from jaxrl_offline.causal.model import CausalModel
from jaxrl_offline.causal.queries import js_divergence, model_value, plan, sample_episodes
from jaxrl_offline.data.arrays import from_arrays
from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.loading import load_dataset
from jaxrl_offline.data.summary import inspect
from jaxrl_offline.envs.known_tasks import known_task
from jaxrl_offline.envs.task import Task
from jaxrl_offline.envs.tasks import TASKS
from jaxrl_offline.errors import InputError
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
from jaxrl_offline.online.training import train_beside, train_online
from jaxrl_offline.ope.evaluation import evaluate
from jaxrl_offline.ope.improvement import improve
from jaxrl_offline.policies import DensityPolicy, DiscretePolicy, Policy
from jaxrl_offline.report.page.writing import write_report
from jaxrl_offline.runs.beliefs import beliefs
from jaxrl_offline.runs.causal_study import train_on_each
from jaxrl_offline.runs.collection import collect
from jaxrl_offline.runs.exporting import export
from jaxrl_offline.runs.prediction import predict
from jaxrl_offline.runs.rollouts import rollout
from jaxrl_offline.runs.run import Run, restore
from jaxrl_offline.runs.training import train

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
