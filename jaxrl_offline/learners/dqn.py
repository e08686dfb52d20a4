"""Deep Q-learning. Each continuous dimension is cut into bins, and gets Q values of its own."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Box
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.greedy import GreedyPolicy, QState, only_allowed
from jaxrl_offline.learners.neural import NeuralLearner, in_chosen_precision
from jaxrl_offline.networks import Network
from jaxrl_offline.policies import Policy, takes_rows
from jaxrl_offline.settings import Bins, Positive, Rate, Size, Widths, static


def by_dimension(q_values: Float[Array, "*batch outputs"], bins: int) -> Float[Array, "*batch dimensions bins"]:
    return q_values.reshape(*q_values.shape[:-1], -1, bins)


class BinnedPolicy(Policy):
    """Takes the centre of the best bin in each dimension."""

    scaling: Scaling
    q: Network
    bins: int = struct.field(pytree_node=False)

    @takes_rows(gives_actions=True)
    @jax.jit
    def act(self, observation: ArrayLike, key: PRNGKeyArray) -> Float[Array, "*batch action"]:
        assert isinstance(self.scaling.action_space, Box)
        best = by_dimension(self.q(self.scaling.standardize(observation)), self.bins).argmax(axis=-1)
        return self.scaling.action_space.decode((2 * best + 1) / self.bins - 1)


class DQN(NeuralLearner):
    """DQN (Mnih and others, 2015). Nothing keeps it near the log."""

    name: ClassVar[str] = "dqn"
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete", "continuous")
    learns_online: ClassVar[bool] = True
    chunk_steps: ClassVar[int] = 500

    learning_rate: Positive = 1e-3
    target_rate: Rate = 0.005
    bins: Bins = static(10)
    """For each continuous dimension."""
    hidden: Widths = static((256, 256))
    batch_size: Size = static(100)

    def default_steps(self) -> int:
        return 50_000

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None) -> QState:
        space = buffer.action_space
        return QState.create(key, buffer, self.hidden, space.size * (self.bins if isinstance(space, Box) else 1))

    @in_chosen_precision
    def step(self, key: PRNGKeyArray, state: QState, buffer: ReplayBuffer, inputs: None) -> tuple[QState, Metrics]:
        batch = buffer.sample(key, self.batch_size)
        choices = self._choices(state, batch.actions)
        next_q = only_allowed(state.target_q(batch.next_observations), batch.next_allowed).reshape(choices.shape)
        targets = batch.backup(self.gamma, next_q.max(axis=-1).mean(axis=-1))

        def loss(q: Network) -> tuple[Array, Metrics]:
            q_values = (q(batch.observations).reshape(choices.shape) * choices).sum(axis=-1)
            error = batch.mean_over_targets(jnp.mean((q_values - targets[:, None]) ** 2, axis=-1))
            return error, {"critic_loss": error, "logged_q": q_values.mean() * state.scaling.signed_reward_unit}

        q, metrics = state.q.minimize(loss, self.learning_rate)
        return state.replace(q=q, target_q=optax.incremental_update(q.model, state.target_q, self.target_rate)), metrics

    def policy(self, state: QState) -> Policy:
        if isinstance(state.scaling.action_space, Box):
            return BinnedPolicy(state.scaling, state.q.model, self.bins)
        return GreedyPolicy(state.scaling, state.q.model)

    def critic(self, state: QState, observations: Array, actions: Array) -> Array:
        choices = self._choices(state, actions)
        return (state.q.model(observations).reshape(choices.shape) * choices).sum(axis=-1).mean(axis=-1)

    def _choices(self, state: QState, actions: Array) -> Float[Array, "*batch dimensions choices"]:
        """One-hot. Discrete actions count as a single dimension."""
        if not isinstance(state.scaling.action_space, Box):
            return actions[..., None, :]
        return jax.nn.one_hot(
            jnp.clip(jnp.floor((actions + 1) / 2 * self.bins), 0, self.bins - 1).astype(int), self.bins
        )
