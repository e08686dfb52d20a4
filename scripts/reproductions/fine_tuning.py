"""Measure what a warm start keeps on a second log, and what fine-tuning in a simulator gains."""

import argparse
import logging
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
import yaml
from medium_logs import medium_log

import jaxrl_offline as jo
from jaxrl_offline.data.episodes import logged_value, time_limit
from jaxrl_offline.runs.ranking import student_margin

CONFIG = Path(__file__).parents[2] / "configs" / "experiments" / "fine_tuning.yaml"
STUDIES = ("warm_start", "fine_tuning")


def returns_of(run: jo.Run, episodes: int) -> list[float]:
    """Return each seed's mean return. All runs play the same episodes."""
    return [trial.mean_return for trial in jo.rollout(run, episodes=episodes, horizon=np.inf).trials]


def cell(returns: list[float]) -> str:
    return f"{np.mean(returns):,.0f} ± {student_margin(np.array(returns)):,.0f}"


def logged_return(log: jo.ReplayBuffer) -> float:
    return logged_value(log, 1.0, time_limit(log))


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(title: str, *headings: str) -> None:
    print(f"\n{title}\n")
    print_row(*headings)
    print("|---" * len(headings) + "|")


def warm_start(study: dict[str, Any], trials: dict[str, int], episodes: int, policies: Path, out: Path) -> None:
    """Train on one log of a medium policy, and go on for a few steps on a second log of that policy."""
    env, seeds = study["env"], (trials["first_seed"], trials["first_seed"] + 1)
    first, second = (medium_log(env, policies, study["logged_steps"], seed, out / f"log-{seed}.h5") for seed in seeds)
    title = f"{env}. Logged returns: {logged_return(first):,.0f} and {logged_return(second):,.0f}"
    after = f"After {study['steps']:,} steps"
    print_header(title, "Learner", "Source", "Largest change in an action with no steps", after, "Kept", "Worst seed")
    for name, own in study["learners"].items():
        learner = jo.LEARNERS[name](**own["learner"])
        source = jo.train(learner, first, env=env, steps=own["steps"], out=out / name, **trials)
        copy = jo.train(data=second, init=source, steps=0, out=out / f"{name}-copy")
        run = jo.train(data=second, init=source, steps=study["steps"], out=out / f"{name}-warm")
        actions = [
            [policy.act(second.observations, jax.random.key(0)) for policy in each.healthy_policies().values()]
            for each in (source, jo.restore(copy.path))
        ]
        before, later = returns_of(source, episodes), returns_of(run, episodes)
        kept = f"{np.mean(later) / np.mean(before):.1%}", f"{np.divide(later, before).min():.1%}"
        print_row(name, cell(before), f"{np.abs(np.subtract(*actions)).max():g}", cell(later), *kept)


def fine_tuning(study: dict[str, Any], trials: dict[str, int], episodes: int, out: Path) -> None:
    """Train on a short log of uniform actions, and set fine-tuning beside the other ways to spend its budget."""
    env, online = study["env"], study["online"]
    log = jo.collect(env, steps=study["logged_steps"], seed=trials["first_seed"])
    title = f"{env}. Logged return: {logged_return(log):,.0f}. {online['warmup'] + online['steps']:,} online steps"
    print_header(title, "Learner", "Training", "Return", "By seed")

    def show(name: str, training: str, run: jo.Run) -> None:
        returns = returns_of(run, episodes)
        print_row(name, training, cell(returns), ", ".join(f"{each:,.0f}" for each in returns))

    agent = jo.train_online(jo.DDPG(**study["from_scratch"]), env, out=out / "from_scratch", **online, **trials)
    show("ddpg", "online from scratch", agent.run)
    for name, own in study["learners"].items():
        learner, place = jo.LEARNERS[name](**own["learner"]), out / name
        source = jo.train(learner, log, env=env, steps=own["steps"], out=place / "offline", **trials)
        show(name, "offline", source)
        longer = jo.train(data=log, init=source, steps=online["steps"], out=place / "longer")
        show(name, "offline, with as many more updates", longer)

        class Agent(type(learner)):
            learns_online = True

        agent = jo.train_online(Agent(**own["learner"]), env, out=place / "scratch", **online, **trials)
        show(name, "online from scratch", agent.run)
        show(name, "fine-tuned without the log", jo.train_online(init=source, out=place / "alone", **online).run)
        show(name, "fine-tuned", jo.train_online(init=source, data=log, out=place / "tuned", **online).run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", type=Path, help="the folder with d4rl_medium_hopper.npz")
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=STUDIES)
    parser.add_argument("--first-seed", type=int, default=0, help="of logs and trials; settings were chosen from 1000")
    parser.add_argument("--config", type=Path, default=CONFIG)
    parser.add_argument("--out", type=Path, default=Path("runs/fine_tuning"))
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", os.cpu_count())
    logging.basicConfig(format="%(message)s")

    config, out = yaml.safe_load(options.config.read_bytes()), options.out / f"from-seed-{options.first_seed}"
    trials = {"seeds": config["seeds"], "first_seed": options.first_seed}
    if "warm_start" in options.studies:
        warm_start(config["warm_start"], trials, config["episodes"], options.policies, out / "warm_start")
    if "fine_tuning" in options.studies:
        fine_tuning(config["fine_tuning"], trials, config["episodes"], out / "fine_tuning")


if __name__ == "__main__":
    main()
