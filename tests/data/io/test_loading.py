import h5py
import numpy as np
import pytest

import jaxrl_offline as jo
from tests.logs import random_arrays, random_log


def write(path, arrays):
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


SPELLINGS = {
    "clean": lambda arrays: arrays,
    "capitals": lambda arrays: {key.title(): value for key, value in arrays.items()},
    "columns of floats": lambda arrays: (
        arrays | {key: arrays[key].astype(float)[:, None] for key in ("rewards", "terminals", "timeouts")}
    ),
    "big-endian": lambda arrays: arrays | {"observations": arrays["observations"].astype(">f8")},
    "other keys": lambda arrays: arrays | {"infos/qpos": np.zeros(3)},
}


@pytest.mark.parametrize("suffix", [".npz", ".h5", ".HDF5"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_log(tmp_path, suffix, spelling):
    path = write(tmp_path / f"log{suffix}", SPELLINGS[spelling](random_arrays()))
    assert jo.inspect(jo.load_dataset(path)) == jo.inspect(random_log())


def test_d3rlpy_double_terminals_end_one_episode(tmp_path):
    arrays = {
        "observations": np.arange(7.0),
        "actions": np.zeros(7),
        "rewards": np.ones(7),
        "terminals": [0, 1, 1, 0, 0, 0, 0],
        "episode_terminals": [0, 0, 1, 0, 1, 0, 0],
        "discrete_action": True,
    }
    log = jo.load_dataset(write(tmp_path / "log.h5", arrays))
    assert log.episode_lengths.tolist() == [3, 2, 2]
    assert np.flatnonzero(log.terminated).tolist() == [2]
    assert log.action_space.kind == "discrete"


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_a_cut_off_file_is_named(tmp_path, suffix, share):
    path = write(tmp_path / f"log{suffix}", random_arrays())
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(jo.InputError, match=f"log{suffix}: cannot be read; it may be cut off"):
        jo.load_dataset(path)


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def test_pickles_are_never_loaded(tmp_path):
    pickled = np.array([Tripwire()] * 120)
    assert jo.load_dataset(write(tmp_path / "a.npz", random_arrays() | {"infos": pickled})).steps == 120
    with pytest.raises(jo.InputError, match="never loaded"):
        jo.load_dataset(write(tmp_path / "b.npz", random_arrays() | {"rewards": pickled}))


def test_a_file_larger_than_memory_is_refused_unread(tmp_path):
    path = write(tmp_path / "log.h5", random_arrays())
    with h5py.File(path, "a") as file:
        del file["observations"]
        file.create_dataset("observations", (10**12, 10), "f4", chunks=True)
    with pytest.raises(jo.InputError, match="quarter of this machine's memory"):
        jo.load_dataset(path)


def test_two_keys_for_one_role_are_ambiguous():
    with pytest.raises(jo.InputError, match='"rewards" and "reward" mean the same'):
        jo.load_dataset(random_arrays() | {"reward": np.zeros(120)})


@pytest.mark.parametrize(
    ("file", "episodes", "terminated", "steps", "mean_return"),
    [
        ("d3rlpy_v1/pendulum_v1.1.0.h5", 500, 0, 99_500, -180.481),
        ("d3rlpy_v1/cartpole_v1.1.0.h5", 1582, 1448, 99_866, 63.126),
        ("d4rl_excerpts/hopper_medium-v2.hdf5", 2, 2, 911, 1438.957),
        ("d4rl_excerpts/halfcheetah_medium-v2.hdf5", 2, 0, 2000, 4774.752),
        ("d4rl_excerpts/hopper_medium.hdf5", 2, 2, 524, 860.013),
        ("d4rl_excerpts/hopper_medium_replay-v1.hdf5", 2, 2, 49, 24.123),
    ],
)
def test_public_datasets(real_data, file, episodes, terminated, steps, mean_return):
    summary = jo.inspect(jo.load_dataset(real_data / file))
    assert (summary["episodes"], summary["terminated"], summary["steps"]) == (episodes, terminated, steps)
    assert summary["mean_return"] == pytest.approx(mean_return, abs=1e-3)
