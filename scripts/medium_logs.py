"""Logs of the policies stored with D4RL's medium datasets, played in Gymnasium's v5 tasks. They are not D4RL's data."""

from pathlib import Path

import numpy as np

import jaxrl_offline as jo

LOG_STD_RANGE = (-20, 2)


def medium_log(env: str, policies: Path, steps: int, seed: int, out: Path) -> jo.ReplayBuffer:
    """Collected once into `out`, and read from there."""
    if not out.exists():
        weights = dict(np.load(policies / f"d4rl_medium_{env.split('-')[0].lower()}.npz"))
        rng = np.random.default_rng([seed, 2])

        def layer(name: str, inputs: np.ndarray) -> np.ndarray:
            return weights[f"{name}_weight"] @ inputs + weights[f"{name}_bias"]

        def policy(observation: np.ndarray) -> np.ndarray:
            features = np.maximum(layer("fc1", np.maximum(layer("fc0", observation.astype(np.float32)), 0)), 0)
            std = np.exp(np.clip(layer("last_fc_log_std", features), *LOG_STD_RANGE))
            return np.tanh(rng.normal(layer("last_fc", features), std))

        jo.collect(env, policy, steps=steps, seed=seed, out=out)
    return jo.load_dataset(out)
