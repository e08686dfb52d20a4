"""The command `report` writes the HTML page."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxrl_offline.cli.options import Json, Step, show


def report(
    folders: Annotated[
        list[Path], Argument(metavar="RUN_OR_DIR...", help="Folders written by train, online, improve or evaluate.")
    ],
    out: Annotated[Path, Option(metavar="PAGE", help="An HTML file. Only an earlier report is replaced.")],
    episodes: Annotated[int, Option(help="Episodes to play for each trial of a run with an env. 0 for none.")] = 20,
    step: Step = None,
    as_json: Json = False,
) -> None:
    """Write one self-contained HTML page about runs and evaluations."""
    from jaxrl_offline.report.page.writing import write_report

    write_report(folders, out, episodes=episodes, step=step)
    show({"page": str(out)}, "Wrote {page}.".format_map, as_json)
