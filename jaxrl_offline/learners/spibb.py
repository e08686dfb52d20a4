"""Safe policy improvement with baseline bootstrapping."""

from __future__ import annotations

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxrl_offline.learners.tabular import Table, TabularLearner
from jaxrl_offline.settings import NonNegative


class SPIBB(TabularLearner):
    """SPIBB (Laroche, Trichelair and Tachet des Combes, 2019), with the logged shares as its baseline."""

    name: ClassVar[str] = "spibb"

    rare_visits: NonNegative = 20
    """A pair with at most this many visits keeps its logged share. The best other action takes the rest."""

    def trusted(self, visits: Table) -> Bool[Array, "states labels"]:
        return visits > self.rare_visits

    def improved(self, best: Table, logged: Table, trusted: Bool[Array, "states labels"]) -> Table:
        return jnp.where(trusted, best * (1 - (logged * ~trusted).sum(axis=-1, keepdims=True)), logged)
