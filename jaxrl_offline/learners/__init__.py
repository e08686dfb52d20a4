"""One file per algorithm, and the names by which configs and run folders refer to learners."""

from collections.abc import Mapping
from typing import Any

from jaxrl_offline.errors import InputError, shortened, suggest
from jaxrl_offline.learners.base import Learner
from jaxrl_offline.learners.bc import BC
from jaxrl_offline.learners.bcq import BCQ
from jaxrl_offline.learners.bcql import BCQL
from jaxrl_offline.learners.causal import Causal
from jaxrl_offline.learners.cql import CQL
from jaxrl_offline.learners.ddpg import DDPG
from jaxrl_offline.learners.discrete_bcq import DiscreteBCQ
from jaxrl_offline.learners.dqn import DQN
from jaxrl_offline.learners.edac import EDAC
from jaxrl_offline.learners.fqi import FQI
from jaxrl_offline.learners.fql import FQL
from jaxrl_offline.learners.iql import IQL
from jaxrl_offline.learners.mbs import MBS
from jaxrl_offline.learners.model_based import ModelBased
from jaxrl_offline.learners.rebrac import ReBRAC
from jaxrl_offline.learners.spibb import SPIBB
from jaxrl_offline.learners.td3_bc import TD3BC
from jaxrl_offline.learners.vae_bc import VAEBC
from jaxrl_offline.settings import parse_settings, settings_of
from jaxrl_offline.user_code import find, is_reference, name_of

_SHIPPED: dict[str, type[Learner]] = {
    learner.name: learner
    for learner in (
        *(BC, BCQ, BCQL, Causal, CQL, DDPG, DiscreteBCQ, DQN, EDAC),
        *(FQI, FQL, IQL, MBS, ModelBased, ReBRAC, SPIBB, TD3BC, VAEBC),
    )
}
LEARNERS = dict(_SHIPPED)
"""The learners that have a short name. Any other goes by `MODULE:CLASS`. FQE is absent, as it learns no policy."""


def learner_name(cls: type[Learner]) -> str:
    """Return the name under which a run records a learner: its short name if it has one, or else `MODULE:CLASS`."""
    registered = LEARNERS.get(cls.name) is cls and cls.name not in _SHIPPED
    return cls.name if cls.is_shipped() or registered else name_of(cls)


def learner_class(name: str) -> type[Learner]:
    """Return the class that a short name or `MODULE:CLASS` stands for. It never imports anything."""
    if cls := _SHIPPED.get(name) or LEARNERS.get(name):
        return cls
    if not is_reference(name):
        raise InputError(
            f'Unknown learner "{shortened(name)}". {suggest(name, LEARNERS)} Name one of your own as MODULE:CLASS, or, '
            "if a module adds it to LEARNERS, import that first (--import MODULE)."
        )
    found = find(name)
    if not (isinstance(found, type) and issubclass(found, Learner)):
        raise InputError(f'"{shortened(name)}" is not a learner. Name a subclass of jaxrl_offline.Learner.')
    return found


def learner_from_config(config: Mapping[str, Any]) -> Learner:
    """Build a learner from its `name` and settings."""
    settings = dict(config)
    return parse_settings(learner_class(str(settings.pop("name"))), settings, prefix="learner.")


def learner_config(learner: Learner) -> dict[str, Any]:
    """Return a learner's name and settings, as a run records them."""
    return {"name": learner_name(type(learner)), **settings_of(learner)}
