"""Deep Q-learning. Each continuous dimension is cut into bins, and gets Q values of its own."""

from __future__ import annotations

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Box
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.greedy import GreedyPolicy, QState, logged_values, only_allowed
from jaxrl_offline.learners.neural import Loss, TargetNetworkLearner, in_chosen_precision, loss_key
from jaxrl_offline.networks import Network
from jaxrl_offline.policies import Policy, takes_rows
from jaxrl_offline.settings import Bins, Size, static


class BinnedPolicy(Policy):
    """This policy takes the centre of the best bin in each dimension."""

    scaling: Scaling
    q: Network
    bins: int = struct.field(pytree_node=False)

    @takes_rows(gives_actions=True)
    @jax.jit
    def act(self, observation: ArrayLike, key: PRNGKeyArray) -> Float[Array, "*batch action"]:
        """Return the action in the user's units. The key is not used."""
        assert isinstance(self.scaling.action_space, Box)
        q_values = self.q(self.scaling.standardize(observation))
        best = q_values.reshape(*q_values.shape[:-1], -1, self.bins).argmax(axis=-1)
        return self.scaling.action_space.decode((2 * best + 1) / self.bins - 1)


class DQN(TargetNetworkLearner[QState]):
    """DQN is plain deep Q-learning, which nothing keeps near the log (Mnih and others, 2015)."""

    name: ClassVar[str] = "dqn"
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete", "continuous")
    learns_online: ClassVar[bool] = True
    chunk_steps: ClassVar[int] = 500

    batch_size: Size = static(100)
    bins: Bins = static(10)
    """The number of bins into which each continuous action dimension is cut."""

    def default_steps(self) -> int:
        return 50_000

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None = None) -> QState:
        space = buffer.action_space
        q = self.make_network(key, buffer, space.size * (self.bins if isinstance(space, Box) else 1), normalized=True)
        return QState(buffer.scaling, self.trainable(q), target_q=q)

    @in_chosen_precision
    def step(
        self, key: PRNGKeyArray, state: QState, buffer: ReplayBuffer, inputs: None = None
    ) -> tuple[QState, Metrics]:
        q, metrics = self.minimize(self.q_loss, state.q, state, self.sample(key, buffer), loss_key(key))
        return state.replace(q=q, target_q=self.follow(q.model, state.target_q)), metrics

    def q_loss(self, q: Network, state: QState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the squared Bellman error, as a mean over the action's dimensions."""
        choices = self._choices(state, batch.actions)
        next_q = only_allowed(state.target_q(batch.next_observations), batch.next_allowed).reshape(choices.shape)
        targets = batch.backup(self.gamma, next_q.max(axis=-1).mean(axis=-1))
        q_values = logged_values(q(batch.observations).reshape(choices.shape), choices)
        loss = batch.mean_over_targets(jnp.mean((q_values - targets[:, None]) ** 2, axis=-1))
        return loss, {"critic_loss": loss, "logged_q": q_values.mean() * state.scaling.signed_reward_unit}

    def policy(self, state: QState) -> Policy:
        if isinstance(state.scaling.action_space, Box):
            return BinnedPolicy(state.scaling, state.q.model, self.bins)
        return GreedyPolicy(state.scaling, state.q.model)

    def critic(self, state: QState, observations: Array, actions: Array) -> Array:
        choices = self._choices(state, actions)
        return logged_values(state.q.model(observations).reshape(choices.shape), choices).mean(axis=-1)

    def _choices(self, state: QState, actions: Array) -> Float[Array, "*batch dimensions choices"]:
        """Return each dimension's bin as a one-hot vector. Discrete actions count as a single dimension."""
        if not isinstance(state.scaling.action_space, Box):
            return actions[..., None, :]
        return jax.nn.one_hot(
            jnp.clip(jnp.floor((actions + 1) / 2 * self.bins), 0, self.bins - 1).astype(int), self.bins
        )
