"""A run's folder: recognising one, and claiming it for writing."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from jaxrl_offline.data.saving import output_path
from jaxrl_offline.errors import InputError
from jaxrl_offline.runs.checkpoints import Checkpoints
from jaxrl_offline.runs.hosts import from_every_host, hosts_agree_on, is_first_host
from jaxrl_offline.runs.metrics import MetricsFile, Row, strict_json
from jaxrl_offline.runs.record import FORMAT_VERSION, RunRecord

logger = logging.getLogger(__name__)

RECORD = "run.json"
_LOCK = "run.lock"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.metrics = MetricsFile(self.path / "metrics.jsonl")

    @classmethod
    def for_output(cls, out: str | os.PathLike[str] | None) -> Self | None:
        """Return the folder that `out` names, or None if nothing is to be saved."""
        return None if out is None else cls(output_path(out))

    def holds_a_run(self) -> bool:
        return (self.path / RECORD).is_file()

    def read_record(self) -> RunRecord:
        file = self.path / RECORD
        if not self.holds_a_run():
            cause = f"it has no {RECORD}" if self.path.exists() else "no such folder"
            raise InputError(f"{self.path} is not a run: {cause}. Give the folder that was --out when training.")
        try:
            content = TypeAdapter(dict[str, Any]).validate_json(file.read_bytes())
            if content["format_version"] <= FORMAT_VERSION:
                return TypeAdapter(RunRecord).validate_python(content)
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{file} is cut off, damaged or not a record of a run. Copy it again.") from None
        raise InputError(
            f"{self.path} has format version {content['format_version']}, and this jaxrl-offline reads up to "
            f"{FORMAT_VERSION}. Upgrade jaxrl-offline."
        )

    @contextmanager
    def writing(self, record: RunRecord) -> Iterator[None]:
        """Hold the folder for `record`'s run, which must be new there or the one that it already holds."""
        self.stored_record_matching(record)  # Before the lock, so that a refused folder gains no file.
        settings = replace(record.settings, trials_at_once=None)
        if not hosts_agree_on((record.identity(), settings, record.data.fingerprint)):
            raise InputError("The hosts differ in their settings or data. Give them all one command and one log.")
        with self._claimed(record) if is_first_host() else nullcontext():
            from_every_host(0)  # The others look only once the first has written.
            if not all(from_every_host(self.holds_a_run())) or not hosts_agree_on(self.latest_step()):
                raise InputError(f"The hosts do not see the same {self.path}. Put --out on a file system they share.")
            yield

    def latest_step(self) -> int:
        """Of the newest checkpoint, or 0."""
        return max(self.checkpoints.steps(), default=0)

    def rewind_metrics(self, step: int) -> list[Row]:
        return self.metrics.rewind(step) if is_first_host() else self.metrics.read(step)

    def append_metrics(self, rows: list[Row]) -> None:
        if is_first_host():
            self.metrics.append(rows)

    @contextmanager
    def _claimed(self, record: RunRecord) -> Iterator[None]:
        lock = FileLock(self.path / _LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"{self.path} is being written by another process. Stop it or wait for it.") from None
        except OSError as error:
            raise InputError(f"{self.path} cannot be written: {error.strerror}. Choose another --out.") from None
        try:
            stored = self.stored_record_matching(record)
            if stored and stored.versions != record.versions:
                logger.warning("%s was written with other library versions: %s.", self.path, stored.versions)
            if stored is None or self.latest_step() < (record.settings.steps or 0):
                self.write_json(RECORD, asdict(record))
            yield
        finally:
            lock.release()

    def stored_record_matching(self, record: RunRecord) -> RunRecord | None:
        """The folder's record, or None if it is free. Refuses a folder that holds anything but `record`'s run."""
        if self.holds_a_run():
            stored = self.read_record()
            if conflict := stored.conflict_with(record):
                raise InputError(f"{self.path} holds a run with {conflict}. Repeat that run, or choose another --out.")
            return stored
        self.check_free()
        return None

    def check_free(self) -> None:
        own_files = {_LOCK, _draft_of(RECORD)}
        if self.path.is_file() or any(entry.name not in own_files for entry in self.path.glob("*")):
            raise InputError(f"{self.path} exists and is not a run. Choose a new or empty folder for --out.")

    def write_json(self, name: str, content: Any) -> None:
        """Replace a file in one move, so that a kill leaves the old version or the new one."""
        if not is_first_host():
            return
        draft = self.path / _draft_of(name)
        with draft.open("w", encoding="utf-8") as file:
            file.write(strict_json(content, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / name)


def _draft_of(name: str) -> str:
    return f"{name}.draft"
