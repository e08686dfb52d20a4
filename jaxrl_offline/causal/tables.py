"""The probability tables of a latent POMDP (Gasse, Grasset, Gaudron and Oudeyer, 2021)."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_offline.data.sequences import UNKNOWN
from jaxrl_offline.pytree import PyTreeNode

TINY = 1e-30
"""Keeps a division or a logarithm finite."""


class Tables(PyTreeNode):
    """Each row is a distribution over the last axis. A state emits its observation, reward and ending on arrival."""

    start: Float[Array, "*members states"]
    transition: Float[Array, "*members actions states states"]
    observation: Float[Array, "*members states observations"]
    reward: Float[Array, "*members states rewards"]
    ending: Float[Array, "*members states endings"]
    expert: Float[Array, "*members states actions"]
    """The privileged agent's policy. It is a factor in offline episodes only."""

    @classmethod
    def random(cls, key: PRNGKeyArray, states: int, actions: int, sizes: tuple[int, int, int]) -> Self:
        """The softmax of standard normal logits."""
        shapes = [(states,), (actions, states, states), *((states, size) for size in (*sizes, actions))]
        counts = [math.prod(shape) for shape in shapes]
        # One draw for all tables: each draw adds noticeably to compile time.
        draws = jnp.split(jax.random.normal(key, (sum(counts),)), np.cumsum(counts[:-1]))
        return cls(*(jax.nn.softmax(draw.reshape(shape)) for draw, shape in zip(draws, shapes, strict=True)))

    def likelihoods(self, event: Int[Array, " 4"]) -> Float[Array, "*members states"]:
        """Of an observation, a reward, an ending and a privileged action, in each state. Unknown ones sum out."""
        tables = (self.observation, self.reward, self.ending, self.expert)
        factors = [jnp.where(event[at] == UNKNOWN, 1, table[..., event[at]]) for at, table in enumerate(tables)]
        return factors[0] * factors[1] * factors[2] * factors[3]


def normalized(weights: Array) -> Array:
    """Rows that sum to 1. An empty one becomes uniform."""
    return (weights + TINY) / (weights + TINY).sum(axis=-1, keepdims=True)
