"""What an evaluation reports. `dataclasses.asdict` of it is the command line's JSON."""

from collections.abc import Collection
from dataclasses import dataclass, field

from jaxrl_offline.runs.ranking import Ranking, SeedMean
from jaxrl_offline.runs.run import Trial

RESULTS = "evaluation.json"
NO_CONFOUNDING = "This assumes no hidden confounding: the observations hold all that drove the logged actions."


def assumptions(propensities: str | None, primaries: Collection[str | None], unknown_origin: bool = False) -> str:
    """Return the sentences that say what conclusions rest on.

    Args:
        propensities: Where the propensities came from.
        primaries: The estimators that were primary.
        unknown_origin: Whether the policy does not show which data it was made from.
    """
    parts = [NO_CONFOUNDING]
    if propensities not in (None, "logged", "counts"):
        parts.append("It also assumes that the estimated propensities or the value model are about right.")
    if {"marginal_dr", "model", "lstd", "fqe"} & set(primaries):
        parts.append("The estimator takes the observation for the whole state.")
    if unknown_origin:
        parts.append("Intervals and bounds need an independent log: one not used to fit, tune or choose the policy.")
    return " ".join(parts)


@dataclass(frozen=True)
class Estimate:
    value: float | None = None
    low: float | None = None
    high: float | None = None
    """With `low`, a 95% interval."""
    refused: str | None = None
    """Why there is no value."""
    withheld: str | None = None
    """Why a value has no interval."""
    interval: str | None = None
    """`approximate`, if there is one."""
    standard_error: float | None = None


@dataclass(frozen=True)
class Bound:
    """One-sided, at 97.5%: the value is no worse than this."""

    value: float
    kind: str
    """`guaranteed`, or `approximate` for the `reason`."""
    reason: str | None = None


@dataclass(frozen=True)
class Unsupported:
    observation: str
    action: str
    share: float


@dataclass(frozen=True)
class Overlap:
    ess: float | None = None
    mean_weight: float | None = None
    largest_share: float | None = None
    """These three are of whole episodes' weights, and None where the policy states no density."""
    marginal_ess: float | None = None
    unsupported_share: float | None = None
    unsupported: list[Unsupported] = field(default_factory=list)
    action_distance: float | None = None
    """For continuous actions: to the nearest one logged in a similar state, as a share of half their range."""


@dataclass(frozen=True)
class Confounded:
    """The range of the gain, if something hidden changed the odds of each logged action by up to this factor."""

    odds_factor: float
    low: float
    high: float


@dataclass(frozen=True)
class Sensitivity:
    overturned_at: float | None = None
    """The smallest odds factor at which the gain's interval may hold 0. None with a `refused`, or above the search."""
    ranges: list[Confounded] = field(default_factory=list)
    refused: str | None = None


@dataclass(frozen=True)
class EvaluatedTrial(Trial):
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
        """Whether a bound is an upper one. Earlier run formats say so only by their signal."""
        return self.minimize or self.signal == "cost"
