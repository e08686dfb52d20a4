"""Other libraries' layouts, on files written here as those libraries write them."""

import json

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import jaxrl_offline as jo
from tests.logs import assert_same_log, random_arrays, random_log

ARRAYS = random_arrays()
EPISODES = [slice(first, first + 12) for first in range(0, 120, 12)]


@pytest.fixture(autouse=True)
def minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def without_next_observations():
    return jo.load_dataset({key: value for key, value in ARRAYS.items() if key != "next_observations"})


@pytest.mark.parametrize("as_tuple", [False, True])
def test_a_d3rlpy_2_dump(as_tuple, tmp_path):
    with h5py.File(tmp_path / "dump.h5", "w") as file:
        file.update(columns=["observations", "actions", "rewards", "terminated"], num_episodes=10, version="2.1")
        for index, rows in enumerate(EPISODES):
            observations = ARRAYS["observations"][rows]
            parts = {"_0": observations[:, :1], "_1": observations[:, 1:]} if as_tuple else {"": observations}
            file.update({f"observations_{index}{suffix}": part for suffix, part in parts.items()})
            file.update({f"{key}_{index}": ARRAYS[key][rows, None] for key in ("actions", "rewards")})
            file[f"terminated_{index}"] = ARRAYS["terminals"][rows][-1]
    assert_same_log(jo.load_dataset(tmp_path / "dump.h5"), without_next_observations())


def test_a_stable_baselines_archive_needs_to_be_told_how_episodes_ended(tmp_path):
    archive = {"actions": ARRAYS["actions"][:, None], "rewards": ARRAYS["rewards"], "episode_returns": np.zeros(10)}
    archive["episode_starts"] = np.arange(120) % 12 == 0
    np.savez(path := tmp_path / "expert.npz", obs=ARRAYS["observations"], **archive)
    with pytest.raises(jo.InputError, match="--episode-end"):
        jo.load_dataset(path)
    for ending, terminations in (("terminal", 10), ("timeout", 0)):
        log = jo.load_dataset(path, episode_end=ending)
        assert (log.episode_lengths.tolist(), log.terminated.sum()) == ([12] * 10, terminations)
    np.savez(path, obs=np.array(["recorded_images/0.jpg"] * 120), **archive)
    with pytest.raises(jo.InputError, match="names of image files"):
        jo.load_dataset(path, episode_end="terminal")


@pytest.mark.parametrize(("pointer", "name"), [(120, "run_0"), (0, "run_0_next_state.npy"), (50, "")])
def test_a_bcq_buffer_by_prefix_file_or_folder_even_after_wrapping(pointer, name, tmp_path):
    arrays = random_arrays("continuous")
    parts = {"state": arrays["observations"], "next_state": arrays["next_observations"], "action": arrays["actions"]}
    parts |= {"reward": arrays["rewards"][:, None], "not_done": 1.0 - arrays["terminals"][:, None]}
    for part, values in parts.items():
        np.save(tmp_path / f"run_0_{part}.npy", np.roll(values, pointer, axis=0).astype(np.float64))
    np.save(tmp_path / "run_0_ptr.npy", pointer)
    assert_same_log(jo.load_dataset(tmp_path / name), random_log("continuous"))
    np.save(tmp_path / "run_0_reward.npy", np.array([{}] * 120))
    with pytest.raises(jo.InputError, match="never loaded"):
        jo.load_dataset(tmp_path / name)


def minari_dataset(space, observations, data_format="hdf5"):
    episode = EpisodeBuffer(
        observations=observations,
        actions=[1, 0],
        rewards=[1.0, 2.0],
        terminations=[False, True],
        truncations=[False, False],
    )
    with pytest.warns(UserWarning):  # Of the missing author and the like.
        dataset = minari.create_dataset_from_buffers(
            "tests/log-v0", [episode], observation_space=space, action_space=spaces.Discrete(2), data_format=data_format
        )
    return dataset.storage.data_path


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_minari_by_id_or_folder_with_nested_observations(data_format):
    box = spaces.Box(-9, 9, (2,))
    space = spaces.Dict([("speed", box), ("goal", spaces.Tuple([spaces.Discrete(5), box]))])
    path = np.float32([[1, 2], [3, 4], [5, 6]])
    folder = minari_dataset(space, {"speed": path, "goal": (np.array([4, 0, 2]), -path)}, data_format)
    for name in ("tests/log-v0", folder, folder.parent):
        log = jo.load_dataset(name)
        assert log.observations.tolist() == [[4, -1, -2, 1, 2], [0, -3, -4, 3, 4]]
        assert log.next_observations[1].tolist() == [2, -5, -6, 5, 6]
        assert (log.actions.tolist(), log.rewards.tolist(), log.terminated.tolist()) == ([1, 0], [1, 2], [False, True])
    summary = jo.inspect(log)
    assert summary["observation_columns"] == [
        "obs_goal_0",
        "obs_goal_1_0",
        "obs_goal_1_1",
        "obs_speed_0",
        "obs_speed_1",
    ]
    assert summary["categories"] == {"obs_goal_0": [0, 2, 4]}


def test_a_minari_episode_without_its_last_observation_is_named():
    folder = minari_dataset(spaces.Discrete(3), [0, 1, 2])
    with h5py.File(folder / "main_data.hdf5", "a") as file:
        del file["episode_0/observations"]
        file["episode_0/observations"] = [0, 1]
    with pytest.raises(jo.InputError, match="episode 0 has 2 steps, so it needs 3 observations"):
        jo.load_dataset(folder)


def test_a_minari_episode_ends_where_its_flag_comes_on_for_good():
    folder = minari_dataset(spaces.Discrete(3), [0, 1, 2])
    with h5py.File(folder / "main_data.hdf5", "a") as file:
        file["episode_0/terminations"][0] = True
    summary = jo.inspect(folder)
    assert (summary["steps"], summary["terminated"], summary["mean_return"], len(summary["left_out"])) == (1, 1, 1, 1)


def test_minari_arrays_are_measured_whatever_the_metadata_says():
    folder = minari_dataset(spaces.Discrete(3), [0, 1, 2])
    with h5py.File(folder / "main_data.hdf5", "a") as file:
        file.create_dataset("episode_0/infos/huge", (10**8,), "f4", chunks=True)
    with pytest.raises(jo.InputError, match=r"unpacks to|quarter"):
        jo.load_dataset(folder)


def test_the_unwritten_rows_of_a_bcq_buffer_are_no_terminations(tmp_path):
    arrays = random_arrays("continuous")
    parts = {"state": arrays["observations"], "next_state": arrays["next_observations"], "action": arrays["actions"]}
    for part, values in (parts | {"reward": arrays["rewards"], "not_done": 1.0 - arrays["terminals"]}).items():
        np.save(tmp_path / f"run_{part}.npy", np.concatenate([values, np.zeros_like(values)]))
    np.save(tmp_path / "run_ptr.npy", 120)
    assert_same_log(jo.load_dataset(tmp_path), random_log("continuous"))


def test_minari_frames_that_were_stored_as_jpeg_are_read():
    frames = np.broadcast_to(np.uint8([40, 120, 200])[:, None, None, None], (3, 32, 32, 3))
    minari_dataset(spaces.Box(0, 255, (32, 32, 3), np.uint8), frames)
    log = jo.load_dataset("tests/log-v0")
    np.testing.assert_array_equal(log.observations, frames[:2], strict=True)
    np.testing.assert_array_equal(log.next_observations_at(), frames[1:], strict=True)


def test_minari_never_runs_the_simulator_that_a_file_names(monkeypatch):
    metadata = minari_dataset(spaces.Discrete(3), [0, 1, 2]) / "metadata.json"
    content = json.loads(metadata.read_text()) | {"env_spec": gym.spec("CartPole-v1").to_json()}
    monkeypatch.setattr(gym, "make", lambda *_: pytest.fail("the simulator was made"))
    metadata.write_text(json.dumps(content))
    assert jo.load_dataset("tests/log-v0").steps == 2
    del content["action_space"]
    metadata.write_text(json.dumps(content))
    with pytest.raises(jo.InputError, match="lacks the spaces"):
        jo.load_dataset("tests/log-v0")
    with pytest.raises(jo.InputError, match="no such Minari dataset"):
        jo.load_dataset("tests/other-v0")


def test_the_public_minari_dataset(real_data, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(real_data / "minari"))
    summary = jo.inspect("D4RL/door/human-v2")
    assert (summary["episodes"], summary["terminated"], summary["steps"]) == (25, 0, 6729)
    assert summary["mean_return"] == pytest.approx(802.813, abs=1e-3)
