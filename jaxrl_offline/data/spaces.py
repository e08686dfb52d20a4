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
    """A discrete action space is a set of labels in ascending order, which need not be consecutive."""

    labels: HostOrDevice
    """These are the actions as arrays hold them: the numbers themselves, or positions in `names`."""
    names: tuple[str, ...] | None = static(None)
    """These are the labels if they are text, and None otherwise."""
    kind: ClassVar[str] = "discrete"

    @classmethod
    def of(cls, labels: Labels) -> Self:
        """Return the space of these sorted labels, which may be numbers or text."""
        return cls(codes_of(labels), tuple(map(str, labels)) if are_text(labels) else None)

    @property
    def user_labels(self) -> Labels:
        """Return the labels as the log spelled them."""
        numbers = np.asarray(self.labels).tolist()
        return self.names or tuple(number if isinstance(number, int) else plain_number(number) for number in numbers)

    @property
    def size(self) -> int:
        """Return the number of actions."""
        return int(self.labels.shape[-1])

    def positions(self, actions: np.ndarray) -> np.ndarray:
        """Return the position of each logged action among the labels."""
        return np.searchsorted(self.labels, actions)

    def encode(self, actions: HostOrDevice) -> Float[Array, "*batch size"]:
        """Return one-hot vectors, which are all zero for an action that is not among the labels."""
        return (actions[..., None] == self.labels).astype(jnp.float32)

    def describe(self) -> dict[str, Any]:
        """Return the space as plain values, which `space_from_description` reads back."""
        return {"kind": self.kind, "labels": list(self.user_labels)}


class Box(PyTreeNode):
    """A continuous action space has a lower and an upper bound for each dimension."""

    low: HostOrDevice
    high: HostOrDevice
    kind: ClassVar[str] = "continuous"

    @property
    def size(self) -> int:
        """Return the number of dimensions."""
        return int(self.low.shape[-1])

    def encode(self, actions: HostOrDevice) -> Float[Array, "*batch size"]:
        """Map actions from the user's units to the networks', in which the bounds are -1 and 1."""
        radius = (self.high - self.low) / 2
        return (actions - (self.low + radius)) / jnp.where(radius > 0, radius, 1)

    def decode(self, encoded: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        """Map actions from the networks' units to the user's, and clip them to the bounds."""
        radius = (self.high - self.low) / 2
        return jnp.clip(self.low + radius + encoded * radius, self.low, self.high)

    def describe(self) -> dict[str, Any]:
        """Return the space as plain values, which `space_from_description` reads back."""
        return {"kind": self.kind, "low": np.asarray(self.low).tolist(), "high": np.asarray(self.high).tolist()}


ActionSpace: TypeAlias = Discrete | Box


def space_from_description(description: dict[str, Any]) -> ActionSpace:
    """Rebuild an action space from the result of its `describe`."""
    if description["kind"] == Discrete.kind:
        return Discrete.of(tuple(description["labels"]))
    return Box(np.asarray(description["low"], np.float32), np.asarray(description["high"], np.float32))
