"""Action spaces. Each maps actions in the user's units to the vectors that networks see."""

from typing import Any, ClassVar, Self, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_offline.data.names import plain_number
from jaxrl_offline.data.schema import Labels, are_text, codes_of
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import static

# NumPy on the host, a JAX array once placed on a device.
HostOrDevice: TypeAlias = Any


class Discrete(PyTreeNode):
    """A choice among labels in ascending order, which need not be consecutive."""

    labels: HostOrDevice
    """As arrays hold them: the numbers themselves, or positions in `names`."""
    names: tuple[str, ...] | None = static(None)
    """The labels, if they are text."""
    kind: ClassVar[str] = "discrete"

    @classmethod
    def of(cls, labels: Labels) -> Self:
        return cls(codes_of(labels), tuple(map(str, labels)) if are_text(labels) else None)

    @property
    def user_labels(self) -> Labels:
        numbers = np.asarray(self.labels).tolist()
        return self.names or tuple(number if isinstance(number, int) else plain_number(number) for number in numbers)

    @property
    def size(self) -> int:
        return int(self.labels.shape[-1])

    def positions(self, actions: np.ndarray) -> np.ndarray:
        """Of logged actions among the labels."""
        return np.searchsorted(self.labels, actions)

    def encode(self, actions: HostOrDevice) -> Float[Array, "*batch size"]:
        """One-hot vectors; all zero for an action that is not among the labels."""
        return (actions[..., None] == self.labels).astype(jnp.float32)

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "labels": list(self.user_labels)}


class Box(PyTreeNode):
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
        return Discrete.of(tuple(description["labels"]))
    return Box(np.asarray(description["low"], np.float32), np.asarray(description["high"], np.float32))
