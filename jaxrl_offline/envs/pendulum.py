"""A scripted Pendulum controller gives the demo a log that needs no download."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray

from jaxrl_offline.envs.simulation import play
from jaxrl_offline.policies import Policy

ENV_ID = "Pendulum-v1"
EPISODE_STEPS = 200
MAX_TORQUE = 2.0
GRAVITY = 15.0  # Angular acceleration of the horizontal rod: 3g / 2l.


class SwingUp(Policy):
    """This controller pumps in energy until the rod can reach the top, and then balances it."""

    noise: float = 0.0
    """Standard deviation of the Gaussian noise on the torque."""

    def act(self, observation: ArrayLike, key: PRNGKeyArray) -> Array:
        """Return the noisy torque for one observation."""
        cosine, sine, speed = jnp.asarray(observation)
        missing_energy = GRAVITY * (1 - cosine) - speed**2 / 2
        balancing = -10 * jnp.arctan2(sine, cosine) - 2 * speed
        torque = jnp.where(cosine > 0.85, balancing, missing_energy * jnp.sign(speed))
        noisy = jnp.clip(torque, -MAX_TORQUE, MAX_TORQUE) + self.noise * jax.random.normal(key, (1,))
        return jnp.clip(noisy, -MAX_TORQUE, MAX_TORQUE)


def log_noisy_swing_up(episodes: int, noise: float = 2.0) -> dict[str, np.ndarray]:
    """Return a log of the noisy controller as flat arrays. Its episodes are reset with seeds 0, 1 and so on."""
    shape = (episodes, EPISODE_STEPS)
    widths = {"observations": (3,), "actions": (1,), "rewards": (), "next_observations": (3,)}
    log = {name: np.zeros(shape + width, np.float32) for name, width in widths.items()}
    for covered, step in play([SwingUp(noise)], ENV_ID, range(episodes), EPISODE_STEPS):
        for name, array in log.items():
            array[covered, step.time] = getattr(step, name)[0]
    flat = {name: array.reshape(-1, *widths[name]) for name, array in log.items()}
    timeouts = np.arange(1, episodes * EPISODE_STEPS + 1) % EPISODE_STEPS == 0
    return flat | {"terminals": np.zeros_like(timeouts), "timeouts": timeouts}
