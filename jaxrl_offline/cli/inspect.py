"""The command `inspect` shows how a log was read."""

import logging
from typing import Annotated, Any

from typer import Argument

from jaxrl_offline.cli.options import DATA_HELP, Json, show, with_reading_options


@with_reading_options
def inspect(
    data: Annotated[
        list[str], Argument(metavar="DATA...", help=f"{DATA_HELP} Several are joined.", show_default=False)
    ],
    as_json: Json = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Show what was understood of a dataset."""
    from jaxrl_offline.data import inspection
    from jaxrl_offline.data.io.loading import load_dataset
    from jaxrl_offline.report.dataset import dataset_text

    logging.getLogger("jaxrl_offline").setLevel(logging.WARNING)  # The summary lists the columns itself.
    show(inspection.inspect(load_dataset(data, **reading)), dataset_text, as_json)
