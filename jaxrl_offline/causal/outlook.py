"""How far a plan looks, and the values that it would have if the hidden state were seen."""

import math
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxrl_offline.causal.model import CausalModel

MAX_DEFAULT_LOOKAHEAD = 500


@dataclass(frozen=True)
class Outlook:
    horizon: int | None
    """None is infinite."""
    lookahead: int
    """The most steps that a decision accounts for."""

    @classmethod
    def of(cls, horizon: int | None, gamma: float, lookahead: int | None = None) -> Self:
        """By default, look as far as the discount stays above 1%."""
        reach = math.inf if gamma == 1 else math.ceil(math.log(0.01) / math.log(max(gamma, 0.01)))
        return cls(horizon, int(min(horizon or math.inf, lookahead or min(reach, MAX_DEFAULT_LOOKAHEAD))))

    def stage(self, time: ArrayLike) -> Int[Array, ""]:
        """How many later decisions count. Past the horizon no end is in sight, so as many as can."""
        left = (self.horizon or 0) - 1 - jnp.asarray(time)
        return jnp.where(left < 0, self.lookahead - 1, jnp.minimum(left, self.lookahead - 1))


def seeing_values(model: CausalModel, gamma: ArrayLike, stages: int) -> Float[Array, "stages actions members states"]:
    """Action values of an agent that sees the state from the next step on (QMDP). Planners start from them."""
    tables = model.tables

    def backup(later: Array, _: None) -> tuple[Array, Array]:
        arriving = model.state_utilities + gamma * tables.ending[..., 0] * later
        values = jnp.einsum("masz,mz->ams", tables.transition, arriving, precision="highest")
        return values.max(axis=0), values

    return jax.lax.scan(backup, jnp.zeros_like(tables.start), length=stages)[1]
