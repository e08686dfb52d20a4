"""One file per algorithm, and the names by which configs and run folders refer to them."""

from collections.abc import Mapping
from typing import Any

from jaxrl_offline.errors import InputError, suggest
from jaxrl_offline.learners.base import Learner
from jaxrl_offline.learners.bc import BC
from jaxrl_offline.learners.bcq import BCQ
from jaxrl_offline.learners.bcql import BCQL
from jaxrl_offline.learners.causal import Causal
from jaxrl_offline.learners.cql import CQL
from jaxrl_offline.learners.ddpg import DDPG
from jaxrl_offline.learners.discrete_bcq import DiscreteBCQ
from jaxrl_offline.learners.dqn import DQN
from jaxrl_offline.learners.fqi import FQI
from jaxrl_offline.learners.iql import IQL
from jaxrl_offline.learners.mbs import MBS
from jaxrl_offline.learners.model_based import ModelBased
from jaxrl_offline.learners.spibb import SPIBB
from jaxrl_offline.learners.td3_bc import TD3BC
from jaxrl_offline.learners.vae_bc import VAEBC
from jaxrl_offline.settings import parse_settings, settings_of

# The learners that `train` offers. FQE is absent: it learns no policy, and `evaluate` runs it.
LEARNERS: dict[str, type[Learner]] = {
    learner.name: learner
    for learner in (BC, BCQ, BCQL, Causal, CQL, DDPG, DiscreteBCQ, DQN, FQI, IQL, MBS, ModelBased, SPIBB, TD3BC, VAEBC)
}


def learner_from_config(config: Mapping[str, Any]) -> Learner:
    """Build a learner from its `name` and settings."""
    settings = dict(config)
    name = str(settings.pop("name"))
    if name not in LEARNERS:
        raise InputError(f'Unknown learner "{name}". {suggest(name, LEARNERS)}')
    return parse_settings(LEARNERS[name], settings, prefix="learner.")


def learner_config(learner: Learner) -> dict[str, Any]:
    return {"name": learner.name, **settings_of(learner)}
