"""Log the policies stored with D4RL's medium datasets, played in v5 tasks. The logs are not D4RL's data."""

import argparse
from pathlib import Path

import numpy as np

import jaxrl_offline as jo

LOG_STD_RANGE = (-20, 2)


def medium_log(env: str, policies: Path, steps: int, seed: int, out: Path) -> jo.ReplayBuffer:
    """Return the log of a medium policy, which is collected once into `out` and read from there."""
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", type=Path, help="the folder with d4rl_medium_hopper.npz and the others")
    parser.add_argument("--envs", nargs="+", default=["Hopper-v5", "HalfCheetah-v5", "Walker2d-v5"])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=30)
    parser.add_argument("--out", type=Path, default=Path("logs"), help="the folder for the files ENV.h5")
    options = parser.parse_args()
    for env in options.envs:
        log = medium_log(env, options.policies, options.steps, options.seed, options.out / f"{env}.h5")
        print(f"{log.path}: {log.steps:,} steps")


if __name__ == "__main__":
    main()
