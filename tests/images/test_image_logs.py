"""Logs of images and dictionaries: what goes in comes out, frame for frame, and is stored once."""

import tracemalloc
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest
from gymnasium.wrappers import TransformObservation

import jaxrl_offline as jo
from jaxrl_offline.data.observations.parts import concatenate, take
from tests.commands import command
from tests.images.dot import Dot, dot_log
from tests.logs import assert_identical, random_arrays


def image_arrays(shape=(6, 7, 3), seed=0, beside=False):
    """`random_arrays` with frames for observations, or with frames beside them."""
    arrays, frames = random_arrays(seed=seed), np.random.default_rng(seed).integers(256, size=(10, 13, *shape))
    for name, steps in (("observations", slice(-1)), ("next_observations", slice(1, None))):
        own = frames[:, steps].reshape(120, *shape).astype(np.uint8)
        arrays[name] = {"camera": own, "joints": arrays[name]} if beside else own
    return arrays


def assert_holds(log, arrays):
    for ours, given in ((log.observations, "observations"), (log.next_observations_at(), "next_observations")):
        jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), ours, arrays[given])


def size_of(log):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(log))


@pytest.mark.parametrize("shape", [(6, 7, 3), (3, 6, 7), (6, 7)])
def test_a_batch_holds_the_pixels_from_0_to_1_with_the_channels_last(shape):
    arrays, rows = image_arrays(shape), np.arange(120)
    log = jo.load_dataset(arrays)
    assert_holds(log, arrays)
    batch = jax.jit(lambda log: log.batch(rows, n_step=3))(log)
    last = np.minimum(rows + 2, rows // 12 * 12 + 11)
    for features, frames in (
        (batch.observations, arrays["observations"]),
        (batch.next_observations, arrays["next_observations"][last]),
    ):
        frames = frames.transpose(0, 2, 3, 1) if shape[0] == 3 else frames
        np.testing.assert_allclose(features, frames.reshape(120, -1) / 255, rtol=1e-6)


def test_vectors_beside_images_are_standardised_as_they_would_be_alone():
    log, alone = jo.load_dataset(image_arrays(beside=True)), jo.load_dataset(random_arrays())
    rows = np.arange(120)
    np.testing.assert_allclose(log.batch(rows).next_observations[:, :4], alone.batch(rows).next_observations, rtol=1e-6)
    assert jo.inspect(log)["observation_columns"] == [f"obs_joints_{index}" for index in range(4)]


def test_without_next_observations_each_row_leads_to_the_following_one():
    arrays = image_arrays()
    del arrays["next_observations"]
    log, rows = jo.load_dataset(arrays), np.arange(120)
    np.testing.assert_array_equal(log.next_observations_at(), arrays["observations"][rows + (rows % 12 < 11)])
    np.testing.assert_array_equal(log.has_target, ~arrays["timeouts"])


def test_only_the_frames_that_no_row_holds_are_stored_again_even_if_rows_are_shuffled():
    arrays = take(image_arrays(), np.random.default_rng(0).permutation(120))
    log = jo.load_dataset(arrays, all_rows=True)
    assert_holds(log, arrays)
    assert len(log.frames.others) in (10, 11)


def large_log(steps, length):
    frames = np.random.default_rng(0).integers(256, size=(steps // length, length + 1, 64, 64), dtype=np.uint8)
    rows = np.arange(steps)
    return {
        "observations": frames[:, :-1].reshape(steps, 64, 64),
        "next_observations": frames[:, 1:].reshape(steps, 64, 64),
        "actions": rows % 3,
        "rewards": rows % 7,
        "terminated": rows % length == length - 1,
    }


@pytest.mark.parametrize(("steps", "length"), [(6000, 3), pytest.param(100_000, 100, marks=pytest.mark.slow)])
def test_frames_take_under_one_and_a_half_times_their_size_and_are_never_all_floats(steps, length):
    arrays = large_log(steps, length)
    tracemalloc.start()
    log = jo.from_arrays(**arrays)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size_of(log) < (1.04 + 1 / length) * steps * 64 * 64 < 1.5 * arrays["observations"].nbytes
    assert peak < 3 * arrays["observations"].nbytes


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize("name", ["log.h5", "log.npz"])
def test_files_hold_a_dictionary_under_keys_with_a_slash(name, beside):
    arrays, flat = image_arrays(beside=beside), {}
    for key, value in arrays.items():
        flat |= {f"{key}/{part}": value[part] for part in value} if isinstance(value, dict) else {key: value}
    if name.endswith("npz"):
        np.savez(name, **flat)
    else:
        with h5py.File(name, "w") as file:
            file.update(flat)
    assert_holds(jo.load_dataset(name), arrays)
    assert "6 x 7 x 3, uint8" in command("inspect", name).stdout


def test_d3rlpy_dumps_keep_their_images():
    frames = image_arrays((3, 6, 7))["observations"]
    with h5py.File("dump.h5", "w") as file:
        file.update(columns=["observations"], num_episodes=2)
        for episode, rows in enumerate(np.arange(120).reshape(2, 60)):
            own = {"observations": frames[rows], "actions": rows % 2, "rewards": rows % 5, "terminated": True}
            file.update({f"{key}_{episode}": value for key, value in own.items()})
    np.testing.assert_array_equal(jo.load_dataset("dump.h5").observations, frames, strict=True)


@pytest.mark.parametrize("form", ["first", "dictionary"])
@pytest.mark.parametrize("out", ["log.h5", "dot-v0"])
def test_what_collect_writes_reads_back_as_the_same_log(form, out):
    log = dot_log(form, out=Path.cwd() / out)
    read = jo.load_dataset(out)
    assert_holds(read, {"observations": log.observations, "next_observations": log.next_observations_at()})
    assert jo.inspect(read)["fingerprint"] == jo.inspect(log)["fingerprint"]
    assert jax.tree.leaves(read.observations)[0].dtype == np.uint8


def test_one_pixel_tells_two_logs_apart():
    arrays = image_arrays()
    before = jo.inspect(arrays)["fingerprint"]
    arrays["next_observations"][11, 0, 0, 0] ^= 1
    assert jo.inspect(arrays)["fingerprint"] != before


def test_splitting_and_joining_keep_each_row_with_its_frames():
    arrays = [image_arrays(seed=seed, beside=True) for seed in (0, 1)]
    whole, everything = jo.load_dataset(arrays), concatenate(arrays)
    assert_holds(whole, everything)
    assert_identical(whole.scaling, jo.load_dataset(everything).scaling)
    for part in whole.split(0.3):
        assert_holds(part, take(everything, np.isin(everything["rewards"], part.rewards)))
        assert size_of(part) < size_of(whole)
    with pytest.raises(jo.InputError, match="count twice"):
        jo.load_dataset([arrays[0], arrays[0]])
    with pytest.raises(jo.InputError, match=r"cannot be joined.*\(6, 7, 3\).*\(6, 8, 3\)"):
        jo.load_dataset([image_arrays(), image_arrays((6, 8, 3))])


def test_a_dictionary_of_vectors_becomes_named_columns():
    arrays = random_arrays()
    nested = {
        name: {"speed": arrays[name][:, 3], "arm": {"joints": arrays[name][:, :3]}}
        for name in ("observations", "next_observations")
    }
    by_step = {name: [take(value, row) for row in range(120)] for name, value in nested.items()}
    for given in (nested, by_step):
        log = jo.load_dataset(arrays | given)
        assert_holds(log, arrays)
        assert jo.inspect(log)["observation_columns"][2:] == ["obs_arm_joints_2", "obs_speed"]


@pytest.mark.parametrize(
    ("observations", "message"),
    [
        (np.zeros((120, 8, 8, 3), np.float32), "Images must be uint8"),
        ({"camera": np.zeros((120, 32, 32), np.float32)}, "convert them to uint8"),
        (np.zeros((120, 8, 3, 8), np.uint8), "which axis holds the channels"),
        (np.zeros((120, 4, 8, 8, 3), np.uint8), "Join a stack of frames"),
        (np.zeros((120, 8, 8, 3), np.uint8), r'"next_observations" holds a uint8 image of shape \(6, 7, 3\)'),
        ({"a": np.zeros((120, 8, 8), np.uint8), "b": np.zeros(119)}, '"observations/b" has 119 rows'),
        ({"a": np.full(120, np.nan)}, '"observations/a", row 0'),
        ({"a": ["text"] * 120}, '"observations/a" holds values of type'),
        ({"a_b": np.zeros(120), "a": {"b": np.zeros(120)}}, "two arrays one name"),
        ({}, "empty dictionary"),
    ],
)
def test_what_is_ambiguous_is_refused_by_name(observations, message):
    with pytest.raises(jo.InputError, match=message):
        jo.load_dataset(image_arrays() | {"observations": observations})


def test_small_grey_boards_of_an_environment_stay_vectors():
    log = dot_log("grey")
    assert log.observations.shape == (120, 80)
    assert jo.inspect(log)["images"] == {}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_frames_that_a_wrapper_has_scaled_are_refused_and_not_cut_to_zero():
    with pytest.raises(jo.InputError, match="float64, from 0 to 1, but an image must hold integers"):
        jo.collect(lambda: TransformObservation(Dot(noise=0), lambda frame: frame / 255, None), steps=5)
