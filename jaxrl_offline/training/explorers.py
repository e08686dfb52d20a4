"""Online agents explore one environment for each seed, stepped together with one policy call."""

import logging
from collections.abc import Sequence
from functools import partial

import gymnasium as gym
import jax
import numpy as np
from jaxtyping import Array

from jaxrl_offline.draws import seed_key
from jaxrl_offline.envs.behaviour import Behaviour
from jaxrl_offline.envs.stepper import Stepper, env_actions
from jaxrl_offline.errors import InputError
from jaxrl_offline.policies import Policy
from jaxrl_offline.training.experience import Experience
from jaxrl_offline.training.exploration import Exploration

logger = logging.getLogger(__name__)

_RESETS, _NOISE, _POLICY = range(3)


class Explorers:
    """Explorers step each seed's environment with a noisy policy, and add the transitions to the experience.

    All that is random follows from a seed and a step's number, so a resumed run acts as an unbroken one.
    """

    def __init__(
        self, envs: Sequence[gym.Env], seeds: Sequence[int], exploration: Exploration, experience: Experience
    ) -> None:
        self._envs, self._seeds, self._exploration, self._experience = envs, seeds, exploration, experience
        self._stepper = Stepper(envs)
        self._policy_seeds = np.array([_derived_seed(seed, _POLICY) % 2**31 for seed in seeds], np.int32)
        self._replay_last_episodes()

    def take_steps(self, count: int, policies: Policy | None) -> None:
        """Add steps to the experience. `policies` are stacked. Without one, or with a failed one, act uniformly."""
        first, settings, stepper = self._experience.steps, self._exploration, self._stepper
        noisy, uniform = [], []
        for env, seed in zip(self._envs, self._seeds, strict=True):
            seed = _derived_seed(seed, _NOISE, first)
            noisy.append(Behaviour(lambda proposal: proposal, env, settings.noise or 0, settings.epsilon or 0, seed))
            uniform.append(Behaviour(None, env, 0, 1, seed))

        rows = np.zeros((count, len(self._envs)), self._experience.rows.dtype)
        for offset, row in enumerate(rows):
            row["starts_episode"] = ~stepper.playing
            self._reset(row["starts_episode"], first + offset)
            row["observations"] = stepper.observations
            proposals = np.full(len(row), np.nan)
            if policies is not None:
                proposals = np.asarray(_act(policies, stepper.observations, self._policy_seeds, first + offset))
            for trial, proposal in enumerate(proposals):
                action, _ = (noisy if np.isfinite(proposal).all() else uniform)[trial].choose(proposal)
                row["actions"][trial] = np.reshape(action, row["actions"].shape[1:])
            row["rewards"], row["terminated"], _ = self._step(row["actions"])
            row["next_observations"] = stepper.observations
        for name in ("observations", "rewards", "next_observations"):
            for offset, trial, *_ in np.argwhere(~np.isfinite(rows[name]))[:1].tolist():
                raise InputError(
                    f"The environment gave seed {self._seeds[trial]} {name} that are not finite, at its step "
                    f"{first + offset + 1:,}, warm-up included. Mend it, and repeat the command."
                )
        self._experience.add(rows)

    def _reset(self, chosen: np.ndarray, step: int) -> None:
        if trials := np.flatnonzero(chosen).tolist():
            self._stepper.reset({trial: _derived_seed(self._seeds[trial], _RESETS, step) for trial in trials})

    def _step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        space = self._envs[0].action_space
        return self._stepper.step(env_actions(actions.astype(space.dtype), space))

    def _replay_last_episodes(self) -> None:
        """Bring each environment to where the experience stops, by taking its last episode's actions again."""
        rows, stepper = self._experience.rows, self._stepper
        if not len(rows):
            return
        starts = np.array([np.flatnonzero(column)[-1] for column in rows["starts_episode"].T])
        replays = np.ones(len(starts), bool)
        for step in range(starts.min(), len(rows)):
            self._reset(starts == step, step)
            was_playing = stepper.playing
            self._step(rows[step]["actions"])
            same = was_playing & (stepper.observations == rows[step]["next_observations"]).all(axis=1)
            for trial in np.flatnonzero(replays & (starts <= step) & ~same).tolist():
                logger.warning("Seed %d's last episode does not replay, so a new one starts.", self._seeds[trial])
                stepper.abandon(trial)
                replays[trial] = False


def _derived_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0])


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, 0, None))
def _act(policy: Policy, observation: Array, seed: Array, step: Array) -> Array:
    return policy.act(observation, jax.random.fold_in(seed_key(seed), step))
