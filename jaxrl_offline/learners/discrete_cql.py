"""Conservative Q-learning for discrete actions: double DQN, with a penalty on the actions that the log lacks."""

from __future__ import annotations

from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.greedy import GreedyPolicy, QState, logged_values, only_allowed
from jaxrl_offline.learners.neural import Loss, TargetNetworkLearner, in_chosen_precision
from jaxrl_offline.learners.reward_scaling import RewardScalingLearner, with_reward_unit
from jaxrl_offline.networks import Network
from jaxrl_offline.policies import Policy
from jaxrl_offline.settings import NonNegative, Positive

PENALTY_WEIGHT = 1.0


class DiscreteCQL(TargetNetworkLearner[QState], RewardScalingLearner[QState]):
    """This is the part of `CQL` that serves discrete actions (Kumar, Zhou, Tucker and Levine, 2020)."""

    action_kinds: ClassVar[tuple[str, ...]] = ("discrete",)
    chunk_steps: ClassVar[int] = 100

    learning_rate: Positive = 3e-4
    penalty_weight: NonNegative | None = None
    """The weight of the penalty (the paper's alpha). By default 1 for discrete actions and 5 for continuous ones."""

    def default_steps(self) -> int:
        return 50_000

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None = None) -> QState:
        buffer = self.with_scaled_rewards(buffer)
        q = self.make_network(key, buffer, buffer.action_space.size, normalized=True)
        return QState(buffer.scaling, self.trainable(q), target_q=q)

    @in_chosen_precision
    def step(
        self, key: PRNGKeyArray, state: QState, buffer: ReplayBuffer, inputs: None = None
    ) -> tuple[QState, Metrics]:
        batch_key, critic_key = jax.random.split(key)
        batch = self.sample(batch_key, with_reward_unit(buffer, state.scaling.reward_unit))
        q, metrics = self.minimize(self.q_loss, state.q, state, batch, critic_key)
        return state.replace(q=q, target_q=self.follow(q.model, state.target_q)), metrics

    def q_loss(self, q: Network, state: QState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return double DQN's error, plus the weighted gap between the soft maximum and the logged action's value."""
        choices = only_allowed(state.q.model(batch.next_observations), batch.next_allowed).argmax(-1, keepdims=True)
        next_values = jnp.take_along_axis(state.target_q(batch.next_observations), choices, axis=-1)[:, 0]
        q_values = q(batch.observations)
        logged = logged_values(q_values, batch.actions)
        error = batch.mean_over_targets(optax.l2_loss(logged, batch.backup(self.gamma, next_values)))
        penalty = batch.mean_over_targets(jax.nn.logsumexp(q_values, axis=-1, where=batch.allowed) - logged)
        weight = PENALTY_WEIGHT if self.penalty_weight is None else self.penalty_weight
        logged_q = logged.mean() * state.scaling.signed_reward_unit
        return error + weight * penalty, {"critic_loss": error, "penalty": penalty, "logged_q": logged_q}

    def policy(self, state: QState) -> Policy:
        return GreedyPolicy(state.scaling, state.q.model)

    def critic(self, state: QState, observations: Array, actions: Array) -> Array:
        return logged_values(state.q.model(observations), actions)
