"""HDF5, NPZ and NPY files, as arrays under the flat layout's roles. Nothing here unpickles."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl_offline.data import columns
from jaxrl_offline.data.flat import keys_by_role
from jaxrl_offline.data.limits import check_fits_memory
from jaxrl_offline.errors import InputError

_BCQ_ROLES = {
    "next_state": "next_observations",
    "state": "observations",
    "action": "actions",
    "reward": "rewards",
    "not_done": "terminated",
}
_BCQ_PARTS = (*_BCQ_ROLES, "ptr")


def read_hdf5(path: Path) -> dict[str, Any]:
    import h5py

    with h5py.File(path, "r") as file:
        if "num_episodes" in file and "columns" in file:
            return _read_d3rlpy_dump(file)
        datasets = {role: file[key] for role, key in keys_by_role(file).items()}
        for dataset in datasets.values():
            if not isinstance(dataset, h5py.Dataset):
                raise InputError(f'"{dataset.name[1:]}" is a group. It must be one array with a row per step.')
        check_fits_memory(_size_of(datasets.values()))
        return {role: dataset[()] for role, dataset in datasets.items()}


def read_npz(path: Path) -> dict[str, Any]:
    with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
        keys = keys_by_role(file)
        assert file.zip
        sizes = {member.filename.removesuffix(".npy"): member.file_size for member in file.zip.infolist()}
        check_fits_memory(sum(sizes[key] for key in keys.values()))
        arrays = {}
        for role, key in keys.items():
            try:
                arrays[role] = file[key]
            except ValueError as error:
                raise _not_plain(key, error) from None
        return arrays


def bcq_prefix(path: Path) -> Path | None:
    """What the files of a BCQ buffer start with, given that, one of the files, or a folder that holds one buffer."""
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
    files = {part: Path(f"{prefix}_{part}.npy") for part in _BCQ_PARTS}
    for file in files.values():
        if not file.is_file():
            raise InputError(f"{file.name} is missing. A BCQ buffer is six files: {', '.join(_BCQ_PARTS)}.")
    check_fits_memory(sum(file.stat().st_size for file in files.values()))
    parts = {}
    for part, file in files.items():
        try:
            parts[part] = np.load(file, allow_pickle=False)
        except ValueError as error:
            raise _not_plain(file.name, error) from None
    parts["not_done"] = ~columns.flags("not_done", parts["not_done"])
    # A full buffer overwrites its oldest rows, so that time starts at the pointer.
    oldest = int(parts["ptr"].item())
    return {role: np.roll(parts[part], -oldest, axis=0) for part, role in _BCQ_ROLES.items()}


def _read_d3rlpy_dump(file: Any) -> dict[str, Any]:
    """Arrays by episode, with as many observations as actions. A tuple's parts are joined in their order."""
    check_fits_memory(_size_of(file.values()))
    episodes = range(int(file["num_episodes"][()]))
    if not episodes:
        raise InputError("it holds no episodes.")
    parts = 0
    while f"observations_0_{parts}" in file:
        parts += 1

    def joined(name: str, suffix: str = "") -> np.ndarray:
        return np.concatenate([file[f"{name}_{episode}{suffix}"][()] for episode in episodes])

    suffixes = [f"_{part}" for part in range(parts)] or [""]
    observations = np.hstack([columns.vectors("observations", joined("observations", end)) for end in suffixes])
    last_rows = np.cumsum([len(file[f"rewards_{episode}"]) for episode in episodes]) - 1
    terminated, truncated = np.zeros((2, last_rows[-1] + 1), bool)
    terminated[last_rows] = [bool(file[f"terminated_{episode}"][()]) for episode in episodes]
    truncated[last_rows] = True
    arrays = {"observations": observations, "terminated": terminated, "truncated": truncated}
    return arrays | {name: joined(name) for name in ("actions", "rewards")}


def _size_of(datasets: Iterable[Any]) -> int:
    return sum(math.prod(dataset.shape or ()) * max(dataset.dtype.itemsize, 4) for dataset in datasets)


def _not_plain(name: str, error: Exception) -> InputError:
    return InputError(f'"{name}" is not a plain array of numbers ({error}). Pickled objects are never loaded.')
