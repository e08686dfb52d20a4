"""These functions format the tables, numbers and phrases that all reports share."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jaxrl_offline.runs.ranking import SeedMean


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Lay rows out under a header, in right-aligned columns."""
    return columns([[cell(value) for value in row] for row in (header, *rows)], justify="right")


def columns(rows: Sequence[Sequence[str]], justify: Literal["left", "right"]) -> str:
    """Align rows of text in columns, whatever the terminal's width: a cut or wrapped number would be a wrong one."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    grid = Table.grid(*(Column(justify=justify, no_wrap=True) for _ in rows[0]), padding=(0, 2))
    for row in rows:
        grid.add_row(*map(Text, row))  # As `Text`, a user's brackets and colons are not read as markup.
    lines = Console(width=sys.maxsize, height=len(rows)).render_lines(grid, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def cell(value: object) -> str:
    """Format a value for a table: four significant digits, whole numbers from 10,000 on, and a dash for None."""
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:,.0f}" if math.isfinite(value) and abs(value) >= 9999.5 else f"{value:.4g}"
    return str(value)


def paragraphs(*parts: list[str]) -> str:
    """Join lists of lines into paragraphs, and skip the empty ones."""
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def setting_text(setting: Mapping[str, Any]) -> str:
    """Return settings as `name=value` pairs."""
    return ", ".join(f"{name}={value}" for name, value in setting.items())


def objective_text(result: Any) -> str:
    """Return the discount and horizon that a result's values are for."""
    return f"gamma {result.gamma:g}, horizon {result.horizon or 'infinite'}"


def seed_mean_line(label: str, mean: SeedMean) -> str:
    """Return a sentence with a mean over seeds, its interval, and the trials that were left out."""
    if mean.mean is None:
        return f"{label}: no seed has a value."
    line = f"{label}: {cell(mean.mean)}"
    if mean.low is None:
        line += " from one seed, so training randomness is unknown."
    else:
        line += (
            f" over {mean.seeds} seeds, 95% interval {cell(mean.low)} to {cell(mean.high)} (training randomness only)."
        )
    return line + (f" Left out: trial {', '.join(map(str, mean.left_out))}." if mean.left_out else "")
