"""The dosing task has continuous states, and values that are known by simulation."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.io.arrays import from_arrays
from jaxrl_offline.errors import InputError, suggest
from jaxrl_offline.policies import DiscretePolicy

STEPS = 5
SIMULATED_EPISODES = 400_000


class DosingPolicy(DiscretePolicy):
    """A dosing policy is a softmax that favours the dose that would bring the level nearest to 0."""

    keenness: float
    """The softmax's inverse temperature."""

    def probabilities(self, observation: ArrayLike) -> Array:
        """Return the probabilities of the three doses for one observation."""
        return jax.nn.softmax(-self.keenness * _after_dose(jnp.asarray(observation), jnp.arange(3)) ** 2)


@dataclass(frozen=True)
class Dosing:
    """In the dosing task, five doses steer a noisy level toward 0, where the reward is highest.

    An observation is the level and the patient's sensitivity. Action 0 lowers the level, and action 2 raises it.
    """

    gamma: ClassVar[float] = 1.0
    horizon: ClassVar[int] = STEPS
    keenness: ClassVar[dict[str, float]] = {"uniform": 0.0, "logging": 0.3, "near": 0.5, "halfway": 1.5, "best": 1000}

    def policy(self, name: str) -> DosingPolicy:
        """Return the policy with this name: logging, near, halfway, best or uniform."""
        if name not in self.keenness:
            raise InputError(f'The task has no policy "{name}". {suggest(name, self.keenness)}')
        return DosingPolicy(self.keenness[name])

    def value(self, policy: str | DiscretePolicy) -> float:
        """Return a policy's mean return over simulated episodes, with a standard error under 0.002."""
        return float(self.sample(SIMULATED_EPISODES, policy, seed=2**32).rewards.mean(dtype=np.float64) * STEPS)

    def sample(self, episodes: int, policy: str | DiscretePolicy = "logging", *, seed: int = 0) -> ReplayBuffer:
        """Draw a log of a policy's episodes, with their propensities."""
        policy = self.policy(policy) if isinstance(policy, str) else policy
        rng, steps = np.random.default_rng(seed), []
        seen = np.column_stack([rng.normal(size=episodes), rng.uniform(0.5, 1.5, episodes)])
        for _ in range(STEPS):
            probabilities = np.asarray(_probabilities(policy, seen), np.float64)
            action = (probabilities / rng.exponential(size=probabilities.shape)).argmax(axis=1)
            level = _after_dose(seen.T, action) + rng.normal(0, 0.4, episodes)
            after = np.column_stack([level, seen[:, 1]])
            steps.append((seen, action, np.exp(-(level**2)), after, probabilities[np.arange(episodes), action]))
            seen = after
        names = ("observations", "actions", "rewards", "next_observations", "propensities")
        columns = [np.stack(column, axis=1).reshape(episodes * STEPS, -1) for column in zip(*steps, strict=True)]
        ends = np.arange(episodes * STEPS) % STEPS == STEPS - 1
        arrays: dict[str, Any] = dict(zip(names, columns, strict=True))
        return from_arrays(**arrays, terminated=ends)


def _after_dose(observation: Array | np.ndarray, action: Array | np.ndarray) -> Array | np.ndarray:
    return 0.9 * observation[0] + observation[1] * (action - 1)


@jax.jit
def _probabilities(policy: DiscretePolicy, observations: Array) -> Array:
    return jax.vmap(policy.probabilities)(observations)
