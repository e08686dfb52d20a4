"""What a Markov model of the log hands to the estimators."""

from dataclasses import dataclass

import numpy as np


class NoFit(Exception):
    """The model cannot be fitted. The message is the reason, for the user."""


@dataclass(frozen=True)
class ValueFit:
    """Every array is cross-fitted: its entry for an episode comes from a fit to other episodes."""

    direct: float | NoFit
    """The policy's value in the model of the whole log."""
    first_values: np.ndarray
    """By episode, V at its first state."""
    errors: np.ndarray
    """By row, r + gamma V(s') - Q(s, a)."""
    occupancy: np.ndarray
    """By row, the policy's discounted visits to its state over the log's."""
    corrections: np.ndarray
    """By row, occupancy times error, summed over the steps at which the policy could be there."""
