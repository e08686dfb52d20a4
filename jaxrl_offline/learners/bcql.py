"""Batch-constrained Q-learning on a table."""

from __future__ import annotations

from typing import ClassVar

from jaxtyping import Array, Bool

from jaxrl_offline.learners.tabular import Table, TabularLearner
from jaxrl_offline.settings import Fraction


class BCQL(TabularLearner):
    """BCQL (Fujimoto, Meger and Precup, 2019), in whole sweeps: the maximum is over actions logged in that state."""

    name: ClassVar[str] = "bcql"

    threshold: Fraction = 0.3
    """Needed visits, relative to the state's commonest action. The paper's rule is 0: any visit will do."""

    def trusted(self, visits: Table) -> Bool[Array, "states labels"]:
        return visits >= self.threshold * visits.max(axis=-1, keepdims=True)
