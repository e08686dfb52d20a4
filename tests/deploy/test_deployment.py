"""`predict` and `export` do what was asked of them, and harm no other file."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import jaxrl_offline as jo
from tests.commands import command, json_of

pytestmark = pytest.mark.xdist_group("deployment")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its policy keeps to the log, which takes each of two actions half of the time."""
    table = pa.table({"prob_a": [0, 0, 1, 1], "action": list("abab"), "reward": [0, 1, 0, 1]})
    log = jo.load_dataset(table, one_step=True, columns={"obs": "prob_a"})
    return jo.train(jo.SPIBB(rare_visits=100), log, steps=2, out=tmp_path_factory.mktemp("coin") / "run")


def written(path, rows, **more):
    pyarrow.csv.write_csv(pa.table({"prob_a": rows} | more), path)
    return path


def test_calls_of_one_row_each_get_fresh_draws(run):
    tables = [jo.predict(run, {"prob_a": 0}) for _ in range(40)]
    assert tables[0]["prob_a"].to_pylist() == [0.5]
    assert {table["action"][0].as_py() for table in tables} == {"a", "b"}  # Fails once in 2**39.
    assert jo.predict(run, {"prob_a": 0}, seed=int(tables[0].schema.metadata[b"seed"])) == tables[0]


def test_the_reported_seed_repeats_the_draws(run, tmp_path):
    line = ["predict", run.path, "--data", written(tmp_path / "new.csv", [0] * 60), "--out"]
    seed = json_of(*line, tmp_path / "first.csv")["seed"]
    assert f"--seed {seed}" in command(*line, tmp_path / "again.csv", "--seed", seed).stdout
    json_of(*line, tmp_path / "fresh.csv")
    first, again, fresh = ((tmp_path / f"{name}.csv").read_text() for name in ("first", "again", "fresh"))
    assert first == again != fresh


def test_several_files_give_their_rows_in_order(run, tmp_path):
    files = [written(tmp_path / "b.csv", [0] * 30), written(tmp_path / "a.csv", [1] * 10)]
    line = ["predict", run.path, "--data", files[0], "--data", files[1], "--seed", 3, "--out", tmp_path / "out.csv"]
    assert json_of(*line)["rows"] == 40
    joined = jo.predict(run, {"prob_a": np.repeat([0, 1], [30, 10])}, seed=3)
    assert pyarrow.csv.read_csv(tmp_path / "out.csv")["action"] == joined["action"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--minimize", "--minimize says how to read a training log"),
        ("--categorical prob_a", "--categorical says"),
        ("--time-limit 3", "--time-limit says"),
        ("--actions continuous", "--actions says"),
        ("--column obs=other", 'had in training: "prob_a"'),
        ("--column allowed=other", "it had none"),
        ("--column reward=other", "has no effect"),
    ],
)
def test_no_reading_option_is_silently_ignored(options, message, run, tmp_path):
    line = ["predict", run.path, "--data", written(tmp_path / "new.csv", [0], other=[1]), "--out", tmp_path / "out.csv"]
    assert message in command(*line, *options.split()).stderr
    assert json_of(*line, "--one-step", "--actions", "discrete", "--column", "obs=prob_*")["rows"] == 1


def test_predict_keeps_an_input_that_looks_like_predictions(run, tmp_path):
    data = written(tmp_path / "new.csv", [0, 1], action=["a", "b"])
    (tmp_path / "soft.csv").symlink_to(data)
    os.link(data, tmp_path / "hard.csv")
    before = data.read_bytes()
    for out in (data, tmp_path / "soft.csv", tmp_path / "hard.csv", tmp_path / ".." / tmp_path.name / "new.csv"):
        with pytest.raises(jo.InputError, match="is the input"):
            jo.predict(run, data, out=out)
    assert data.read_bytes() == before
    (tmp_path / "log.csv").write_text("action,prob_rain\na,0.3\n")
    with pytest.raises(jo.InputError, match="does not hold predictions"):
        jo.predict(run, data, out=tmp_path / "log.csv")


@pytest.mark.parametrize("name", ["x.onnx", "x.ONNX", "x.pt", "x.tflite", "x.pkl", "x.jax.gz"])
def test_export_refuses_the_name_of_another_format(name, run, tmp_path):
    with pytest.raises(jo.InputError, match=r"only JAX's own format. Pass --out .*\.jax"):
        jo.export(run, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_export_writes_nothing_that_passes_for_a_part_of_a_run(run, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    for out in (run.path / "run", run.path / "improvement", run.path / "checkpoints" / "9", tmp_path / "link"):
        with pytest.raises(jo.InputError, match="Choose another --out"):
            jo.export(run, out)
    assert jo.export(run, run.path / "policy.jax")["verdict"] is None


def test_replaced_predictions_stay_private(run, tmp_path):
    jo.predict(run, {"prob_a": 0}, out=tmp_path / "out.csv")
    (tmp_path / "out.csv").chmod(0o600)
    jo.predict(run, {"prob_a": 0}, out=tmp_path / "out.csv")
    assert (tmp_path / "out.csv").stat().st_mode & 0o777 == 0o600
