"""Networks as callable pytrees, and their optimisers."""

from jaxrl_offline.networks.network import MLP, Network, Trainable

__all__ = ["MLP", "Network", "Trainable"]
