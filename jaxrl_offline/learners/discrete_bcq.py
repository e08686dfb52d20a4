"""Batch-constrained Q-learning for discrete actions."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.greedy import GreedyPolicy, only_allowed
from jaxrl_offline.learners.neural import NeuralLearner, in_chosen_precision
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.policies import takes_rows
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import Fraction, NonNegative, Positive, Rate, Size, Widths, static


def mask_unlikely(
    q_values: Float[Array, "*batch labels"], logits: Float[Array, "*batch labels"], threshold: ArrayLike
) -> Float[Array, "*batch labels"]:
    """Rule out actions whose probability is at most `threshold` times the likeliest's, but never the likeliest."""
    log_ratios = logits - logits.max(axis=-1, keepdims=True)
    return jnp.where((log_ratios > jnp.log(threshold)) | (log_ratios == 0), q_values, -jnp.inf)


class DiscreteBCQPolicy(GreedyPolicy):
    """Takes the best action among those that the logging policy was likely to take."""

    classifier: Network
    threshold: Array
    follow_log: Array

    @takes_rows()
    def probabilities(self, observation: ArrayLike) -> Float[Array, "*batch labels"]:
        logits = self.classifier(self.scaling.standardize(observation))
        cloned = jax.nn.softmax(logits, where=self.scaling.allowed(jnp.asarray(observation)))
        return (1 - self.follow_log) * super().probabilities(observation) + self.follow_log * cloned

    def scores(self, features: Float[Array, "*batch features"], allowed: Array | None) -> Float[Array, "*batch labels"]:
        # The logits are masked first, so that "likely" is judged against the likeliest allowed action.
        return mask_unlikely(self.q(features), only_allowed(self.classifier(features), allowed), self.threshold)


class DiscreteBCQState(PyTreeNode):
    scaling: Scaling
    q: Trainable[Network]
    classifier: Trainable[Network]
    target_q: Network


class DiscreteBCQ(NeuralLearner):
    """Discrete BCQ (Fujimoto, Conti, Ghavamzadeh and Pineau, 2019): double Q-learning over likely actions."""

    name: ClassVar[str] = "discrete_bcq"
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete",)
    chunk_steps: ClassVar[int] = 500

    learning_rate: Positive = 3e-4
    target_rate: Rate = 0.005
    threshold: Fraction = 0.3
    """0 gives double DQN and 1 clones the logging policy's likeliest action."""
    follow_log: Fraction = 0.0
    """The share of decisions drawn from the clone of the logging policy. It does not change training."""
    logit_penalty: NonNegative = 0.01
    huber_delta: Positive | None = None
    """The authors use a Huber loss with delta 1. It plays down rare, large outcomes, so the default is squared."""
    hidden: Widths = static((256, 256))
    batch_size: Size = static(64)

    def default_steps(self) -> int:
        return 50_000

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None) -> DiscreteBCQState:
        q, classifier = (
            Network.create(network_key, buffer.observation_size, self.hidden, buffer.action_space.size)
            for network_key in jax.random.split(key)
        )
        return DiscreteBCQState(buffer.scaling, Trainable.create(q), Trainable.create(classifier), target_q=q)

    @in_chosen_precision
    def step(
        self, key: PRNGKeyArray, state: DiscreteBCQState, buffer: ReplayBuffer, inputs: None
    ) -> tuple[DiscreteBCQState, Metrics]:
        batch = buffer.sample(key, self.batch_size)
        choices = self.policy(state).scores(batch.next_observations, batch.next_allowed).argmax(axis=-1, keepdims=True)
        next_values = jnp.take_along_axis(state.target_q(batch.next_observations), choices, axis=-1)[:, 0]
        targets = batch.backup(self.gamma, next_values)

        def q_loss(q: Network) -> tuple[Array, Metrics]:
            q_values = (q(batch.observations) * batch.actions).sum(axis=-1)
            if self.huber_delta is None:
                loss = batch.mean_over_targets(optax.l2_loss(q_values, targets))
            else:
                loss = batch.mean_over_targets(optax.huber_loss(q_values, targets, delta=self.huber_delta))
            return loss, {"critic_loss": loss, "logged_q": q_values.mean() * state.scaling.signed_reward_unit}

        def classifier_loss(classifier: Network) -> tuple[Array, Metrics]:
            logits = classifier(batch.observations)
            cross_entropy = optax.softmax_cross_entropy(logits, batch.actions, where=batch.allowed).mean()
            return cross_entropy + self.logit_penalty * jnp.mean(logits**2), {"cross_entropy": cross_entropy}

        q, q_metrics = state.q.minimize(q_loss, self.learning_rate)
        classifier, classifier_metrics = state.classifier.minimize(classifier_loss, self.learning_rate)
        target_q = optax.incremental_update(q.model, state.target_q, self.target_rate)
        return state.replace(q=q, classifier=classifier, target_q=target_q), q_metrics | classifier_metrics

    def policy(self, state: DiscreteBCQState) -> DiscreteBCQPolicy:
        settings = jnp.asarray(self.threshold), jnp.asarray(self.follow_log)
        return DiscreteBCQPolicy(state.scaling, state.q.model, state.classifier.model, *settings)

    def critic(self, state: DiscreteBCQState, observations: Array, actions: Array) -> Array:
        return (state.q.model(observations) * actions).sum(axis=-1)
