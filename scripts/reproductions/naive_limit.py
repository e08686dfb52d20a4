"""Estimate the JS divergence of tiger-50's naive model with endless offline data, from the task's true parameters."""

import argparse

import numpy as np

import jaxrl_offline as jo


def log_ratios(
    task: jo.Task, expert: np.ndarray, from_naive: bool, episodes: int, rng: np.random.Generator
) -> np.ndarray:
    """Return log(naive / true) of episodes under uniform actions. The naive model takes each action as the expert's."""
    emitted = np.array([(task.reward == reward) * seen for reward in set(task.reward) for seen in task.observation.T])
    beliefs, ratios = np.broadcast_to(task.start, (2, episodes, len(task.start))), np.zeros(episodes)
    for _ in range(task.time_limit + 1):
        chances = beliefs @ emitted.T
        outcomes = (chances[int(from_naive)].cumsum(axis=1)[:, :-1] < rng.random((episodes, 1))).sum(axis=1)
        true, naive = chances[:, np.arange(episodes), outcomes]
        ratios += np.log(naive / true)
        actions, beliefs = rng.integers(expert.shape[1], size=episodes), beliefs * emitted[outcomes]
        beliefs[1] *= expert.T[actions]
        beliefs = np.einsum("kes,sez->kez", beliefs / beliefs.sum(axis=2, keepdims=True), task.transition[:, actions])
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=200_000, help="drawn from each model")
    episodes = parser.parse_args().episodes
    task, rng = jo.TASKS["tiger-50"], np.random.default_rng(0)
    true, naive = (log_ratios(task, task.experts["noisy_good"], side, episodes, rng) for side in (False, True))
    print(f"{np.log(2) - (np.logaddexp(0, true).mean() + np.logaddexp(0, -naive).mean()) / 2:.3f}")


if __name__ == "__main__":
    main()
