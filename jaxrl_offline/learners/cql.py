"""Conservative Q-learning: a penalty lowers the values of actions that the log lacks.

With discrete actions it is added to double DQN, and with continuous ones to soft actor-critic.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax.scipy.stats import norm
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.draws import normal_draws
from jaxrl_offline.learners.actor import ActorPolicy
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.critics import Critics, bellman_loss, create_critics, critic_values
from jaxrl_offline.learners.greedy import GreedyPolicy, QState, only_allowed
from jaxrl_offline.learners.neural import NeuralLearner, in_chosen_precision
from jaxrl_offline.learners.reward_scaling import RewardScaling, reward_unit, with_checked_reward_unit, with_reward_unit
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.platforms import by_platform
from jaxrl_offline.policies import Policy
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import NonNegative, Positive, Rate, Size, Widths, static

MOST_BLOCKS = 16


def value_and_grad_in_blocks(total: Callable[..., Array], model: Any, rows: tuple[Array, ...]) -> tuple[Array, Any]:
    """`total(model, *rows)` must be a sum over the rows. An accelerator takes them all at once."""
    of_rows = jax.value_and_grad(total)

    def add_block(so_far: Any, block: tuple[Array, ...]) -> tuple[Any, None]:
        return optax.tree.add(so_far, of_rows(model, *block)), None

    def in_blocks() -> Any:
        count = math.gcd(len(rows[0]), MOST_BLOCKS)
        blocks = tuple(array.reshape(count, -1, *array.shape[1:]) for array in rows)
        return jax.lax.scan(add_block, (jnp.zeros(()), optax.tree.zeros_like(model)), blocks)[0]

    return by_platform(cpu=in_blocks, accelerator=lambda: of_rows(model, *rows))


LOG_STD_RANGE = (-20.0, 2.0)


def draw_actions(
    key: PRNGKeyArray, actor: Network, observations: Float[Array, "batch features"], count: int
) -> tuple[Float[Array, "batch count action"], Float[Array, "batch count"]]:
    """Gaussian draws squashed by tanh, with their log densities."""
    mean, log_std = jnp.split(actor(observations)[:, None], 2, axis=-1)
    log_std = jnp.clip(log_std, *LOG_STD_RANGE)
    noise = normal_draws(key, (len(observations), count, mean.shape[-1]))
    unsquashed = mean + jnp.exp(log_std) * noise
    # log(1 - tanh^2), in a form that stays finite where tanh rounds to 1.
    log_slope = 2 * (math.log(2) - unsquashed - jax.nn.softplus(-2 * unsquashed))
    return jnp.tanh(unsquashed), (norm.logpdf(noise) - log_std - log_slope).sum(axis=-1)


def summed_soft_maxima(
    critics: Critics, observations: Array, actions: Array, log_densities: Float[Array, "batch count"], shares: Array
) -> Array:
    """The log of the integral of exp(Q) over the actions, by importance sampling, summed over rows and critics."""
    count = log_densities.shape[1]
    # With one batch axis, the gradient needs no transposed copies.
    drawn = critic_values(critics, observations.repeat(count, axis=0), actions.reshape(-1, actions.shape[-1]))
    soft_maxima = jax.nn.logsumexp(drawn.reshape(-1, *log_densities.shape) - log_densities, axis=-1) - math.log(count)
    return (shares * soft_maxima).sum()


class CQLState(PyTreeNode):
    """For continuous actions."""

    scaling: Scaling
    actor: Trainable[Network]
    log_entropy_weight: Trainable[Array]
    critics: Trainable[Critics]
    target_critics: Critics


class CQL(NeuralLearner):
    """CQL(H) with a fixed penalty weight (Kumar, Zhou, Tucker and Levine, 2020)."""

    name: ClassVar[str] = "cql"
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete", "continuous")
    chunk_steps: ClassVar[int] = 100

    learning_rate: Positive = 3e-4
    """The critics'."""
    actor_learning_rate: Positive = 1e-4
    """Also that of the entropy's weight."""
    target_rate: Rate = 0.005
    penalty_weight: NonNegative | None = None
    """The paper's alpha. By default 1 for discrete actions and 5 for continuous ones."""
    penalty_samples: Size = static(10)
    """Continuous actions drawn from each of three sources: uniformly, by the actor, and by it at the next state."""
    reward_scaling: RewardScaling = static("rms")
    hidden: Widths = static((256, 256))
    batch_size: Size = static(256)

    def default_steps(self) -> int:
        return 50_000

    def prepared(self, buffer: ReplayBuffer) -> ReplayBuffer:
        return with_checked_reward_unit(buffer, self.reward_scaling)

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None) -> QState | CQLState:
        buffer = with_reward_unit(buffer, reward_unit(buffer, self.reward_scaling))
        if isinstance(buffer.action_space, Discrete):
            return QState.create(key, buffer, self.hidden, buffer.action_space.size)
        actor_key, *critic_keys = jax.random.split(key, 3)
        actor = Network.create(actor_key, buffer.observation_size, self.hidden, 2 * buffer.action_space.size)
        critics = create_critics(critic_keys, buffer, self.hidden)
        return CQLState(
            buffer.scaling, Trainable.create(actor), Trainable.create(jnp.zeros(())), Trainable.create(critics), critics
        )

    @in_chosen_precision
    def step(
        self, key: PRNGKeyArray, state: QState | CQLState, buffer: ReplayBuffer, inputs: None
    ) -> tuple[QState | CQLState, Metrics]:
        batch_key, critic_key, actor_key = jax.random.split(key, 3)
        batch = with_reward_unit(buffer, state.scaling.reward_unit).sample(batch_key, self.batch_size)
        if isinstance(state, QState):
            return self._fit_discrete(state, batch)
        state, critic_metrics = self._fit_critics(critic_key, state, batch)
        state, actor_metrics = self._fit_actor(actor_key, state, batch)
        return state, critic_metrics | actor_metrics

    def policy(self, state: QState | CQLState) -> Policy:
        if isinstance(state, QState):
            return GreedyPolicy(state.scaling, state.q.model)
        return ActorPolicy(state.scaling, state.actor.model)

    def critic(self, state: QState | CQLState, observations: Array, actions: Array) -> Array:
        if isinstance(state, QState):
            return (state.q.model(observations) * actions).sum(axis=-1)
        return critic_values(state.critics.model, observations, actions).mean(axis=0)

    def _fit_discrete(self, state: QState, batch: Batch) -> tuple[QState, Metrics]:
        choices = only_allowed(state.q.model(batch.next_observations), batch.next_allowed).argmax(-1, keepdims=True)
        next_values = jnp.take_along_axis(state.target_q(batch.next_observations), choices, axis=-1)[:, 0]
        targets = batch.backup(self.gamma, next_values)
        weight = 1.0 if self.penalty_weight is None else self.penalty_weight

        def loss(q: Network) -> tuple[Array, Metrics]:
            q_values = q(batch.observations)
            logged = (q_values * batch.actions).sum(axis=-1)
            error = batch.mean_over_targets(optax.l2_loss(logged, targets))
            penalty = batch.mean_over_targets(jax.nn.logsumexp(q_values, axis=-1, where=batch.allowed) - logged)
            metrics = {
                "critic_loss": error,
                "penalty": penalty,
                "logged_q": logged.mean() * state.scaling.signed_reward_unit,
            }
            return error + weight * penalty, metrics

        q, metrics = state.q.minimize(loss, self.learning_rate)
        return state.replace(q=q, target_q=optax.incremental_update(q.model, state.target_q, self.target_rate)), metrics

    def _fit_critics(self, key: PRNGKeyArray, state: CQLState, batch: Batch) -> tuple[CQLState, Metrics]:
        uniform_key, actor_key, next_key = jax.random.split(key, 3)
        here = draw_actions(actor_key, state.actor.model, batch.observations, self.penalty_samples)
        there = draw_actions(next_key, state.actor.model, batch.next_observations, self.penalty_samples)
        uniform = (
            jax.random.uniform(uniform_key, here[0].shape, minval=-1, maxval=1),
            jnp.full_like(here[1], -batch.actions.shape[-1] * math.log(2)),
        )
        actions, log_densities = (jnp.concatenate(parts, axis=1) for parts in zip(uniform, here, there, strict=True))
        next_values = critic_values(state.target_critics, batch.next_observations, there[0][:, 0]).min(axis=0)
        targets = batch.backup(self.gamma, next_values)
        weight = 5.0 if self.penalty_weight is None else self.penalty_weight

        shares = batch.has_target / jnp.maximum(batch.has_target.sum(), 1)
        rows = (batch.observations, actions, log_densities, shares)
        soft_maximum, slopes = value_and_grad_in_blocks(summed_soft_maxima, state.critics.model, rows)

        def loss(critics: Critics) -> tuple[Array, Metrics]:
            """Its gradient lacks the soft maximum's `slopes`."""
            error, metrics = bellman_loss(critics, batch, targets, state.scaling)
            logged = critic_values(critics, batch.observations, batch.actions)
            penalty = soft_maximum - batch.mean_over_targets(logged).sum()
            return error + weight * penalty, metrics | {"penalty": penalty}

        gradients, metrics = jax.grad(loss, has_aux=True)(state.critics.model)
        critics = state.critics.descend(optax.tree.add_scale(gradients, weight, slopes), self.learning_rate)
        target_critics = optax.incremental_update(critics.model, state.target_critics, self.target_rate)
        return state.replace(critics=critics, target_critics=target_critics), metrics

    def _fit_actor(self, key: PRNGKeyArray, state: CQLState, batch: Batch) -> tuple[CQLState, Metrics]:
        entropy_weight = jnp.exp(state.log_entropy_weight.model)

        def actor_loss(actor: Network) -> tuple[Array, Metrics]:
            actions, log_densities = draw_actions(key, actor, batch.observations, 1)
            value = critic_values(state.critics.model, batch.observations, actions[:, 0]).min(axis=0).mean()
            entropy = -log_densities.mean()
            return -value - entropy_weight * entropy, {
                "actor_q": value * state.scaling.signed_reward_unit,
                "entropy": entropy,
            }

        actor, metrics = state.actor.minimize(actor_loss, self.actor_learning_rate)

        def weight_loss(log_weight: Array) -> tuple[Array, Metrics]:
            """Steers the entropy to minus one for each action dimension."""
            return log_weight * (metrics["entropy"] + batch.actions.shape[-1]), {"entropy_weight": entropy_weight}

        log_weight, weight_metrics = state.log_entropy_weight.minimize(weight_loss, self.actor_learning_rate)
        return state.replace(actor=actor, log_entropy_weight=log_weight), metrics | weight_metrics
