"""Answers by enumeration, in NumPy float64. Nothing here uses the package's recursions."""

from itertools import product

import numpy as np

import jaxrl_offline as jo


def path_weights(tables, episode, privileged):
    """Each latent path with its joint probability. An episode is (observation, reward, ending, action) symbols."""
    tables = type(tables)(*(np.asarray(table, np.float64) for table in vars(tables).values()))
    for path in product(range(len(tables.start)), repeat=len(episode)):
        weight = tables.start[path[0]]
        for time, (state, (*emitted, action)) in enumerate(zip(path, episode, strict=True)):
            for table, symbol in zip((tables.observation, tables.reward, tables.ending), emitted, strict=True):
                weight *= 1 if symbol is None else table[state, symbol]
            if action is not None:
                weight *= tables.transition[action, state, path[time + 1]]
                weight *= tables.expert[state, action] if privileged else 1
        yield path, weight


def mean_return(task, by_state):
    """Of a policy that sees the state."""
    value = np.zeros(len(task.start))
    for _ in range(task.time_limit):
        value = (by_state * (task.transition @ (task.reward + value * ~task.terminal))).sum(axis=1)
    return task.start @ value


def seeing_optimum(task):
    value = np.zeros(len(task.start))
    for _ in range(task.time_limit):
        value = (task.transition @ (task.reward + value * ~task.terminal)).max(axis=1)
    return task.start @ value


def episode_probabilities(task, expert=None):
    """Every episode of a short task, as (first observation, (action, reward, observation), ...)."""
    states, actions, _ = task.transition.shape
    choice = np.full((states, actions), 1 / actions) if expert is None else task.experts[expert]
    going = {(seen,): task.start * column for seen, column in enumerate(task.observation.T)}
    finished = {}
    for _ in range(task.time_limit):
        earlier, going = going, {}
        for (history, mass), action, reward in product(earlier.items(), range(actions), np.unique(task.reward)):
            arrived = (mass * choice[:, action]) @ task.transition[:, action] * (task.reward == reward)
            for seen, column in enumerate(task.observation.T):
                longer = (*history, (action, reward, seen))
                finished[longer], going[longer] = (arrived * column) @ task.terminal, arrived * column * ~task.terminal
        going = {history: mass for history, mass in going.items() if mass.any()}
    finished |= {history: finished[history] + mass.sum() for history, mass in going.items()}
    return {history: probability for history, probability in finished.items() if probability}


def log_of(episodes, regime):
    """A buffer of episodes in `episode_probabilities`'s form, cut off at their ends."""
    rows = [
        (episode[time][2] if time else episode[0], *step, time == len(episode) - 2)
        for episode in episodes
        for time, step in enumerate(episode[1:])
    ]
    before, actions, rewards, after, last = map(np.array, zip(*rows, strict=True))
    return jo.from_arrays(
        observations=before,
        actions=actions,
        rewards=rewards,
        next_observations=after,
        terminated=np.zeros_like(last),
        truncated=last,
        regimes=regime,
    )
