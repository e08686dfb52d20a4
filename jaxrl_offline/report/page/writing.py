"""`write_report` writes one HTML file that needs no network and runs no script."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from pydantic import NonNegativeInt, SkipValidation

from jaxrl_offline.comparison.measuring import measured, played
from jaxrl_offline.comparison.summary import summary
from jaxrl_offline.data.io.saving import appearing_whole, output_path
from jaxrl_offline.envs.rollouts import Rollout
from jaxrl_offline.errors import InputError
from jaxrl_offline.improvement.folder import stored_improvement
from jaxrl_offline.ope.folder import stored_evaluation
from jaxrl_offline.report.page.comparison import comparison_section
from jaxrl_offline.report.page.elements import element, notes
from jaxrl_offline.report.page.estimates_section import evaluation_section, improvement_section
from jaxrl_offline.report.page.run_section import config_section, run_section
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.run import Run, Step, restore
from jaxrl_offline.settings import validating

logger = logging.getLogger(__name__)

_OPENING = "<!DOCTYPE html>\n<!-- A report by jaxrl-offline -->\n"
_NO_SCRIPTS_OR_REQUESTS = "default-src 'none'; style-src 'unsafe-inline'"


@validating
def write_report(
    folders: SkipValidation[str | os.PathLike[str] | Sequence[str | os.PathLike[str]]],
    out: SkipValidation[str | os.PathLike[str]],
    *,
    episodes: NonNegativeInt = 20,
    step: Step | None = None,
) -> None:
    """Write one self-contained HTML page about runs and evaluations.

    Args:
        folders: One or more folders written by `train`, `train_online`, `improve` or `evaluate`.
        out: The page's path, which ends in .html. Only an earlier report is replaced.
        episodes: How many episodes each trial plays, for a run that has an `env`. 0 plays none.
        step: The checkpoint to report on, as in `restore`. By default the latest.
    """
    path = _checked_destination(output_path(out))
    named = [folders] if isinstance(folders, str | os.PathLike) else folders
    unique = {folder.path.resolve(): folder for folder in map(RunFolder, named)}
    records = {folder: folder.read_record() for folder in unique.values()}
    if not records:
        raise InputError("Name the folder of a run or an evaluation.")

    sections, trials = [], []
    for folder, record in records.items():
        content: list[Element] = []
        if record.target is not None:
            content += evaluation_section(stored_evaluation(folder))
        else:
            run = restore(folder.path, step)
            result = _play(run, episodes)
            trials += [] if isinstance(result, str) else measured(run, result)
            content += [*_verdict(folder, run), *run_section(run, result)]
        content += config_section(record, fqe_ran=folder.latest_step() > 0)
        sections.append(element("section", element("h2", str(folder.path)), *content))
    if trials:
        compared = comparison_section(summary(trials, episodes))
        sections.insert(0, element("section", element("h2", "Simulated returns"), *compared))

    with appearing_whole(path) as draft:
        draft.write_text(_OPENING + tostring(_page(sections), "unicode", method="html"), "utf-8", "xmlcharrefreplace")


def _checked_destination(path: Path) -> Path:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path}: a report's name must end in .html.")
    if path.exists() and not (path.is_file() and path.read_text("utf-8", "replace").startswith(_OPENING)):
        raise InputError(f"{path} exists and is not a report, so it is kept. Choose another --out.")
    return path


def _play(run: Run, episodes: int) -> Rollout | str:
    if not (run.record.settings.env and episodes):
        return "none were simulated. For estimates from a log, add the folder that evaluate --out writes."
    try:
        return played(run, episodes)
    except InputError as error:  # A report is often made where the simulator is not installed.
        logger.warning("%s was not simulated: %s", run.path, error)  # Not on the page, as it may quote logged actions.
        return f"it could not be played in {run.record.settings.env}. The command rollout says why."


def _verdict(folder: RunFolder, run: Run) -> Iterator[Element]:
    if improvement := stored_improvement(folder):
        yield from improvement_section(improvement)
        yield from notes("The verdict is on the policy as improve left it, and not on any further training.")
    elif verdict := run.provenance.verdict:
        yield element("p", element("strong", f"Verdict: {verdict.verdict}."), f" {verdict.reason}", class_="verdict")


def _page(sections: list[Element]) -> Element:
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=_NO_SCRIPTS_OR_REQUESTS),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", "jaxrl-offline report"),
        element("style", Path(__file__).with_name("style.css").read_text("utf-8")),
    )
    return element("html", head, element("body", element("h1", "jaxrl-offline report"), *sections), lang="en")
