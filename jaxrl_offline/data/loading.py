"""Open a dataset file and hand its arrays to the reader of its layout."""

import math
import os
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import numpy as np
import psutil

from jaxrl_offline.data.buffer import DataOptions, ReplayBuffer
from jaxrl_offline.data.flat import buffer_from_flat, keys_by_role
from jaxrl_offline.errors import InputError
from jaxrl_offline.settings import validated

# Checking and converting hold up to this many copies of the arrays at once.
_WORKING_COPIES = 4


def load_dataset(
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    actions: Literal["discrete", "continuous"] | None = None,
    episode_end: Literal["terminal", "timeout"] | None = None,
    time_limit: int | None = None,
) -> ReplayBuffer:
    """Read a flat HDF5 or NPZ file, or a dictionary with the same keys."""
    options = validated(DataOptions(actions, episode_end, time_limit))
    if isinstance(source, Mapping):
        return buffer_from_flat({role: source[key] for role, key in keys_by_role(source).items()}, options)
    path = Path(source).expanduser()
    try:
        return buffer_from_flat(_read(path), options).replace(path=str(path))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def as_buffer(data: ReplayBuffer | str | os.PathLike[str], options: DataOptions | None = None) -> ReplayBuffer:
    return data if isinstance(data, ReplayBuffer) else load_dataset(data, **asdict(options or DataOptions()))


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError("this is a folder, not a dataset file." if path.is_dir() else "no such file.")
    readers = {".h5": _read_hdf5, ".hdf5": _read_hdf5, ".hdf": _read_hdf5, ".npz": _read_npz}
    reader = readers.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"not a supported kind of file. Its name must end in {', '.join(readers)}.")
    try:
        return reader(path)
    except InputError:
        raise
    except (OSError, EOFError, KeyError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot be read; it may be cut off or damaged ({error}). Copy or save it again.") from None


def _read_hdf5(path: Path) -> dict[str, Any]:
    import h5py

    with h5py.File(path, "r") as file:
        datasets = {role: file[key] for role, key in keys_by_role(file).items()}
        for dataset in datasets.values():
            if not isinstance(dataset, h5py.Dataset):
                raise InputError(f'"{dataset.name[1:]}" is a group. It must be one array with a row per step.')
        _check_fits_memory(sum(math.prod(d.shape or ()) * max(d.dtype.itemsize, 4) for d in datasets.values()))
        return {role: dataset[()] for role, dataset in datasets.items()}


def _read_npz(path: Path) -> dict[str, Any]:
    with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
        keys = keys_by_role(file)
        assert file.zip
        sizes = {member.filename.removesuffix(".npy"): member.file_size for member in file.zip.infolist()}
        _check_fits_memory(sum(sizes[key] for key in keys.values()))
        arrays = {}
        for role, key in keys.items():
            try:
                arrays[role] = file[key]
            except ValueError as error:
                raise InputError(
                    f'"{key}" is not a plain array of numbers ({error}). Pickled objects are never loaded.'
                ) from None
        return arrays


def _check_fits_memory(size: int) -> None:
    limit = psutil.virtual_memory().total // _WORKING_COPIES
    if size > limit:
        raise InputError(
            f"its arrays take {size / 1e9:,.1f} GB; the limit is a quarter of this machine's memory, "
            f"{limit / 1e9:,.1f} GB. Use fewer episodes or a larger machine."
        )
