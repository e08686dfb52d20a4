"""Simulation plays many episodes of many policies together, with one batched policy call a step."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrl_offline.data.observations.parts import concatenate, take
from jaxrl_offline.draws import seed_key
from jaxrl_offline.envs.spaces import check_actions, make_env
from jaxrl_offline.envs.stepper import Stepper, env_actions
from jaxrl_offline.policies import Policy

MAX_OPEN_ENVS = 128


@dataclass(frozen=True)
class Step:
    """A step holds one transition of each episode in a batch. Arrays are indexed by policy, then episode."""

    time: int
    playing: np.ndarray
    """This is false where the episode had already ended. Such an episode keeps its last observation, and earns 0."""
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminated: np.ndarray


@dataclass(frozen=True)
class Outcomes:
    """Outcomes are the returns of played episodes, and their first and last steps, by policy and then episode."""

    returns: np.ndarray
    discounted_returns: np.ndarray
    first_observations: np.ndarray
    first_actions: np.ndarray
    last_observations: np.ndarray
    last_discounts: np.ndarray
    """The discount on a reward after the last step, or 0 if the episode terminated, or NaN if that is unknown."""

    def endpoints(self, policy: int) -> list[np.ndarray]:
        """Return one policy's first observations and actions, and its last observations and discounts."""
        ends = (self.first_observations, self.first_actions, self.last_observations, self.last_discounts)
        return list(take(ends, policy))


def simulate(
    policies: Sequence[Policy], env_id: str, episode_seeds: Sequence[int], gamma: float, horizon: int
) -> Outcomes:
    """Play each policy on one episode for each seed, of at most `horizon` steps, and add up the rewards."""
    returns, discounted, discounts = np.zeros((3, len(policies), len(episode_seeds)))
    firsts, lasts = [], {}
    for episodes, step in play(policies, env_id, episode_seeds, horizon):
        returns[:, episodes] += step.rewards
        discounted[:, episodes] += gamma**step.time * step.rewards
        discounts[:, episodes][step.playing] = gamma ** (step.time + 1) * ~step.terminated[step.playing]
        firsts += [step] if step.time == 0 else []
        lasts[episodes.start] = step.next_observations
    return Outcomes(
        returns=returns,
        discounted_returns=discounted,
        first_observations=concatenate([step.observations for step in firsts], axis=1),
        first_actions=np.concatenate([step.actions for step in firsts], axis=1),
        last_observations=concatenate(list(lasts.values()), axis=1),
        last_discounts=discounts,
    )


def play(
    policies: Sequence[Policy], env_id: str, episode_seeds: Sequence[int], horizon: int
) -> Iterator[tuple[slice, Step]]:
    """Yield each step with the episodes that it covers. An episode's seed fixes its reset and the policy's keys."""
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *policies)
    waves = -(-len(episode_seeds) // max(1, MAX_OPEN_ENVS // len(policies)))
    width = -(-len(episode_seeds) // waves)
    with ExitStack() as stack:
        envs = [stack.enter_context(make_env(env_id, horizon)) for _ in range(len(policies) * width)]
        for first in range(0, len(episode_seeds), width):
            episodes = slice(first, first + width)
            seeds = episode_seeds[episodes]
            rows = [envs[start : start + len(seeds)] for start in range(0, len(envs), width)]
            for step in _play_wave(stacked, [env for row in rows for env in row], seeds):
                yield episodes, step


def _play_wave(policies: Policy, envs: list[gym.Env], seeds: Sequence[int]) -> Iterator[Step]:
    """Play each of the stacked policies on one episode for each seed. `envs` are ordered by policy, then episode."""

    def by_policy(arrays: Any) -> Any:
        return jax.tree.map(lambda array: array.reshape(-1, len(seeds), *array.shape[1:]), arrays)

    stepper, space, seed_array = Stepper(envs), envs[0].action_space, np.asarray(seeds, np.int32)
    stepper.reset({index: seeds[index % len(seeds)] for index in range(len(envs))})
    memory = _start(policies, by_policy(stepper.observations), by_policy(stepper.first_rewards().astype(np.float32)))
    time = 0
    while stepper.playing.any():
        playing, observations = by_policy(stepper.playing), by_policy(stepper.observations)
        actions = np.asarray(_decide(policies, memory, seed_array, time))
        check_actions(actions[playing], space)
        rewards, terminated, _ = map(by_policy, stepper.step(env_actions(actions, space)))
        next_observations = by_policy(stepper.observations)
        yield Step(time, playing, observations, actions, rewards, next_observations, terminated)
        memory = _observe(policies, memory, actions, rewards.astype(np.float32), next_observations)
        time += 1


@jax.jit
@jax.vmap
def _start(policy: Policy, observations: Array, rewards: Array) -> Any:
    return jax.vmap(policy.observe_first_reward)(jax.vmap(policy.start)(observations), rewards)


@jax.jit
def _decide(policies: Policy, memory: Any, seeds: Array, time: Array) -> Array:
    keys = jax.vmap(lambda seed: jax.random.fold_in(seed_key(seed), time))(seeds)
    return jax.vmap(lambda policy, memory: jax.vmap(policy.decide)(memory, keys))(policies, memory)


@jax.jit
@jax.vmap
def _observe(policy: Policy, memory: Any, actions: Array, rewards: Array, observations: Array) -> Any:
    return jax.vmap(policy.observe)(memory, actions, rewards, observations)
