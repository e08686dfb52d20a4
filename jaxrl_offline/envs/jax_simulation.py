"""In a pure JAX environment, whole episodes of many policies are played in one compiled loop."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrl_offline.data.structured import FlatObservations
from jaxrl_offline.draws import seed_key
from jaxrl_offline.envs.jax_env import JaxEnv
from jaxrl_offline.envs.simulation import Outcomes
from jaxrl_offline.envs.spaces import check_actions
from jaxrl_offline.policies import Policy

MAX_EPISODES_AT_ONCE = 4096
"""Over all policies. More are played in waves, which bounds the memory."""
_ENV_STREAM = 2**32 - 1
"""A policy's keys are the seed's folded with a step's number, and this is none of those."""


class _Episode(NamedTuple):
    """This is an episode so far."""

    time: Array
    is_over: Array
    state: Any
    memory: Any
    observation: Any
    total: Array
    discounted: Array
    discount: Array
    """That of the next reward: 0 after a termination, and NaN if it is unclear whether there was one."""
    extreme_actions: Array
    """The lowest and the highest, which show afterwards whether all were valid."""


def simulate_in_jit(
    policies: Sequence[Policy], env: JaxEnv, episode_seeds: Sequence[int], gamma: float, horizon: int
) -> Outcomes:
    """Return what `simulate` does, from a program that later calls with the same shapes and horizon reuse."""
    if horizon not in env.programs:
        env.programs[horizon] = jax.jit(partial(_play_all, env.lasting(horizon), horizon))
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *policies)
    played = env.programs[horizon](stacked, np.asarray(episode_seeds, np.int32), np.float32(gamma))
    first_observations, first_actions, last = jax.device_get(played)
    check_actions(last.extreme_actions.reshape(-1, *first_actions.shape[2:]), env.spaces[1])
    return Outcomes(
        returns=last.total.astype(float),
        discounted_returns=last.discounted.astype(float),
        first_observations=first_observations,
        first_actions=first_actions,
        last_observations=last.observation,
        last_discounts=last.discount,
    )


def _play_all(env: JaxEnv, horizon: int, policies: Policy, seeds: Array, gamma: Array) -> Any:
    """Return `_play_one` of each stacked policy and each seed."""

    def play_each(policy: Policy) -> Any:
        return jax.lax.map(partial(_play_one, env, horizon, gamma, policy), seeds, batch_size=width)

    count = next((len(leaf) for leaf in jax.tree.leaves(policies)), 1)  # A user's policy may hold no array.
    width = min(len(seeds), max(1, MAX_EPISODES_AT_ONCE // count))
    return jax.vmap(play_each, axis_size=count)(policies)


def _play_one(env: JaxEnv, horizon: int, gamma: Array, policy: Policy, seed: Array) -> tuple[Any, Array, _Episode]:
    """Play an episode, and return its first observation and action, and its end."""
    observation_space, action_space = env.spaces
    flatten, key = FlatObservations(observation_space).flatten, seed_key(seed)
    reset_key, steps_key = jax.random.split(jax.random.fold_in(key, _ENV_STREAM))

    def decide(memory: Any, time: Array) -> Array:
        return jnp.asarray(policy.decide(memory, jax.random.fold_in(key, time)))

    def take_step(episode: _Episode) -> _Episode:
        action, (lowest, highest) = decide(episode.memory, episode.time), episode.extreme_actions
        step_key = jax.random.fold_in(steps_key, episode.time)
        step = env.step(step_key, episode.state, action.reshape(action_space.shape), episode.time)
        observation = flatten(step.observation)
        return _Episode(
            time=episode.time + 1,
            is_over=step.terminated | step.truncated | (episode.time + 1 == horizon),
            state=step.state,
            memory=policy.observe(episode.memory, action, step.reward, observation),
            observation=observation,
            total=episode.total + step.reward,
            discounted=episode.discounted + episode.discount * step.reward,
            discount=jnp.where(step.is_unclear, jnp.nan, episode.discount * gamma * ~step.terminated),
            extreme_actions=jnp.stack([jnp.minimum(lowest, action), jnp.maximum(highest, action)]),
        )

    observation, state = env.reset(reset_key)
    observation, time, zero = flatten(observation), jnp.int32(0), jnp.float32(0)
    memory = policy.observe_first_reward(policy.start(observation), jnp.float32(jnp.nan))
    action = decide(memory, time)
    # Values are not known yet, but a wrong size or type must be refused before the environment trips over it.
    check_actions(np.full((1, *action.shape), getattr(action_space, "start", 0), action.dtype), action_space)
    first = _Episode(time, jnp.bool(False), state, memory, observation, zero, zero, zero + 1, jnp.stack([action] * 2))
    last = jax.lax.while_loop(lambda episode: ~episode.is_over, take_step, first)
    return observation, action, last._replace(state=None, memory=None)
