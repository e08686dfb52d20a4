"""Conservative Q-learning for continuous actions: soft actor-critic, with a penalty on actions that the log lacks."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import Batch, ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners.base import Metrics
from jaxrl_offline.learners.discrete_cql import DiscreteCQL
from jaxrl_offline.learners.neural import Loss, bellman_loss
from jaxrl_offline.learners.sac import SACLearner, SACState
from jaxrl_offline.networks import Ensemble
from jaxrl_offline.platforms import by_platform
from jaxrl_offline.policies import Policy
from jaxrl_offline.settings import Size, static

PENALTY_WEIGHT = 5.0
MOST_BLOCKS = 16


class CQL(DiscreteCQL, SACLearner):
    """Conservative Q-learning lowers the values of actions that the log lacks (Kumar, Zhou, Tucker and Levine, 2020).

    It is CQL(H) with a fixed penalty weight. Discrete actions are left to its base `DiscreteCQL`, with `q_loss`.
    """

    name: ClassVar[str] = "cql"
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete", "continuous")
    log_std_range: ClassVar[tuple[float, float]] = (-20.0, 2.0)

    penalty_samples: Size = static(10)
    """Continuous actions drawn from each of three sources: uniformly, by the actor, and by it at the next state."""

    def check(self, buffer: ReplayBuffer) -> None:
        super().check(buffer)
        if isinstance(buffer.action_space, Discrete) and self.critics != CQL.critics:
            raise InputError("With discrete actions CQL has a single Q network. Leave learner.critics out.")

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: None = None) -> Any:
        return _base_for(buffer.scaling).init(self, key, buffer)

    def step(self, key: PRNGKeyArray, state: Any, buffer: ReplayBuffer, inputs: None = None) -> tuple[Any, Metrics]:
        return _base_for(state.scaling).step(self, key, state, buffer)

    def critic_loss(self, critics: Ensemble, state: SACState, batch: Batch, key: PRNGKeyArray) -> Loss:
        """Return the Bellman error, plus the weighted gap between the soft maximum and the logged action's value."""
        uniform_key, actor_key, next_key = jax.random.split(key, 3)
        here = self.draw_actions(actor_key, state.actor.model, batch.observations, self.penalty_samples)
        there = self.draw_actions(next_key, state.actor.model, batch.next_observations, self.penalty_samples)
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
        whole = critics[0].encoder is not None
        soft_maximum = summed_soft_maxima(critics, *rows) if whole else sum_in_blocks(summed_soft_maxima, critics, rows)
        penalty = soft_maximum - batch.mean_over_targets(critics(batch.observations, batch.actions)).sum()
        weight = PENALTY_WEIGHT if self.penalty_weight is None else self.penalty_weight
        return error + weight * penalty, metrics | {"penalty": penalty}

    def policy(self, state: Any) -> Policy:
        return _base_for(state.scaling).policy(self, state)

    def critic(self, state: Any, observations: Array, actions: Array) -> Array:
        return _base_for(state.scaling).critic(self, state, observations, actions)


def _base_for(scaling: Scaling) -> Any:
    return DiscreteCQL if isinstance(scaling.action_space, Discrete) else SACLearner


def summed_soft_maxima(
    critics: Ensemble, observations: Array, actions: Array, log_densities: Float[Array, "batch count"], shares: Array
) -> Array:
    """Return the log of the integral of exp(Q) over actions, by importance sampling, summed over rows and critics."""
    count = log_densities.shape[1]
    if critics[0].encoder:  # Each observation is encoded once, for all its actions.
        drawn = critics(observations[:, None], actions)
    else:  # With one batch axis, the gradient needs no transposed copies.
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
