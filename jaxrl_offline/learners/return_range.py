"""How many steps count towards a return, and the range of returns that a log's rewards allow."""

import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.pytree import PyTreeNode


def discounted_steps(gamma: ArrayLike, steps: ArrayLike) -> Array:
    """Return 1 + gamma + gamma^2 + ..., with `steps` terms, which may be infinitely many."""
    steps = jnp.asarray(steps, jnp.float32)
    geometric = -jnp.expm1(steps * jnp.log(gamma)) / (1 - jnp.asarray(gamma))
    return jnp.where((gamma == 1) | (steps == 0), steps, geometric)


def effective_horizon(gamma: float, horizon: float, buffer: ReplayBuffer) -> float:
    """Return about how many steps a reward must be carried back, on a log whose episodes may end early."""
    steps = float(discounted_steps(gamma, horizon))
    if buffer.terminated[buffer.last_rows[:-1]].all() and buffer.terminated.any():
        # A better policy may outlast every logged episode. The budget's margin and the convergence check cover that.
        return min(steps, float(buffer.episode_lengths.max()))
    if math.isfinite(steps) or not buffer.terminated.any():
        return steps
    return max(buffer.episode_lengths.max(), 2 / buffer.terminated.mean())


class RewardExtremes(PyTreeNode):
    """The extremes of a log are its largest reward and its largest negated one, in units of `reward_unit`.

    Terminal rewards are kept apart because an episode collects at most one: a log rewarded only by a final 0 or 1
    has returns in [0, 1] at any discount.
    """

    ongoing: Float[Array | np.ndarray, " 2"]
    terminal: Float[Array | np.ndarray, " 2"]
    """Either pair is minus infinity if the log has no such row."""

    @classmethod
    def of(cls, buffer: ReplayBuffer) -> Self:
        """Return the extremes of a log."""
        return cls.of_rewards(buffer.rewards / buffer.scaling.reward_unit, buffer.terminated)

    @classmethod
    def of_rewards(cls, rewards: np.ndarray, terminated: np.ndarray) -> Self:
        """Return the extremes of some rewards, in their own units."""
        signed = np.stack([rewards, -rewards])
        return cls(
            ongoing=np.where(terminated, -np.inf, signed).max(axis=1),
            terminal=np.where(terminated, signed, -np.inf).max(axis=1),
        )

    def return_range(self, gamma: ArrayLike, steps_left: ArrayLike) -> tuple[Array, Array]:
        """Return the lowest and highest possible return over `steps_left` steps, which may be 0 or infinity."""
        steps = jnp.asarray(steps_left, jnp.float32)[..., None]

        def keep_going(count: Array) -> Array:
            return jnp.where((self.ongoing == 0) | (count == 0), 0, self.ongoing * discounted_steps(gamma, count))

        # The best return is monotonic in the time of ending, so only the earliest and the latest matter.
        end_last = keep_going(steps - 1) + gamma ** (steps - 1) * self.terminal
        # fmax passes over the NaN that infinity times zero makes of an option that does not exist.
        best = jnp.where(steps > 0, jnp.fmax(jnp.fmax(self.terminal, end_last), keep_going(steps)), 0)
        return -best[..., 1], best[..., 0]
