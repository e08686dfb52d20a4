"""Run the four data settings of Fujimoto, Meger and Precup (2019). Repeat the command to resume it."""

import argparse
import logging
import os
from pathlib import Path
from typing import Any

import jax
import yaml
from learning_curves import publish

import jaxrl_offline as jo

CONFIGS = Path(__file__).parents[2] / "configs" / "experiments"
SETTINGS = ("final_buffer", "concurrent", "imitation", "imperfect")


class Experiment:
    def __init__(self, config: dict[str, Any], env: str, first_seed: int, out: Path) -> None:
        self.config, self.env, self.first_seed, self.out = config, env, first_seed, out
        self.learners = {name: jo.LEARNERS[name](**own) for name, own in config["learners"].items()}

    def agent(self, setting: str) -> Any:
        settings = self.config["agent"] | self.config[setting]["agent"]
        out = self.out / setting / "agent"
        return jo.train_online(self.learners["ddpg"], self.env, first_seed=self.first_seed, out=out, **settings)

    def concurrent(self) -> dict[str, jo.Run]:
        agent = self.agent("concurrent")
        return {"agent": agent.run} | {
            name: jo.train_beside(self.learners[name], agent, out=self.out / "concurrent" / name)
            for name in self.config["concurrent"]["beside"]
        }

    def log(self, setting: str) -> jo.ReplayBuffer:
        if setting == "final_buffer":
            return self.agent(setting).logs[0]
        if not (path := self.out / setting / "log.h5").exists():
            agent = self.agent("concurrent").run
            best = max(jo.rollout(agent, seed=0).trials, key=lambda trial: trial.mean_return or -float("inf")).trial
            jo.collect(self.env, agent, trial=best, seed=self.first_seed, out=path, **self.config[setting]["log"])
        return jo.load_dataset(path)

    def offline(self, setting: str, log: jo.ReplayBuffer) -> dict[str, jo.Run]:
        settings = self.config["offline"] | {"env": self.env, "first_seed": self.first_seed}
        return {
            name: jo.train(learner, log, out=self.out / setting / name, **settings)
            for name, learner in self.learners.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="+", choices=SETTINGS)
    parser.add_argument("--env", default="Hopper-v5", help="such as HalfCheetah-v5 or Walker2d-v5")
    parser.add_argument("--config", type=Path, default=CONFIGS / "extrapolation_small.yaml")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs"))
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", os.cpu_count())
    logging.basicConfig(format="%(message)s")

    out = options.out / options.config.stem / f"{options.env}-from-seed-{options.first_seed}"
    experiment = Experiment(yaml.safe_load(options.config.read_bytes()), options.env, options.first_seed, out)
    for setting in options.settings:
        log = None if setting == "concurrent" else experiment.log(setting)
        runs = experiment.concurrent() if log is None else experiment.offline(setting, log)
        title = f"{options.env}, {setting.replace('_', ' ')}, {experiment.config['scale']}"
        publish(runs, title, out / f"{setting}.png")
    print(f"The runs and plots are in {out}.")


if __name__ == "__main__":
    main()
