"""A run's checkpoints, one folder per step, which orbax's `CheckpointManager` writes and prunes.

Arrays are stored by name and are tied to no device layout. A seal of checksums goes with them, so that a damaged
checkpoint is refused and never loaded as another policy.
"""

import asyncio
import errno
import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts

from jaxrl_offline.data.limits import size_text, usable_memory
from jaxrl_offline.errors import InputError, OutOfMemory, cannot_write
from jaxrl_offline.runs.migrations import with_current_names
from jaxrl_offline.trials.best import Best
from jaxrl_offline.trials.chunk import TrainState
from jaxrl_offline.trials.hosts import from_every_host, is_first_host

_ITEM = "state"
"""The folder, within a step's, that holds the arrays. Released versions put them in the step's folder itself."""
_TRASH = "discarded"
"""Old checkpoints move here before they are deleted, so that a kill cannot leave half of one under a valid name."""
_SEAL = "seal"
"""The seal is one of the arrays. Their index has checksums of its own, so damage cannot quietly drop it from there."""
_ARRAY_METADATA = "/.zarray"
_DIGEST_BYTES = hashlib.sha256().digest_size
_ORBAX_LOG = logging.getLogger("absl")


@dataclass(frozen=True)
class Seal:
    """A seal holds a checkpoint's checksums, so that any change to its arrays or to the run's files shows."""

    step: int
    arrays: int
    """The `checksum` of the other arrays."""
    metrics: int
    """The checksum of the metrics file up to this step."""
    record: str
    """The text of `run.json` when the checkpoint was written."""

    def as_array(self) -> np.ndarray:
        """Return the seal as bytes that start with their own SHA-256."""
        content = json.dumps(asdict(self)).encode()
        return np.frombuffer(hashlib.sha256(content).digest() + content, np.uint8)

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self | None:
        """Return the seal that `as_array` stored, or None if the bytes have changed."""
        digest, content = array[:_DIGEST_BYTES].tobytes(), array[_DIGEST_BYTES:].tobytes()
        return cls(**json.loads(content)) if hashlib.sha256(content).digest() == digest else None


def checksum(arrays: Mapping[str, Any]) -> int:
    """Return the sum of the SHA-256 hashes of the arrays' rows, each with its array's name, type and row number.

    Of a JAX array, only this host's shards count. As the checksum is a sum, the hosts' checksums of their own shards
    add up to that of the whole arrays, however those were divided.
    """
    total = 0
    for name, array in arrays.items():
        parts = [(0, array)]
        if isinstance(array, jax.Array):
            parts = [(shard.index[0].start or 0, shard.data) for shard in array.addressable_shards]
        for first, rows in parts:
            label = f"{name} {rows.dtype.name} {rows.shape[1:]}"
            for number, row in enumerate(np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8), first):
                digest = hashlib.sha256(f"{label} {number}".encode())
                digest.update(row.data)
                total += int.from_bytes(digest.digest())
    return total


class _Damage(Exception):
    """A checkpoint's files do not hold what was written. The message says how that shows."""


class Checkpoints:
    """This is the set of one run's checkpoints. Those from before run format 4 have no seal."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._manager: ocp.CheckpointManager | None = None

    def steps(self) -> list[int]:
        """Return the complete checkpoints, oldest first. Orbax gives a folder its final name only once it is whole."""
        try:
            found = ocp.step.standard_name_format().find_all(self.path) if self.path.is_dir() else []
            return sorted(checkpoint.step for checkpoint in found)
        except OSError as error:
            raise self._unreadable(error) from None

    def seal(self, step: int, resuming: bool = False) -> Seal | None:
        """Read a checkpoint's seal without its other arrays. `resuming` is as in `load`."""
        with self._refusing_damage(step, resuming):
            return _seal_in(self._opened(step), step)

    def load(self, step: int, template: TrainState, resuming: bool = False) -> TrainState:
        """Read NumPy arrays into the structure of `template`, whose leaves need only a shape and a type.

        The trials' best states come too, if the checkpoint has any.

        A damaged checkpoint is refused, with the way to open the newest sound one or, if `resuming`, to go on from it.
        """
        with self._refusing_damage(step, resuming):
            stored = with_current_names(self._checked_arrays(step))
        if "best.step" in stored:
            template = template.replace(best=Best.blank(len(template.failed_at), template.state))
        wanted, leaves = _by_name(template), []
        # A run opens without a user's optimiser, and then has no place for its state.
        stored = {name: array for name, array in stored.items() if name in wanted or ".optimizer_state." not in name}
        for name, leaf in wanted.items():
            # Several hosts fill their shards evenly, with rows after the last trial. `failed_at` counts the real ones.
            array = stored.get(name, np.empty(0))[: None if name == "failed_at" else leaf.shape[0]]
            if array.shape != leaf.shape or stored.keys() != wanted.keys():
                raise InputError(
                    f"{self.path / str(step)}: the checkpoint's shapes do not match the run's config. Was one replaced?"
                )
            leaves.append(array.astype(leaf.dtype, copy=False))
        return jax.tree.unflatten(jax.tree.structure(template), leaves)

    def save(self, step: int, tree: Any, keep: int, record: str, metrics: int) -> None:
        """Start writing in the background. Old checkpoints go only once newer ones are complete.

        The first host writes the NumPy arrays, and each host its own shards of the JAX arrays. `record` and `metrics`
        go into the seal.
        """
        arrays = _by_name(tree)
        own = {name: array for name, array in arrays.items() if is_first_host() or isinstance(array, jax.Array)}
        arrays[_SEAL] = Seal(step, sum(from_every_host(checksum(own))), metrics, record).as_array()
        with self._refusing_failed_writes():
            if not self._manager:
                self._manager = _manager(self.path.resolve(), keep)
                _ORBAX_LOG.addFilter(_is_news)
            self._manager.wait_until_finished()
            self.empty_trash()
            self._manager.save(step, args=ocp.args.Composite(**{_ITEM: ocp.args.PyTreeSave(arrays)}), force=True)

    def finish(self, keep: int) -> None:
        """Wait for the write in progress, and for the removal of the checkpoints that it replaces."""
        if manager := self._manager:
            self._manager = None
            try:
                with self._refusing_failed_writes():
                    manager.close()
                    self.empty_trash()
            finally:
                _ORBAX_LOG.removeFilter(_is_news)

    def empty_trash(self) -> None:
        """Delete the old checkpoints that the manager has moved aside. Only the holder of the folder may call this."""
        for trash in self.path.glob(f"*{_TRASH}") if is_first_host() else ():
            shutil.rmtree(trash)

    @contextmanager
    def _refusing_failed_writes(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            if not (cause := _system_error(error)):
                raise
            raise cannot_write(self.path, cause) from None

    def _opened(self, step: int) -> dict[str, ts.TensorStore]:
        """Open a checkpoint's arrays with TensorStore, in which orbax keeps them.

        Orbax's own reader gives up at the first error while its other reads are under way, and each of those then
        prints a traceback or aborts the process.
        """
        folder = (self.path / str(step)).resolve()
        files = {"driver": "file", "path": f"{folder / _ITEM if (folder / _ITEM).is_dir() else folder}/"}
        store = _result(ts.KvStore.open({"driver": "ocdbt", "base": files}))
        keys = [key.decode() for key in _result(store.list())]
        if not (names := [key.removesuffix(_ARRAY_METADATA) for key in keys if key.endswith(_ARRAY_METADATA)]):
            raise _Damage("it has no index of arrays")
        spec = {"driver": "zarr", "fill_missing_data_reads": False}
        arrays = {name: _result(ts.open(spec, kvstore=store / f"{name}/", read=True)) for name in names}
        if (size := sum(each.size * each.dtype.numpy_dtype.itemsize for each in arrays.values())) > usable_memory():
            raise OutOfMemory(
                f"{self.path / str(step)}: the checkpoint's arrays take {size_text(size)}, and this process may use "
                f"{size_text(usable_memory())}. Open it on a machine with more memory."
            )
        return arrays

    def _checked_arrays(self, step: int) -> dict[str, np.ndarray]:
        opened = self._opened(step)
        seal = _seal_in(opened, step)
        arrays = {name: _result(array.read()) for name, array in opened.items() if name != _SEAL}
        if seal and checksum(arrays) != seal.arrays:
            raise _Damage("its arrays do not match their checksum")
        return arrays

    def _unreadable(self, error: OSError) -> InputError:
        return InputError(f"{self.path} cannot be read: {error.strerror}.")

    def _is_sound(self, step: int) -> bool:
        try:
            self._checked_arrays(step)
        except _Damage:
            return False
        return True

    @contextmanager
    def _refusing_damage(self, step: int, resuming: bool) -> Iterator[None]:
        try:
            yield
        except OSError as error:  # Such as a lack of permission, for which nobody should remove a checkpoint.
            raise self._unreadable(error) from None
        except _Damage as damage:
            steps = self.steps()
            sound = next((each for each in reversed(steps) if each != step and self._is_sound(each)), 0)
            damaged = ", ".join(str(self.path / str(each)) for each in steps if each > sound)
            if not sound:
                way_out = f"No checkpoint is sound. Copy it again, or remove {damaged} and train again."
            elif resuming:
                way_out = (
                    f"The newest sound checkpoint is at step {sound}. To resume from it, remove {damaged} and repeat "
                    "the command."
                )
            else:
                way_out = f"The newest sound checkpoint is at step {sound}: pass --step {sound}, or copy the run again."
            raise InputError(
                f"{self.path / str(step)}: the checkpoint is cut off or damaged ({damage}). {way_out}"
            ) from None


def _seal_in(arrays: dict[str, ts.TensorStore], step: int) -> Seal | None:
    if _SEAL not in arrays:
        return None
    if not (seal := Seal.from_array(_result(arrays[_SEAL].read()))):
        raise _Damage("its checksum has changed")
    if seal.step != step:
        raise _Damage(f"it was written at step {seal.step}")
    return seal


def _result(reading: ts.Future) -> Any:
    try:
        return reading.result()
    except ValueError as error:  # TensorStore's one type for whatever is wrong with a file.
        if (cause := _system_error(error)) and cause.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EIO):
            raise cause from None
        raise _Damage("a file cannot be read") from None


def _system_error(error: BaseException | None) -> OSError | None:
    """Return what the operating system reported, which TensorStore gives only in the text of a ValueError."""
    if isinstance(error, OSError) and error.errno:
        return error
    code = re.search(r"os_error_code='(\d+)'", str(error))
    return OSError(int(code[1]), os.strerror(int(code[1]))) if code else None


def _is_news(record: logging.LogRecord) -> bool:
    """Filter out the tracebacks that orbax's threads log for a failed write, which they also pass on to be raised."""
    return not (record.exc_info and _system_error(record.exc_info[1]))


class _PatientNumpyHandler(ocp.type_handlers.NumpyHandler):
    """This handler waits for its other writes after one has failed, for which orbax has no option.

    On a full disk, each of them would otherwise print a traceback to say that orbax's event loop is closed.
    """

    async def _background_serialize(self, *arguments: Any, **options: Any) -> None:
        try:
            await super()._background_serialize(*arguments, **options)
        finally:
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)


def _manager(path: Path, keep: int) -> ocp.CheckpointManager:
    # Told which hosts take part, orbax waits for them at the coordinator, and not in a program on their devices.
    hosts = ocp.options.MultiprocessingOptions(active_processes=set(range(jax.process_count())))
    # The layout is never read back. To store it, hosts would poll for a folder, which NFS then hides for a minute.
    shards = ocp.type_handlers.ArrayHandler(array_metadata_store=None, enable_write_sharding_file=False)
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, _PatientNumpyHandler()), (jax.Array, shards))
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=True, use_zarr3=False, multiprocessing_options=hosts, type_handler_registry=registry
    )
    options = ocp.CheckpointManagerOptions(
        preservation_policy=ocp.checkpoint_managers.LatestN(keep),
        todelete_subdir=_TRASH,
        cleanup_tmp_directories=True,
        lightweight_initialize=True,  # It reads no older checkpoint's files, which may be damaged.
        multiprocessing_options=hosts,
    )
    return ocp.CheckpointManager(path, options=options, item_handlers={_ITEM: handler})


def _by_name(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }
