"""Multilayer perceptrons together with their parameters, alone and in ensembles."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, Self, TypeAlias, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.draws import seed_key
from jaxrl_offline.errors import InputError
from jaxrl_offline.networks.encoders import Encoder
from jaxrl_offline.networks.precision import bfloat16_product
from jaxrl_offline.pytree import PyTreeNode

Activation: TypeAlias = Literal["relu", "elu", "gelu", "leaky_relu", "mish", "selu", "silu", "softplus", "tanh"]
Tree = TypeVar("Tree")

_DROPOUT_SEEDS = 2**24
"""Float32 holds every whole number below this."""
_MAX_UNROLLED_MEMBERS = 2


class MLP(nn.Module):
    """An MLP applies its hidden layers to the concatenated inputs, and ends in a linear layer."""

    widths: tuple[int, ...]
    precision: str | None = None
    bfloat16: bool = False
    """Rounds the products between hidden layers, where most of the work is, and never the inputs or outputs."""
    activation: Activation = "relu"
    layer_norm: bool = False
    """Puts LayerNorm after each activation."""

    @nn.compact
    def __call__(self, *inputs: Float[Array, "*batch _"]) -> Float[Array, "*batch outputs"]:
        features = jnp.concatenate(inputs, axis=-1)
        for index, width in enumerate(self.widths):
            if index:
                features = getattr(jax.nn, self.activation)(features)
            if index and self.layer_norm:
                features = nn.LayerNorm(name=f"norm_{index}")(features)
            rounded = self.bfloat16 and 0 < index < len(self.widths) - 1
            product = (lambda rows, kernel, *_, **__: bfloat16_product(rows, kernel)) if rounded else None
            features = nn.Dense(width, precision=self.precision, dot_general=product, name=f"layer_{index}")(features)
        return features


class Network(PyTreeNode):
    """A network is a flax module together with its parameters, so it can be called, differentiated and averaged.

    Its first input is the observation, which passes through the encoder if there is one. Where the observations
    have an axis of length 1 and the other inputs a longer one, each is encoded once and then repeated.
    """

    params: dict[str, Any]
    module: nn.Module = struct.field(pytree_node=False)
    encoder: Encoder | None = struct.field(pytree_node=False, default=None)
    statistics: dict[str, Any] | None = None
    """The encoder's variables that no gradient trains, such as batch normalisation's running means."""
    dropout_seed: Array | None = None
    """A whole number that each update advances. It is a float so that a target network can be averaged as one tree."""
    training: bool = struct.field(pytree_node=False, default=False)
    """True only while a loss is differentiated for this network. Dropout then drops, and batches are normalised."""

    @classmethod
    def create(
        cls,
        key: PRNGKeyArray,
        inputs: int | tuple[int, ...],
        hidden: tuple[int, ...],
        outputs: int,
        precision: str | None = None,
        *,
        activation: Activation = "relu",
        layer_norm: bool = False,
        encoder: nn.Module | None = None,
    ) -> Self:
        """Make an MLP with fresh parameters.

        Args:
            key: Draws the parameters.
            inputs: The size of the input, or of each of several.
            hidden: The widths of the hidden layers.
            outputs: The size of the output.
            precision: The precision of the matrix products, as JAX names it.
            activation: The function after each hidden layer.
            layer_norm: Whether LayerNorm follows each activation.
            encoder: A flax module that turns the first input into a vector.
        """
        sizes = list(inputs) if isinstance(inputs, tuple) else [inputs]
        params, fields = {}, dict[str, Any]()
        if encoder is not None:
            encoder_key, dropout_key = jax.random.split(jax.random.fold_in(key, 1))
            fields["encoder"], variables, sizes[0] = Encoder.init(encoder_key, encoder, sizes[0])
            params["encoder"], fields["statistics"] = variables.pop("params", {}), variables
            fields["dropout_seed"] = jax.random.randint(dropout_key, (), 0, _DROPOUT_SEEDS).astype(jnp.float32)
        module = MLP((*hidden, outputs), precision, activation=activation, layer_norm=layer_norm)
        params |= module.init(key, jnp.zeros(sum(sizes)))["params"]
        return cls(params | _uniform_layers(key, (sum(sizes), *module.widths)), module, **fields)

    def __call__(self, *inputs: Float[Array, "*batch _"]) -> Float[Array, "*batch outputs"]:
        features = self._encode(inputs[0])[0] if self.encoder else inputs[0]
        if features.ndim == inputs[-1].ndim and features.shape[:-1] != inputs[-1].shape[:-1]:
            features = jnp.broadcast_to(features, (*inputs[-1].shape[:-1], features.shape[-1]))
        return jnp.asarray(self.module.apply({"params": self.params}, features, *inputs[1:]))

    def after_seeing(self, observations: Array | None) -> Self:
        """Return the network with its running statistics updated by a batch, and the next dropout masks."""
        if self.dropout_seed is None:
            return self
        statistics = self.statistics
        if jax.tree.leaves(statistics):
            if observations is None:
                raise InputError("The encoder keeps running statistics, so give its update the batch's `observations`.")
            statistics = self.replace(training=True)._encode(observations)[1]
        return self.replace(statistics=statistics, dropout_seed=(self.dropout_seed + 1) % _DROPOUT_SEEDS)

    def _runs_users_code(self) -> bool:
        return self.encoder is not None or not isinstance(self.module, MLP)

    def _encode(self, observations: Array) -> tuple[Array, dict[str, Any]]:
        assert self.encoder and self.statistics is not None and self.dropout_seed is not None
        key = seed_key(self.dropout_seed.astype(jnp.int32)) if self.training else None
        return self.encoder.apply({"params": self.params["encoder"], **self.statistics}, observations, key)


class NetworkStack(Network):
    """A stack is several networks of one architecture, whose arrays have a leading axis over the members."""

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.params)[0])

    def __getitem__(self, index: int) -> Network:
        position = range(len(self))[index]  # JAX would clamp an index past the end.
        return jax.tree.map(lambda array: array[position], Network(**vars(self)))

    def __call__(self, *inputs: Float[Array, "*batch _"]) -> Float[Array, "members *batch outputs"]:
        return self.map(lambda member: member(*inputs))

    def map(self, function: Callable[[Network], Tree]) -> Tree:
        """Apply a function to all members at once."""
        return jax.vmap(function)(Network(**vars(self)))

    def after_seeing(self, observations: Array | None) -> Self:
        return type(self)(**vars(self.map(lambda member: member.after_seeing(observations))))


@jax.tree_util.register_pytree_with_keys_class
@dataclass(init=False)
class Ensemble:
    """An ensemble is a sequence of networks that each give one number, such as critics. Calling it calls them all."""

    _parts: tuple[Network, ...]

    def __init__(self, parts: Iterable[Network]) -> None:
        self._parts = tuple(parts)

    @classmethod
    def create(cls, make: Callable[[PRNGKeyArray], Network], keys: PRNGKeyArray) -> Self:
        """Make a member from each key. Many are stacked, so that the program does not grow with their number."""
        if len(keys) <= _MAX_UNROLLED_MEMBERS:  # For a pair, batched products cost a CPU more than they save.
            return cls(make(keys[index]) for index in range(len(keys)))
        return cls([NetworkStack(**vars(jax.vmap(make)(keys)))])

    def __call__(self, *inputs: Float[Array, "*batch _"]) -> Float[Array, "members ..."]:
        return self.map(lambda member: member(*inputs)[..., 0])

    def map(self, function: Callable[[Network], Array]) -> Float[Array, "members ..."]:
        """Apply a function to each member, and stack the results."""
        if isinstance(members := self._members, NetworkStack):
            return members.map(function)
        return jnp.stack([function(member) for member in members])

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, index: int) -> Network:
        return self._members[index]

    def __iter__(self) -> Iterator[Network]:
        return map(self.__getitem__, range(len(self)))

    @property
    def _members(self) -> NetworkStack | tuple[Network, ...]:
        return self._parts[0] if isinstance(self._parts[0], NetworkStack) else self._parts

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Network]], None]:
        """Name the parts by their position, as a plain tuple's are in a checkpoint."""
        return [(jax.tree_util.SequenceKey(index), part) for index, part in enumerate(self._parts)], None

    @classmethod
    def tree_unflatten(cls, _: None, parts: Any) -> Self:
        """Put the parts together again."""
        return cls(parts)


def map_networks(function: Callable[..., Network], tree: Tree, *others: Any) -> Tree:
    """Apply a function to each network in a pytree, and to its counterparts in `others`. Other leaves stay."""

    def is_network(node: Any) -> bool:
        return isinstance(node, Network)

    return jax.tree.map(
        lambda node, *rest: function(node, *rest) if is_network(node) else node, tree, *others, is_leaf=is_network
    )


def _uniform_layers(key: PRNGKeyArray, widths: tuple[int, ...]) -> dict[str, Any]:
    """Draw weights and biases uniformly within 1/sqrt(fan-in), as the learners' reference code does.

    One draw serves all layers. Flax's initialisers make one for each array, and each adds to the compile time.
    """
    shapes = [(fan_in + 1, fan_out) for fan_in, fan_out in pairwise(widths)]
    ends = np.cumsum([rows * columns for rows, columns in shapes])
    draws = jnp.split(jax.random.uniform(key, (int(ends[-1]),), minval=-1, maxval=1), ends[:-1])
    layers = [draw.reshape(shape) / (shape[0] - 1) ** 0.5 for draw, shape in zip(draws, shapes, strict=True)]
    return {f"layer_{index}": {"kernel": layer[:-1], "bias": layer[-1]} for index, layer in enumerate(layers)}
