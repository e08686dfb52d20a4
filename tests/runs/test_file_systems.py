"""Run folders on what clusters have: no `flock`, and object stores."""

import errno
import fcntl
import os
import shutil
import socket
import time

import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.runs import locking
from jaxrl_offline.runs.locking import FolderLock
from tests.commands import TINY_FQI, command
from tests.logs import TINY, random_arrays, random_log


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_flock(request, monkeypatch):
    def flock(*arguments):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locking, "LEASE_SECONDS", 1.5)


def train(out, **options):
    return jo.train(TINY["fqi"], random_log(), out=out, **{"seeds": 3, "steps": 8, "log_every": 4} | options)


def test_without_flock_a_live_writer_is_respected_and_a_dead_ones_lease_runs_out(no_flock, tmp_path):
    run = tmp_path / "run"
    with FolderLock(run).held():
        with pytest.raises(jo.InputError, match="being written by another process"):
            train(run)
        lease = (run / "run.lease").read_text()
    (run / "run.lease").write_text(lease.replace(socket.gethostname(), "a-node-that-died"))
    assert train(run).step == 8
    assert not (run / "run.lease").exists()


def test_a_process_that_lost_its_lease_stops_writing(no_flock, tmp_path):
    def taken_over(row):
        if (row["step"], row["trial"]) == (4, 0):
            (tmp_path / "run.lease").unlink()
            time.sleep(locking.LEASE_SECONDS)

    with pytest.raises(jo.InputError, match="lost its lease"):
        train(tmp_path, callback=taken_over)
    assert not list(tmp_path.glob("checkpoints/*"))


def test_a_url_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("log.npz", **random_arrays())
    np.savetxt("rows.csv", np.zeros((1, 4)), delimiter=",", header="obs_0,obs_1,obs_2,obs_3", comments="")
    train("run", seeds=1)
    for *line, out in [
        ["train", *TINY_FQI, "--data", "log.npz", "gs://bucket/run"],
        ["evaluate", "run", "--data", "log.npz", "s3://bucket/run"],
        ["improve", "--data", "log.npz", "gs://bucket/run"],
        ["online", "--env", "CartPole-v1", "gs://bucket/run"],
        ["demo", "gs://bucket/run"],
        ["export", "run", "gs://bucket/policy"],
        ["predict", "run", "--data", "rows.csv", "abfs://bucket/actions.csv"],
        ["report", "run", "https://bucket/page.html"],
        ["collect", "--env", "CartPole-v1", "--episodes", "1", "gs://bucket/log.h5"],
    ]:
        result = command(*line, "--out", out)
        assert (result.returncode, "URL" in result.stderr) == (2, True), line
    with pytest.raises(jo.InputError, match="gs:// URL"):
        train("gs://bucket/run")
    shutil.rmtree("run")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.npz", "rows.csv"]
