"""`write_comparison` writes a comparison's tables and figures, and replaces no file unless it is told to."""

import logging
import os
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from pydantic import InstanceOf, SkipValidation

from jaxrl_offline.comparison.results import TABLES, Comparison, TableName
from jaxrl_offline.data.io.saving import appearing_whole, output_path
from jaxrl_offline.errors import InputError
from jaxrl_offline.report.comparison.figures import FIGURES, FigureName, check_matplotlib, plot_comparison
from jaxrl_offline.report.comparison.latex import comparison_latex
from jaxrl_offline.runs.metrics import strict_json
from jaxrl_offline.settings import validating

logger = logging.getLogger(__name__)

Writer = Callable[[Comparison, Path], None]
_FIGURE_SUFFIXES = (".pdf", ".png")


@validating
def write_comparison(
    comparison: InstanceOf[Comparison],
    out: SkipValidation[str | os.PathLike[str]],
    *,
    overwrite: bool = False,
) -> list[Path]:
    """Write a comparison's tables and figures into a folder, or one of them into a file.

    Args:
        comparison: What `compare` returned.
        out: A folder for everything. Or a file: `.json` for the whole result, `.csv` for the table of returns, `.tex`
            for the LaTeX table, and `.pdf` or `.png` for all the figures on one page.
        overwrite: Whether to replace files that exist. Otherwise nothing is written if one does.

    Returns:
        The files that were written.
    """

    writers = planned_files(out, overwrite)
    if not find_spec("matplotlib") and len(writers) > 1:
        logger.warning("No figures are drawn, as they need an extra: pip install 'jaxrl-offline[plots]'.")
    for path, write in writers.items():
        write(comparison, path)
    return list(writers)


def planned_files(out: str | os.PathLike[str], overwrite: bool) -> dict[Path, Writer]:
    """Return the files that `out` stands for, each with its writer. Refuse what cannot or must not be written."""
    path = output_path(out)
    writers: dict[str, Writer] = {
        ".json": _write_json,
        ".csv": partial(_write_table, "returns"),
        ".tex": _write_latex,
        **dict.fromkeys(_FIGURE_SUFFIXES, partial(_write_figure, "all")),
    }
    files: dict[Path, Writer]
    if path.is_dir() or not path.suffix[1:].isalpha() or os.fspath(out).endswith(("/", os.sep)):
        files = {path / "comparison.json": _write_json, path / "returns.tex": _write_latex}
        files[path / "scores.tex"] = partial(_write_latex, scores=True)
        files |= {path / f"{name}.csv": partial(_write_table, name) for name in TABLES}
        for name in FIGURES if find_spec("matplotlib") else ():
            files |= {path / f"{name}{suffix}": partial(_write_figure, name) for suffix in _FIGURE_SUFFIXES}
    elif (suffix := path.suffix.lower()) in writers:
        files = {path: writers[suffix]}
        if suffix in _FIGURE_SUFFIXES:
            check_matplotlib()
    else:
        raise InputError(f"{path}: the name must end in {', '.join(writers)}, or in a slash for a folder.")

    for file in files:
        if blocking := next((parent for parent in file.parents if parent.is_file()), None):
            raise InputError(f"{blocking} is a file, and not a folder. Choose another --out.")
        if os.path.lexists(file) and not overwrite:
            raise InputError(f"{file} exists already, so it is kept. Pass --overwrite, or choose another --out.")
    return files


def _write_json(comparison: Comparison, path: Path) -> None:
    _write_text(strict_json(asdict(comparison), indent=2) + "\n", path)


def _write_latex(comparison: Comparison, path: Path, scores: bool = False) -> None:
    _write_text(comparison_latex(comparison, scores), path)


def _write_text(text: str, path: Path) -> None:
    with appearing_whole(path) as draft:
        draft.write_text(text, "utf-8")


def _write_table(name: TableName, comparison: Comparison, path: Path) -> None:
    from jaxrl_offline.data.io.tables.writing import write_table

    write_table(comparison.to_arrow(name), path)


def _write_figure(name: FigureName, comparison: Comparison, path: Path) -> None:
    from matplotlib import rc_context

    # Many conferences refuse the Type 3 fonts that matplotlib embeds by default.
    with appearing_whole(path) as draft, rc_context({"pdf.fonttype": 42}):
        plot_comparison(comparison, name).savefig(draft, dpi=150)
