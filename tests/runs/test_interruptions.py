"""Real processes, stopped by real signals."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.runs.checkpoints import Checkpoints
from tests.commands import TINY_FQI, command, start
from tests.logs import assert_identical, random_arrays

# Kills its own process just before the first matching file operation, which Python announces as an audit event.
KILL_AT = """
import os, re, signal, sys
from jaxrl_offline.cli import main
event, pattern = sys.argv[1:3]
def hook(name, arguments):
    if name == event and re.search(pattern, str(arguments[0])):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
main(sys.argv[3:])
"""


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    data = tmp_path_factory.mktemp("data") / "log.npz"
    np.savez(data, **random_arrays())
    intervals = ["--set", "log_every=4", "--set", "checkpoint_every=8", "--set", "keep_checkpoints=1"]
    return ["train", *TINY_FQI, "--data", str(data), "--seeds", "3", *intervals]


def assert_ends_like_an_unbroken_run(train, steps, out):
    unbroken = out.with_name("unbroken")
    for folder in (out, unbroken):
        assert command(*train, "--steps", steps, "--out", folder).returncode == 0
    assert_identical(jo.restore(out).progress, jo.restore(unbroken).progress)
    assert (out / "metrics.jsonl").read_text() == (unbroken / "metrics.jsonl").read_text()
    assert all(entry.name.isdecimal() for entry in (out / "checkpoints").iterdir())


def wait_for_a_checkpoint(process, out):
    deadline = time.monotonic() + 200
    while not list(out.glob("checkpoints/*[0-9]")):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("event", "pattern"),
    [
        pytest.param("os.rename", r"run\.json\.draft", id="writing the record"),
        pytest.param("open", r"/8\..*METADATA", id="inside the first checkpoint"),
        pytest.param("os.rename", r"/24\.", id="committing a checkpoint"),
        pytest.param("os.rmdir", r"^ocdbt\.process_0$", id="halfway through removing an old checkpoint"),
        pytest.param("os.rename", r"checkpoints/32$", id="after the last checkpoint"),
    ],
)
def test_sigkill_at_a_delicate_moment(train, tmp_path, event, pattern):
    line = [sys.executable, "-c", KILL_AT, event, pattern, *train, "--steps", "40", "--out", tmp_path / "run"]
    assert subprocess.run(line, capture_output=True).returncode == -signal.SIGKILL
    for step in Checkpoints(tmp_path / "run" / "checkpoints").steps():
        assert jo.restore(tmp_path / "run", step).step == step
    assert_ends_like_an_unbroken_run(train, 40, tmp_path / "run")


@pytest.mark.device
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_signal_from_outside(train, tmp_path, number):
    out = tmp_path / "run"
    # A shell starts background jobs with Ctrl-C ignored, and the child would inherit that.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start(*train, "--steps", 10**6, "--out", out)
    signal.signal(signal.SIGINT, inherited)
    try:
        wait_for_a_checkpoint(process, out)
        rival = command(*train, "--steps", 10**6, "--out", out)
        process.send_signal(number)
        _, messages = process.communicate(timeout=100)
    finally:
        process.kill()

    assert rival.returncode == 2
    assert "being written by another process" in rival.stderr
    step = jo.restore(out).step
    if number != signal.SIGKILL:
        assert process.returncode == 1
        assert f"Stopped with a checkpoint at step {step:,}" in messages
        assert "Traceback" not in messages
    assert_ends_like_an_unbroken_run(train, step + 16, out)


SIGNAL_IN_THE_COLLECTOR = """
import gc, signal, sys
def once(phase, info):
    if "jax" in sys.modules:
        gc.callbacks.remove(once)
        signal.raise_signal(signal.SIGTERM)
gc.callbacks.append(once)
"""


def test_a_signal_that_lands_in_the_garbage_collector_is_not_lost(train, tmp_path):
    process = start(*train, "--steps", 10**9, "--out", tmp_path / "run", first=SIGNAL_IN_THE_COLLECTOR)
    try:
        process.communicate(timeout=100)
    finally:
        process.kill()
    assert process.returncode == 1
