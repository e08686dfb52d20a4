"""The command `online` trains an agent that gathers its own data in a simulator."""

from typing import Annotated

from typer import Option

from jaxrl_offline.cli.options import Assignments, Config, FirstSeed, Json, Out, Seeds, given
from jaxrl_offline.cli.train import show_run
from jaxrl_offline.errors import InputError, check_known


def online(
    out: Out,
    config: Config = None,
    env: Annotated[str | None, Option(metavar="ID", help="A Gymnasium id.")] = None,
    learner: Annotated[
        str | None,
        Option(
            metavar="NAME|MODULE:CLASS",
            help="ddpg, dqn, or your own subclass of either. Default: dqn for discrete actions, or else ddpg.",
        ),
    ] = None,
    seeds: Seeds = None,
    first_seed: FirstSeed = None,
    steps: Annotated[int | None, Option(help="Steps of each seed after its warm-up, with one update each.")] = None,
    noise: Annotated[float | None, Option(help="Standard deviation of Gaussian noise, in the action's units.")] = None,
    epsilon: Annotated[float | None, Option(help="The chance of a uniformly random action.")] = None,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Train an agent in a Gymnasium environment, and keep its steps as logs."""
    from jaxrl_offline.data.structured import action_kind
    from jaxrl_offline.envs.spaces import make_env
    from jaxrl_offline.training.online import SETTINGS, train_online
    from jaxrl_offline.trials.config import learner_and_rest, parse_overrides, read_config

    values = read_config(config) if config else {}
    values |= parse_overrides(assignments or [])
    values |= given(**{"learner.name": learner}, env=env, noise=noise, epsilon=epsilon)
    values |= given(seeds=seeds, first_seed=first_seed, steps=steps)
    if "env" not in values:
        raise InputError("No environment is named. Pass --env with a Gymnasium id.")
    with make_env(values["env"]) as simulator:
        values.setdefault("learner.name", "dqn" if action_kind(simulator.action_space) == "discrete" else "ddpg")
    agent, settings = learner_and_rest(values)
    check_known(settings, SETTINGS)
    show_run(train_online(agent, out=out, **settings).run, as_json)
