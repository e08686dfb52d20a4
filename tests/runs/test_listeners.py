import struct

import pytest
from tensorboardX.proto.event_pb2 import Event

import jaxrl_offline as jo
from jaxrl_offline.trials import placement
from tests.logs import TINY, random_log


def events_in(path):
    """A TFRecord is a length, its checksum, the message and its checksum."""
    content = path.read_bytes()
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        yield Event.FromString(content[12 : 12 + size])
        content = content[16 + size :]


def test_the_callback_tensorboard_and_the_profiler_follow_a_run(tmp_path):
    seen = []
    jo.train(TINY["fqi"], random_log(), seeds=3, steps=4, log_every=4, out=tmp_path)
    options = {"callback": seen.append, "tensorboard": True, "profile": True, "out": tmp_path}
    run = jo.train(TINY["fqi"], random_log(), seeds=3, steps=12, log_every=4, **options)
    assert seen == run.metrics[3:]

    (file,) = (tmp_path / "tensorboard" / "trial-2").iterdir()
    written = {(event.step, each.tag): each.simple_value for event in events_in(file) for each in event.summary.value}
    rows = [row for row in run.metrics if row["trial"] == 2]
    assert written == {(row["step"], name): row[name] for row in rows for name in ("critic_loss", "logged_q")}
    (trace,) = (tmp_path / "profile").rglob("*.xplane.pb")
    assert b"train_chunk" in trace.read_bytes()


def test_a_callback_that_raises_loses_no_training(tmp_path):
    with pytest.raises(ZeroDivisionError):
        jo.train(TINY["fqi"], random_log(), seeds=3, steps=12, log_every=4, out=tmp_path, callback=lambda _: 1 / 0)
    assert jo.restore(tmp_path).step == 4


@pytest.mark.parametrize("options", [{"callback": "print"}, {"tensorboard": True}, {"profile": True}])
def test_what_cannot_listen_is_refused(options):
    with pytest.raises(jo.InputError, match=r"must be a function|need `out`"):
        jo.train(TINY["fqi"], random_log(), **options)


@pytest.mark.parametrize(
    ("file", "hidden", "warned"), [("nvidia0", "0", True), ("nvidia0", "", False), ("nvidiactl", "0", False)]
)
def test_a_gpu_that_jax_does_not_use_is_pointed_out(file, hidden, warned, tmp_path, monkeypatch, caplog):
    (tmp_path / file).touch()
    monkeypatch.setattr(placement, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(placement.jax, "default_backend", lambda: "cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    placement.warn_of_an_idle_gpu.__wrapped__()
    assert ("JAX cannot use it" in caplog.text) == warned
