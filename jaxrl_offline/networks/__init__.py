"""Networks as callable pytrees, with the encoders and optimisers that users can put in."""

from jaxrl_offline.networks.network import MLP, Ensemble, Network
from jaxrl_offline.networks.optimizers import Trainable

__all__ = ["MLP", "Ensemble", "Network", "Trainable"]
