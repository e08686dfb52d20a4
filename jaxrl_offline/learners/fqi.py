"""Fitted Q iteration for discrete actions."""

from __future__ import annotations

from typing import ClassVar

import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.greedy import GreedyPolicy, logged_values, only_allowed
from jaxrl_offline.learners.neural import Loss, TDLearner, in_chosen_precision, loss_key
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import Count, static


class FQIState(PyTreeNode):
    """The state of FQI is the Q network of this round, and that of the last, which sets the targets."""

    scaling: Scaling
    q: Trainable[Network]
    frozen_q: Network


class FQI(TDLearner[FQIState]):
    """Fitted Q iteration runs rounds of regression on frozen Bellman targets (Ernst, Geurts and Wehenkel, 2005).

    Within each round the learning rate falls to zero, so that the regression converges.
    """

    name: ClassVar[str] = "fqi"
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete",)
    chunk_steps: ClassVar[int] = 500

    rounds: Count = static(200)
    """The number of rounds in the default budget. After K rounds the policy looks K steps ahead."""
    steps_per_round: Count = static(250)
    """The number of updates in each round's regression."""

    def default_steps(self) -> int:
        return self.rounds * self.steps_per_round

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None = None) -> FQIState:
        q = self.make_network(key, buffer, buffer.action_space.size, normalized=True)
        # Zeros make the first round's targets the rewards alone. An encoder is spared, as it might divide by them.
        zeros = {name: part if name == "encoder" else optax.tree.zeros_like(part) for name, part in q.params.items()}
        return FQIState(buffer.scaling, self.trainable(q), frozen_q=q.replace(params=zeros))

    @in_chosen_precision
    def step(
        self, key: PRNGKeyArray, state: FQIState, buffer: ReplayBuffer, inputs: None = None
    ) -> tuple[FQIState, Metrics]:
        batch, step_in_round = self.sample(key, buffer), state.q.updates_done % self.steps_per_round
        decay = optax.cosine_decay_schedule(1.0, self.steps_per_round)(step_in_round)
        q, metrics = self.minimize(self.q_loss, state.q, state, batch, loss_key(key), step_scale=decay)
        round_over = jnp.equal(step_in_round, self.steps_per_round - 1)
        return state.replace(q=q, frozen_q=optax.tree.where(round_over, q.model, state.frozen_q)), metrics

    def q_loss(self, q: Network, state: FQIState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the squared error against the targets of the last round's network."""
        next_values = only_allowed(state.frozen_q(batch.next_observations), batch.next_allowed).max(axis=-1)
        q_values = logged_values(q(batch.observations), batch.actions)
        loss = batch.mean_over_targets((q_values - batch.backup(self.gamma, next_values)) ** 2)
        return loss, {"critic_loss": loss, "logged_q": q_values.mean() * state.scaling.signed_reward_unit}

    def policy(self, state: FQIState) -> GreedyPolicy:
        return GreedyPolicy(state.scaling, state.q.model)

    def critic(self, state: FQIState, observations: Array, actions: Array) -> Array:
        return logged_values(state.q.model(observations), actions)
