"""Bit flips and truncations in a run's folder: a changed policy never loads."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxrl_offline as jo
from jaxrl_offline.runs import checkpoints
from jaxrl_offline.runs.checkpoints import checksum
from tests.logs import assert_identical, files_in, random_arrays, random_log

STORED = Path(__file__).parents[1] / "stored_runs"
# Wide enough that its arrays lie outside the store's index, which has checksums of its own.
LEARNER = jo.DiscreteBCQ(hidden=(32, 32), batch_size=8)


def train(out, steps=12):
    return jo.train(LEARNER, random_log(), seeds=2, steps=steps, log_every=4, checkpoint_every=4, out=out)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original.path, tmp_path / "run")


def flipped(content, bit):
    changed = bytearray(content)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def damage_every_array(checkpoint):
    for path in checkpoint.glob("state/ocdbt.process_0/d/*"):
        path.write_bytes(flipped(path.read_bytes(), 4 * path.stat().st_size))


def test_no_flip_or_cut_in_any_file_of_a_checkpoint_loads_another_state(original, folder, capfd):
    rng, causes, store = np.random.default_rng(0), [], checkpoints.Checkpoints(folder / "checkpoints")
    for path, content in sorted(files_in(folder / "checkpoints" / "12").items()):
        flips = [flipped(content, bit) for bit in rng.integers(8 * len(content), size=3 + len(content) // 2000)]
        for damaged in [*flips, content[: rng.integers(len(content))], b"", None]:
            path.unlink() if damaged is None else path.write_bytes(damaged)
            try:
                assert store.seal(12) is not None
                assert_identical(store.load(12, original.progress), original.progress)
            except jo.InputError as error:
                causes.append(str(error))
        path.write_bytes(content)
    assert all("cut off or damaged" in cause and "pass --step 8" in cause for cause in causes)
    assert sum("do not match their checksum" in cause for cause in causes) >= 10
    assert capfd.readouterr().err == ""


def test_the_advice_skips_other_damaged_checkpoints_and_works(original, folder):
    for step in ("8", "12"):
        damage_every_array(folder / "checkpoints" / step)
    with pytest.raises(jo.InputError, match="pass --step 4"):
        jo.restore(folder)
    assert jo.restore(folder, step=4).step == 4

    with pytest.raises(jo.InputError, match=r"at step 4\. To resume from it, remove .*8, .*12 and repeat"):
        train(folder)
    for step in ("8", "12"):
        shutil.rmtree(folder / "checkpoints" / step)
    assert_identical(train(folder).progress, original.progress)
    assert jo.restore(folder).metrics == original.metrics


def test_a_checkpoint_under_another_steps_name_is_refused(folder):
    (folder / "checkpoints" / "12").rename(folder / "checkpoints" / "13")
    with pytest.raises(jo.InputError, match="written at step 12"):
        jo.restore(folder)


def test_no_flip_in_the_record_changes_the_policy_or_what_it_knows_of_its_log(original, folder):
    path, refused = folder / "run.json", 0
    content = path.read_bytes()
    digits = [place for place, byte in enumerate(content[:1500]) if chr(byte).isdigit()]
    rng = np.random.default_rng(0)
    for bit in [*(8 * rng.choice(digits, 25, replace=False)), *rng.integers(8 * len(content), size=25)]:
        path.write_bytes(flipped(content, bit))
        try:
            run = jo.restore(folder)
        except jo.InputError:
            refused += 1
        else:
            assert (run.learner, run.trials, run.record.data) == (LEARNER, original.trials, original.record.data)
    assert refused >= 10

    path.write_bytes(content.replace(b'"threshold": 0.3', b'"threshold": 0.7'))
    with pytest.raises(jo.InputError, match=r"run\.json has changed.*learner\.threshold is 0\.3"):
        jo.restore(folder)


def test_changed_metrics_are_pointed_out_and_stop_an_evaluation(original, folder, tmp_path, caplog):
    def evaluate():
        jo.evaluate(original, random_log(), estimators="fqe", fqe={"hidden": (4,)}, steps=20, out=tmp_path / "values")

    evaluate()
    for path in (folder / "metrics.jsonl", tmp_path / "values" / "metrics.jsonl"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    jo.restore(folder)
    assert "has changed" not in caplog.text

    for path in (folder / "metrics.jsonl", tmp_path / "values" / "metrics.jsonl"):
        path.write_text(path.read_text().replace("7", "6").replace('"step": 6', '"step": 7'))
    assert_identical(jo.restore(folder).progress, original.progress)
    assert "metrics.jsonl has changed" in caplog.text
    with pytest.raises(jo.InputError, match=r"metrics\.jsonl"):
        evaluate()


def test_the_checksums_of_shards_add_up_to_that_of_the_whole_array():
    rows = np.arange(24, dtype=np.float32).reshape(4, 3, 2)
    sharding = NamedSharding(Mesh(np.array(jax.devices("cpu")), ("trials",)), PartitionSpec("trials"))
    assert checksum({"a": jax.device_put(rows, sharding)}) == checksum({"a": rows})
    others = [{"a": rows[::-1]}, {"b": rows}, {"a": rows.view(np.int32)}, {"a": rows.reshape(4, 2, 3)}]
    assert checksum({"a": rows}) not in map(checksum, others)


def test_a_stored_checkpoint_without_a_checksum_is_refused_cleanly_when_cut_off(tmp_path, capfd):
    folder = shutil.copytree(STORED / "format_1" / "bcq", tmp_path / "run")
    for path in folder.glob("checkpoints/8/**/d/*"):
        path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(jo.InputError, match=r"cut off or damaged.*No checkpoint is sound"):
        jo.restore(folder)
    assert capfd.readouterr().err == ""


def test_a_bug_in_reading_is_not_blamed_on_the_file(folder, monkeypatch):
    monkeypatch.setattr(checkpoints, "checksum", lambda arrays: arrays["absent"])
    with pytest.raises(KeyError):
        jo.restore(folder)


def test_a_setting_that_a_stored_run_lacks_counts_as_its_default(folder):
    record = json.loads((folder / "run.json").read_text())
    del record["learner"]["threshold"], record["data"]["options"]["minimize"]
    (folder / "run.json").write_text(json.dumps(record))
    with pytest.raises(jo.InputError, match=r"learner\.threshold is 0\.3 there, and 0\.9 here"):
        jo.train(replace(LEARNER, threshold=0.9), random_log(), seeds=2, steps=16, out=folder)
    with pytest.raises(jo.InputError, match="minimize is False there, and True here"):
        jo.train(LEARNER, jo.load_dataset(random_arrays(), minimize=True), seeds=2, steps=16, out=folder)
    assert train(folder, steps=16).step == 16
