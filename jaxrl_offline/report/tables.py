"""Plain tables and numbers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl_offline.runs.ranking import SeedMean


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Right-aligned columns, which are never wrapped or cut: a shortened number would be a wrong one."""
    cells = [[cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(text.rjust(width) for text, width in zip(row, widths, strict=True)) for row in cells)


def cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:,.0f}" if math.isfinite(value) and abs(value) >= 9999.5 else f"{value:.4g}"
    return str(value)


def paragraphs(*parts: list[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def setting_text(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in setting.items())


def objective_text(result: Any) -> str:
    return f"gamma {result.gamma:g}, horizon {result.horizon or 'infinite'}"


def seed_mean_line(label: str, mean: SeedMean) -> str:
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
