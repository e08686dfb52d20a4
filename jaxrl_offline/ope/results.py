"""What an evaluation reports. `dataclasses.asdict` of it is the command line's JSON."""

from dataclasses import dataclass, field

from jaxrl_offline.runs.ranking import Ranking, SeedMean
from jaxrl_offline.runs.run import Trial

NO_CONFOUNDING = "This assumes no hidden confounding: the observations hold all that drove the logged actions."


class Refusal(Exception):
    """A refusal says why the log cannot give an array that an estimator reads. It becomes that estimator's result."""


@dataclass(frozen=True)
class Estimate:
    """An estimate is a value with its interval, or the reason why one or both are missing."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    """`low` and `high` are the ends of a 95% interval."""
    refused: str | None = None
    """Why there is no value."""
    withheld: str | None = None
    """Why a value has no interval."""
    interval: str | None = None
    """The kind of interval, `approximate`, if there is one."""
    standard_error: float | None = None


@dataclass(frozen=True)
class Bound:
    """A bound is a value that the policy is no worse than, with a confidence of 97.5%."""

    value: float
    kind: str
    """`guaranteed`, or `approximate` for the `reason`."""
    reason: str | None = None


@dataclass(frozen=True)
class Unsupported:
    """This is a place where the policy takes an action that the log does not show there."""

    observation: str
    action: str
    share: float
    """About the share of the policy's episodes, discounted, that do so."""


@dataclass(frozen=True)
class Overlap:
    """The overlap says how well the log covers what the policy does."""

    ess: float | None = None
    """The effective sample size of the episodes' importance weights. None if the policy states no density."""
    mean_weight: float | None = None
    """The mean of those weights, which should be about 1."""
    largest_share: float | None = None
    """The largest weight's share of their sum."""
    marginal_ess: float | None = None
    """The effective sample size of the occupancy weights, in episodes."""
    unsupported_share: float | None = None
    """About the share of the policy's episodes that take an action which the log does not show."""
    unsupported: list[Unsupported] = field(default_factory=list)
    action_distance: float | None = None
    """For continuous actions: to the nearest one logged in a similar state, as a share of half their range."""


@dataclass(frozen=True)
class Confounded:
    """This is the range of the gain if something hidden changed each logged action's odds by up to a factor."""

    odds_factor: float
    low: float
    high: float


@dataclass(frozen=True)
class Sensitivity:
    """The sensitivity says how much hidden confounding would overturn the comparison with the log."""

    overturned_at: float | None = None
    """The smallest odds factor at which the gain's interval may hold 0. None with a `refused`, or above the search."""
    ranges: list[Confounded] = field(default_factory=list)
    refused: str | None = None


@dataclass(frozen=True)
class EvaluatedTrial(Trial):
    """An evaluated trial holds all that is said of one policy."""

    estimates: dict[str, Estimate] = field(default_factory=dict)
    primary: str | None = None
    """The estimate to go by."""
    overlap: Overlap = field(default_factory=Overlap)
    gain: Estimate | None = None
    """The primary estimate less the logged return, paired by episode."""
    bound: Bound | None = None
    sensitivity: Sensitivity | None = None


@dataclass(frozen=True)
class Evaluation:
    """An evaluation holds each trial's estimates, with the value that they estimate and what they assume."""

    gamma: float
    horizon: int | None
    """None is infinite."""
    signal: str
    logged_value: float | None
    """The logging policy's mean return at this discount and horizon; None if time-outs hide part of it."""
    same_data_as_training: bool | None
    """Whether the log holds training episodes. None where a lone policy does not show it."""
    trials: list[EvaluatedTrial]
    mean_estimates: dict[str, SeedMean]
    episodes: int
    time_outs: str
    """`none`, `at the horizon`, or `continued` if the value includes what would have followed them."""
    resampled: str
    """`episodes` or `groups`."""
    propensities: str | None
    """`logged`, or the model that stood in for them. None if no estimator used any."""
    assumption: str
    ranking: Ranking | None = None
    """A sweep has this, and no `mean_estimates`."""
    subject: str | None = field(default=None, compare=False)
    """Which run and checkpoint, or which `--target`."""
    minimize: bool = False
    """Whether the log, the policy or the signal says that lower is better."""

    @property
    def lower_is_better(self) -> bool:
        """Return whether a bound is an upper one. Earlier run formats say so only by their signal."""
        return self.minimize or self.signal == "cost"
