"""Q and the occupancy ratio of a policy from counts, on a log whose observations repeat."""

from functools import cached_property

import numpy as np

from jaxrl_offline.data.limits import memory_limit
from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.ope.nuisance.value_fit import ValueFit
from jaxrl_offline.ope.results import Refusal
from jaxrl_offline.ope.thresholds import FOLDS, MAX_COUNTED_PRODUCTS, MAX_UNSEEN
from jaxrl_offline.tabular.chain import Chain, EndlessChain

# The cross-fitted Q of a rarely seen pair leans on its state's average. The weights correct for that.
PRIOR_VISITS = 2.0
NEGLIGIBLE_DISCOUNT = 1e-9
_ENDLESS = "In the counted model the policy's episodes do not end. Use a gamma below 1, or a finite --horizon."


class CountedModel:
    """The count model is the MDP that the log's counts estimate. `table` holds a policy's probabilities by state."""

    def __init__(self, dataset: OPEDataset, table: np.ndarray) -> None:
        assert dataset.cells
        self._dataset, self._cells, self._weights = dataset, dataset.cells, dataset.row_weights(dataset.timed)
        pairs = self._cells.transitions
        self._probabilities = table[self._cells.state[pairs.state], pairs.action].astype(np.float64)
        self._probabilities /= np.maximum(table.sum(axis=1, dtype=np.float64), 0.5)[self._cells.state[pairs.state]]
        # Cells with a clock end at the horizon by themselves.
        distant = dataset.timed or dataset.gamma ** (dataset.horizon or 0) < NEGLIGIBLE_DISCOUNT
        self._horizon = None if distant else dataset.horizon
        self._counts = pairs.counted(dataset.rewards, self._weights)
        self._all_rows = np.ones(dataset.buffer.steps, bool)

    @cached_property
    def visits(self) -> np.ndarray:
        """Return the policy's discounted visits to each cell. The prior frees it from loops that chance closed."""
        return self._occupancy(Chain(self._counts, self._probabilities, PRIOR_VISITS), self._all_rows).sum(axis=0)

    @cached_property
    def unseen_share(self) -> float:
        """Return about the share of the policy's episodes that take an action never counted in that state."""
        try:
            return min(float(self.visits @ Chain(self._counts, self._probabilities).unseen), 1)
        except Refusal:
            return 1.0

    @property
    def uncharted_share(self) -> float:
        """Return about the share that reach a state seen only after a time-out. No weight can make up for those."""
        return min(
            float(self.visits @ (np.bincount(self._counts.state, self._counts.visits, self._counts.states) == 0)), 1
        )

    def fit(self) -> ValueFit:
        """Cross-fit Q and the occupancy ratio, or raise a `Refusal`."""
        dataset = self._dataset
        parts = np.zeros((5, dataset.buffer.steps))
        for fold in range(FOLDS):
            if (rows := np.flatnonzero(dataset.folds == fold)).size:
                parts[:, rows] = self._held_out(dataset.folds != fold, rows)
        values, q_values, errors, occupancy, corrections = parts
        first_values, weights = values[dataset.buffer.first_rows], self._weights
        return ValueFit(self._direct(), first_values, q_values, errors, weights * occupancy, weights * corrections)

    def _direct(self) -> float | Refusal:
        chain = Chain(self._counts, self._probabilities)
        try:
            visits = self._occupancy(chain, self._all_rows).sum(axis=0)
        except Refusal as reason:
            return reason
        if (unseen := self.unseen_share) > MAX_UNSEEN:
            return Refusal(f"About {unseen:.0%} of the policy's episodes reach a pair that was never counted.")
        return float(visits @ chain.rewards)

    def _held_out(self, training: np.ndarray, rows: np.ndarray) -> np.ndarray:
        dataset, cells, gamma = self._dataset, self._cells, self._dataset.gamma
        counts = cells.transitions.counted(dataset.rewards, self._weights * training)
        chain = Chain(counts, self._probabilities, PRIOR_VISITS)
        occupancy, seen = self._occupancy(chain, training), chain.state_visits > 0
        episodes = training[dataset.buffer.first_rows].sum()
        current, arrival, pair = cells.current[rows], cells.arrival[rows], cells.transitions.pair_of_row[rows]
        rewards, times, logged = dataset.rewards[rows], dataset.time[rows], np.maximum(chain.state_visits[current], 1)

        try:
            values = np.zeros(counts.states) if self._horizon else chain.values(gamma)
        except EndlessChain:
            raise Refusal(_ENDLESS) from None
        q_values, errors, weights, corrections = np.zeros((4, len(rows)))
        for step in reversed(range(len(occupancy))):
            onward = np.append(values, 0)[arrival]
            values, q = chain.backup(gamma, values)
            error = rewards + gamma * onward - q[pair]
            typical = occupancy[step].sum() / max(chain.state_visits.sum(), 1)
            weight = episodes * np.where(seen[current], occupancy[step, current] / logged, typical)
            now = (times == step) | (not self._horizon)
            q_values, errors = np.where(now, q[pair], q_values), np.where(now, error, errors)
            weights, corrections = weights + weight, corrections + weight * error
        return np.stack([values[current], q_values, errors, weights, corrections])

    def _occupancy(self, chain: Chain, training: np.ndarray) -> np.ndarray:
        first_rows, counts, steps = self._dataset.buffer.first_rows, chain.counts, self._horizon or 1
        if steps * self._dataset.buffer.steps > MAX_COUNTED_PRODUCTS or 8 * steps * counts.states > memory_limit():
            raise Refusal(
                f"A horizon of {steps:,} steps is too long to count over this log: horizon x rows may be at most "
                f"{MAX_COUNTED_PRODUCTS:,}. Use --horizon inf with a gamma below 1."
            )
        start = np.bincount(self._cells.current[first_rows], training[first_rows], counts.states)
        try:
            return chain.occupancy(start / max(start.sum(), 1), self._dataset.gamma, self._horizon)
        except EndlessChain:
            raise Refusal(_ENDLESS) from None
