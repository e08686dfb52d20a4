from typing import Annotated

from typer import Argument

from jaxrl_offline.cli.options import Actions, EpisodeEnd, Json, TimeLimit, show


def inspect(
    data: Annotated[str, Argument(metavar="DATA", help="An HDF5 or NPZ file.", show_default=False)],
    actions: Actions = None,
    episode_end: EpisodeEnd = None,
    time_limit: TimeLimit = None,
    as_json: Json = False,
) -> None:
    """Show what was understood of a dataset."""
    from jaxrl_offline.data import summary
    from jaxrl_offline.data.loading import load_dataset
    from jaxrl_offline.report.dataset import dataset_text

    buffer = load_dataset(data, actions=actions, episode_end=episode_end, time_limit=time_limit)
    show(summary.inspect(buffer), dataset_text, as_json)
