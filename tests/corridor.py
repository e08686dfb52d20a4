"""A slippery corridor with one-hot observations, and its exact values by linear algebra."""

import jax.numpy as jnp
import numpy as np

import jaxrl_offline as jo

STATES = 5
REWARDS = np.array([[0.0, -1.0], [-1.0, -1.0], [-2.0, -1.0], [1.0, -1.0], [0.0, 3.0]])


class TablePolicy(jo.DiscretePolicy):
    table: np.ndarray

    def probabilities(self, observation):
        return jnp.asarray(observation) @ self.table


def corridor_log(*, exits, limit, episodes=1500, behaviour=None, starts=(0, 1), next_observations=True):
    """Action 0 moves left and 1 right, the other way one time in five. With `exits`, leaving rightwards terminates."""
    rng = np.random.default_rng(0)
    right = np.full(STATES, 0.6) if behaviour is None else behaviour
    rows = []
    for _ in range(episodes):
        state = rng.choice(starts)
        for time in range(limit):
            action = int(rng.random() < right[state])
            moved = state + (2 * action - 1) * (1 if rng.random() < 0.8 else -1)
            following, terminated = int(np.clip(moved, 0, STATES - 1)), exits and moved == STATES
            rows.append((state, action, following, terminated, time == limit - 1))
            state = following
            if terminated:
                break
    states, actions, following, terminated, truncated = np.array(rows).T
    return jo.from_arrays(
        observations=np.eye(STATES)[states],
        actions=actions,
        rewards=REWARDS[states, actions],
        costs=(states == 2) * 10.0,
        terminated=terminated,
        truncated=truncated,
        next_observations=np.eye(STATES)[following] if next_observations else None,
    )


def counted_transitions(log):
    """P[s, a, s'] from the log's counts, so that sampling noise does not enter a comparison. Exits are left out."""
    states, following = log.observations.argmax(axis=1), log.next_observations.argmax(axis=1)
    visits, moves = np.zeros((STATES, 2)), np.zeros((STATES, 2, STATES))
    np.add.at(visits, (states, log.actions), log.has_target)
    np.add.at(moves, (states, log.actions, following), log.has_target & ~log.terminated)
    return moves / np.maximum(visits, 1)[..., None]


def exact_values(log, table, gamma, horizon=None, rewards=REWARDS):
    moves = gamma * np.einsum("sa,sat->st", table, counted_transitions(log))
    gains = (table * rewards).sum(axis=1)
    if horizon is None:
        return np.linalg.solve(np.eye(STATES) - moves, gains)
    return sum(np.linalg.matrix_power(moves, time) @ gains for time in range(horizon))


def from_first_states(log, values):
    return float((log.observations[log.first_rows] @ values).mean())


def value_iteration(log, gamma, rounds):
    transitions, q = counted_transitions(log), np.zeros((STATES, 2))
    for _ in range(rounds):
        q = REWARDS + gamma * transitions @ q.max(axis=1)
    return q
