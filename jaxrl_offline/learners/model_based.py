"""Planning in the count model."""

from __future__ import annotations

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from jaxrl_offline.learners.tabular import Table, TabularLearner
from jaxrl_offline.settings import NonNegative


class ModelBased(TabularLearner):
    """The best policy of the counted model. Without a penalty it believes a pair that was lucky on its only visit."""

    name: ClassVar[str] = "model_based"

    penalty: NonNegative = 0.0
    """Each reward loses this many times the root mean square reward, over the square root of its pair's visits."""

    def action_values(self, q: Table, visits: Table, worst_return: Array) -> Table:
        return jnp.maximum(q - self.penalty / jnp.sqrt(jnp.maximum(visits, 1)), worst_return)
