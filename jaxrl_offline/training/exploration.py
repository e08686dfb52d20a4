"""The settings of an online agent, besides those of its learner and run."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jaxrl_offline.data.spaces import ActionSpace, Box
from jaxrl_offline.errors import InputError
from jaxrl_offline.settings import Count, Fraction, NonNegative, Size


@dataclass(frozen=True)
class Exploration:
    noise: NonNegative | None = None
    """As in `collect`. By default a tenth of half the narrowest action range."""
    epsilon: Fraction | None = None
    """As in `collect`. By default 0.1 for discrete actions, and 0 for continuous ones."""
    warmup: Count = 1000
    """Uniformly random steps before the first update."""
    steps_per_round: Size = 50
    """The agent takes this many steps, and then makes as many updates."""
    capacity: Count | None = None
    """How many of the latest steps it learns from. By default all."""

    def resolved(self, actions: ActionSpace) -> Self:
        if self.capacity and self.capacity < self.steps_per_round:
            raise InputError(f'Setting "capacity" is {self.capacity}, less than a round of {self.steps_per_round}.')
        noise, epsilon = 0.0, 0.1
        if isinstance(actions, Box):
            ranges = actions.high.astype(float) - actions.low
            if not np.isfinite(ranges).all():
                raise InputError("The environment's actions have no bounds to explore within.")
            noise, epsilon = float(np.min(ranges, where=ranges > 0, initial=ranges.max())) / 20, 0.0
        elif self.noise:
            raise InputError("Gaussian --noise is for continuous actions. For discrete ones, pass --epsilon.")
        return replace(
            self,
            noise=noise if self.noise is None else self.noise,
            epsilon=epsilon if self.epsilon is None else self.epsilon,
        )

    def rows_for(self, steps: int) -> int:
        """How many steps the agent has taken by the time of this many updates."""
        return self.warmup + steps + -steps % self.steps_per_round
