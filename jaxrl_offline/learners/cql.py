"""Conservative Q-learning for continuous actions: soft actor-critic, with a penalty on actions that the log lacks."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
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
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners.actor import ActorPolicy
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.discrete_cql import DiscreteCQL
from jaxrl_offline.learners.greedy import QState
from jaxrl_offline.learners.neural import (
    ActorCriticLearner,
    Loss,
    bellman_loss,
    in_chosen_precision,
)
from jaxrl_offline.learners.reward_scaling import reward_unit, with_reward_unit
from jaxrl_offline.networks import Ensemble, Network, Trainable
from jaxrl_offline.platforms import by_platform
from jaxrl_offline.policies import Policy
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import (
    Positive,
    Size,
    static,
)

PENALTY_WEIGHT = 5.0
LOG_STD_RANGE = (-20.0, 2.0)
MOST_BLOCKS = 16


class CQLState(PyTreeNode):
    """The state of continuous CQL is a Gaussian actor, the weight of its entropy, and critics with their targets."""

    scaling: Scaling
    actor: Trainable[Network]
    log_entropy_weight: Trainable[Array]
    critics: Trainable[Ensemble]
    target_critics: Ensemble


class CQL(DiscreteCQL, ActorCriticLearner[Any]):
    """Conservative Q-learning lowers the values of actions that the log lacks (Kumar, Zhou, Tucker and Levine, 2020).

    It is CQL(H) with a fixed penalty weight. Discrete actions are left to its base `DiscreteCQL`, with `q_loss`.
    """

    name: ClassVar[str] = "cql"
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete", "continuous")

    actor_learning_rate: Positive = 1e-4
    """The learning rate of the actor and of its entropy's weight. `learning_rate` is the critics'."""
    penalty_samples: Size = static(10)
    """Continuous actions drawn from each of three sources: uniformly, by the actor, and by it at the next state."""

    def check(self, buffer: ReplayBuffer) -> None:
        super().check(buffer)
        if isinstance(buffer.action_space, Discrete) and self.critics != CQL.critics:
            raise InputError("With discrete actions CQL has a single Q network. Leave learner.critics out.")

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None = None) -> Any:
        if isinstance(buffer.action_space, Discrete):
            return super().init(key, buffer)
        keys, rate = jax.random.split(key, 1 + self.critics), self.actor_learning_rate
        critics = self.make_critics(keys[1:], buffer)
        return CQLState(
            scaling=with_reward_unit(buffer, reward_unit(buffer, self.reward_scaling)).scaling,
            actor=self.trainable(self.make_network(keys[0], buffer, 2 * buffer.action_space.size), rate),
            log_entropy_weight=Trainable.create(jnp.zeros(())),
            critics=self.trainable(critics),
            target_critics=critics,
        )

    @in_chosen_precision
    def step(self, key: PRNGKeyArray, state: Any, buffer: ReplayBuffer, inputs: None = None) -> tuple[Any, Metrics]:
        if isinstance(state, QState):
            return super().step(key, state, buffer)
        batch_key, critic_key, actor_key = jax.random.split(key, 3)
        batch = self.sample(batch_key, with_reward_unit(buffer, state.scaling.reward_unit))
        critics, critic_metrics = self.minimize(self.critic_loss, state.critics, state, batch, critic_key)
        state = state.replace(critics=critics, target_critics=self.follow(critics.model, state.target_critics))
        rate = self.actor_learning_rate
        actor, actor_metrics = self.minimize(self.actor_loss, state.actor, state, batch, actor_key, rate)
        # This one number is no network, so it keeps plain Adam, without the user's clipping or decay.
        weight_loss = partial(self.entropy_weight_loss, entropy=actor_metrics["entropy"], batch=batch)
        log_weight, weight_metrics = state.log_entropy_weight.minimize(weight_loss, rate)
        return state.replace(
            actor=actor, log_entropy_weight=log_weight
        ), critic_metrics | actor_metrics | weight_metrics

    def critic_loss(self, critics: Ensemble, state: CQLState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the Bellman error, plus the weighted gap between the soft maximum and the logged action's value."""
        uniform_key, actor_key, next_key = jax.random.split(key, 3)
        here = draw_actions(actor_key, state.actor.model, batch.observations, self.penalty_samples)
        there = draw_actions(next_key, state.actor.model, batch.next_observations, self.penalty_samples)
        uniform = (
            jax.random.uniform(uniform_key, here[0].shape, minval=-1, maxval=1),
            jnp.full_like(here[1], -batch.actions.shape[-1] * math.log(2)),
        )
        actions, log_densities = (jnp.concatenate(parts, axis=1) for parts in zip(uniform, here, there, strict=True))
        next_values = state.target_critics(batch.next_observations, there[0][:, 0]).min(axis=0)
        error, metrics = bellman_loss(critics, batch, batch.backup(self.gamma, next_values), state.scaling)

        shares = batch.has_target / jnp.maximum(batch.has_target.sum(), 1)
        rows = (batch.observations, actions, log_densities, shares)
        # An encoder's batch normalisation and dropout must see the batch whole.
        whole = self.encoder is not None
        soft_maximum = summed_soft_maxima(critics, *rows) if whole else sum_in_blocks(summed_soft_maxima, critics, rows)
        penalty = soft_maximum - batch.mean_over_targets(critics(batch.observations, batch.actions)).sum()
        weight = PENALTY_WEIGHT if self.penalty_weight is None else self.penalty_weight
        return error + weight * penalty, metrics | {"penalty": penalty}

    def actor_loss(self, actor: Network, state: CQLState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return minus the sum of the lowest critic's value of the actor's draws and their weighted entropy."""
        actions, log_densities = draw_actions(key, actor, batch.observations, 1)
        value = state.critics.model(batch.observations, actions[:, 0]).min(axis=0).mean()
        entropy = -log_densities.mean()
        metrics = {"actor_q": value * state.scaling.signed_reward_unit, "entropy": entropy}
        return -value - jnp.exp(state.log_entropy_weight.model) * entropy, metrics

    def entropy_weight_loss(self, log_weight: Array, entropy: Array, batch: Batch) -> Loss:
        """Return the loss that steers the actor's entropy to minus one for each action dimension."""
        return log_weight * (entropy + batch.actions.shape[-1]), {"entropy_weight": jnp.exp(log_weight)}

    def policy(self, state: QState | CQLState) -> Policy:
        return super().policy(state) if isinstance(state, QState) else ActorPolicy(state.scaling, state.actor.model)

    def critic(self, state: QState | CQLState, observations: Array, actions: Array) -> Array:
        if isinstance(state, QState):
            return super().critic(state, observations, actions)
        return ActorCriticLearner.critic(self, state, observations, actions)


def draw_actions(
    key: PRNGKeyArray, actor: Network, observations: Float[Array, "batch features"], count: int
) -> tuple[Float[Array, "batch count action"], Float[Array, "batch count"]]:
    """Return Gaussian draws squashed by tanh, with their log densities."""
    mean, log_std = jnp.split(actor(observations)[:, None], 2, axis=-1)
    log_std = jnp.clip(log_std, *LOG_STD_RANGE)
    noise = normal_draws(key, (len(observations), count, mean.shape[-1]))
    unsquashed = mean + jnp.exp(log_std) * noise
    # log(1 - tanh^2), in a form that stays finite where tanh rounds to 1.
    log_slope = 2 * (math.log(2) - unsquashed - jax.nn.softplus(-2 * unsquashed))
    return jnp.tanh(unsquashed), (norm.logpdf(noise) - log_std - log_slope).sum(axis=-1)


def summed_soft_maxima(
    critics: Ensemble, observations: Array, actions: Array, log_densities: Float[Array, "batch count"], shares: Array
) -> Array:
    """Return the log of the integral of exp(Q) over actions, by importance sampling, summed over rows and critics."""
    count = log_densities.shape[1]
    # With one batch axis, the gradient needs no transposed copies.
    drawn = critics(observations.repeat(count, axis=0), actions.reshape(-1, actions.shape[-1]))
    soft_maxima = jax.nn.logsumexp(drawn.reshape(-1, *log_densities.shape) - log_densities, axis=-1) - math.log(count)
    return (shares * soft_maxima).sum()


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def sum_in_blocks(total: Callable[..., Array], model: Any, rows: tuple[Array, ...]) -> Array:
    """Return `total(model, *rows)`, a sum over the rows, whose gradient a CPU takes in blocks that fit its cache.

    The rows count as constants.
    """
    return total(model, *rows)


def _value_and_gradient(total: Callable[..., Array], model: Any, rows: tuple[Array, ...]) -> tuple[Array, Any]:
    of_rows = jax.value_and_grad(total)

    def add_block(so_far: Any, block: tuple[Array, ...]) -> tuple[Any, None]:
        return optax.tree.add(so_far, of_rows(model, *block)), None

    def in_blocks() -> Any:
        count = math.gcd(len(rows[0]), MOST_BLOCKS)
        blocks = tuple(array.reshape(count, -1, *array.shape[1:]) for array in rows)
        return jax.lax.scan(add_block, (jnp.zeros(()), optax.tree.zeros_like(model)), blocks)[0]

    return by_platform(cpu=in_blocks, accelerator=lambda: of_rows(model, *rows))


sum_in_blocks.defvjp(_value_and_gradient, lambda total, gradient, slope: (optax.tree.scale(slope, gradient), None))
