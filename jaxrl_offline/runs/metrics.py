"""The metrics file: JSON Lines, one row per trial and chunk, in order of step."""

import json
import math
import os
from pathlib import Path
from typing import Any

from jaxrl_offline.errors import InputError

Row = dict[str, Any]


def measures_in(row: Row) -> Row:
    """Without what only says whose row it is."""
    return {name: value for name, value in row.items() if name not in ("step", "trial", "seed", "status")}


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON with `null` for NaN and infinity."""

    def cleaned(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: cleaned(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [cleaned(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(cleaned(value), indent=indent, allow_nan=False)


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self, up_to_step: int) -> list[Row]:
        return self._scan(up_to_step)[0]

    def rewind(self, step: int) -> list[Row]:
        """Drop the rows after `step`, which a resumed run will write again, and return the rest."""
        rows, size = self._scan(step)
        if self.path.exists() and self.path.stat().st_size > size:
            os.truncate(self.path, size)
        return rows

    def append(self, rows: list[Row]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.writelines(strict_json(row) + "\n" for row in rows)

    def _scan(self, up_to_step: int) -> tuple[list[Row], int]:
        rows: list[Row] = []
        size = 0
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        for number, line in enumerate(lines, start=1):
            if not line.endswith(b"\n"):  # A write cut short by a kill.
                break
            try:
                row = json.loads(line)
                if row["step"] > up_to_step:
                    break
            except (ValueError, KeyError, TypeError):
                raise InputError(f"{self.path}, line {number} is not a row of metrics. Remove that line.") from None
            rows.append(row)
            size += len(line)
        return rows, size
