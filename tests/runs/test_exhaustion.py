"""A full disk, too little memory and input that would exhaust either each end in one line."""

import json
import re
import resource
import shutil
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_offline as jo
from jaxrl_offline.trials.config import parse_overrides, read_config, resolve_config
from jaxrl_offline.trials.host_trials import HostTrials
from jaxrl_offline.trials.safe_yaml import parse_yaml
from tests.commands import TINY_FQI, command
from tests.logs import TINY, assert_identical, random_arrays, random_log

STORED = Path(__file__).parents[1] / "stored_runs" / "format_1" / "fqi"


@contextmanager
def files_of_at_most(size):
    """Writes past the limit fail in the kernel, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def assert_one_line(result, cause):
    lines = [line for line in result.stderr.splitlines() if not re.search(" x cpu|^collecting: ", line)]
    assert (result.returncode, len(lines), cause in lines[-1]) == (2, 1, True), result.stderr


@pytest.mark.parametrize("room", [100, 20_000], ids=["for no record", "for no checkpoint"])
def test_training_on_a_full_disk_ends_in_one_line_and_resumes(room, tmp_path, caplog):
    np.savez(tmp_path / "log.npz", **random_arrays())
    line = ["train", *TINY_FQI, "--set", "learner.hidden=[64,64]", "--data", tmp_path / "log.npz"]
    line += ["--set", "log_every=4", "--set", "checkpoint_every=4"]
    command(*line, "--steps", 12, "--out", tmp_path / "unbroken")
    command(*line, "--steps", 4, "--out", tmp_path / "run")
    with files_of_at_most(room):
        result = command(*line, "--steps", 12, "--out", tmp_path / "run")
    assert_one_line(result, "cannot be written: File too large. Free some space")
    assert [record for record in caplog.records if record.exc_info] == []
    assert jo.restore(tmp_path / "run").step == 4

    assert command(*line, "--steps", 12, "--out", tmp_path / "run").returncode == 0
    resumed, unbroken = (jo.restore(tmp_path / name) for name in ("run", "unbroken"))
    assert_identical((resumed.progress, resumed.metrics), (unbroken.progress, unbroken.metrics))


@pytest.mark.parametrize("name", ["log.h5", "log.csv", "log.parquet", "log-v0"])
def test_collecting_on_a_full_disk_ends_in_one_line_and_leaves_nothing(name, tmp_path):
    with files_of_at_most(3000):
        result = command("collect", "--env", "CartPole-v1", "--steps", 300, "--out", tmp_path / name)
    assert_one_line(result, "cannot be written: File too large")
    assert list(tmp_path.iterdir()) == []


def test_a_step_that_cannot_fit_is_refused_and_leaves_the_folder_free(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXRL_OFFLINE_MEMORY_GB", "0.1")
    with pytest.raises(jo.InputError, match=r"takes [\d.]+ GB.*may use 0\.1 GB.*batch_size"):
        jo.train(jo.FQI(hidden=(1024,), batch_size=65_536), random_log(), steps=1, out=tmp_path)
    assert not (tmp_path / "run.json").exists()
    assert jo.train(TINY["fqi"], random_log(), seeds=3, steps=4, out=tmp_path).step == 4

    with pytest.raises(jo.InputError, match="The trials' states take"):
        jo.train_online(jo.DQN(hidden=(2048, 2048)), "CartPole-v1", steps=1, warmup=5, out=tmp_path / "online")
    assert not (tmp_path / "online" / "run.json").exists()


@pytest.mark.parametrize("zeros", [np.zeros, jax.numpy.zeros])
def test_an_allocation_that_fails_is_refused_and_spares_earlier_checkpoints(zeros, tmp_path, monkeypatch):
    jo.train(TINY["fqi"], random_log(), seeds=3, steps=4, out=tmp_path)
    monkeypatch.setattr(HostTrials, "start", lambda *_, **__: jax.block_until_ready(zeros((2**24, 2**24), np.uint8)))
    with pytest.raises(jo.InputError, match=r"There is not enough memory \(.*batch_size"):
        jo.train(TINY["fqi"], random_log(), seeds=3, steps=8, out=tmp_path)
    assert jo.restore(tmp_path).step == 4


def levels(first, then):
    return f"{{a0: &a0 {first}, " + ", ".join(f"a{n + 1}: &a{n + 1} {then(f'*a{n}')}" for n in range(40)) + "}"


BOMBS = {
    "aliases": (levels("[1]", lambda last: f"[{', '.join([last] * 9)}]"), "aliases that stand for over"),
    "merges": (levels("{b: 1}", lambda last: f"{{<<: [{', '.join([last] * 9)}]}}"), "aliases that stand for over"),
    "deep by aliases": (levels("[1]", lambda last: f"[{last}]"), "nested over 20 deep"),
    "deep": ("[" * 5000 + "]" * 5000, "nested over 20 deep"),
    "circular": ("&a [*a]", "an alias inside"),
    "long": ("[" + "1," * 200_000 + "]", "at most 200 kB"),
    "long number": ("0x" + "f" * 9000, "over 100 characters"),
    "impossible date": ("2024-13-01", "is no timestamp"),
    "past float32": ("1.0e+300", "32-bit float"),
}


@pytest.mark.parametrize(("value", "cause"), BOMBS.values(), ids=BOMBS)
def test_yaml_that_would_exhaust_the_reader_is_refused_in_a_file_and_in_a_flag(value, cause, tmp_path):
    (tmp_path / "c.yaml").write_text(f"learner.learning_rate: {value}")
    for read in (lambda: read_config(tmp_path / "c.yaml"), lambda: parse_overrides([f"learner.learning_rate={value}"])):
        with pytest.raises(jo.InputError, match=cause) as refusal:
            resolve_config(read() | {"learner.name": "fqi", "data": "log.h5"})
        assert len(str(refusal.value)) < 500


def test_ordinary_aliases_and_merges_are_read():
    assert parse_yaml("a: &a {b: [1, 2]}\nc: {<<: *a, d: *a}", "") == {
        "a": {"b": [1, 2]},
        "c": {"b": [1, 2], "d": {"b": [1, 2]}},
    }


@given(st.lists(st.sampled_from([*"[]{},:-?\n 1a", "&a ", "*a ", "<<: ", "!!int ", "!!bool ", "!!map ", "!!set "])))
def test_any_yaml_gives_a_value_or_a_refusal(pieces):
    try:
        value = parse_yaml("".join(pieces), "here")
    except jo.InputError as error:
        assert str(error).startswith("here: ")
    else:
        assert "..." not in repr(value)


ROW = '{"step": 4, "trial": 0, "seed": 0, "loss": %s}\n'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        pytest.param("run.json", lambda: '{"a":' + "[" * 10**5 + "]" * 10**5 + "}", id="deep record"),
        pytest.param("run.json", lambda: '{"a":[' + "[]," * 10**7 + "0]}", id="huge record"),
        pytest.param("run.json", lambda: json.dumps(json.loads((STORED / "run.json").read_text()) | {"learner": {}})),
        pytest.param("metrics.jsonl", lambda: ROW % ("[" * 10**5 + "]" * 10**5), id="deep row"),
        pytest.param("metrics.jsonl", lambda: ROW % ("[" + "[]," * 10**7 + "0]"), id="huge row"),
        pytest.param("metrics.jsonl", lambda: ROW % 1 * 10**6, id="endless rows"),
        pytest.param("metrics.jsonl", lambda: ROW % '"text"', id="not a number"),
    ],
)
def test_json_that_would_exhaust_the_reader_is_refused(name, text, tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")
    (folder / name).write_text(text())
    tracemalloc.start()
    try:
        with pytest.raises(jo.InputError, match=name):
            jo.restore(folder)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()
