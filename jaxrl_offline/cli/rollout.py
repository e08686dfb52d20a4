"""The command `rollout` measures a run's returns in a simulator."""

from typing import Annotated

from typer import Option

from jaxrl_offline.cli.options import Gamma, Horizon, Json, RunPath, Step, given, parse_horizon, show


def rollout(
    run: RunPath,
    env: Annotated[
        str | None,
        Option(
            metavar="ID|MODULE:NAME", help="A Gymnasium id, or your own factory or JAX environment. Default: the run's."
        ),
    ] = None,
    episodes: Annotated[int, Option(help="Episodes for each seed.")] = 20,
    gamma: Gamma = None,
    horizon: Horizon = None,
    seed: Annotated[
        int | None,
        Option(help="Episodes are reset with this number and those after it. Default: 1000000, far from training's."),
    ] = None,
    step: Step = None,
    as_json: Json = False,
) -> None:
    """Play a run's policies in a simulator."""
    from jaxrl_offline.envs import rollouts
    from jaxrl_offline.report.rollouts import rollout_text
    from jaxrl_offline.runs.run import restore

    steps = parse_horizon(horizon)
    result = rollouts.rollout(
        restore(run, step), env, episodes=episodes, gamma=gamma, horizon=steps, **given(seed=seed)
    )
    show(result, rollout_text, as_json)
