"""The count model holds an entry for each distinct transition that was logged, and none for the rest."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import HostOrDevice
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import static


class Counts(PyTreeNode):
    """Counts are the maximum-likelihood MDP of a log, in sparse form.

    A pair is a logged state and action, and indexes the first four arrays. A move is a logged pair and next state, and
    indexes the last three.
    """

    state: HostOrDevice
    action: HostOrDevice
    visits: HostOrDevice
    reward: HostOrDevice
    """The pair's mean reward."""
    pair: HostOrDevice
    arrival: HostOrDevice
    """The move's next state. The number `states` stands for the end of the episode."""
    probability: HostOrDevice
    """The move's probability, given its pair."""
    states: int = static(1)

    def backup(self, gamma: float, values: Float[Array, " states"]) -> Float[Array, " pairs"]:
        """Return each pair's Q value, R + gamma P V, given the states' values."""
        onward = self.probability * jnp.append(values, 0)[self.arrival]
        return self.reward + gamma * jax.ops.segment_sum(onward, self.pair, len(self.state), indices_are_sorted=True)

    def as_table(self, by_pair: Array, actions: int, unseen: Array | float) -> Float[Array, "states actions"]:
        """Spread values by pair into a table by state and action, with `unseen` for the pairs never logged."""
        return jnp.full((self.states, actions), unseen, jnp.float32).at[self.state, self.action].set(by_pair)


class Transitions:
    """Transitions number a log's rows by pair and by move, so that any weighting of them is quickly counted.

    Args:
        states: The number of states.
        current: Each row's state.
        actions: Each row's action, as a position among the labels.
        arrivals: Each row's next state, or `states` if the episode terminated.
    """

    def __init__(self, states: int, current: np.ndarray, actions: np.ndarray, arrivals: np.ndarray) -> None:
        self.states, size = states, int(actions.max()) + 1
        pairs, self.pair_of_row = np.unique(current.astype(np.int64) * size + actions, return_inverse=True)
        moves, self.move_of_row = np.unique(self.pair_of_row * (states + 1) + arrivals, return_inverse=True)
        self.state, self.action = np.divmod(pairs, size)
        self.pair, self.arrival = np.divmod(moves, states + 1)

    def counted(self, rewards: np.ndarray, weights: np.ndarray) -> Counts:
        """Return the count model of the weighted rows, in float64. A pair of weight 0 has no reward or moves."""
        visits = np.bincount(self.pair_of_row, weights)
        divisor = np.where(visits > 0, visits, 1)
        return Counts(
            state=self.state,
            action=self.action,
            visits=visits,
            reward=np.bincount(self.pair_of_row, weights * rewards) / divisor,
            pair=self.pair,
            arrival=self.arrival,
            probability=np.bincount(self.move_of_row, weights) / divisor[self.pair],
            states=self.states,
        )


class CountedLog(PyTreeNode):
    """A counted log is what a tabular learner reads: the count model, and the observation of each state."""

    scaling: Scaling
    observations: HostOrDevice
    """Each state's observation, in ascending order, with `EMPTY_CELL` for NaN."""
    counts: Counts
    reward_extremes: HostOrDevice
    """The lowest and highest reward of ongoing rows, then of terminal ones, as in `RewardExtremes`."""
    longest_episode: HostOrDevice
