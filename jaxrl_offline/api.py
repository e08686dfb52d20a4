"""The public names, reached as `jaxrl_offline.<name>`."""

from jaxrl_offline.causal.confounding import Confounding, confounding
from jaxrl_offline.causal.model import CausalModel
from jaxrl_offline.causal.policy import BeliefPolicy
from jaxrl_offline.causal.queries import ModelValue, js_divergence, model_value, plan, sample_episodes
from jaxrl_offline.comparison.comparing import compare
from jaxrl_offline.comparison.results import Comparison
from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.data.inspection import inspect
from jaxrl_offline.data.io.arrays import from_arrays
from jaxrl_offline.data.io.loading import load_dataset
from jaxrl_offline.deploy.beliefs import beliefs
from jaxrl_offline.deploy.exporting import export
from jaxrl_offline.deploy.prediction import predict
from jaxrl_offline.envs.collection import collect
from jaxrl_offline.envs.rollouts import Rollout, rollout
from jaxrl_offline.envs.tasks.confounded import TASKS
from jaxrl_offline.envs.tasks.known import known_task
from jaxrl_offline.envs.tasks.pomdp import Task
from jaxrl_offline.errors import InputError
from jaxrl_offline.improvement.search import Improvement, improve
from jaxrl_offline.improvement.verdict import Cost
from jaxrl_offline.learners import (
    BC,
    BCQ,
    BCQL,
    CQL,
    DDPG,
    DQN,
    EDAC,
    FQI,
    FQL,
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
    ReBRAC,
)
from jaxrl_offline.learners.actor import ActorPolicy
from jaxrl_offline.learners.fqe import FQE, FQEInputs, FQEState
from jaxrl_offline.learners.neural import ActorCriticLearner, NeuralLearner, TargetNetworkLearner, TDLearner
from jaxrl_offline.networks import CNN, Ensemble, Network, Trainable
from jaxrl_offline.ope.estimators.base import Estimator, EstimatorResult
from jaxrl_offline.ope.estimators.markov import MarkovEstimator
from jaxrl_offline.ope.evaluation import evaluate
from jaxrl_offline.ope.problem import OPEProblem
from jaxrl_offline.ope.q_function import QFunction, fit_q, fqe_inputs
from jaxrl_offline.ope.results import Bound, Estimate, EvaluatedTrial, Evaluation, Overlap, Sensitivity
from jaxrl_offline.policies import DensityPolicy, DiscretePolicy, Policy
from jaxrl_offline.report.comparison.figures import plot_comparison
from jaxrl_offline.report.comparison.files import write_comparison
from jaxrl_offline.report.page.writing import write_report
from jaxrl_offline.runs.run import Run, Trial, restore
from jaxrl_offline.training.causal_study import train_on_each
from jaxrl_offline.training.offline import train
from jaxrl_offline.training.online import OnlineRun, train_beside, train_online
from jaxrl_offline.training.study import train_study
from jaxrl_offline.trials.chunk import init_key, step_key

__all__ = [
    "BC",
    "BCQ",
    "BCQL",
    "CNN",
    "CQL",
    "DDPG",
    "DQN",
    "EDAC",
    "FQE",
    "FQI",
    "FQL",
    "IQL",
    "LEARNERS",
    "MBS",
    "SPIBB",
    "TASKS",
    "TD3BC",
    "VAEBC",
    "ActorCriticLearner",
    "ActorPolicy",
    "Batch",
    "BeliefPolicy",
    "Bound",
    "Causal",
    "CausalModel",
    "Comparison",
    "Confounding",
    "Cost",
    "DensityPolicy",
    "DiscreteBCQ",
    "DiscretePolicy",
    "Ensemble",
    "Estimate",
    "Estimator",
    "EstimatorResult",
    "EvaluatedTrial",
    "Evaluation",
    "FQEInputs",
    "FQEState",
    "Improvement",
    "InputError",
    "Learner",
    "MarkovEstimator",
    "ModelBased",
    "ModelValue",
    "Network",
    "NeuralLearner",
    "OPEProblem",
    "OnlineRun",
    "Overlap",
    "Policy",
    "QFunction",
    "ReBRAC",
    "ReplayBuffer",
    "Rollout",
    "Run",
    "Sensitivity",
    "TDLearner",
    "TargetNetworkLearner",
    "Task",
    "Trainable",
    "Trial",
    "beliefs",
    "collect",
    "compare",
    "confounding",
    "evaluate",
    "export",
    "fit_q",
    "fqe_inputs",
    "from_arrays",
    "improve",
    "init_key",
    "inspect",
    "js_divergence",
    "known_task",
    "load_dataset",
    "model_value",
    "plan",
    "plot_comparison",
    "predict",
    "restore",
    "rollout",
    "sample_episodes",
    "step_key",
    "train",
    "train_beside",
    "train_on_each",
    "train_online",
    "train_study",
    "write_comparison",
    "write_report",
]
