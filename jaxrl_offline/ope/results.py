"""What an evaluation reports. `dataclasses.asdict` of it is the command line's JSON."""

from dataclasses import dataclass, field

from jaxrl_offline.runs.run import Trial
from jaxrl_offline.runs.statistics import SeedMean


@dataclass(frozen=True)
class Estimate:
    value: float | None = None
    low: float | None = None
    high: float | None = None
    refused: str | None = None
    """Why there is no value."""


@dataclass(frozen=True)
class Overlap:
    ess: float | None = None
    mean_weight: float | None = None


@dataclass(frozen=True)
class EvaluatedTrial(Trial):
    estimates: dict[str, Estimate] = field(default_factory=dict)
    primary: str | None = None
    """The estimate to go by. FQE alone has no interval and no overlap check, so it is not put forward."""
    overlap: Overlap = Overlap()


@dataclass(frozen=True)
class Evaluation:
    gamma: float
    horizon: int | None
    """None is infinite."""
    signal: str
    logged_value: float | None
    """The logging policy's mean return at this discount and horizon; None if time-outs hide part of it."""
    same_data_as_training: bool | None
    """None for a lone policy, which does not know its data."""
    trials: list[EvaluatedTrial]
    mean_estimates: dict[str, SeedMean]
