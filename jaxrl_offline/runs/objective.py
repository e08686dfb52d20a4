"""The discount and horizon that every reported value is named by."""

import math
from dataclasses import dataclass

from jaxrl_offline.errors import InputError
from jaxrl_offline.runs.run import Run
from jaxrl_offline.settings import Count, Fraction, validated

DEFAULT_GAMMA = 0.99


@dataclass(frozen=True)
class Objective:
    gamma: Fraction
    horizon: Count | None
    """None is infinite."""


def resolve_objective(subject: object, gamma: float | None, horizon: float | None, time_limit: int | None) -> Objective:
    """By default, the discount that a run was trained with and the log's time limit. `math.inf` asks for no limit."""
    if gamma is None and isinstance(subject, Run) and len((subject.record.settings.sweep or {}).get("gamma", ())) > 1:
        raise InputError("The run sweeps the discount. Pass --gamma, so that all its settings are judged by one.")
    if gamma is None:
        gamma = subject.learner.gamma if isinstance(subject, Run) else DEFAULT_GAMMA
    if horizon is None:
        horizon = time_limit
    return validated(Objective(gamma, None if horizon == math.inf else horizon))  # type: ignore[arg-type]
