"""Behavioural cloning: predict the logged action, whatever its reward."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Box
from jaxrl_offline.learners.actor import ActorPolicy
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.neural import NeuralLearner, in_chosen_precision
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.policies import LabelledPolicy, Policy, takes_rows
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import Positive, Size, Widths, static


class ClonedPolicy(LabelledPolicy):
    """Draws among the allowed actions as the logging policy seems to."""

    classifier: Network

    @takes_rows()
    def probabilities(self, observation: ArrayLike) -> Float[Array, "*batch labels"]:
        logits = self.classifier(self.scaling.standardize(observation))
        return jax.nn.softmax(logits, where=self.scaling.allowed(jnp.asarray(observation)))


class BCState(PyTreeNode):
    scaling: Scaling
    network: Trainable[Network]


class BC(NeuralLearner):
    """Least squares for continuous actions, and maximum likelihood for discrete ones."""

    name: ClassVar[str] = "bc"
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete", "continuous")
    chunk_steps: ClassVar[int] = 500
    bootstraps: ClassVar[bool] = False

    learning_rate: Positive = 1e-3
    hidden: Widths = static((256, 256))
    batch_size: Size = static(100)

    def default_steps(self) -> int:
        return 20_000

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None) -> BCState:
        network = Network.create(key, buffer.observation_size, self.hidden, buffer.action_space.size)
        return BCState(buffer.scaling, Trainable.create(network))

    @in_chosen_precision
    def step(self, key: PRNGKeyArray, state: BCState, buffer: ReplayBuffer, inputs: None) -> tuple[BCState, Metrics]:
        batch = buffer.sample(key, self.batch_size)

        def loss(network: Network) -> tuple[Array, Metrics]:
            outputs = network(batch.observations)
            if isinstance(buffer.action_space, Box):
                error = jnp.mean((jnp.tanh(outputs) - batch.actions) ** 2)
            else:
                error = optax.softmax_cross_entropy(outputs, batch.actions, where=batch.allowed).mean()
            return error, {"cloning_loss": error}

        network, metrics = state.network.minimize(loss, self.learning_rate)
        return state.replace(network=network), metrics

    def policy(self, state: BCState) -> Policy:
        kind = ActorPolicy if isinstance(state.scaling.action_space, Box) else ClonedPolicy
        return kind(state.scaling, state.network.model)
