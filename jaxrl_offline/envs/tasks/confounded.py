"""These are the tasks of Gasse, Grasset, Gaudron and Oudeyer, as their code defines them, quirks included."""

from itertools import product

import numpy as np
from scipy.sparse.csgraph import shortest_path

from jaxrl_offline.envs.tasks.pomdp import Task

_Cell = tuple[int, int]
_MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1), (0, 0))
_UP, _RIGHT, _DOWN, _LEFT, _STAY = range(5)


def _door() -> Task:
    """Build the task in which button 0 opens a door under a hidden red light, and button 1 under a green one.

    The states are red light, green light, door shut and door open.
    """
    transition = np.eye(4)[[[3, 2], [2, 3], [2, 2], [3, 3]]]
    first_button = {
        "noisy_good": (0.9, 0.4),
        "perfect_good": (1, 0),
        "perfect_bad": (0, 1),
        "random": (0.5, 0.5),
        "strong_good_bias": (0.8, 1),
        "strong_bad_bias": (1, 0.8),
    }
    experts = {name: [[p, 1 - p] for p in (*by_light, 0.5, 0.5)] for name, by_light in first_button.items()}
    return Task([0.6, 0.4, 0, 0], transition, np.ones((4, 1)), [0, 0, 0, 1], 1, [0, 0, 1, 1], experts)


def _tiger(time_limit: int, opening_ends: bool, experts: dict[str, tuple[list[float], list[float]]]) -> Task:
    """Build a tiger task. A state is the tiger's side and the last reward; the actions listen, or open a door."""
    transition = np.zeros((2, 3, 3, 2, 3))
    for side in range(2):
        transition[side, :, 0, side, 0] = 1
        transition[side, :, 1 + side, :, 1] = 0.5
        transition[side, :, 2 - side, :, 2] = 0.5
    experts = {"noisy_good": ([0.05, 0.3, 0.65], [0.05, 0.8, 0.15]), "random": ([1 / 3] * 3, [1 / 3] * 3)} | experts
    return Task(
        start=[0.5, 0, 0] * 2,
        transition=transition.reshape(6, 3, 6),
        observation=np.repeat([[0.85, 0.15], [0.15, 0.85]], 3, axis=0),
        reward=[-1, -100, 10] * 2,
        time_limit=time_limit,
        terminal=[False, opening_ends, opening_ends] * 2,
        experts={name: np.repeat(by_side, 3, axis=0) for name, by_side in experts.items()},
    )


def _destinations(cells: list[_Cell]) -> np.ndarray:
    """Return the cell that each move leads to from each cell. A blocked move stays put."""
    number = {cell: index for index, cell in enumerate(cells)}
    return np.array(
        [
            [number.get((row + down, column + right), at) for down, right in _MOVES]
            for (row, column), at in number.items()
        ]
    )


def _shortest_moves(destinations: np.ndarray, goal: int) -> np.ndarray:
    distance = shortest_path(np.eye(len(destinations))[destinations].max(axis=1), indices=goal)
    good = distance[destinations] < distance[:, None]
    good[goal, _STAY] = True
    return good / good.sum(axis=1, keepdims=True)


def _dark_room(time_limit: int) -> Task:
    """Build a 5x5 room with a wall. Moves slip, and the cell is seen one time in five; observation 25 is dark."""
    cells = [(row, column) for row, column in product(range(5), repeat=2) if row != 2 or column == 4]
    destinations, states, goal = _destinations(cells), np.eye(len(cells)), cells.index((3, 1))
    transition = (0.1 + 0.5 * np.eye(5)) @ states[destinations]
    transition[cells.index((1, 0)), _UP] = [0.7, 0.2, 0.1] @ states[
        [cells.index(at) for at in ((0, 0), (1, 0), (1, 1))]
    ]
    observation = 0.2 * np.eye(26)[[5 * row + column for row, column in cells]] + 0.8 * np.eye(26)[25]
    experts = {"expert": _shortest_moves(destinations, goal)}
    return Task(states[0], transition, observation, states[goal], time_limit, experts=experts)


def _hidden_treasures() -> Task:
    """Build a 3x3 grid whose treasure is hidden anew once found. A state is its corner and the agent's cell."""
    cells, corners = [(row, column) for row in range(3) for column in range(3)], [0, 2, 6, 8]
    destinations = _destinations(cells)
    found = np.eye(9)[corners]
    next_corner = np.where(found[..., None], 1 / 4, np.eye(4)[:, None])
    transition = np.einsum("tcu,cad->tcaud", next_corner, np.eye(9)[destinations])
    start = np.ones((4, 9))
    start[[0, 1, 2, 3], [0, 2, 8, 0]] = 0
    expert = np.array([_shortest_moves(destinations, corner) for corner in corners])
    expert[3, [2, 5]] = np.eye(5)[[_RIGHT, _DOWN]].mean(axis=0)
    return Task(
        start=start.ravel() / start.sum(),
        transition=transition.reshape(36, 5, 36),
        observation=np.tile(np.eye(9), (4, 1)),
        reward=found.ravel(),
        time_limit=10,
        experts={"expert": expert.reshape(36, 5)},
    )


TASKS: dict[str, Task] = {
    "door": _door(),
    "tiger-10": _tiger(10, True, {"perfect_good": ([0, 0, 1], [0, 1, 0]), "perfect_bad": ([0, 1, 0], [0, 0, 1])}),
    "tiger-50": _tiger(
        50,
        False,
        {
            "very_good": ([0.05, 0, 0.95], [0.05, 0.95, 0]),
            "very_bad": ([0.05, 0.95, 0], [0.05, 0, 0.95]),
            "strong_good_bias": ([0.05, 0.2, 0.75], [0.05, 0.95, 0]),
            "strong_bad_bias": ([0.05, 0.95, 0], [0.05, 0.2, 0.75]),
        },
    ),
    "gridworld": _dark_room(20),
    "sloppy-dark-room": _dark_room(30),
    "hidden-treasures": _hidden_treasures(),
}
"""The confounded tasks by name, each with the experts who log its offline episodes."""
