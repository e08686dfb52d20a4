"""A learner has diverged if its Q values lie outside what the rewards allow, which needs no simulator to tell."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from jaxrl_offline.learners.return_range import RewardExtremes
from jaxrl_offline.trials.chunk import Row

logger = logging.getLogger(__name__)

_SLACK = 0.1


@dataclass(frozen=True)
class PossibleValues:
    """Possible values are the range of discounted returns that a log's rewards allow, in the user's units."""

    low: float
    high: float
    reward_unit: float

    @classmethod
    def of(cls, extremes: RewardExtremes, reward_unit: float, gamma: float) -> Self:
        """Return the range of infinite-horizon returns that these extreme rewards allow."""
        low, high = (float(end) * reward_unit for end in extremes.return_range(gamma, math.inf))
        return cls(low, high, reward_unit)

    def rule_out(self, value: float) -> bool:
        """Return whether a value lies clearly outside the range, allowing for a start near 0 and a rough fit."""
        low, high = min(self.low, 0), max(self.high, 0)
        slack = max(_SLACK * (high - low) if math.isfinite(high - low) else 0, self.reward_unit)
        return not low - slack <= value <= high + slack


class DivergenceWatch:
    """A divergence watch checks each chunk's metrics against the possible values, and warns once for a trial."""

    def __init__(self, learner_name: str, possible_values: Callable[[], dict[int, PossibleValues]]) -> None:
        self._learner_name, self._possible_values = learner_name, possible_values
        self._named: set[int] = set()

    def mark(self, rows: list[Row]) -> None:
        """Give the status `diverged` to a chunk's rows whose `logged_q` is ruled out, and name each seed once."""
        watched = [row for row in rows if "logged_q" in row and "status" not in row]
        by_trial = self._possible_values() if watched else {}
        for row in watched:
            possible = by_trial.get(row["trial"])
            if not possible or not possible.rule_out(row["logged_q"]):
                continue
            row["status"] = "diverged"
            if row["trial"] not in self._named:
                self._named.add(row["trial"])
                logger.warning(
                    f"{self._learner_name}, seed {row['seed']} (trial {row['trial']}) has diverged by step "
                    f"{row['step']:,}: it values the logged actions at {row['logged_q']:.4g}, but the rewards allow "
                    f"only {possible.low:.4g} to {possible.high:.4g}."
                )
