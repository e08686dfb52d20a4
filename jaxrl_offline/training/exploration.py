"""An online agent has settings for its exploration, besides those of its learner and its run."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jaxrl_offline.data.spaces import ActionSpace, Box
from jaxrl_offline.errors import InputError
from jaxrl_offline.settings import Count, Fraction, NonNegative, Size


@dataclass(frozen=True)
class Exploration:
    """These settings say how an online agent explores, and how its steps alternate with its updates."""

    noise: NonNegative | None = None
    """The standard deviation of Gaussian noise on actions. By default a tenth of half the narrowest range."""
    epsilon: Fraction | None = None
    """The chance of a uniform action. By default 0.1 for discrete actions, and 0 for continuous ones."""
    warmup: Count = 1000
    """The number of steps before the first update. They are uniformly random, unless the agent starts from a run."""
    steps_per_round: Size = 50
    """The agent takes this many steps, and then makes as many updates."""
    capacity: Count | None = None
    """How many of the latest steps it learns from. By default all."""
    log_share: Fraction | None = None
    """In fine-tuning with a log, the share of each batch that comes from the log. By default half."""

    def resolved(self, actions: ActionSpace, has_log: bool = False) -> Self:
        """Return the settings with the defaults that suit these actions, and refuse any that do not suit them."""
        if self.log_share is not None and not has_log:
            raise InputError('Setting "log_share" is the share of each batch that comes from a log. Pass --data.')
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
            log_share=0.5 if has_log and self.log_share is None else self.log_share,
        )

    def rows_for(self, steps: int) -> int:
        """Return how many environment steps the agent has taken by the time of this many updates."""
        return self.warmup + steps + -steps % self.steps_per_round
