"""The experience of a run's online agents is kept in memory, and in a file that only grows."""

import os
import zlib
from pathlib import Path

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.io.arrays import assemble
from jaxrl_offline.data.limits import check_fits_memory
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import Schema
from jaxrl_offline.data.spaces import ActionSpace, Box
from jaxrl_offline.errors import InputError

FILE = "experience.bin"


class Experience:
    """Experience is every transition that a run's agents have made, as records by step and trial.

    Args:
        width: The number of features in an observation.
        schema: What those features stand for, if that is known.
        action_space: The environment's actions.
        seeds: The number of agents.
        steps: The most steps that each will take.
    """

    def __init__(self, width: int, schema: Schema | None, action_space: ActionSpace, seeds: int, steps: int) -> None:
        self._schema, self._action_space = schema, action_space
        observation = ("<f4", (width,))
        action = ("<f4", (action_space.size,)) if isinstance(action_space, Box) else ("<i4", ())
        row = np.dtype(
            [
                ("observations", *observation),
                ("actions", *action),
                ("rewards", "<f4"),
                ("next_observations", *observation),
                ("terminated", "?"),
                ("starts_episode", "?"),
                ("checksum", "<u4"),
            ]
        )
        check_fits_memory(steps * seeds * row.itemsize, "The logs would take")
        self._rows = np.zeros((steps, seeds), row)
        self._path: Path | None = None
        self.steps = 0

    @property
    def rows(self) -> np.ndarray:
        """Return the records so far, by step and trial."""
        return self._rows[: self.steps]

    def continue_file(self, path: Path, steps: int) -> None:
        """Take back the file's first `steps` steps, and write those that follow in place of any that it has."""
        size = steps * self._rows[0].nbytes
        if size > (path.stat().st_size if path.exists() else 0):
            raise InputError(f"{path} is missing or cut off, and the run cannot resume without it. Copy it again.")
        path.touch()
        stored = np.fromfile(path, self._rows.dtype, steps * self._rows.shape[1]).reshape(steps, self._rows.shape[1])
        self.add(stored)
        if (self.rows["checksum"] != stored["checksum"]).any():
            raise InputError(f"{path} is damaged, and the run cannot resume without it. Copy it again.")
        os.truncate(path, size)
        self._path = path

    def add(self, rows: np.ndarray) -> None:
        """Append records by step and trial, each with a checksum, and write them to the file if there is one."""
        place = self._rows[self.steps : self.steps + len(rows)]
        place[:], size = rows, rows.dtype.itemsize
        checksums = [zlib.crc32(record[: size - 4]) for record in place.view("u1").reshape(-1, size)]
        place["checksum"] = np.reshape(checksums, place.shape)
        self.steps += len(rows)
        if self._path:
            with self._path.open("ab") as file:
                file.write(place.tobytes())  # `tofile` does not say that a disk is full.

    def log_of(self, rows: np.ndarray) -> ReplayBuffer:
        """Return the log of one trial's records, or of several trials' in turn. A last episode counts as cut off."""
        columns = {name: np.ascontiguousarray(rows[name]) for name in rows.dtype.names or () if name != "checksum"}
        ends = np.append(columns.pop("starts_episode")[1:], True)
        scaling = Scaling.fit(columns["observations"], columns["rewards"], self._action_space, self._schema)
        return assemble(**columns, ends=ends, scaling=scaling)

    def blank_log(self) -> ReplayBuffer:
        """Return a log of one placeholder row, which has the environment's columns and actions."""
        row = np.zeros(1, self._rows.dtype)
        row["observations"], row["terminated"] = np.nan, True
        return self.log_of(row)
