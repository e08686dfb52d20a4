"""Gradient steps on any pytree of networks, by Adam or by a user's optax transformation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array
from pydantic import PlainValidator

from jaxrl_offline import user_code
from jaxrl_offline.descriptions import describe, recalled
from jaxrl_offline.draws import is_key
from jaxrl_offline.errors import InputError
from jaxrl_offline.networks.network import map_networks
from jaxrl_offline.pytree import PyTreeNode

Model = TypeVar("Model")
Aux = TypeVar("Aux")
Optimizer: TypeAlias = Callable[[Any], optax.GradientTransformation]
"""An optimiser is a function from the learning rate to an optax transformation, as `optax.adamw` is."""

_EXPECTED = "input should be a function from the learning rate to an optax transformation, such as optax.adamw"


class Trainable(PyTreeNode, Generic[Model]):
    """A trainable is a model, which is any pytree of networks and arrays, together with its optimiser's state."""

    model: Model
    optimizer_state: Any
    updates_done: Array
    optimizer: Optimizer = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls, model: Model, optimizer: Optimizer = optax.adam, learning_rate: ArrayLike = 1e-3
    ) -> "Trainable[Model]":
        """Start training a model. `learning_rate` matters here only to an optimiser that keeps it in its state."""
        state = optimizer(learning_rate).init(_parameters(model))
        return cls(model, _keys_as_numbers(state), jnp.int32(0), optimizer)

    @property
    def in_training(self) -> Model:
        """The model in training mode, at which a loss is differentiated."""
        return map_networks(lambda network: network.replace(training=True), self.model)

    def minimize(
        self, loss: Callable[[Model], tuple[Array, Aux]], learning_rate: ArrayLike, observations: Array | None = None
    ) -> tuple[Self, Aux]:
        """Take one step down `loss`, a function of the model that also returns whatever should be reported."""
        gradients, aux = jax.grad(loss, has_aux=True)(self.in_training)
        return self.descend(gradients, learning_rate, observations), aux

    def descend(
        self,
        gradients: Model,
        learning_rate: ArrayLike,
        observations: Array | None = None,
        *,
        step_scale: ArrayLike = 1.0,
        weight_decay: ArrayLike | None = None,
        max_grad_norm: ArrayLike | None = None,
    ) -> Self:
        """Take one step against the given gradients.

        Args:
            gradients: The loss's gradient with respect to the model.
            learning_rate: What the optimiser is built with.
            observations: The batch's observations, from which encoders update any running statistics.
            step_scale: A factor on the whole step, for a schedule that belongs to the algorithm.
            weight_decay: Decoupled weight decay, as in AdamW (Loshchilov and Hutter, 2019).
            max_grad_norm: The global norm to which larger gradients are scaled down first.
        """
        parameters, gradients = _parameters(self.model), _parameters(gradients)
        if max_grad_norm is not None:
            gradients, _ = optax.clip_by_global_norm(max_grad_norm).update(gradients, optax.EmptyState())
        transformation = self.optimizer(learning_rate)
        state = _with_keys(self.optimizer_state, like=jax.eval_shape(transformation.init, parameters))
        updates, state = transformation.update(gradients, state, parameters)
        if weight_decay is not None:
            updates = optax.tree.add_scale(updates, -jnp.asarray(learning_rate) * weight_decay, parameters)
        parameters = optax.apply_updates(parameters, optax.tree.scale(step_scale, updates))
        model = map_networks(
            lambda new, old: old.after_seeing(observations).replace(params=new.params), parameters, self.model
        )
        return self.replace(model=model, optimizer_state=_keys_as_numbers(state), updates_done=self.updates_done + 1)


def _parameters(model: Model) -> Model:
    """Return the part of a model that gradients train."""
    return map_networks(lambda network: network.replace(statistics=None, dropout_seed=None, training=False), model)


def _keys_as_numbers(state: Any) -> Any:
    """Unwrap the random keys that transformations such as `optax.add_noise` hold, as a checkpoint takes numbers."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, state)


def _with_keys(state: Any, like: Any) -> Any:
    def wrapped(leaf: Array, shape: Any) -> Array:
        return jax.random.wrap_key_data(leaf, dtype=shape.dtype) if is_key(shape) else leaf

    return jax.tree.unflatten(jax.tree.structure(like), map(wrapped, jax.tree.leaves(state), jax.tree.leaves(like)))


@dataclass(frozen=True)
class FixedRateOptimizer:
    """This wraps an optimiser that needs its learning rate as a Python number, as optax's warm-up schedules do.

    A learner then compiles its learning rates in, where it would otherwise trace them.
    """

    function: Optimizer

    def __call__(self, learning_rate: float) -> optax.GradientTransformation:
        return self.function(learning_rate)

    @property
    def description(self) -> dict[str, Any]:
        """How `run.json` names it."""
        return {"fixed_rate": describe(self.function)}


@dataclass(frozen=True)
class AbsentOptimizer:
    """This stands in for a stored run's optimiser that the process lacks. A policy does not need it."""

    description: Any = field(hash=False)

    def __call__(self, learning_rate: ArrayLike) -> optax.GradientTransformation:
        return optax.GradientTransformation(lambda _: (), self.refuse)

    def refuse(self, *_: Any) -> Any:
        """Raise the error for training without the optimiser."""
        raise InputError(
            f"The optimiser {self.description} is not at hand. Pass the function itself, as in "
            "learner.replace(optimizer=...)."
        )


def _as_optimizer(value: Any) -> Optimizer:
    if isinstance(value, FixedRateOptimizer | AbsentOptimizer):
        return value
    if isinstance(value, dict) and "fixed_rate" in value:
        return FixedRateOptimizer(_found(recalled(value["fixed_rate"])))
    if hasattr(value, "update") and hasattr(value, "init"):
        raise ValueError(f"{_EXPECTED} or lambda rate: optax.chain(..., optax.adam(rate))")
    if isinstance(optimizer := _found(value), AbsentOptimizer):
        return optimizer
    try:
        transformation = optimizer(1e-3)
    except TypeError as error:
        raise ValueError(f"{_EXPECTED} ({error})") from None
    if not hasattr(transformation, "update"):
        raise ValueError(_EXPECTED)
    try:
        jax.eval_shape(lambda rate: optimizer(rate).init(()), 1e-3)
    except jax.errors.ConcretizationTypeError:
        return FixedRateOptimizer(optimizer)
    return optimizer


def _found(value: Any) -> Optimizer:
    """Return the function that a setting stands for. A stranger's run must not choose which of ours gets called."""
    if callable(value):
        return value
    if not (isinstance(value, dict) or user_code.is_reference(value)):
        raise ValueError(f"{_EXPECTED}, or its MODULE:NAME")
    function = None
    if isinstance(value, str):
        package, name = value.partition(":")[0].partition(".")[0], value.partition(":")[2]
        function = user_code.given(value) or (vars(optax).get(name) if package == "optax" else None)
    return function if callable(function) else AbsentOptimizer(value)


OptimizerSetting = Annotated[Optimizer, PlainValidator(_as_optimizer)]
