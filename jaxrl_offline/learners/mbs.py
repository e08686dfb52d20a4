"""Q iteration within the marginalised support of the log."""

from __future__ import annotations

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxrl_offline.learners.tabular import Table, TabularLearner
from jaxrl_offline.settings import NonNegative


class MBS(TabularLearner):
    """MBS (Liu, Swaminathan, Agarwal and Brunskill, 2020). Unlike BCQL, it also steers away from rare states."""

    name: ClassVar[str] = "mbs"

    rare_visits: NonNegative = 20
    """A pair with at most this many visits is worth the worst possible return."""

    def trusted(self, visits: Table) -> Bool[Array, "states labels"]:
        return visits > self.rare_visits

    def action_values(self, q: Table, visits: Table, worst_return: Array) -> Table:
        return jnp.where(self.trusted(visits), q, worst_return)
