"""The metrics file: JSON Lines, one row per trial and chunk, in order of step."""

import json
import math
import os
import zlib
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from jaxrl_offline.errors import InputError
from jaxrl_offline.trials.chunk import Row

MAX_ROW_BYTES = 10**6


def measures_in(row: Row) -> Row:
    """Return a row's numbers, without what only says whose row it is. The file's `null` is NaN again."""
    return {
        name: math.nan if value is None else value
        for name, value in row.items()
        if name not in ("step", "trial", "seed", "status")
    }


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
    """A run's metrics file. `checksum` is the CRC-32 of the rows that were last read, and of those appended since."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checksum = self._size = 0

    def read(self, up_to_step: int) -> list[Row]:
        """Return the rows up to a step, without a last line that a kill cut short."""
        rows: list[Row] = []
        self.checksum = self._size = 0
        if not self.path.is_file():
            return rows
        with self.path.open("rb") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_ROW_BYTES), b""), start=1):
                if not line.endswith(b"\n") and len(line) < MAX_ROW_BYTES:  # A write cut short by a kill.
                    break
                if not (row := _parsed_row(line)):
                    raise InputError(f"{self.path}, line {number} is not a row of metrics. Remove that line.")
                if row["step"] > up_to_step:
                    break
                if rows and (row["step"], row["trial"]) <= (rows[-1]["step"], rows[-1]["trial"]):
                    raise InputError(
                        f"{self.path}, lines {number - 1} and {number} are not in order of step and trial. Copy the "
                        "file again, or remove the line that is out of place."
                    )
                rows.append(row)
                self._count(line)
        return rows

    def drop_unread(self) -> None:
        """Cut off what follows the rows that were read, which a resumed run will write again."""
        if self.path.exists() and self.path.stat().st_size > self._size:
            os.truncate(self.path, self._size)

    def rewrite(self, rows: list[Row]) -> None:
        """Make these the file's only rows."""
        self.checksum = self._size = 0
        self.drop_unread()
        self.append(rows)

    def append(self, rows: list[Row]) -> None:
        """Add rows to the end of the file."""
        lines = [f"{strict_json(row)}\n".encode() for row in rows]
        with self.path.open("ab") as file:
            file.writelines(lines)
        for line in lines:
            self._count(line)

    def _count(self, line: bytes) -> None:
        # Without the line's ending, which a copy to another system may change.
        self.checksum, self._size = zlib.crc32(line.rstrip(), self.checksum), self._size + len(line)


def _parsed_row(line: bytes) -> Row | None:
    try:
        row = from_json(line)  # Unlike `json`, it refuses deep nesting before the stack runs out.
    except ValueError:
        return None
    if not (isinstance(row, dict) and isinstance(row.get("step"), int) and isinstance(row.get("trial"), int)):
        return None
    numbers = all(isinstance(value, int | float | None) for name, value in row.items() if name != "status")
    return row if numbers and isinstance(row.get("status", ""), str) else None
