"""Action spaces. Each maps actions in the user's units to the vectors that networks see."""

from typing import Any, ClassVar, TypeAlias

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

# NumPy on the host, a JAX array once placed on a device.
HostOrDevice: TypeAlias = Any


class Discrete(struct.PyTreeNode):
    """A choice among integer labels, which need not be consecutive."""

    labels: HostOrDevice
    kind: ClassVar[str] = "discrete"

    @property
    def size(self) -> int:
        return int(self.labels.shape[-1])

    def encode(self, actions: HostOrDevice) -> Float[Array, "*batch size"]:
        """One-hot vectors; all zero for an action that is not among the labels."""
        return (actions[..., None] == self.labels).astype(jnp.float32)

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "labels": np.asarray(self.labels).tolist()}


class Box(struct.PyTreeNode):
    """Continuous actions, with a lower and an upper bound for each dimension."""

    low: HostOrDevice
    high: HostOrDevice
    kind: ClassVar[str] = "continuous"

    @property
    def size(self) -> int:
        return int(self.low.shape[-1])

    def encode(self, actions: HostOrDevice) -> Float[Array, "*batch size"]:
        """Map the bounds to -1 and 1."""
        radius = (self.high - self.low) / 2
        return (actions - (self.low + radius)) / jnp.where(radius > 0, radius, 1)

    def decode(self, encoded: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        radius = (self.high - self.low) / 2
        return jnp.clip(self.low + radius + encoded * radius, self.low, self.high)

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "low": np.asarray(self.low).tolist(), "high": np.asarray(self.high).tolist()}


ActionSpace: TypeAlias = Discrete | Box


def space_from_description(description: dict[str, Any]) -> ActionSpace:
    if description["kind"] == Discrete.kind:
        return Discrete(np.asarray(description["labels"], np.int32))
    return Box(np.asarray(description["low"], np.float32), np.asarray(description["high"], np.float32))
