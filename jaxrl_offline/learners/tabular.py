"""What the tabular learners share: value iteration on the count model, under each one's own rule of choice."""

from __future__ import annotations

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import States, bellman_weights
from jaxrl_offline.data.limits import check_fits_memory
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import EMPTY_CELL
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners.base import Learner, Metrics
from jaxrl_offline.learners.return_range import RewardExtremes
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.tabular.counts import CountedLog, Transitions
from jaxrl_offline.tabular.table_policy import TablePolicy, among_allowed

Table = Float[Array, "states labels"]

MIN_VISITS_PER_STATE = 2
TABLES_IN_USE = 8
# Undiscounted returns may have no floor, so the worst case is an episode this many times the longest logged one.
WORST_LENGTH = 10


class TabularState(PyTreeNode):
    """The state of a tabular learner is a value and a row of action probabilities for each distinct observation."""

    scaling: Scaling
    observations: Float[Array, "states width"]
    values: Float[Array, " states"]
    """In units of `scaling.signed_reward_unit`."""
    table: Table
    """The policy's probabilities."""
    logged_shares: Float[Array, " labels"]
    worst_return: Array


class TabularLearner(Learner[TabularState]):
    """A tabular learner makes one Bellman sweep over the count model at each step.

    What the log never shows is worth the worst return that its rewards allow.
    """

    action_kinds: ClassVar[tuple[str, ...]] = ("discrete",)
    chunk_steps: ClassVar[int] = 100
    needs_whole_log: ClassVar[bool] = True

    def trusted(self, visits: Table) -> Bool[Array, "states labels"]:
        """Return the state-action pairs among which the policy takes the best."""
        return visits > 0

    def action_values(self, q: Table, visits: Table, worst_return: Array) -> Table:
        """Return the values by which actions are compared, which a subclass may lower for rare ones."""
        return q

    def improved(self, best: Table, logged: Table, trusted: Bool[Array, "states labels"]) -> Table:
        """Return the next policy, from the one-hot best trusted action and the logged shares."""
        return jnp.where(trusted.any(axis=-1, keepdims=True), best, logged)

    def default_steps(self) -> int:
        return 1000

    def prepared(self, buffer: ReplayBuffer) -> CountedLog:
        assert isinstance(buffer.action_space, Discrete)
        states = States.of(buffer)
        if buffer.steps < MIN_VISITS_PER_STATE * states.count:
            raise InputError(
                f"{buffer.name} has {states.count:,} different observations in {buffer.steps:,} rows, and "
                f'"{self.name}" counts visits to each. Bin the numeric features, use fewer columns, or choose '
                "discrete_bcq."
            )
        check_fits_memory(
            4 * TABLES_IN_USE * states.count * buffer.action_space.size, "Tables of states by actions take"
        )
        observations = np.nan_to_num(states.observations, nan=EMPTY_CELL)
        order = np.lexsort(observations.T[::-1])
        ranks = np.argsort(order)
        transitions = Transitions(
            states.count,
            ranks[states.current],
            buffer.action_space.positions(buffer.actions),
            np.where(buffer.terminated, states.count, ranks[states.following]),
        )
        rewards = buffer.rewards / buffer.scaling.signed_reward_unit
        counts = transitions.counted(rewards, bellman_weights(buffer))
        extremes = np.stack(jax.tree.leaves(RewardExtremes.of_rewards(rewards, buffer.terminated)))
        return CountedLog(buffer.scaling, observations[order], counts, extremes, buffer.episode_lengths.max())

    def init(self, key: PRNGKeyArray, buffer: CountedLog, inputs: None = None) -> TabularState:
        if not isinstance(buffer, CountedLog):
            raise InputError(f'"{self.name}" reads counts. Give its init and step the result of learner.prepared(log).')
        counts, size = buffer.counts, buffer.scaling.action_space.size
        steps = jnp.where(self.gamma < 1, jnp.inf, WORST_LENGTH * buffer.longest_episode)
        worst, _ = RewardExtremes(*buffer.reward_extremes).return_range(self.gamma, steps)
        shares = among_allowed(jax.ops.segment_sum(counts.visits, counts.action, size), None)
        values, table = jnp.full(counts.states, worst), jnp.zeros((counts.states, size))
        return TabularState(buffer.scaling, buffer.observations, values, table, shares, worst)

    def step(
        self, key: PRNGKeyArray, state: TabularState, buffer: CountedLog, inputs: None = None
    ) -> tuple[TabularState, Metrics]:
        counts, size, worst = buffer.counts, buffer.scaling.action_space.size, state.worst_return
        visits = counts.as_table(counts.visits, size, unseen=0)
        q = jnp.where(visits > 0, counts.as_table(counts.backup(self.gamma, state.values), size, worst), worst)
        q, trusted = self.action_values(q, visits, worst), self.trusted(visits) & (visits > 0)

        # Ties keep the earlier choice. Undiscounted, circling for ever would else tie with reaching the goal.
        scores = jnp.where(trusted, q + 1e-6 * abs(q) * (state.table > 0), -jnp.inf)
        totals = visits.sum(axis=-1, keepdims=True)
        unvisited = among_allowed(state.logged_shares, state.scaling.allowed(state.observations))
        logged = jnp.where(totals > 0, visits / jnp.maximum(totals, 1e-30), unvisited)
        table = self.improved(jax.nn.one_hot(scores.argmax(axis=-1), size), logged, trusted)

        values = (table * q).sum(axis=-1)
        change = abs(values - state.values).max() * state.scaling.reward_unit
        return state.replace(values=values, table=table), {"value_change": change}

    def policy(self, state: TabularState) -> TablePolicy:
        return TablePolicy(state.scaling, state.observations, state.table, state.logged_shares)
