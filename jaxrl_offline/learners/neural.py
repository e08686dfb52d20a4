"""What the neural learners share: their networks and optimiser as settings, and one way to build and update them."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar, TypeAlias, TypeVar, cast

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.data.episodes import check_first_states
from jaxrl_offline.data.observations.parts import images_in
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners.base import Learner, Metrics, State
from jaxrl_offline.networks import MLP, Ensemble, Network, Trainable
from jaxrl_offline.networks.encoders import EncoderSetting
from jaxrl_offline.networks.images import CNN, ImagesAndColumns
from jaxrl_offline.networks.network import Activation, map_networks
from jaxrl_offline.networks.optimizers import AbsentOptimizer, FixedRateOptimizer, OptimizerSetting
from jaxrl_offline.settings import EnsembleSize, NonNegative, Positive, Rate, ReturnSteps, Size, Widths, static

Model = TypeVar("Model")
Step = TypeVar("Step", bound=Callable[..., Any])
Loss: TypeAlias = tuple[Float[Array, ""], Metrics]
"""A loss method returns the number to minimise, and the metrics to report."""


class NeuralLearner(Learner[State]):
    """A neural learner builds its networks from its settings, and trains each by gradient steps on a loss.

    A loss is a pure method `loss(model, state, batch, key)`. It is differentiated in `model` alone, and a subclass may
    override it to add a term.
    """

    takes_images: ClassVar[bool] = True

    learning_rate: Positive = 1e-3
    """The optimiser's learning rate."""
    hidden: Widths = static((256, 256))
    """The widths of each network's hidden layers."""
    batch_size: Size = static(256)
    """The number of transitions in each update."""
    activation: Activation = static("relu")
    """The function that follows each hidden layer."""
    layer_norm: bool = static(False)
    """Puts LayerNorm after each hidden layer of the critics, or of the only networks in a learner that clones."""
    encoder: EncoderSetting = static(None)
    """A flax module from one observation's features, or from one image, to a vector. Each network starts with its own
    copy. On a log with images the default is `cnn`."""
    optimizer: OptimizerSetting = static(optax.adam)
    """A function from the learning rate to an optax transformation, such as `optax.adamw`."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay, as in AdamW. It adds to whatever the optimiser does."""
    max_grad_norm: Positive | None = None
    """The global norm to which each loss's gradient is clipped. By default there is no clipping."""
    bfloat16: bool = static(False)
    """Makes updates multiply the hidden layers in bfloat16. The state and the policy stay float32."""

    def check(self, buffer: ReplayBuffer) -> None:
        """Refuse data that this learner cannot use, and an optimiser that a stored run only names."""
        super().check(buffer)
        self._check_optimizer_at_hand()

    def make_network(
        self,
        key: PRNGKeyArray,
        buffer: ReplayBuffer,
        outputs: int,
        extra_inputs: int = 0,
        *,
        normalized: bool = False,
        hidden: tuple[int, ...] | None = None,
        precision: str | None = None,
    ) -> Network:
        """Make a network of the observation, such as an actor, with this learner's encoder and activation.

        Args:
            key: Draws the parameters.
            buffer: The log, which gives the observation's size.
            outputs: The size of the output.
            extra_inputs: How many numbers it takes after the observation, such as an action.
            normalized: Whether the setting `layer_norm` applies to it, as it does to critics.
            hidden: Its hidden layers, if they differ from the setting.
            precision: The precision of its matrix products, as JAX names it.
        """
        return Network.create(
            key,
            (buffer.observation_size, extra_inputs),
            self.hidden if hidden is None else hidden,
            outputs,
            precision,
            activation=self.activation,
            layer_norm=normalized and self.layer_norm,
            encoder=self._encoder_for(buffer),
        )

    def trainable(self, model: Model, learning_rate: ArrayLike | None = None) -> Trainable[Model]:
        """Pair a model with a fresh state of this learner's optimiser, by default at the setting `learning_rate`."""
        return Trainable.create(model, self.optimizer, self.learning_rate if learning_rate is None else learning_rate)

    def minimize(
        self,
        loss: Callable[[Model, Any, Batch, PRNGKeyArray], Loss],
        trainable: Trainable[Model],
        state: Any,
        batch: Batch,
        key: PRNGKeyArray,
        learning_rate: ArrayLike | None = None,
        step_scale: ArrayLike = 1.0,
    ) -> tuple[Trainable[Model], Metrics]:
        """Take one step down `loss(model, state, batch, key)`, and return the updated trainable with the metrics."""
        gradients, metrics = jax.grad(checked_loss(loss), has_aux=True)(trainable.in_training, state, batch, key)
        return self.descend(trainable, gradients, batch, learning_rate, step_scale), metrics

    def descend(
        self,
        trainable: Trainable[Model],
        gradients: Model,
        batch: Batch,
        learning_rate: ArrayLike | None = None,
        step_scale: ArrayLike = 1.0,
    ) -> Trainable[Model]:
        """Take one step against gradients, with this learner's clipping and weight decay, times `step_scale`."""
        return trainable.descend(
            gradients,
            self.learning_rate if learning_rate is None else learning_rate,
            batch.observations,
            step_scale=step_scale,
            weight_decay=self._decoupled_weight_decay,
            max_grad_norm=self.max_grad_norm,
        )

    def _encoder_for(self, buffer: ReplayBuffer) -> nn.Module | None:
        if images := images_in(buffer.scaling.parts):
            return ImagesAndColumns(self.encoder or CNN(), tuple(part.image_shape for part in images))
        if isinstance(self.encoder, CNN):
            raise InputError(
                f"learner.encoder is cnn, but the observations are {buffer.observation_size:,} features and no images. "
                "Leave the setting out, or give the frames as uint8 arrays of shape (H, W, C)."
            )
        return self.encoder

    def _check_optimizer_at_hand(self) -> None:
        if isinstance(optimizer := getattr(self.optimizer, "function", self.optimizer), AbsentOptimizer):
            optimizer.refuse()

    @property
    def _decoupled_weight_decay(self) -> float | None:
        return self.weight_decay

    def _runs_users_code(self) -> bool:
        return super()._runs_users_code() or self.encoder is not None or self.optimizer is not optax.adam

    def _untraced_fields(self) -> tuple[str, ...]:
        if not isinstance(self.optimizer, FixedRateOptimizer):
            return ()
        return tuple(name for name in vars(self) if name.endswith("learning_rate"))


class TDLearner(NeuralLearner[State]):
    """A temporal-difference learner fits values to Bellman targets, which it takes from n logged steps."""

    n_step: ReturnSteps = static(1)
    """How many logged rewards a Bellman target adds up before it bootstraps. It stops early where an episode ends."""

    def check(self, buffer: ReplayBuffer) -> None:
        """Refuse data that this learner cannot use, which for n-step targets includes shuffled rows."""
        super().check(buffer)
        if self.n_step > 1:
            check_first_states(buffer)

    def sample(self, key: PRNGKeyArray, buffer: ReplayBuffer) -> Batch:
        """Draw a batch of this learner's size, whose `backup` gives n-step targets."""
        return buffer.sample(key, self.batch_size, self.n_step)


class TargetNetworkLearner(TDLearner[State]):
    """This kind of learner takes its Bellman targets from copies of its networks that follow them slowly."""

    target_rate: Rate = 0.005
    """The share of the way that the target networks move at each update (the papers' tau)."""

    def follow(self, model: Model, target: Model) -> Model:
        """Return a target network moved toward the trained one by Polyak averaging."""
        return optax.incremental_update(model, target, self.target_rate)


class ActorCriticLearner(TargetNetworkLearner[State]):
    """An actor-critic learns an ensemble of Q functions that take an action, which it keeps as `state.critics`.

    Inside the networks, continuous actions lie in [-1, 1], and discrete ones are one-hot.
    """

    critics: EnsembleSize = static(2)
    """The number of critics. Where the paper takes the lower of two, it is the lowest of all."""

    def make_critics(self, keys: PRNGKeyArray, buffer: ReplayBuffer) -> Ensemble:
        """Make one critic for each key. `critics(observations, actions)` has a leading axis over them."""
        size = buffer.action_space.size
        return Ensemble.create(lambda key: self.make_network(key, buffer, 1, size, normalized=True), keys)

    def critic(self, state: Any, observations: Array, actions: Array) -> Array:
        """Return the critics' mean value of the actions, all in the networks' units."""
        critics = state.get("critics") if isinstance(state, dict) else getattr(state, "critics", None)
        if not isinstance(critics, Trainable):
            raise InputError(f'"{self.name}" has no Trainable named "critics" in its state. Add one, or define critic.')
        return critics.model(observations, actions).mean(axis=0)


def checked_loss(loss: Callable[..., Loss]) -> Callable[..., Loss]:
    """Return a loss that names the mistake if a user's version of it returns the wrong thing."""

    def checked(*arguments: Any) -> Loss:
        result, name = loss(*arguments), getattr(loss, "__qualname__", "A loss")
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise InputError(f"{name} must return a pair: the loss, and a dictionary of metrics, which may be {{}}.")
        if shape := jnp.shape(result[0]):
            raise InputError(f"{name} gives a loss of the shape {shape}. It must be one number, such as a mean.")
        return result

    return checked


def bellman_loss(critics: Ensemble, batch: Batch, targets: Float[Array, " batch"], scaling: Scaling) -> Loss:
    """Return the sum of the critics' mean squared errors, with the metrics that divergence is watched by."""
    q_values = critics(batch.observations, batch.actions)
    chex.assert_shape(q_values, (len(critics), *targets.shape))
    error = batch.mean_over_targets((q_values - targets) ** 2).sum()
    return error, {"critic_loss": error, "logged_q": q_values.mean() * scaling.signed_reward_unit}


def relative_mean(q_values: Float[Array, " batch"]) -> Float[Array, ""]:
    """Return the values' mean divided by their mean size, which counts as a constant, to cancel their unit."""
    return q_values.mean() / jax.lax.stop_gradient(jnp.maximum(jnp.abs(q_values).mean(), 1e-6))


def loss_key(key: PRNGKeyArray, number: int = 0) -> PRNGKeyArray:
    """Return a key for one of a step's losses, independent of `key` itself and of the keys that are split from it."""
    return jax.random.fold_in(key, 2**30 + number)


def in_chosen_precision(step: Step) -> Step:
    """Make a learner's `step` heed the setting `bfloat16`."""

    @wraps(step)
    def chosen(learner: NeuralLearner, key: PRNGKeyArray, state: Any, *data: Any, **named: Any) -> tuple[Any, Metrics]:
        state, metrics = step(learner, key, _with_products(state, learner.bfloat16), *data, **named)
        return _with_products(state, bfloat16=False), metrics

    return cast(Step, chosen)


def _with_products(state: Any, bfloat16: bool) -> Any:
    def changed(network: Network) -> Network:
        ours = isinstance(network.module, MLP)
        return network.replace(module=network.module.clone(bfloat16=bfloat16)) if ours else network

    return map_networks(changed, state)
