"""HDF5, NPZ and NPY files, as arrays under the flat layout's roles. Nothing here unpickles."""

import math
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.io import columns
from jaxrl_offline.data.io.arrays import array_keywords, check_lengths, from_arrays
from jaxrl_offline.data.io.formats import check_zip_method, reading_bytes
from jaxrl_offline.data.limits import check_expansion, check_fits_memory
from jaxrl_offline.data.naming import column_names, with_columns
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.errors import InputError

_BCQ_ROLES = {
    "next_state": "next_observations",
    "state": "observations",
    "action": "actions",
    "reward": "rewards",
    "not_done": "terminated",
}
_BCQ_PARTS = (*_BCQ_ROLES, "ptr")
_D3RLPY_KEY = re.compile(r"num_episodes|(observations|actions|rewards|terminated)(_\d+){1,2}")


def read_hdf5(path: Path) -> dict[str, Any]:
    import h5py

    with reading_bytes():
        file = h5py.File(path, "r")
    with file:
        with reading_bytes():
            names = list(file)
        if "num_episodes" in names and "columns" in names:
            return _read_d3rlpy_dump(_read_datasets(file, [name for name in names if _D3RLPY_KEY.fullmatch(str(name))]))
        keys = keys_by_role(names)
        arrays = _read_datasets(file, list(keys.values()))
        return {role: arrays[key] for role, key in keys.items()}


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
    with reading_bytes():
        archive = zipfile.ZipFile(path)
    with archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        used = {role: members[key] for role, key in keys_by_role(members).items()}
        for member in used.values():
            check_zip_method(member)
        openers = {role: (member.filename, partial(archive.open, member)) for role, member in used.items()}
        return _read_npy_files(openers, min(sum(each.compress_size for each in used.values()), path.stat().st_size))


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
    """Arrays by episode, with as many observations as actions. A tuple's parts are joined in their order."""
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
        return columns.numbers(key, np.atleast_1d(arrays[key]))

    by_episode = []
    for episode in episodes:
        keys = [f"rewards_{episode}", f"actions_{episode}", *(f"observations_{episode}{end}" for end in suffixes)]
        own = {key: checked(key) for key in keys}
        check_lengths(own)
        rewards, actions, *observations = (array.reshape(len(array), -1) for array in own.values())
        last = np.arange(len(rewards)) == len(rewards) - 1
        flags = {"terminated": last & checked(f"terminated_{episode}").any(), "truncated": last}
        by_episode.append({"observations": np.hstack(observations), "actions": actions, "rewards": rewards} | flags)
    return end_to_end(by_episode)


def _size_of(shape: Sequence[int], dtype: np.dtype) -> int:
    return math.prod(shape) * max(dtype.itemsize, 4)


_SPELLINGS = {
    "observations": ("observations", "observation", "obs"),
    "actions": ("actions", "action"),
    "rewards": ("rewards", "reward"),
    "terminated": ("terminals", "terminal", "terminated", "terminations"),
    "truncated": ("timeouts", "timeout", "time_outs", "truncated", "truncations"),
    "next_observations": ("next_observations", "next_observation", "next_obs"),
    "costs": ("costs", "cost"),
    "propensities": ("propensities", "propensity"),
    "regimes": ("regimes", "regime"),
    "first_rewards": ("first_rewards", "first_reward"),
    "episode_starts": ("episode_starts",),
    "episode_terminals": ("episode_terminals",),
    "discrete_action": ("discrete_action",),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_REQUIRED = ("observations", "actions", "rewards", "terminated")


def keys_by_role(keys: Iterable[str]) -> dict[str, str]:
    """Which of a file's keys holds each quantity. Other keys are never read."""
    present = list(keys)
    found: dict[str, str] = {}
    for key in present:
        role = _ROLES.get(str(key).strip().lower().replace(" ", "_").replace("-", "_"))
        if role in found:
            raise InputError(f'keys "{found[role]}" and "{key}" mean the same thing. Keep one of them.')
        if role:
            found[role] = key
    if "terminated" in found:
        found.pop("episode_starts", None)
    for role in _REQUIRED:
        if role not in found and not (role == "terminated" and "episode_starts" in found):
            listed = ", ".join(map(str, present[:12])) + (", ..." if len(present) > 12 else "")
            advice = ' Store true ends as "terminals" and time-outs as "timeouts".' if role == "terminated" else ""
            raise InputError(f'key "{_SPELLINGS[role][0]}" is missing. Found: {listed or "no keys"}.{advice}')
    return found


def end_to_end(episodes: Sequence[Mapping[str, np.ndarray]]) -> dict[str, Any]:
    """Return the arrays that every episode has, joined into the flat layout."""
    shared = [key for key in episodes[0] if all(key in episode for episode in episodes)]
    for number, episode in enumerate(episodes):
        if unlike := [key for key in shared if episode[key].shape[1:] != episodes[0][key].shape[1:]]:
            raise InputError(f"the {unlike[0]} of episode {number} have another width than episode 0's. Remove it.")
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in shared}


def buffer_from_flat(arrays_by_role: Mapping[str, Any], options: DataOptions) -> ReplayBuffer:
    arrays = dict(arrays_by_role)
    kind = None
    if "discrete_action" in arrays:
        discrete = columns.flags("discrete_action", np.ravel(arrays.pop("discrete_action")))[0]
        kind = "discrete" if discrete else "continuous"
    if "episode_terminals" in arrays:
        arrays |= _d3rlpy_flags(arrays["terminated"], arrays.pop("episode_terminals"), arrays.get("truncated"))
    if "episode_starts" in arrays:
        arrays |= _expert_archive_flags(arrays.pop("episode_starts"), arrays["observations"], options)
    buffer = from_arrays(**arrays, **array_keywords(options, kind))
    return with_columns(buffer, column_names(buffer.scaling), options.categorical).replace(options=options)


def _expert_archive_flags(episode_starts: Any, observations: Any, options: DataOptions) -> dict[str, np.ndarray]:
    """stable-baselines marks where episodes start, but not why they ended."""
    if np.asarray(observations).dtype.kind in "SU":
        raise InputError("its observations are the names of image files. Images are not supported.")
    if options.episode_end is None:
        raise InputError(
            "it does not say whether episodes really ended or were only cut off. Pass --episode-end terminal or "
            "--episode-end timeout."
        )
    starts = columns.flags("episode_starts", episode_starts)
    return {"terminated": np.zeros_like(starts), "truncated": np.append(starts[1:], True)}


def _d3rlpy_flags(terminals: Any, episode_terminals: Any, timeouts: Any) -> dict[str, np.ndarray]:
    """`episode_terminals` is the boundary. d3rlpy may set `terminals` on an episode's last two rows."""
    terminals = columns.flags("terminals", terminals)
    ends = columns.flags("episode_terminals", episode_terminals)
    timeouts = np.zeros_like(ends) if timeouts is None else columns.flags("timeouts", timeouts)
    check_lengths({"terminals": terminals, "episode_terminals": ends, "timeouts": timeouts})
    ends |= timeouts
    ends[-1] = True
    terminated = terminals & ends
    stray = np.flatnonzero(terminals & ~ends & ~np.roll(terminated, -1))
    if stray.size:
        raise InputError(
            f'"terminals" is set on row {stray[0]} (counting from 0), where "episode_terminals" does not end the '
            "episode. Make the two agree."
        )
    return {"terminated": terminated, "truncated": ends & ~terminated}
