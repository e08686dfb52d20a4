"""The behaviour policy of `collect` adds exploration noise to a policy's actions, and states their propensities."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import jax
import numpy as np
from jaxtyping import Array
from scipy.special import ndtr, ndtri

from jaxrl_offline.draws import seed_key
from jaxrl_offline.errors import InputError
from jaxrl_offline.policies import DiscretePolicy, Policy

MAX_NOISE = 1e12


class Behaviour:
    """A behaviour policy wraps a policy with Gaussian noise and epsilon-greedy exploration, one episode at a time.

    Args:
        policy: A `Policy`, a function of the environment's observation, or None for uniform actions.
        env: The environment, for its action space.
        noise: The standard deviation of Gaussian noise on continuous actions, truncated to their bounds.
        epsilon: The chance of a uniform action.
        seed: Fixes the exploration, and the policy's own draws.
    """

    def __init__(
        self, policy: Policy | Callable[[Any], Any] | None, env: gym.Env, noise: float, epsilon: float, seed: int
    ) -> None:
        self._policy, self._space, self._noise = policy, env.action_space, noise
        self._epsilon = 1.0 if policy is None else epsilon
        # Gymnasium seeds its generator with the bare seed. The same stream here would tie actions to the dynamics.
        self._rng = np.random.default_rng([seed, 1])
        self._seed, self._decisions = seed, 0
        self._memory: Any = None
        if isinstance(self._space, gym.spaces.Discrete) and noise:
            raise InputError("Gaussian --noise is for continuous actions. For discrete ones, pass --epsilon.")
        if noise and not 1 / MAX_NOISE <= noise <= MAX_NOISE:  # Beyond these, its density cannot be computed.
            raise InputError(f"--noise is {noise:g}. Give 0, or a number from {1 / MAX_NOISE:g} to {MAX_NOISE:g}.")
        if isinstance(self._space, gym.spaces.Box) and self._epsilon and not self._space.is_bounded():
            raise InputError(f"The actions {self._space} have no bounds to draw uniformly within. Pass a --policy.")

    def start(self, row: np.ndarray, reward: float) -> None:
        """Start an episode at this flat observation, with any reward that came with it."""
        if isinstance(self._policy, Policy):
            self._memory = _start(self._policy, row, reward)

    def observe(self, action: np.ndarray, reward: float, row: np.ndarray) -> None:
        """Tell the policy the action that was taken, and the reward and flat observation that followed."""
        if isinstance(self._policy, Policy):
            taken = action[0] if isinstance(self._space, gym.spaces.Discrete) else action
            self._memory = _observe(self._policy, self._memory, taken, reward, row)

    def choose(self, observation: Any) -> tuple[Any, float | None]:
        """Return an action, and its probability or density given the policy's proposal, or None if undefined."""
        self._decisions += 1
        if isinstance(self._space, gym.spaces.Discrete):
            return self._choose_discrete(self._space, observation)
        assert isinstance(self._space, gym.spaces.Box)
        return self._choose_continuous(self._space, observation)

    def _proposal(self, observation: Any) -> Any:
        if isinstance(self._policy, Policy):
            return _decide(self._policy, self._memory, self._seed, self._decisions)
        assert self._policy
        return self._policy(observation)

    def _choose_discrete(self, space: gym.spaces.Discrete, observation: Any) -> tuple[int, float | None]:
        if self._policy is None:
            return int(space.start + self._rng.integers(space.n)), 1 / int(space.n)
        labels = np.arange(space.n) + space.start
        if isinstance(self._policy, DiscretePolicy):
            theirs, given = jax.device_get(_probabilities(self._policy, self._memory))
            proposal = (labels[:, None] == theirs) @ given.astype(np.float64)
            stated = True
        else:
            given = self._numbers(self._proposal(observation))
            stated = given.size > 1
            proposal = given if stated else (labels == given).astype(np.float64)
        if proposal.shape != labels.shape or proposal.min() < 0 or not abs(proposal.sum() - 1) < 1e-4:
            raise InputError(f"The policy gave {given}: neither an action of {space}, nor a probability for each.")
        probabilities = (1 - self._epsilon) * proposal / proposal.sum() + self._epsilon / len(labels)
        # This is the draw of `rng.choice`, without its checks, which take longer than a simple environment's step.
        cumulative = probabilities.cumsum()
        index = (cumulative / cumulative[-1]).searchsorted(self._rng.random(), side="right")
        # A function that returns only an action may be random in ways that cannot be seen.
        return int(labels[index]), min(1.0, probabilities[index]) if stated or self._epsilon else None

    def _choose_continuous(self, space: gym.spaces.Box, observation: Any) -> tuple[np.ndarray, float | None]:
        low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
        noise, epsilon, free = self._noise, self._epsilon, low < high
        if epsilon < 1:
            centre = self._numbers(self._proposal(observation))
            if centre.shape != low.shape:
                raise InputError(f"The policy gave {centre}, which is not an action of {space}.")
            centre = np.clip(centre, low, high)
        if self._rng.random() < epsilon:
            drawn = self._rng.uniform(low, high)
        elif noise:
            # Drawn within the bounds. Clipping would pile probability on them, where no density exists.
            drawn = centre + noise * ndtri(
                self._rng.uniform(ndtr((low - centre) / noise), ndtr((high - centre) / noise))
            )
        else:
            drawn = centre
        action = (
            np.clip(drawn, low, high).astype(np.float32).astype(space.dtype).clip(space.low.ravel(), space.high.ravel())
        )

        density = epsilon / np.prod((high - low)[free]) if epsilon else 0.0
        if epsilon < 1 and noise:
            inside = ndtr((high - centre) / noise) - ndtr((low - centre) / noise)
            normal = np.exp(-0.5 * ((action - centre) / noise) ** 2) / (noise * math.sqrt(2 * math.pi))
            density += (1 - epsilon) * np.prod(normal[free] / inside[free])
        defined = (epsilon == 1 or noise) and 0 < density < math.inf
        return action.reshape(space.shape), float(density) if defined else None

    def _numbers(self, proposal: Any) -> np.ndarray:
        values = np.asarray(proposal)
        if values.dtype.kind not in "biuf" or not values.size or not np.isfinite(values).all():
            raise InputError(f"The policy gave {proposal!r}, which is not a finite action of {self._space}.")
        return values.astype(np.float64).ravel()


@jax.jit
def _start(policy: Policy, row: Array, reward: Array) -> Any:
    return policy.observe_first_reward(policy.start(row), reward)


@jax.jit
def _decide(policy: Policy, memory: Any, seed: Array, decision: Array) -> Array:
    return policy.decide(memory, jax.random.fold_in(seed_key(seed), decision))


@jax.jit
def _probabilities(policy: DiscretePolicy, memory: Any) -> tuple[Array, Array]:
    probabilities = jax.numpy.asarray(policy.probabilities_given(memory))
    return policy.action_labels(len(probabilities)), probabilities


@jax.jit
def _observe(policy: Policy, memory: Any, action: Array, reward: Array, row: Array) -> Any:
    return policy.observe(memory, action, reward, row)
