"""Write a collected log as HDF5, as a table, or as a Minari dataset."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import PLURALS, optional_columns, time_steps
from jaxrl_offline.data.io import minari_datasets
from jaxrl_offline.data.io.formats import HDF5_SUFFIXES, table_format
from jaxrl_offline.data.io.saving import appearing_whole, check_room, output_path
from jaxrl_offline.data.naming import action_names, column_names
from jaxrl_offline.data.observations.parts import by_key
from jaxrl_offline.errors import InputError

_HDF5_ARRAY_BYTES = 4096
"""This is more than HDF5 adds to each array. Minari stores each episode's arrays apart."""


@dataclass(frozen=True)
class Destination:
    """A destination is the path to which a log will be written, with its id if it is a Minari dataset."""

    path: Path
    minari_id: str | None = None

    @classmethod
    def of(cls, name: str | os.PathLike[str]) -> Self:
        """Check a dataset's name, before the collecting that can take long. A dataset is never overwritten."""
        path, text = output_path(name), os.fspath(name)
        if minari_datasets.is_id(text) and not ("/" in text and Path(path.parts[0]).is_dir()):
            destination = cls(minari_datasets.folder_of(text), text)
        elif minari_datasets.is_id(path.name):
            destination = cls(path, _id_of_folder(path))
        elif table_format(path):
            from jaxrl_offline.data.io.tables.writing import check_table_name

            check_table_name(path)
            destination = cls(path)
        elif path.suffix.lower() in HDF5_SUFFIXES:
            destination = cls(path)
        else:
            raise InputError(
                f"{path}: a dataset's name must end in .h5, .parquet, .csv, .tsv or .jsonl, or in a version such as "
                "-v0 for a Minari dataset."
            )
        if destination.path.exists():
            raise InputError(f"{destination.path} exists already. Choose another --out, or remove it first.")
        return destination

    def check_holds_images(self) -> None:
        """Refuse a format that has no place for images."""
        if not self.minari_id and table_format(self.path):
            raise InputError(f"{self.path}: a table cannot hold images. Give a name that ends in .h5, or a Minari id.")

    def write(self, buffer: ReplayBuffer, env: Any) -> None:
        """Write a log of `env`, which must hold only numbers, and every next observation."""
        if self.minari_id:
            arrays_per_episode = 8 + len(jax.tree.leaves(env.observation_space.sample()))
            _check_room_for_hdf5(buffer, self.path, arrays=buffer.episodes * arrays_per_episode)
            minari_datasets.write_minari(buffer, self.path, self.minari_id, env)
        elif table_format(self.path):
            from jaxrl_offline.data.io.tables.writing import write_table

            write_table(_table_columns(buffer), self.path)
        else:
            _check_room_for_hdf5(buffer, self.path, arrays=16)
            _write_hdf5(buffer, self.path)


def _check_room_for_hdf5(buffer: ReplayBuffer, path: Path, arrays: int) -> None:
    """Make sure of the room first, because HDF5 may crash the process when a write fails."""
    observed = sum(
        array.size * (2 if array.dtype == np.uint8 else 12) for array in jax.tree.leaves(buffer.observations)
    )
    check_room(path, observed + 12 * (buffer.actions.size + 4 * buffer.steps) + (arrays + 4) * _HDF5_ARRAY_BYTES)


def _id_of_folder(path: Path) -> str:
    root = minari_datasets.folder_of("").resolve()
    return path.resolve().relative_to(root).as_posix() if path.resolve().is_relative_to(root) else path.name


def _truncated(buffer: ReplayBuffer) -> np.ndarray:
    truncated = np.zeros(buffer.steps, bool)
    truncated[buffer.last_rows] = ~buffer.terminated[buffer.last_rows]
    return truncated


def _table_columns(buffer: ReplayBuffer) -> dict[str, np.ndarray]:
    names = column_names(buffer.scaling)
    return {
        "episode": np.repeat(np.arange(buffer.episodes), buffer.episode_lengths),
        "step": time_steps(buffer),
        **dict(zip(names, buffer.observations.T, strict=True)),
        **dict(zip(action_names(buffer.scaling), buffer.actions.reshape(buffer.steps, -1).T, strict=True)),
        "reward": buffer.rewards,
        **{f"next_{name}": values for name, values in zip(names, buffer.next_observations.T, strict=True)},
        "terminated": buffer.terminated.astype(np.int8),
        "truncated": _truncated(buffer).astype(np.int8),
        **optional_columns(buffer),
        "discrete_action": np.full(buffer.steps, buffer.action_space.kind == "discrete", np.int8),
    }


def _write_hdf5(buffer: ReplayBuffer, path: Path) -> None:
    import h5py

    with appearing_whole(path) as draft, h5py.File(draft, "w") as file:
        for name, seen in (("observations", buffer.observations), ("next_observations", buffer.next_observations_at())):
            file.update({f"{name}/{key}" if key else name: array for key, array in by_key(seen).items()})
        file.update(actions=buffer.actions, rewards=buffer.rewards)
        for role, values in optional_columns(buffer).items():
            file[PLURALS[role]] = values.astype(bytes) if role == "regime" else values
        file.update(terminals=buffer.terminated, timeouts=_truncated(buffer))
        file["discrete_action"] = buffer.action_space.kind == "discrete"
