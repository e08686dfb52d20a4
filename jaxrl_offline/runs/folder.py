"""A run's folder: recognising one, and claiming it for writing."""

import logging
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

import jax
from pydantic import Field, TypeAdapter
from pydantic_core import from_json

from jaxrl_offline.data.io.saving import inherit_permissions, output_path
from jaxrl_offline.errors import InputError, OutOfMemory, cannot_write, refusing_a_full_disk
from jaxrl_offline.runs.checkpoints import Checkpoints
from jaxrl_offline.runs.locking import LOCK_FILES, FolderLock
from jaxrl_offline.runs.metrics import MetricsFile, strict_json
from jaxrl_offline.runs.record import FORMAT_VERSION, RunRecord
from jaxrl_offline.trials.chunk import Row
from jaxrl_offline.trials.hosts import from_every_host, is_first_host, on_first_host

logger = logging.getLogger(__name__)

RECORD = "run.json"
STUDY = "study.json"
_DRAFTS = "drafts"
_REPLACEMENT = "replacement"
"""A folder of files that are to replace the run's own. Until each has been moved up, it is read in their place."""
MAX_RECORD_BYTES = 50 * 10**6
MAX_RECORD_VALUES = 500_000
NFS_CACHE_SECONDS = 65
"""By default, NFS trusts what it knows of a folder for up to 60 seconds (`acdirmax` in nfs(5))."""


@dataclass(frozen=True)
class _Study:
    runs: list[Annotated[str, Field(pattern=r"^[\w-]+(/[\w-]+)?$")]]
    """The pattern keeps a stranger's list from naming a folder outside the study."""


class RunFolder:
    """A run folder holds one run's record, metrics and checkpoints, or else the runs of a study."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._locate_files()
        self._lock = FolderLock(self.path)
        self._held_for = ""

    @classmethod
    def for_output(cls, out: str | os.PathLike[str] | None) -> Self | None:
        """Return the folder that `out` names, or None if nothing is to be saved."""
        return None if out is None else cls(output_path(out))

    def holds_a_run(self) -> bool:
        """Return whether the folder has a record."""
        return (self.path / RECORD).is_file()

    def read_record(self) -> RunRecord:
        """Read `run.json`, and refuse one that is damaged or from a newer version."""
        return self._parsed(self._record_text())

    def earlier_record(self) -> RunRecord | None:
        """Return the record of the run that is to be continued here, if there is one. Every host must call this.

        Only the first host looks, because NFS remembers for up to a minute that a file was not found.
        """
        text = on_first_host(lambda: self._record_text() if self.holds_a_run() else None)
        return None if text is None else self._parsed(text)

    def earlier_record_unless_free(self) -> RunRecord | None:
        """Return `earlier_record`, but refuse a folder that holds other files and no run, before slow work begins."""
        if (record := self.earlier_record()) is None:
            on_first_host(self.check_free)
        return record

    @contextmanager
    def writing(self, record: RunRecord) -> Iterator[None]:
        """Hold the folder for `record`'s run, which must be new there or the one that it already holds."""
        record.check_same_on_all_hosts()
        self._held_for = strict_json(asdict(record))
        with refusing_a_full_disk(self.path), ExitStack() as held:
            on_first_host(lambda: held.enter_context(self._claimed(record)))
            self._locate_files()
            if jax.process_count() > 1:
                self._check_hosts_share_it()
            yield

    @contextmanager
    def replacing(self, record: RunRecord, job: str) -> Iterator[tuple["RunFolder", "RunFolder"]]:
        """Yield a held draft of `record`'s run and a spare folder, and then put the draft in this run's place.

        This folder must be held. A kill leaves either run whole, and the same `job` then finds both folders again.
        """
        drafts = self.path / _DRAFTS
        for abandoned in set(drafts.glob("*")) - {drafts / job}:
            shutil.rmtree(abandoned)
        draft = RunFolder(drafts / job / "draft")
        with draft.writing(record):
            yield draft, RunFolder(drafts / job / "spare")
            draft.write_json(RECORD, asdict(record))
        for entry in draft.path.iterdir():
            if entry.name in LOCK_FILES:
                entry.unlink()
            elif (replaced := self.path / entry.name).is_dir():
                shutil.copymode(replaced, entry)
            else:
                inherit_permissions(entry, replaced)
        draft.path.rename(self.path / _REPLACEMENT)
        self._finish_replacing()

    def latest_step(self) -> int:
        """Return the step of the newest checkpoint, or 0."""
        return max(self.checkpoints.steps(), default=0)

    def record_and_metrics(self, step: int, resuming: bool = False) -> tuple[RunRecord, list[Row]]:
        """Return the record and the metrics that go with a checkpoint, after checking both against its seal.

        A policy is its arrays and also its settings, labels and columns, so those must be as they were in training.
        """
        record, seal = self.read_record(), self.checkpoints.seal(step, resuming)
        rows = self.metrics.read(step)
        if not seal:
            return record, rows
        sealed = self._parsed(seal.record)
        if conflict := sealed.conflict_in_config(record):
            raise InputError(
                f"{self.path / RECORD} has changed, or belongs to another run: the checkpoint at step {step} holds a "
                f"run with {conflict}. Copy {RECORD} again."
            )
        if seal.metrics != self.metrics.checksum:
            changed = f"{self.metrics.path} has changed since the checkpoint at step {step} was written"
            if record.target is not None:
                raise InputError(f"{changed}, and FQE's estimate rests on it. Copy it again, or choose another --out.")
            logger.warning("%s. The policies are sound, but the metrics and the status `diverged` may not be.", changed)
        data = sealed.data
        if record.online is not None:  # The episodes of a growing log are known only after its last checkpoint.
            data = replace(data, fingerprint=record.data.fingerprint, sketch=record.data.sketch)
        return replace(record, data=data, source=sealed.source), rows

    def resume(self, template: Any) -> tuple[int, Any, list[Row]]:
        """Return the latest checkpoint's step, arrays and metrics, and drop any later metrics. A new run has none."""
        step, saved = self.latest_step(), bool(self.checkpoints.steps())  # A warm start may have one at step 0.
        rows = self.record_and_metrics(step, resuming=True)[1] if saved and self._held_for else self.metrics.read(step)
        stored = self.checkpoints.load(step, template, resuming=True) if saved else None
        if is_first_host():
            self.metrics.drop_unread()
        return step, stored, rows

    def save_checkpoint(self, step: int, arrays: Any, keep: int) -> None:
        """Start writing a checkpoint that is sealed with the record and the metrics so far. The folder must be held."""
        self.checkpoints.save(step, arrays, keep, self._held_for, self.metrics.checksum)

    def append_metrics(self, rows: list[Row]) -> None:
        """Add rows to the metrics file. The folder must be held."""
        if is_first_host():
            self._lock.check_still_held()
            self.metrics.append(rows)

    def stored_record_matching(self, record: RunRecord) -> RunRecord | None:
        """Return the folder's record, or None if it is free. Refuse one that holds anything but `record`'s run."""
        if self.holds_a_run():
            stored = self.read_record()
            if conflict := stored.conflict_with(record):
                raise InputError(f"{self.path} holds a run with {conflict}. Repeat that run, or choose another --out.")
            return stored
        self.check_free()
        return None

    def check_free(self) -> None:
        """Refuse a folder that holds files which no run wrote."""
        own_files = {*LOCK_FILES, _draft_of(RECORD), _draft_of(STUDY)}
        if self.holds_a_study():
            raise InputError(f"{self.path} holds a study. Repeat the command that made it, or choose another --out.")
        if self.path.is_file() or any(entry.name not in own_files for entry in self.path.glob("*")):
            raise InputError(f"{self.path} exists and is not a run. Choose a new or empty folder for --out.")

    def holds_a_study(self) -> bool:
        """Return whether the folder lists the runs of a study."""
        return (self.path / STUDY).is_file()

    def runs_of_study(self) -> list[str]:
        """Return the folders, within this one, of all the runs that its study has been asked for."""
        if not self.holds_a_study():
            return []
        try:
            return TypeAdapter(_Study).validate_json((self.path / STUDY).read_bytes()).runs
        except (OSError, ValueError):
            raise InputError(f"{self.path / STUDY} is damaged or cannot be read. Copy it again.") from None

    def check_free_for_a_study(self) -> None:
        """Refuse a folder that holds anything but a study."""
        if self.holds_a_run():
            raise InputError(f"{self.path} holds one run, and a study needs a folder of its own. Choose another --out.")
        if not self.holds_a_study():
            self.check_free()

    def add_to_study(self, runs: list[str]) -> None:
        """List these runs in the folder's study, beside those that it has."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise cannot_write(self.path, error) from None
        self.write_json(STUDY, asdict(_Study(list(dict.fromkeys(self.runs_of_study() + runs)))))

    def write_json(self, name: str, content: Any) -> None:
        """Replace a file in one move, so that a kill leaves the old version or the new one."""
        if not is_first_host():
            return
        path, draft = self.path / name, self.path / _draft_of(name)
        try:
            draft.unlink(missing_ok=True)
            draft.touch(0o600 if path.exists() else 0o666)
            with draft.open("w", encoding="utf-8") as file:
                file.write(strict_json(content, indent=2) + "\n")
                file.flush()
                os.fsync(file.fileno())
            inherit_permissions(draft, path)
            draft.replace(path)
        except OSError as error:
            raise cannot_write(path, error) from None

    @contextmanager
    def _claimed(self, record: RunRecord) -> Iterator[None]:
        self.stored_record_matching(record)  # Before the lock, so that a refused folder gains no file.
        with self._lock.held():
            self._finish_replacing()
            stored = self.stored_record_matching(record)
            if stored and stored.versions != record.versions:
                logger.warning("%s was written with other library versions: %s.", self.path, stored.versions)
            if stored is None or self.latest_step() < (record.settings.steps or 0):
                self.write_json(RECORD, asdict(record))
            self.checkpoints.empty_trash()
            try:
                yield
            except OutOfMemory:
                if stored is None and not self.latest_step():
                    self._empty()
                raise

    def _current(self, name: str) -> Path:
        waiting = self.path / _REPLACEMENT / name
        return waiting if os.access(waiting, os.F_OK) else self.path / name

    def _locate_files(self) -> None:
        self.checkpoints = Checkpoints(self._current("checkpoints"))
        self.metrics = MetricsFile(self._current("metrics.jsonl"))

    def _finish_replacing(self) -> None:
        """Move the files of a replacement into place, if there is one. The folder must be held."""
        if not (replacement := self.path / _REPLACEMENT).is_dir():
            return
        for entry in replacement.iterdir():
            if (replaced := self.path / entry.name).is_dir():
                shutil.rmtree(replaced)
            entry.replace(replaced)
        shutil.rmtree(self.path / _DRAFTS, ignore_errors=True)
        replacement.rmdir()
        self._locate_files()

    def _empty(self) -> None:
        """Remove a run that could not start, so that the folder takes the same command with smaller settings."""
        for entry in self.path.iterdir():
            if entry.name not in LOCK_FILES:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    def _check_hosts_share_it(self) -> None:
        """Refuse separate copies of the folder, in each of which a checkpoint would lack the other hosts' shards."""

        def prepare() -> tuple[str, int]:
            # The others look for nothing that is yet to come, or NFS would remember it as missing.
            self.checkpoints.path.mkdir(exist_ok=True)
            self.metrics.path.touch()
            (self.path / (name := f".host-check-{uuid.uuid4().hex}")).touch()
            return name, self.latest_step()

        name, step = on_first_host(prepare)
        marker, deadline = self.path / name, time.monotonic() + NFS_CACHE_SECONDS

        def in_sight() -> bool:
            return marker.exists() and self.holds_a_run() and self.latest_step() == step

        if not in_sight():
            logger.warning("Waiting up to %d seconds for %s to show on this host.", NFS_CACHE_SECONDS, self.path)
        while not in_sight() and time.monotonic() < deadline:
            time.sleep(0.5)
        shared = all(from_every_host(in_sight()))
        on_first_host(marker.unlink)
        if not shared:
            raise InputError(f"The hosts do not see the same {self.path}. Put --out on a file system they share.")

    def _record_text(self) -> str:
        if not self.holds_a_run():
            if runs := self.runs_of_study():
                raise InputError(
                    f"{self.path} is a study of {len(runs)} run(s), which compare takes whole. Here, give one of them, "
                    f"such as {self.path / runs[0]}."
                )
            cause = f"it has no {RECORD}" if self.path.exists() else "no such folder"
            raise InputError(f"{self.path} is not a run: {cause}. Give the folder that was --out when training.")
        try:
            with self._current(RECORD).open("rb") as file:
                content = file.read(MAX_RECORD_BYTES + 1)
            return content.decode()
        except OSError as error:
            raise InputError(f"{self.path / RECORD} cannot be read: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise self._damaged() from None

    def _parsed(self, text: str) -> RunRecord:
        # Counted before parsing, as a value takes a hundred times as much memory as its text.
        if len(text) > MAX_RECORD_BYTES or sum(map(text.count, ",[{")) > MAX_RECORD_VALUES:
            raise InputError(
                f"{self.path / RECORD} is not a record of a run, which has at most {MAX_RECORD_BYTES // 10**6} MB and "
                f"{MAX_RECORD_VALUES:,} values. Copy it again."
            )
        try:
            content = TypeAdapter(dict[str, Any]).validate_python(from_json(text))
            version = TypeAdapter(int).validate_python(content.get("format_version"))
            record = TypeAdapter(RunRecord).validate_python(content) if version <= FORMAT_VERSION else None
        except ValueError:
            raise self._damaged() from None
        if record is None:
            raise InputError(
                f"{self.path} has format version {version}, and this jaxrl-offline reads up to {FORMAT_VERSION}. "
                "Upgrade jaxrl-offline."
            )
        if not record.is_complete():
            raise self._damaged()
        return record

    def _damaged(self) -> InputError:
        return InputError(f"{self.path / RECORD} is cut off, damaged or not a record of a run. Copy it again.")


def _draft_of(name: str) -> str:
    return f"{name}.draft"
