"""Networks as callable pytrees, with the encoders and optimisers that users can put in."""

from jaxrl_offline.networks.images import CNN
from jaxrl_offline.networks.network import MLP, Ensemble, Network
from jaxrl_offline.networks.optimizers import Trainable

__all__ = ["CNN", "MLP", "Ensemble", "Network", "Trainable"]
