"""The command `online` trains an agent that gathers its own data in a simulator."""

from typing import Annotated, Any

from typer import Option

from jaxrl_offline.cli.options import (
    Assignments,
    Config,
    FirstSeed,
    Init,
    InitStep,
    InitTrial,
    Json,
    Out,
    Seeds,
    given,
    with_reading_options,
)
from jaxrl_offline.cli.train import dotted_reading, open_source, read_data, show_run, stored_settings
from jaxrl_offline.errors import InputError, check_known


@with_reading_options
def online(
    out: Out,
    config: Config = None,
    env: Annotated[
        str | None, Option(metavar="ID|MODULE:NAME", help="A Gymnasium id, or your own environment.")
    ] = None,
    learner: Annotated[
        str | None,
        Option(
            metavar="NAME|MODULE:CLASS",
            help="ddpg, dqn, or your own subclass of either. Default: the learner of --init, or else dqn for discrete "
            "actions and ddpg for continuous ones.",
        ),
    ] = None,
    init: Init = None,
    init_step: InitStep = None,
    init_trial: InitTrial = None,
    data: Annotated[
        list[str] | None,
        Option("--data", metavar="DATA", help="With --init, also learn from this log. Repeat to join."),
    ] = None,
    log_share: Annotated[float | None, Option(help="The share of each batch from --data. Default: 0.5.")] = None,
    seeds: Seeds = None,
    first_seed: FirstSeed = None,
    steps: Annotated[int | None, Option(help="Steps of each seed after its warm-up, with one update each.")] = None,
    noise: Annotated[float | None, Option(help="Standard deviation of Gaussian noise, in the action's units.")] = None,
    epsilon: Annotated[float | None, Option(help="The chance of a uniformly random action.")] = None,
    assignments: Assignments = None,
    as_json: Json = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Train or fine-tune an agent in a Gymnasium environment, and keep its steps as logs."""
    from jaxrl_offline.data.structured import action_kind
    from jaxrl_offline.envs.spaces import make_env
    from jaxrl_offline.envs.users_envs import given_env
    from jaxrl_offline.training.online import SETTINGS, train_online
    from jaxrl_offline.trials.config import DATA_KEYS, data_and_options, learner_and_rest, parse_overrides, read_config

    values = read_config(config) if config else {}
    values |= parse_overrides(assignments or [])
    values |= given(**{"learner.name": learner}, env=env, noise=noise, epsilon=epsilon, log_share=log_share)
    values |= given(data=data or None, seeds=seeds, first_seed=first_seed, steps=steps) | dotted_reading(reading)
    if source := open_source(init, init_step, init_trial, values):
        stored = stored_settings(source, values)
        if any(key.startswith("sweep.") and key.replace("sweep", "learner", 1) not in values for key in stored):
            raise source.no_sweep_online()
    elif "env" in values:
        with make_env(given_env(values["env"])) as simulator:
            stored = {"learner.name": "dqn" if action_kind(simulator.action_space) == "discrete" else "ddpg"}
    else:
        raise InputError("No environment is named. Pass --env with a Gymnasium id.")
    agent, settings = learner_and_rest(values, stored)
    of_data = {key: settings.pop(key) for key in list(settings) if key.partition(".")[0] in DATA_KEYS}
    check_known(settings, SETTINGS)
    log = read_data(*data_and_options(of_data), values, source) if of_data else None
    settings |= {"init": source.run, "init_trial": init_trial} if source else {}
    show_run(train_online(agent, out=out, data=log, **settings).run, as_json)
