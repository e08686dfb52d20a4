"""Fitted Q iteration for discrete actions."""

from typing import ClassVar

import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.greedy import GreedyPolicy, only_allowed
from jaxrl_offline.learners.neural import NeuralLearner, in_chosen_precision
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import Count, Positive, Size, Widths, static


class FQIState(PyTreeNode):
    scaling: Scaling
    q: Trainable[Network]
    frozen_q: Network
    """The previous round's fit, which sets this round's targets."""


class FQI(NeuralLearner):
    """Fitted Q iteration (Ernst, Geurts and Wehenkel, 2005): rounds of regression on frozen Bellman targets."""

    name: ClassVar[str] = "fqi"
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete",)
    chunk_steps: ClassVar[int] = 500

    learning_rate: Positive = 1e-3
    """The rate at the start of each round. It falls to zero within the round, so that the regression converges."""
    rounds: Count = static(200)
    """Rounds in the default budget. After K rounds the policy looks K steps ahead."""
    steps_per_round: Count = static(250)
    hidden: Widths = static((256, 256))
    batch_size: Size = static(256)

    def default_steps(self) -> int:
        return self.rounds * self.steps_per_round

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None) -> FQIState:
        q = Network.create(key, buffer.observation_size, self.hidden, buffer.action_space.size)
        return FQIState(buffer.scaling, Trainable.create(q), frozen_q=optax.tree.zeros_like(q))

    @in_chosen_precision
    def step(self, key: PRNGKeyArray, state: FQIState, buffer: ReplayBuffer, inputs: None) -> tuple[FQIState, Metrics]:
        batch = buffer.sample(key, self.batch_size)
        next_values = only_allowed(state.frozen_q(batch.next_observations), batch.next_allowed).max(axis=-1)
        targets = batch.backup(self.gamma, next_values)

        def loss(q: Network) -> tuple[Array, Metrics]:
            q_values = (q(batch.observations) * batch.actions).sum(axis=-1)
            error = batch.mean_over_targets((q_values - targets) ** 2)
            return error, {"critic_loss": error, "logged_q": q_values.mean() * state.scaling.signed_reward_unit}

        step_in_round = state.q.updates_done % self.steps_per_round
        decay = optax.cosine_decay_schedule(1.0, self.steps_per_round)(step_in_round)
        q, metrics = state.q.minimize(loss, self.learning_rate * decay)
        round_over = jnp.equal(step_in_round, self.steps_per_round - 1)
        return state.replace(q=q, frozen_q=optax.tree.where(round_over, q.model, state.frozen_q)), metrics

    def policy(self, state: FQIState) -> GreedyPolicy:
        return GreedyPolicy(state.scaling, state.q.model)

    def critic(self, state: FQIState, observations: Array, actions: Array) -> Array:
        return (state.q.model(observations) * actions).sum(axis=-1)
