"""A pixel task with known values: a dot walks along five cells, and one of the two ends pays 1.

The paying end is drawn as a bar, or given as a number beside the picture. Noise keeps frames from repeating.
"""

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import jaxrl_offline as jo

CELLS, SHAPE = 5, (8, 10, 3)


class Dot(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, form="last", noise=40):
        self.form, self.noise = form, noise
        shape = {"first": (3, 8, 10), "grey": (8, 10)}.get(form, SHAPE)
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        if form == "dictionary":
            task = spaces.Dict(side=spaces.Box(-1, 1, (1,)), weather=spaces.Discrete(3))
            self.observation_space = spaces.Dict(camera=self.observation_space, task=task)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.side = self.np_random.integers(CELLS), self.np_random.integers(2)
        return self.observation(), {}

    def step(self, action):
        self.cell += 2 * action - 1
        ended = not 0 <= self.cell < CELLS
        return self.observation(), float(ended and action == self.side), ended, False, {}

    def observation(self):
        frame = self.np_random.integers(1 + self.noise, size=SHAPE, dtype=np.uint8)
        if 0 <= self.cell < CELLS:
            frame[4:7, 2 * self.cell : 2 * self.cell + 2, 0] = 255
        if self.form == "dictionary":
            task = {"side": np.float32([2 * self.side - 1]), "weather": self.np_random.integers(3)}
            return {"camera": frame, "task": task}
        frame[:2, 5 * self.side : 5 * self.side + 5, 1] = 255
        return {"first": frame.transpose(2, 0, 1), "grey": frame.max(axis=2)}.get(self.form, frame)


def dot(form="last", noise=40):
    """The id of the task in one of its forms."""
    if (name := f"tests/Dot-{form}-{noise}-v0") not in gym.registry:
        gym.register(name, Dot, max_episode_steps=50, kwargs={"form": form, "noise": noise})
    return name


def dot_log(form="last", steps=120, seed=0, noise=40, **options):
    return jo.collect(dot(form, noise), steps=steps, seed=seed, progress=False, **options)


class Seeker(jo.DiscretePolicy):
    """It reads the bar, and steps toward the paying end with the chance 0.8."""

    def probabilities(self, observation):
        right = jnp.where(observation[0, 9, 1] == 255, 0.8, 0.2)
        return jnp.stack([1 - right, right])


def seeker_q(gamma):
    """The seeker's exact Q by cell, for steps away from and toward the paying end, which is on the right."""
    q = np.zeros((CELLS, 2))
    for _ in range(500):
        values = gamma * q @ [0.2, 0.8]
        q = np.stack([np.append(0, values[:-1]), np.append(values[1:], 1)], axis=1)
    return q


def cells_and_sides(frames):
    return (frames[:, 5, ::2, 0] == 255).argmax(axis=1), (frames[:, 0, 9, 1] == 255).astype(int)
