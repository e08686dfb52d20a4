"""Scaling between the user's units and the networks'. It is fitted with the buffer and saved with the policy."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxrl_offline.data.spaces import ActionSpace, HostOrDevice
from jaxrl_offline.errors import InputError


class Scaling(struct.PyTreeNode):
    observation_mean: HostOrDevice
    observation_std: HostOrDevice
    reward_unit: HostOrDevice
    """Rewards are divided by this and never shifted: a shift would change what ending an episode is worth."""
    action_space: ActionSpace

    @classmethod
    def fit(cls, observations: np.ndarray, rewards: np.ndarray, action_space: ActionSpace) -> Self:
        mean = observations.mean(axis=0, dtype=np.float64)
        std = observations.std(axis=0, dtype=np.float64)
        varies = observations.min(axis=0) < observations.max(axis=0)
        return cls(
            observation_mean=mean.astype(np.float32),
            observation_std=np.where(varies, std, 1).astype(np.float32),
            reward_unit=np.asarray(np.sqrt(np.square(rewards, dtype=np.float64).mean()) or 1, np.float32),
            action_space=action_space,
        )

    def standardize(self, observations: ArrayLike) -> Float[Array, "*batch features"]:
        features = jnp.atleast_1d(jnp.asarray(observations, jnp.float32))
        expected = self.observation_mean.shape[-1]
        if features.shape[-1] != expected:
            raise InputError(
                f"The observation has {features.shape[-1]} features, but the policy was trained on {expected}."
            )
        return (features - self.observation_mean) / self.observation_std
