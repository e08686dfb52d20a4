"""The count model. It holds an entry for each distinct transition that was logged, and none for the rest."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import HostOrDevice
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import static


class Counts(PyTreeNode):
    """A pair is a logged state and action. A move is a logged pair and next state."""

    state: HostOrDevice
    action: HostOrDevice
    visits: HostOrDevice
    reward: HostOrDevice
    """These four are by pair. The reward is a mean."""
    pair: HostOrDevice
    arrival: HostOrDevice
    """`states` stands for the end of the episode."""
    probability: HostOrDevice
    """These three are by move."""
    states: int = static(1)

    def backup(self, gamma: float, values: Float[Array, " states"]) -> Float[Array, " pairs"]:
        """R + gamma P V."""
        onward = self.probability * jnp.append(values, 0)[self.arrival]
        return self.reward + gamma * jax.ops.segment_sum(onward, self.pair, len(self.state), indices_are_sorted=True)

    def as_table(self, by_pair: Array, actions: int, unseen: Array | float) -> Float[Array, "states actions"]:
        return jnp.full((self.states, actions), unseen, jnp.float32).at[self.state, self.action].set(by_pair)


class Transitions:
    """A log's rows, numbered by pair and by move, so that any weighting of them is quickly counted."""

    def __init__(self, states: int, current: np.ndarray, actions: np.ndarray, arrivals: np.ndarray) -> None:
        """`actions` are positions among the labels, and an arrival at `states` is an end."""
        self.states, size = states, int(actions.max()) + 1
        pairs, self.pair_of_row = np.unique(current.astype(np.int64) * size + actions, return_inverse=True)
        moves, self.move_of_row = np.unique(self.pair_of_row * (states + 1) + arrivals, return_inverse=True)
        self.state, self.action = np.divmod(pairs, size)
        self.pair, self.arrival = np.divmod(moves, states + 1)

    def counted(self, rewards: np.ndarray, weights: np.ndarray) -> Counts:
        """In float64. A pair whose rows all have weight 0 has no visits, reward or moves."""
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
    """What a tabular learner reads."""

    scaling: Scaling
    observations: HostOrDevice
    """By state, in ascending order, with `EMPTY_CELL` for NaN."""
    counts: Counts
    reward_extremes: HostOrDevice
    """Of ongoing rows, then of terminal ones, as in `RewardExtremes`."""
    longest_episode: HostOrDevice
