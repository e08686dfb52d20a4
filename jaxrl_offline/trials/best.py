"""Each trial's best state so far is kept beside its latest one, in every checkpoint.

Trials peak at different steps, which need not be those of checkpoints. As a part of the checkpoint, the best states
share its seal and its safety against a kill, and a resumed run goes on from the choice that an unbroken one had.
"""

import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxrl_offline.pytree import PyTreeNode


class Best(PyTreeNode):
    """This holds each trial's best state, and what chose it. Every array has a leading trial axis.

    A trial that has had no finite score has zeros throughout.
    """

    state: Any
    """It is laid out like `TrainState.state`."""
    step: np.ndarray
    merit: np.ndarray
    """The return or the score at that step, negated if lower is better."""
    by_score: np.ndarray
    """Whether the user's score chose it, and not a rollout."""

    @classmethod
    def blank(cls, trials: int, state: Any = None) -> Self:
        """Return the record of trials that have no score yet."""
        return cls(state, np.zeros(trials, np.int32), np.zeros(trials, np.float64), np.zeros(trials, bool))

    def updated(self, step: int, merits: Mapping[int, float], by_score: bool) -> Self:
        """Return the record with `step` as the best of each trial whose merit is finite and its highest so far.

        A score and a return cannot be compared, so in a run that has had both, any score outranks any return.
        """
        best = jax.tree.map(np.array, self.replace(state=None))
        for trial, merit in merits.items():
            higher = (by_score, merit) > (best.by_score[trial], best.merit[trial])
            if math.isfinite(merit) and (higher or not best.step[trial]):
                best.step[trial], best.merit[trial], best.by_score[trial] = step, merit, by_score
        return best.replace(state=self.state)


def where_chosen(chosen: np.ndarray, states: Any, others: Any) -> Any:
    """Return stacked states, from `states` for the chosen trials and from `others` for the rest."""
    return jax.tree.map(lambda new, old: np.where(chosen.reshape(-1, *[1] * (new.ndim - 1)), new, old), states, others)
