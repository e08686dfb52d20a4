"""Policies are scored during training, by rollouts or by a user's function, and the scores choose the best ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxrl_offline.descriptions import named
from jaxrl_offline.envs.rollouts import tracked_metrics
from jaxrl_offline.errors import InputError, shortened
from jaxrl_offline.learners import Learner
from jaxrl_offline.policies import Policy
from jaxrl_offline.provenance import with_provenance
from jaxrl_offline.runs.record import RunRecord
from jaxrl_offline.runs.run import provenance_of
from jaxrl_offline.trials.chunk import Row
from jaxrl_offline.user_code import Named, NotImported, is_reference, trusted

Score: TypeAlias = Callable[[Policy], Any] | str


def named_score(score: Score) -> Named:
    """Return a user's score under the name that a run records. A name may be a run's, so it never causes an import."""
    if isinstance(score, Named):
        return score
    if isinstance(score, str):
        if (function := trusted(score)) is None:
            how = f"--set score={shortened(score) if is_reference(score) else 'MODULE:NAME'}"
            raise NotImported(
                f'The score "{shortened(score)}" is code of your own, which a run never loads by itself. Pass {how} '
                "(in Python, the function as score=). To go on without it, set score and rollout_every to null."
            )
        if callable(function):
            return Named(score, function)
    if not callable(score):
        raise InputError(f"The score must be a function that is given a policy, not {shortened(repr(score))}.")
    return named(score)


@dataclass(frozen=True)
class Scorer:
    """A scorer measures a run's trials every `rollout_every` steps, with its environment, its score, or both."""

    record: RunRecord

    @property
    def by_score(self) -> bool:
        """Return whether a user's score chooses the best checkpoints, in place of the rollouts' mean return."""
        return self.record.settings.score is not None

    def scored(self, rows: list[Row], trained: Mapping[int, tuple[Learner, Any]]) -> list[Row]:
        """Return the rows of metrics with the scores of the trials whose learner and state are given."""
        settings, provenance = self.record.settings, provenance_of(self.record)
        played = tracked_metrics(self.record, trained) if settings.env else {}
        rows = [row | played.get(row["trial"], {}) for row in rows]
        for row in rows:
            if settings.score and row["trial"] in trained:
                learner, state = trained[row["trial"]]
                score, policy = named_score(settings.score), learner.policy(jax.device_put(state))
                row |= _as_metrics(score.code(with_provenance(policy, provenance)), score, row)
        return rows

    def merits(self, rows: list[Row]) -> dict[int, float]:
        """Return the figure that chooses each scored trial's best checkpoint, signed so that higher is better."""
        name, sign = "score" if self.by_score else "mean_return", -1 if self.record.data.options.minimize else 1
        return {row["trial"]: sign * row[name] for row in rows if name in row}


def _as_metrics(result: Any, name: str, row: Row) -> dict[str, float]:
    """Return what a user's function gave as metrics for this row. Its first number stands in for a missing `score`."""

    def refusal(cause: str) -> InputError:
        return InputError(
            f'The score "{name}" returned {shortened(repr(result))} for trial {row["trial"]} at step {row["step"]:,}. '
            f"{cause} Mend it and repeat the command, which resumes a saved run from this step."
        )

    given = result if isinstance(result, Mapping) else {"score": result}
    if not given or not all(isinstance(key, str) and _is_number(value) for key, value in given.items()):
        raise refusal("It must return one number, or a dictionary from names to numbers.")
    metrics = {key: float(np.asarray(value).item()) for key, value in given.items()}
    metrics.setdefault("score", next(iter(metrics.values())))
    if taken := [key for key in metrics if key in (*row, "status")]:
        raise refusal(f'The metrics have a "{taken[0]}" already, so that needs another name.')
    return metrics


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.size == 1 and np.can_cast(value.dtype, np.float64)
    return isinstance(value, int | float)
