"""Behavioural cloning: predict the logged action, whatever its reward."""

from __future__ import annotations

from typing import ClassVar

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Box
from jaxrl_offline.learners.actor import ActorPolicy
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.neural import Loss, NeuralLearner, in_chosen_precision, loss_key
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.policies import LabelledPolicy, Policy, takes_rows
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import Size, static


class ClonedPolicy(LabelledPolicy):
    """This policy draws among the allowed actions as the logging policy seems to."""

    classifier: Network

    @takes_rows()
    def probabilities(self, observation: ArrayLike) -> Float[Array, "*batch labels"]:
        """Return the classifier's probabilities of the allowed actions."""
        logits = self.classifier(self.scaling.standardize(observation))
        return jax.nn.softmax(logits, where=self.scaling.allowed(observation))


class BCState(PyTreeNode):
    """The state of behavioural cloning is one network."""

    scaling: Scaling
    network: Trainable[Network]


class BC(NeuralLearner[BCState]):
    """Behavioural cloning fits the logged actions, by least squares or, if they are discrete, by maximum likelihood."""

    name: ClassVar[str] = "bc"
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete", "continuous")
    chunk_steps: ClassVar[int] = 500
    bootstraps: ClassVar[bool] = False

    batch_size: Size = static(100)

    def default_steps(self) -> int:
        return 20_000

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None = None) -> BCState:
        network = self.make_network(key, buffer, buffer.action_space.size, normalized=True)
        return BCState(buffer.scaling, self.trainable(network))

    @in_chosen_precision
    def step(
        self, key: PRNGKeyArray, state: BCState, buffer: ReplayBuffer, inputs: None = None
    ) -> tuple[BCState, Metrics]:
        batch = buffer.sample(key, self.batch_size)
        network, metrics = self.minimize(self.cloning_loss, state.network, state, batch, loss_key(key))
        return state.replace(network=network), metrics

    def cloning_loss(self, network: Network, state: BCState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the squared error of continuous actions, or the cross-entropy of discrete ones."""
        outputs = network(batch.observations)
        chex.assert_equal_shape([outputs, batch.actions])
        if isinstance(state.scaling.action_space, Box):
            loss = jnp.mean((jnp.tanh(outputs) - batch.actions) ** 2)
        else:
            loss = optax.softmax_cross_entropy(outputs, batch.actions, where=batch.allowed).mean()
        return loss, {"cloning_loss": loss}

    def policy(self, state: BCState) -> Policy:
        kind = ActorPolicy if isinstance(state.scaling.action_space, Box) else ClonedPolicy
        return kind(state.scaling, state.network.model)
