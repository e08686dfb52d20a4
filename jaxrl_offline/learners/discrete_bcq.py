"""Batch-constrained Q-learning for discrete actions."""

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
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.greedy import GreedyPolicy, logged_values, only_allowed
from jaxrl_offline.learners.neural import Loss, TargetNetworkLearner, in_chosen_precision, loss_key
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.policies import takes_rows
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import Fraction, NonNegative, Positive, Size, static


def mask_unlikely(
    q_values: Float[Array, "*batch labels"], logits: Float[Array, "*batch labels"], threshold: ArrayLike
) -> Float[Array, "*batch labels"]:
    """Rule out actions whose probability is at most `threshold` times the likeliest's, but never the likeliest."""
    log_ratios = logits - logits.max(axis=-1, keepdims=True)
    return jnp.where((log_ratios > jnp.log(threshold)) | (log_ratios == 0), q_values, -jnp.inf)


class DiscreteBCQPolicy(GreedyPolicy):
    """This policy takes the best action among those that the logging policy was likely to take."""

    classifier: Network
    threshold: Array
    follow_log: Array

    @takes_rows()
    def probabilities(self, observation: ArrayLike) -> Float[Array, "*batch labels"]:
        """Return the best likely action's probability of 1, mixed with the clone's probabilities by `follow_log`."""
        logits = self.classifier(self.scaling.standardize(observation))
        cloned = jax.nn.softmax(logits, where=self.scaling.allowed(observation))
        return (1 - self.follow_log) * super().probabilities(observation) + self.follow_log * cloned

    def scores(self, features: Float[Array, "*batch features"], allowed: Array | None) -> Float[Array, "*batch labels"]:
        """Return the Q values of the likely actions, and minus infinity for the others."""
        # The logits are masked first, so that "likely" is judged against the likeliest allowed action.
        return mask_unlikely(self.q(features), only_allowed(self.classifier(features), allowed), self.threshold)


class DiscreteBCQState(PyTreeNode):
    """The state of discrete BCQ is a Q network with its target, and a classifier that clones the logging policy."""

    scaling: Scaling
    q: Trainable[Network]
    classifier: Trainable[Network]
    target_q: Network


class DiscreteBCQ(TargetNetworkLearner[DiscreteBCQState]):
    """Discrete BCQ is double Q-learning over likely actions (Fujimoto, Conti, Ghavamzadeh and Pineau, 2019)."""

    name: ClassVar[str] = "discrete_bcq"
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete",)
    chunk_steps: ClassVar[int] = 500

    learning_rate: Positive = 3e-4
    batch_size: Size = static(64)
    threshold: Fraction = 0.3
    """How likely an action must be, relative to the likeliest. 0 gives double DQN, and 1 clones the likeliest."""
    follow_log: Fraction = 0.0
    """The share of decisions drawn from the clone of the logging policy. It does not change training."""
    logit_penalty: NonNegative = 0.01
    """The weight of the mean squared logit in the classifier's loss."""
    huber_delta: Positive | None = None
    """The authors use a Huber loss with delta 1. It plays down rare, large outcomes, so the default is squared."""

    def default_steps(self) -> int:
        return 50_000

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None = None) -> DiscreteBCQState:
        q_key, classifier_key = jax.random.split(key)
        q = self.make_network(q_key, buffer, buffer.action_space.size, normalized=True)
        classifier = self.make_network(classifier_key, buffer, buffer.action_space.size)
        return DiscreteBCQState(buffer.scaling, self.trainable(q), self.trainable(classifier), target_q=q)

    @in_chosen_precision
    def step(
        self, key: PRNGKeyArray, state: DiscreteBCQState, buffer: ReplayBuffer, inputs: None = None
    ) -> tuple[DiscreteBCQState, Metrics]:
        batch = self.sample(key, buffer)
        q, q_metrics = self.minimize(self.q_loss, state.q, state, batch, loss_key(key))
        classifier, metrics = self.minimize(self.classifier_loss, state.classifier, state, batch, loss_key(key, 1))
        target_q = self.follow(q.model, state.target_q)
        return state.replace(q=q, classifier=classifier, target_q=target_q), q_metrics | metrics

    def q_loss(self, q: Network, state: DiscreteBCQState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the Bellman error, whose target is the target network's value of the policy's next action."""
        choices = self.policy(state).scores(batch.next_observations, batch.next_allowed).argmax(axis=-1, keepdims=True)
        next_values = jnp.take_along_axis(state.target_q(batch.next_observations), choices, axis=-1)[:, 0]
        targets = batch.backup(self.gamma, next_values)
        q_values = logged_values(q(batch.observations), batch.actions)
        if self.huber_delta is None:
            loss = batch.mean_over_targets(optax.l2_loss(q_values, targets))
        else:
            loss = batch.mean_over_targets(optax.huber_loss(q_values, targets, delta=self.huber_delta))
        return loss, {"critic_loss": loss, "logged_q": q_values.mean() * state.scaling.signed_reward_unit}

    def classifier_loss(self, classifier: Network, state: DiscreteBCQState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the cross-entropy of the logged actions, plus the penalty on large logits."""
        logits = classifier(batch.observations)
        chex.assert_equal_shape([logits, batch.actions])
        cross_entropy = optax.softmax_cross_entropy(logits, batch.actions, where=batch.allowed).mean()
        return cross_entropy + self.logit_penalty * jnp.mean(logits**2), {"cross_entropy": cross_entropy}

    def policy(self, state: DiscreteBCQState) -> DiscreteBCQPolicy:
        settings = jnp.asarray(self.threshold), jnp.asarray(self.follow_log)
        return DiscreteBCQPolicy(state.scaling, state.q.model, state.classifier.model, *settings)

    def critic(self, state: DiscreteBCQState, observations: Array, actions: Array) -> Array:
        return logged_values(state.q.model(observations), actions)
