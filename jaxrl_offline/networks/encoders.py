"""A user's flax module in front of a network, with its dropout and normalisation switched between the two modes."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Annotated, Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import PlainValidator

from jaxrl_offline.descriptions import rebuild_module
from jaxrl_offline.draws import seed_key
from jaxrl_offline.errors import InputError, shortened
from jaxrl_offline.networks.images import CNN, ImagesAndColumns

_ROWS = "encoder_rows"
_TRAINING_FLAGS = ("train", "training", "is_training")
_INFERENCE_FLAGS = ("deterministic", "use_running_average")


def _as_module(value: Any) -> nn.Module | None:
    if isinstance(value, type) and issubclass(value, nn.Module):
        raise ValueError(f"input should be an instance, as in {value.__name__}()")
    if isinstance(value, str) and value.lower() == "cnn":
        return CNN()
    return value if value is None or isinstance(value, nn.Module) else rebuild_module(value)


EncoderSetting = Annotated[nn.Module | None, PlainValidator(_as_module)]


@dataclass(frozen=True)
class Encoder:
    """An encoder maps each observation's features to a vector, by a flax module that knows nothing of this package."""

    module: nn.Module
    batch_axis: bool
    """True if the module insists on a leading batch axis. It then gets a batch of one."""

    def __hash__(self) -> int:
        return hash(type(self.module))  # A module with a list among its fields, such as `nn.Sequential`, has no hash.

    @classmethod
    def init(cls, key: PRNGKeyArray, module: nn.Module, features: int) -> tuple[Self, dict[str, Any], int]:
        """Return the encoder, its variables by collection, and the length of its vector."""
        problems = []
        for encoder in (cls(module, batch_axis=False), cls(module, batch_axis=True)):
            example = jnp.zeros((1, features) if encoder.batch_axis else features)
            try:
                with _mode(training=False):
                    vector, variables = module.init_with_output(key, example)
            except (ValueError, TypeError, IndexError) as error:
                problems.append(f"fails ({shortened(str(error))})")
                continue
            if isinstance(vector, jax.Array) and vector.ndim and vector.shape[:-1] == example.shape[:-1]:
                return encoder, dict(variables), vector.shape[-1]
            problems.append(f"gives the shape {jax.tree.map(jnp.shape, vector)}")
        given = f"an observation's {features} features"
        if isinstance(module, ImagesAndColumns):
            module, given = module.encoder, f"an image of shape {module.shapes[0]}"
        raise InputError(
            f"The encoder {type(module).__name__} must turn {given} into one vector, but it {problems[0]}."
        )

    def apply(
        self, variables: dict[str, Any], observations: Float[Array, "*batch features"], dropout_key: PRNGKeyArray | None
    ) -> tuple[Float[Array, "*batch width"], dict[str, Any]]:
        """Encode observations, and return the updated running statistics too. With a key, it is in training mode."""
        training, rows = dropout_key is not None, observations.reshape(-1, observations.shape[-1])
        mutable = [name for name in variables if name != "params"] if training else []

        def encode(row: Array, key: PRNGKeyArray) -> Any:
            # Flax falls back on the stream "params" for any other, whatever the module calls its own.
            with _mode(training):
                inputs = row[None] if self.batch_axis else row
                return self.module.apply(variables, inputs, rngs={"params": key}, mutable=mutable)

        # Outside training the key is fixed, so that a policy is a function of the observation alone.
        keys = seed_key(0) if dropout_key is None else jax.random.split(dropout_key, len(rows))
        vectors, statistics = jax.vmap(encode, (0, 0 if training else None), axis_name=_ROWS)(rows, keys)
        vectors = vectors.reshape(*observations.shape[:-1], vectors.shape[-1]).astype(jnp.float32)
        return vectors, jax.tree.map(lambda by_row: by_row[0], statistics)


def _mode(training: bool) -> AbstractContextManager[None]:
    """Return a context in which flax modules are in training mode or out of it, however their author has left them."""

    def intercept(call: Callable[..., Any], arguments: Any, keywords: Any, context: Any) -> Any:
        layer, signature = context.module, inspect.signature(context.orig_method)
        given = signature.bind_partial(*arguments, **keywords)
        for name in signature.parameters.keys() & _TRAINING_FLAGS:
            given.arguments.setdefault(name, training)
        for name in signature.parameters.keys() & _INFERENCE_FLAGS:
            field = getattr(layer, name, None)
            given.arguments[name] = bool(given.arguments.get(name) or field or not training)
            # Flax refuses a flag that is both a field and an argument. The layer is a copy, made for one `apply`.
            if field is not None:
                object.__setattr__(layer, name, None)
        if isinstance(layer, nn.BatchNorm) and training:
            object.__setattr__(layer, "axis_name", _ROWS)  # The rows are mapped, and its statistics must span them.
        return call(*given.args, **given.kwargs)

    return nn.intercept_methods(intercept)
