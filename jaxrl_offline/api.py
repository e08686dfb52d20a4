"""The public names, reached as `jaxrl_offline.<name>`."""

from jaxrl_offline.data.arrays import from_arrays
from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.loading import load_dataset
from jaxrl_offline.data.summary import inspect
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners import BCQ, FQI, LEARNERS, DiscreteBCQ, Learner
from jaxrl_offline.learners.fqe import FQE
from jaxrl_offline.ope.evaluation import evaluate
from jaxrl_offline.policies import DiscretePolicy, Policy
from jaxrl_offline.runs.collection import collect
from jaxrl_offline.runs.prediction import predict
from jaxrl_offline.runs.rollouts import rollout
from jaxrl_offline.runs.run import Run, restore
from jaxrl_offline.runs.training import train

__all__ = [
    "BCQ",
    "FQE",
    "FQI",
    "LEARNERS",
    "DiscreteBCQ",
    "DiscretePolicy",
    "InputError",
    "Learner",
    "Policy",
    "ReplayBuffer",
    "Run",
    "collect",
    "evaluate",
    "from_arrays",
    "inspect",
    "load_dataset",
    "predict",
    "restore",
    "rollout",
    "train",
]
