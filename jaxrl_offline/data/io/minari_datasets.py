"""Minari datasets, read and written through the minari library."""

import inspect
import re
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import PLURALS, optional_columns
from jaxrl_offline.data.io.array_files import check_hdf5_size
from jaxrl_offline.data.io.arrays import array_keywords, from_arrays, with_action_bounds
from jaxrl_offline.data.io.flat_layout import end_to_end
from jaxrl_offline.data.io.formats import read_lazily, reading_bytes
from jaxrl_offline.data.io.saving import appearing_whole
from jaxrl_offline.data.limits import check_fits_memory
from jaxrl_offline.data.naming import with_columns
from jaxrl_offline.data.observations.parts import check_width, concatenate, take
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.schema import Reading
from jaxrl_offline.errors import InputError

_ID = re.compile(r"([-\w]{2,}/)*[-\w]+-v\d+")


def read_minari(folder: Path, options: DataOptions) -> ReplayBuffer:
    """Read the Minari dataset whose metadata is in `folder`, with nested observations flattened."""
    from jaxrl_offline.data.structured import FlatObservations, action_kind

    storages = minari_library().dataset.minari_storage.MinariStorage
    with reading_bytes():
        metadata = dict(storages.read_raw_metadata(folder))
    # Without stored spaces, minari would import and run whatever simulator the file names.
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise InputError("its metadata.json lacks the spaces, and the simulator is never run. Save it again.")
    with reading_bytes():
        storage = storages.read(folder)
        total_steps, total_episodes = int(storage.total_steps), int(storage.total_episodes)
    flat, kind = FlatObservations(storage.observation_space), action_kind(storage.action_space)
    check_width(flat.parts)
    check_fits_memory(total_steps * flat.bytes_per_step)
    if total_episodes < 1:
        raise InputError("it holds no episodes.")
    if (file := folder / "main_data.hdf5").is_file():
        _check_size(file)

    episodes, early_flags, after_the_end = [], 0, 0
    for episode in read_lazily(storage.get_episodes(range(total_episodes))):
        own = _episode_arrays(episode, flat)
        terminations = np.ravel(episode["terminations"]).astype(bool)
        steps, end = len(terminations), int(terminations.argmax()) + 1
        if terminations[end - 1 :].all() and not options.all_rows:
            own = take(own, slice(end)) | {"terminated": terminations[:end]}
            own["truncated"], steps, after_the_end = own["terminated"], end, after_the_end + steps - end
        episodes.append(own)
        early_flags += bool(terminations[: steps - 1].any() or np.any(episode["truncations"][: steps - 1]))
    arrays = end_to_end(episodes)
    episodes.clear()  # Frees the frames before the log copies them.
    buffer = from_arrays(**arrays, **array_keywords(options, kind))
    doubts = [f"{early_flags:,} episode(s) go on after a flagged end. Only their last flag counts."] * bool(early_flags)
    if kind == buffer.action_space.kind == "continuous":
        space = storage.action_space
        try:
            buffer = with_action_bounds(buffer, space.low.ravel(), space.high.ravel(), owner="its")
        except InputError:
            doubts.append("Some actions lie outside the dataset's own action space, so the logged range is used.")
    left_out = [f"{after_the_end:,} row(s) after a termination, where the flag stays on"] * bool(after_the_end)
    reading = Reading(doubts=tuple(doubts), left_out=tuple(left_out))
    reading.report(str(folder.parent))
    buffer = with_columns(buffer, flat.names, [*flat.categories, *options.categorical])
    return buffer.replace(reading=buffer.reading.merged(reading))


def write_minari(buffer: ReplayBuffer, folder: Path, dataset_id: str, env: Any) -> None:
    """Write a log of `env` as a Minari dataset. It must hold whole episodes, with next observations."""
    minari = minari_library()
    with appearing_whole(folder.absolute()) as draft:  # minari cannot size a relative folder.
        draft.mkdir()
        storage = minari.dataset.minari_storage.MinariStorage.new(
            draft / "data", env.observation_space, env.action_space, _storable(env.spec), **_lossless(minari)
        )
        storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__})
        storage.update_episodes(_episode_buffers(buffer, env))


def data_folder(path: Path) -> Path | None:
    """Return the folder with the metadata, given a dataset's folder, its data folder or a file in that, or None."""
    candidates = [path.parent] if path.name in ("main_data.hdf5", "metadata.json") else [path / "data", path]
    return next((folder for folder in candidates if (folder / "metadata.json").is_file()), None)


def is_id(name: str) -> bool:
    """Return whether the name has the form of a Minari id, such as D4RL/door/human-v2."""
    return bool(_ID.fullmatch(name))


def folder_of(dataset_id: str) -> Path:
    """Return where Minari keeps the dataset with this id, whether or not it exists."""
    return Path(minari_library().storage.get_dataset_path(dataset_id))


def minari_library() -> ModuleType:
    """Import minari, or refuse with the command that installs it."""
    try:
        import minari
    except ImportError:
        raise InputError("Minari datasets need the extra: pip install 'jaxrl-offline[minari]'.") from None
    return minari


def _check_size(path: Path) -> None:
    """Measure the arrays themselves, as the metadata may be wrong."""
    import h5py

    with reading_bytes():
        file = h5py.File(path, "r")
    with file:
        keys: list[str] = []
        with reading_bytes():
            file.visit(keys.append)
        check_hdf5_size(file, keys)


def _episode_arrays(episode: dict[str, Any], flat: Any) -> dict[str, Any]:
    steps = len(episode["rewards"])
    if not steps:
        raise InputError(f"episode {episode['id']} has no steps. Remove it.")
    shapes = {name: np.shape(episode[name])[:1] for name in ("actions", "terminations", "truncations")}
    if short := [name for name, shape in shapes.items() if shape != (steps,)]:
        raise InputError(f"episode {episode['id']} has {steps:,} rewards, but not as many {short[0]}. Remove it.")
    if problem := flat.mismatch(episode["observations"], steps + 1):
        raise InputError(
            f"episode {episode['id']} has {steps:,} steps, so it needs {steps + 1:,} observations, with the one after "
            f"its last action, but {problem}. Add what is missing, or remove the episode."
        )
    observations, last = flat.flatten(episode["observations"], (steps + 1,)), np.arange(steps) == steps - 1
    arrays = {
        "observations": take(observations, slice(-1)),
        "next_observations": take(observations, slice(1, None)),
        "actions": np.reshape(episode["actions"], (steps, -1)),
        "rewards": np.ravel(episode["rewards"]),
        "terminated": last & bool(episode["terminations"][-1]),
        "truncated": last,
    }
    infos = dict(episode["infos"] or {})
    # Infos are the environment's own, and a market's "regime", say, is something else.
    if "regime" in infos and not np.isin(np.ravel(infos["regime"]).astype(str), ["offline", "online"]).all():
        del infos["regime"]
    return arrays | {plural: np.ravel(infos[role])[-steps:] for role, plural in PLURALS.items() if role in infos}


def _lossless(minari: ModuleType) -> dict[str, Any]:
    """Return the settings of a new dataset. Versions of minari that have the choice store images as JPEG by default."""
    has_choice = "jpeg_encoding" in inspect.signature(minari.dataset.minari_storage.MinariStorage.new).parameters
    return {"data_format": "hdf5"} | ({"jpeg_encoding": False} if has_choice else {})


def _storable(spec: Any) -> Any:
    """Return the environment's spec, or None if it has no JSON form, as when it was registered with a class."""
    try:
        return spec if spec and spec.to_json() else None
    except (TypeError, ValueError):
        return None


def _episode_buffers(buffer: ReplayBuffer, env: Any) -> Iterable[Any]:
    from jaxrl_offline.data.structured import FlatObservations

    flat, space = FlatObservations(env.observation_space), env.action_space
    optional = optional_columns(buffer)
    for first, last in zip(buffer.first_rows, buffer.last_rows, strict=True):
        rows = slice(first, last + 1)
        # Minari's infos start with the reset's, which follows no action and so has no propensity.
        infos = {
            role: np.append(np.nan if role == "propensity" else values[first], values[rows])
            for role, values in optional.items()
        }
        if "regime" in infos:
            infos["regime"] = infos["regime"].astype(bytes)
        yield minari_library().data_collector.EpisodeBuffer(
            observations=flat.unflatten(
                concatenate([take(buffer.observations, rows), buffer.next_observations_at([last])])
            ),
            actions=buffer.actions[rows].reshape(-1, *space.shape).astype(space.dtype),
            rewards=buffer.rewards[rows].astype(np.float64),
            terminations=buffer.terminated[rows],
            truncations=(np.arange(first, last + 1) == last) & ~buffer.terminated[rows],
            infos=infos or None,
        )
