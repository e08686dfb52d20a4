"""One environment for each seed, stepped together with one policy call."""

import logging
from collections.abc import Sequence

import gymnasium as gym
import jax
import numpy as np
from jaxtyping import Array

from jaxrl_offline.data.structured import FlatObservations
from jaxrl_offline.draws import seed_key
from jaxrl_offline.envs.behaviour import Behaviour
from jaxrl_offline.errors import InputError
from jaxrl_offline.policies import Policy
from jaxrl_offline.training.experience import Experience
from jaxrl_offline.training.exploration import Exploration

logger = logging.getLogger(__name__)

_RESETS, _NOISE = range(2)


class Explorers:
    """All that is random follows from a seed and a step's number, so a resumed run acts as an unbroken one."""

    def __init__(
        self, envs: Sequence[gym.Env], seeds: Sequence[int], exploration: Exploration, experience: Experience
    ) -> None:
        self._envs, self._seeds, self._exploration, self._experience = envs, seeds, exploration, experience
        self._flatten = FlatObservations(envs[0].observation_space).flatten
        self._observations = np.zeros((len(envs), *experience.rows["observations"].shape[2:]), np.float32)
        self._playing = np.array([self._replay_last_episode(trial) for trial in range(len(envs))])

    def take_steps(self, count: int, policies: Policy | None) -> None:
        """Add steps to the experience. `policies` are stacked. Without one, or with a failed one, act uniformly."""
        first, settings = self._experience.steps, self._exploration
        noisy, uniform = [], []
        for env, seed in zip(self._envs, self._seeds, strict=True):
            seed = _derived_seed(seed, _NOISE, first)
            noisy.append(Behaviour(lambda proposal: proposal, env, settings.noise or 0, settings.epsilon or 0, seed))
            uniform.append(Behaviour(None, env, 0, 1, seed))

        rows = np.zeros((count, len(self._envs)), self._experience.rows.dtype)
        for offset, row in enumerate(rows):
            row["starts_episode"] = ~self._playing
            for trial in np.flatnonzero(~self._playing).tolist():
                self._reset(trial, first + offset)
            row["observations"] = self._observations
            proposals = (
                np.full(len(row), np.nan) if policies is None else np.asarray(_act(policies, self._observations))
            )
            for trial, proposal in enumerate(proposals):
                action, _ = (noisy if np.isfinite(proposal).all() else uniform)[trial].choose(proposal)
                row["actions"][trial] = np.reshape(action, row["actions"].shape[1:])
                row["rewards"][trial], row["terminated"][trial], truncated = self._step(trial, row["actions"][trial])
                self._playing[trial] = not (row["terminated"][trial] or truncated)
            row["next_observations"] = self._observations
        for name in ("observations", "rewards", "next_observations"):
            for offset, trial, *_ in np.argwhere(~np.isfinite(rows[name]))[:1].tolist():
                raise InputError(
                    f"The environment gave seed {self._seeds[trial]} {name} that are not finite, at its step "
                    f"{first + offset + 1:,}, warm-up included. Mend it, and repeat the command."
                )
        self._experience.add(rows)

    def _reset(self, trial: int, step: int) -> None:
        observation, _ = self._envs[trial].reset(seed=_derived_seed(self._seeds[trial], _RESETS, step))
        self._observations[trial] = self._flatten(observation)

    def _step(self, trial: int, action: np.ndarray) -> tuple[float, bool, bool]:
        space = self._envs[trial].action_space
        taken = action.astype(space.dtype).reshape(space.shape or ()) if action.ndim else int(action)
        observation, reward, terminated, truncated, _ = self._envs[trial].step(taken)
        self._observations[trial] = self._flatten(observation)
        return float(reward), terminated, truncated

    def _replay_last_episode(self, trial: int) -> bool:
        """Bring the environment to where the experience stops. Gives whether an episode is under way there."""
        rows = self._experience.rows[:, trial]
        if not len(rows):
            return False
        first, over = int(np.flatnonzero(rows["starts_episode"])[-1]), False
        self._reset(trial, first)
        for row in rows[first:]:
            same = not over
            if same:
                over = any(self._step(trial, row["actions"])[1:])
            if not same or (self._observations[trial] != row["next_observations"]).any():
                logger.warning("Seed %d's last episode does not replay, so a new one starts.", self._seeds[trial])
                return False
        return not over


def _derived_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0])


@jax.jit
@jax.vmap
def _act(policy: Policy, observation: Array) -> Array:
    return policy.act(observation, seed_key(0))  # The agents' policies are deterministic.
