"""Train on logs of the policies stored with D4RL's medium datasets, played in v5 tasks. They are not D4RL's data."""

import argparse
import logging
import os
from pathlib import Path

import jax
import numpy as np
import yaml
from learning_curves import publish

import jaxrl_offline as jo

CONFIG = Path(__file__).parents[2] / "configs" / "experiments" / "medium_logs.yaml"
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
    parser.add_argument("--config", type=Path, default=CONFIG)
    parser.add_argument("--out", type=Path, default=Path("runs/medium_logs"))
    parser.add_argument("--bfloat16", action="store_true", help="needs an --out of its own")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", os.cpu_count())
    logging.basicConfig(format="%(message)s")

    config = yaml.safe_load(options.config.read_bytes())
    for env in options.envs:
        out, runs = options.out / env, {}
        log = medium_log(env, options.policies, config["logged_steps"], seed=0, out=out / "log.h5")
        for name, own in config["learners"].items():
            learner = jo.LEARNERS[name](bfloat16=options.bfloat16, **own["learner"])
            runs[name] = jo.train(learner, log, env=env, steps=own["steps"], out=out / name, **config["offline"])
        publish(runs, f"{env}, generated medium log, reduced scale", out / "curves.png")


if __name__ == "__main__":
    main()
