"""Read HDF5, NPZ and NPY files into the arrays of the flat layout. Nothing here unpickles."""

import math
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from jaxrl_offline.data.io import columns
from jaxrl_offline.data.io.flat_layout import end_to_end, keys_by_role, role_of
from jaxrl_offline.data.io.formats import check_zip_method, reading_bytes
from jaxrl_offline.data.limits import check_expansion, check_fits_memory
from jaxrl_offline.errors import InputError

_BCQ_ROLES = {
    "next_state": "next_observations",
    "state": "observations",
    "action": "actions",
    "reward": "rewards",
    "not_done": "terminated",
}
_BCQ_PARTS = (*_BCQ_ROLES, "ptr")
_MAY_HAVE_PARTS = ("observations", "next_observations")
_D3RLPY_KEY = re.compile(r"num_episodes|(observations|actions|rewards|terminated)(_\d+){1,2}")


def read_hdf5(path: Path) -> dict[str, Any]:
    """Return the arrays of a flat HDF5 file, or of one that d3rlpy 2 dumped, by role."""
    import h5py

    with reading_bytes():
        file = h5py.File(path, "r")
    with file:
        with reading_bytes():
            names = list(file)
        if "num_episodes" in names and "columns" in names:
            return _read_d3rlpy_dump(_read_datasets(file, [name for name in names if _D3RLPY_KEY.fullmatch(str(name))]))
        with reading_bytes():
            names = [path for name in names for path in _paths_in(file, name)]
        keys = _keys_with_parts(names)
        return _by_role(keys, _read_datasets(file, list(keys)))


def check_hdf5_size(file: Any, keys: Iterable[str]) -> None:
    """Refuse those of an h5py file's arrays, unread, that are too large for the memory or for the file."""
    import h5py

    with reading_bytes():
        datasets = (item for key in keys if isinstance(item := file[key], h5py.Dataset))
        layouts = [(each.shape or (), each.chunks or (), each.dtype, each.id.get_storage_size()) for each in datasets]
        file_size = file.id.get_filesize()
    # A chunk is unpacked whole, however little of it the dataset uses.
    size = sum(max(_size_of(shape, dtype), math.prod(chunk) * dtype.itemsize) for shape, chunk, dtype, _ in layouts)
    check_fits_memory(size)
    check_expansion(size, min(sum(stored for *_, stored in layouts), file_size))


def read_npz(path: Path) -> dict[str, Any]:
    """Return the arrays of an NPZ file by role."""
    with reading_bytes():
        archive = zipfile.ZipFile(path)
    with archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        keys = _keys_with_parts(list(members))
        used = {key: members[key] for key in keys}
        for member in used.values():
            check_zip_method(member)
        openers = {key: (member.filename, partial(archive.open, member)) for key, member in used.items()}
        stored = min(sum(each.compress_size for each in used.values()), path.stat().st_size)
        return _by_role(keys, _read_npy_files(openers, stored))


def bcq_prefix(path: Path) -> Path | None:
    """Return what the files of a BCQ buffer start with, or None if the path names no such buffer.

    The path may be that prefix, one of the files, or a folder that holds one buffer.
    """
    if path.is_dir():
        found = sorted(path.glob("*_not_done.npy"))
        if len(found) > 1:
            raise InputError(f"this folder holds several BCQ buffers. Name a file of one, such as {found[0].name}.")
        return bcq_prefix(found[0]) if found else None
    for part in _BCQ_PARTS:
        if path.name.endswith(f"_{part}.npy") and path.exists():
            return path.parent / path.name.removesuffix(f"_{part}.npy")
    return path if Path(f"{path}_reward.npy").is_file() else None


def read_bcq_buffer(prefix: Path) -> dict[str, Any]:
    """Return the arrays of a buffer that the BCQ authors' code saved, by role and in the order of time."""
    files = {part: Path(f"{prefix}_{part}.npy") for part in _BCQ_PARTS}
    for file in files.values():
        if not file.is_file():
            raise InputError(f"{file.name} is missing. A BCQ buffer is six files: {', '.join(_BCQ_PARTS)}.")
    openers = {part: (file.name, partial(file.open, "rb")) for part, file in files.items()}
    parts = _read_npy_files(openers, sum(file.stat().st_size for file in files.values()))
    pointer = parts.pop("ptr")
    if pointer.size != 1 or pointer.dtype.kind not in "iuf" or not 0 <= pointer.item() < 2**63:
        raise InputError(f"{files['ptr'].name} must hold one number, the row that would be written next.")
    parts = {part: columns.numbers(part, values) for part, values in parts.items()}
    # A full buffer overwrites its oldest rows, so that time starts at the pointer.
    oldest = int(pointer.item())
    is_unfilled = oldest > 0 and not any(values[oldest:].any() for values in parts.values())
    parts["not_done"] = ~columns.flags("not_done", parts["not_done"])
    if is_unfilled:  # Rows that were never written are left as zeros, and not as terminations.
        parts["not_done"][oldest:], oldest = False, 0
    return {role: np.roll(parts[part], -oldest, axis=0) for part, role in _BCQ_ROLES.items()}


def _paths_in(file: Any, key: str) -> list[str]:
    """Return the paths of the arrays in a group of observations, or else the key itself, unopened."""
    import h5py

    if role_of(key) not in _MAY_HAVE_PARTS or not isinstance(group := file[key], h5py.Group):
        return [key]
    inner: list[str] = []
    group.visit(inner.append)
    return [f"{key}/{path}" for path in inner if isinstance(group[path], h5py.Dataset)] or [key]


def _keys_with_parts(keys: Sequence[str]) -> dict[str, str]:
    """Return the role of each key that is to be read. The parts of a dictionary have keys such as "obs/camera"."""

    def owner(key: str) -> str:
        first = str(key).partition("/")[0]
        return first if role_of(first) in _MAY_HAVE_PARTS and first not in keys else key

    roles = {key: role for role, key in keys_by_role(dict.fromkeys(map(owner, keys))).items()}
    return {key: roles[owner(key)] for key in keys if owner(key) in roles}


def _by_role(roles: Mapping[str, str], arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, role in roles.items():
        if part := key.partition("/")[2]:
            found.setdefault(role, {})[part.replace("/", "_")] = arrays[key]
        else:
            found[role] = arrays[key]
    return found


def _read_datasets(file: Any, keys: Sequence[str]) -> dict[str, np.ndarray]:
    import h5py

    with reading_bytes():
        datasets = {key: file[key] for key in keys}
    for key, dataset in datasets.items():
        if not isinstance(dataset, h5py.Dataset):
            raise InputError(f'"{key}" is a group. It must be one array with a row per step.')
    check_hdf5_size(file, keys)
    with reading_bytes():
        return {key: dataset[()] for key, dataset in datasets.items()}


def _read_npy_files(files: Mapping[str, tuple[str, Callable[[], Any]]], stored: int) -> dict[str, np.ndarray]:
    """Read arrays, each given as its name and a function that opens it, once their headers show that they fit."""
    size = 0
    for name, opener in files.values():
        with reading_bytes(), opener() as stream:
            is_first_version = npy.read_magic(stream) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(stream)
        if dtype.hasobject:
            raise InputError(
                f'"{name.removesuffix(".npy")}" is not a plain array of numbers. Pickled objects are never loaded.'
            )
        size += _size_of(shape, dtype)
    check_fits_memory(size)
    check_expansion(size, stored)
    arrays = {}
    for key, (_, opener) in files.items():
        with reading_bytes(), opener() as stream:
            arrays[key] = npy.read_array(stream, allow_pickle=False)
    return arrays


def _read_d3rlpy_dump(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Join d3rlpy 2's arrays, which are by episode and lack the last observation. A tuple's parts keep their order."""
    episodes = range(int(columns.scalars("num_episodes", np.ravel(arrays["num_episodes"]))[0]))
    if not episodes:
        raise InputError("it holds no episodes.")
    parts = 0
    while f"observations_0_{parts}" in arrays:
        parts += 1
    suffixes = [f"_{part}" for part in range(parts)] or [""]

    def checked(key: str) -> np.ndarray:
        if key not in arrays:
            raise InputError(f'key "{key}" is missing, though "num_episodes" is {len(episodes):,}. Save it again.')
        array = np.atleast_1d(arrays[key])
        return array if key.startswith("observations") and array.ndim > 2 else columns.numbers(key, array)

    by_episode = []
    for episode in episodes:
        keys = [f"rewards_{episode}", f"actions_{episode}", *(f"observations_{episode}{end}" for end in suffixes)]
        own = {key: checked(key) for key in keys}
        columns.check_lengths(own)
        rewards, actions, *observations = own.values()
        rewards, actions = (array.reshape(len(array), -1) for array in (rewards, actions))
        if any(array.ndim > 2 for array in observations):
            seen = dict(zip(map(str, range(parts)), observations, strict=True)) if parts else observations[0]
        else:
            seen = np.hstack([array.reshape(len(array), -1) for array in observations])
        last = np.arange(len(rewards)) == len(rewards) - 1
        flags = {"terminated": last & checked(f"terminated_{episode}").any(), "truncated": last}
        by_episode.append({"observations": seen, "actions": actions, "rewards": rewards} | flags)
    return end_to_end(by_episode)


def _size_of(shape: Sequence[int], dtype: np.dtype) -> int:
    """Return the bytes that an array takes in a log, where all but images become float32."""
    return math.prod(shape) * (1 if len(shape) > 2 and dtype == np.uint8 else max(dtype.itemsize, 4))
