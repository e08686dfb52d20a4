"""Networks as callable pytrees, and their optimiser."""

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.networks.precision import bfloat16_product
from jaxrl_offline.pytree import PyTreeNode

Model = TypeVar("Model")
Aux = TypeVar("Aux")


class MLP(nn.Module):
    """ReLU layers over the concatenated inputs, then a linear output."""

    widths: tuple[int, ...]
    precision: str | None = None
    bfloat16: bool = False
    """Between hidden layers, where most of the work is. Inputs and outputs are never rounded."""

    @nn.compact
    def __call__(self, *inputs: Float[Array, "*batch _"]) -> Float[Array, "*batch outputs"]:
        features = jnp.concatenate(inputs, axis=-1)
        for index, width in enumerate(self.widths):
            features = nn.relu(features) if index else features
            rounded = self.bfloat16 and 0 < index < len(self.widths) - 1
            product = (lambda rows, kernel, *_, **__: bfloat16_product(rows, kernel)) if rounded else None
            features = nn.Dense(width, precision=self.precision, dot_general=product, name=f"layer_{index}")(features)
        return features


class Network(PyTreeNode):
    """An MLP together with its parameters."""

    params: dict[str, Any]
    module: MLP = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls, key: PRNGKeyArray, inputs: int, hidden: tuple[int, ...], outputs: int, precision: str | None = None
    ) -> Self:
        """Draw weights and biases uniformly within 1/sqrt(fan-in), as the learners' reference code does."""
        shapes = list(zip((inputs, *hidden), (*hidden, outputs), strict=True))
        sizes = [(fan_in + 1) * fan_out for fan_in, fan_out in shapes]
        # One draw for the whole network: each draw adds noticeably to compile time.
        draws = jnp.split(jax.random.uniform(key, (sum(sizes),), minval=-1, maxval=1), np.cumsum(sizes[:-1]))
        params = {}
        for index, ((fan_in, fan_out), draw) in enumerate(zip(shapes, draws, strict=True)):
            layer = draw.reshape(fan_in + 1, fan_out) / fan_in**0.5
            params[f"layer_{index}"] = {"kernel": layer[:-1], "bias": layer[-1]}
        return cls(params, MLP((*hidden, outputs), precision))

    def __call__(self, *inputs: Float[Array, "*batch _"]) -> Float[Array, "*batch outputs"]:
        return jnp.asarray(self.module.apply({"params": self.params}, *inputs))


class Trainable(PyTreeNode, Generic[Model]):
    """Any pytree of networks, with the state of its Adam optimiser."""

    model: Model
    adam: optax.ScaleByAdamState

    @classmethod
    def create(cls, model: Model) -> "Trainable[Model]":
        return cls(model, optax.scale_by_adam().init(model))

    @property
    def updates_done(self) -> Array:
        return self.adam.count

    def minimize(self, loss: Callable[[Model], tuple[Array, Aux]], learning_rate: ArrayLike) -> tuple[Self, Aux]:
        """Take one Adam step down `loss`, which also returns whatever should be reported."""
        gradients, aux = jax.grad(loss, has_aux=True)(self.model)
        return self.descend(gradients, learning_rate), aux

    def descend(self, gradients: Model, learning_rate: ArrayLike) -> Self:
        directions, adam = optax.scale_by_adam().update(gradients, self.adam)
        model = optax.apply_updates(self.model, optax.tree.scale(-jnp.asarray(learning_rate), directions))
        return self.replace(model=model, adam=adam)
