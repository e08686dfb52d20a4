"""Orbax checkpoints, one folder per step. Arrays are stored by name and are tied to no device layout."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxrl_offline.errors import InputError
from jaxrl_offline.runs.hosts import is_first_host

Tree = TypeVar("Tree")


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._writer: ocp.AsyncCheckpointer | None = None

    def steps(self) -> list[int]:
        """Complete checkpoints, oldest first. Orbax gives a folder its final name only once it is whole."""
        return sorted(int(entry.name) for entry in self.path.glob("*") if entry.name.isdecimal())

    def load(self, step: int, template: Tree) -> Tree:
        """Read NumPy arrays into the structure of `template`, whose leaves need only a shape and a type."""
        wanted = {name: np.empty(leaf.shape, leaf.dtype) for name, leaf in _by_name(template).items()}
        as_numpy = {name: ocp.RestoreArgs(np.ndarray, array.dtype) for name, array in wanted.items()}
        folder = self.path / str(step)
        try:
            with _checkpointer([jax.process_index()]) as reader:
                stored = reader.restore(folder.resolve(), args=ocp.args.PyTreeRestore(wanted, as_numpy))
        except Exception as error:  # Orbax wraps read failures in a bare Exception.
            raise InputError(
                f"{folder}: the checkpoint cannot be read; it may be cut off or damaged ({str(error)[:100]}...). "
                "Copy it again, or move it away to fall back on an earlier one."
            ) from None
        # Several hosts fill their shards evenly, with rows after the last trial. `failed_at` counts the real ones.
        stored |= {name: stored[name][: len(array)] for name, array in wanted.items() if name != "failed_at"}
        if any(stored[name].shape != array.shape for name, array in wanted.items()):
            raise InputError(f"{folder}: the checkpoint's shapes do not match the run's config. Was one replaced?")
        return jax.tree.unflatten(jax.tree.structure(template), [stored[name] for name in wanted])

    def save(self, step: int, arrays: Any, keep: int) -> None:
        """Start writing in the background. Old checkpoints go only once newer ones are complete.

        The first host writes the NumPy arrays, and each host its own shards of the JAX arrays.
        """
        self._writer = self._writer or _checkpointer(range(jax.process_count()))
        self._writer.wait_until_finished()
        self._prune(keep)
        self._writer.save((self.path / str(step)).resolve(), args=ocp.args.PyTreeSave(_by_name(arrays)))

    def finish(self, keep: int) -> None:
        """Wait for the write in progress."""
        if self._writer:
            self._writer.close()
            self._writer = None
            self._prune(keep)

    def _prune(self, keep: int) -> None:
        if not is_first_host():
            return
        for step in self.steps()[:-keep]:
            # Renamed first, so that a kill cannot leave half a checkpoint under a valid name.
            (self.path / str(step)).rename(self.path / f"{step}.discarded")
        for leftover in [*self.path.glob("*.discarded"), *self.path.glob(f"*{ocp.utils.TMP_DIR_SUFFIX}*")]:
            shutil.rmtree(leftover)


def _checkpointer(hosts: Sequence[int]) -> ocp.AsyncCheckpointer:
    # Told which hosts take part, orbax waits for them at the coordinator, and not in a program on their devices.
    options = ocp.options.MultiprocessingOptions(primary_host=hosts[0], active_processes=set(hosts))
    # The layout is never read back. To store it, hosts would poll for a folder, which NFS then hides for a minute.
    shards = ocp.type_handlers.ArrayHandler(array_metadata_store=None, enable_write_sharding_file=False)
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler()), (jax.Array, shards)
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options, type_handler_registry=registry)
    return ocp.AsyncCheckpointer(handler, multiprocessing_options=options)


def _by_name(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }
