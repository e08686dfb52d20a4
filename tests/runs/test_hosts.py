"""Real processes that meet over loopback, and several devices in one."""

import json
import os
import shutil
import signal
import socket
import time
from contextlib import contextmanager

import jax
import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.cli.cluster import SILENT_HOST_SECONDS
from tests.commands import TINY_FQI, command, start
from tests.logs import assert_identical, random_arrays, random_log

SWEEP = ["--seeds", 3, "--sweep", "learner.gamma=[0.5,0.9]", "--set", "log_every=20", "--set", "checkpoint_every=100"]


def train_line(folder, steps):
    np.savez(folder / "log.npz", **random_arrays())
    return ["train", *TINY_FQI, *SWEEP, "--data", folder / "log.npz", "--steps", steps, "--out", folder / "run"]


def with_devices(count):
    return {"env": os.environ | {"JAX_NUM_CPU_DEVICES": str(count)}}


@contextmanager
def two_hosts(folder, line, second_also=(), second_first=""):
    """Each has a home folder, and so a compilation cache, of its own. `second_first` is code for the second to run."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--hosts", 2]
    inherited = {name: value for name, value in os.environ.items() if "CACHE_DIR" not in name and "XDG" not in name}
    hosts = []
    for index, (also, code) in enumerate([((), ""), (second_also, second_first)]):
        environment = inherited | {"HOME": str(folder / f"home{index}"), "JAX_PLATFORMS": "cpu"}
        hosts.append(start(*line, *meeting, "--host-index", index, *also, first=code, env=environment))
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.communicate()


def latest_step(folder):
    return max((int(path.name) for path in folder.glob("run/checkpoints/*") if path.name.isdecimal()), default=0)


def wait_for_a_checkpoint(folder, hosts, after):
    deadline = time.monotonic() + 180
    while latest_step(folder) <= after:
        assert time.monotonic() < deadline
        assert [host.communicate()[1] for host in hosts if host.poll() is not None] == []
        time.sleep(0.02)


def assert_matches_one_device(run):
    for trial in (run.trials[0], run.trials[-1]):
        solo = jo.train(
            run.learner_of(trial.trial),
            random_log(),
            first_seed=trial.seed,
            steps=run.step,
            log_every=20,
        )
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4), run.state(trial.trial), solo.state()
        )


def test_four_devices_share_fourteen_trials_as_one_would(tmp_path):
    process = start(*train_line(tmp_path, 40), "--seeds", 7, **with_devices(4))
    assert "on 4 x cpu" in process.communicate(timeout=180)[1]
    assert_matches_one_device(jo.restore(tmp_path / "run"))


@pytest.mark.slow
def test_two_hosts_survive_a_kill_and_a_stop_and_end_as_one_device_would(tmp_path):
    """The command line gives JAX no way to run a program across CPU hosts, so this also shows that none is run."""
    endless = train_line(tmp_path, 10**7)
    with two_hosts(tmp_path, endless) as (first, second):
        wait_for_a_checkpoint(tmp_path, (first, second), after=0)
        second.kill()
        first.communicate(timeout=4 * SILENT_HOST_SECONDS)
        assert first.returncode != 0

    with two_hosts(tmp_path, endless) as (first, second):
        wait_for_a_checkpoint(tmp_path, (first, second), after=latest_step(tmp_path))
        second.send_signal(signal.SIGTERM)
        assert "Stopped with a checkpoint" in first.communicate(timeout=120)[1]
        assert (first.returncode, second.wait(timeout=120)) == (1, 1)

    steps = latest_step(tmp_path) + 30
    with two_hosts(tmp_path, [*train_line(tmp_path, steps), "--json"]) as hosts:
        (result, log), (silence, _) = (host.communicate(timeout=180) for host in hosts)
        assert [host.returncode for host in hosts] == [0, 0], log
    assert "on 3 x cpu of 2 hosts" in log
    assert (json.loads(result)["step"], silence) == (steps, "")

    run = jo.restore(tmp_path / "run")
    rows = [(row["step"], row["trial"]) for row in run.metrics]
    assert rows == [(step, trial) for step in (*range(20, steps, 20), steps) for trial in range(6)]
    assert_matches_one_device(run)
    assert [any((tmp_path / home).rglob("jit_train_chunk*")) for home in ("home0", "home1")] == [True, False]
    for host in range(2):
        assert any((tmp_path / "run" / "checkpoints" / str(steps)).glob(f"state/ocdbt.process_{host}/d/*"))


ON_NFS = """
import os, sys, time
from jaxrl_offline.envs import rollouts

# As on NFS, what this host once failed to find stays missing. So does run.json, at first, as if `ls` had looked.
stat, missing_until = os.stat, {}
def cached_stat(path, *arguments, **options):
    if str(path).endswith("run.json"):
        missing_until.setdefault(str(path), time.monotonic() + 2)
    if any(time.monotonic() < missing_until.get(str(each), 0) for each in (path, *os.path.split(str(path))[:1])):
        raise FileNotFoundError(2, "cached", str(path))
    try:
        return stat(path, *arguments, **options)
    except FileNotFoundError:
        if str(path).startswith(sys.argv[sys.argv.index("--out") + 1]) and not str(path).endswith("run.json"):
            missing_until[str(path)] = time.monotonic() + 3600
        raise
os.stat = cached_stat

play = rollouts._play
rollouts._play = lambda policies, *arguments: print("Playing", list(policies)) or play(policies, *arguments)
"""


@pytest.mark.slow
def test_hosts_on_nfs_divide_the_groups_and_rollouts_and_give_what_one_host_does(tmp_path):
    np.savez(tmp_path / "log.npz", **random_arrays())
    line = ["train", *TINY_FQI, "--data", tmp_path / "log.npz", "--sweep", "learner.hidden=[[8],[4]]", "--steps", 8]
    line += ["--env", "CartPole-v1", "--set", "rollout_every=4", "--set", "rollout_episodes=2", "--json"]
    with two_hosts(tmp_path, [*line, "--out", tmp_path / "run"], second_first=ON_NFS) as hosts:
        (result, log), (played, waiting) = (host.communicate(timeout=180) for host in hosts)
        assert [host.returncode for host in hosts] == [0, 0], log + waiting
    assert (played, "Waiting up to" in waiting) == ("Playing [1]\n" * 2, True)
    assert json.loads(result)["trials"] == json.loads(command(*line, "--out", tmp_path / "alone").stdout)["trials"]
    assert_identical(*(jo.restore(tmp_path / name).progress for name in ("run", "alone")))
    assert jo.restore(tmp_path / "run").metrics == jo.restore(tmp_path / "alone").metrics


@pytest.mark.slow
def test_hosts_with_copies_of_a_run_in_place_of_one_folder_are_refused(tmp_path):
    assert command(*train_line(tmp_path, 40)).returncode == 0
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    impatient = "from jaxrl_offline.runs import folder; folder.NFS_CACHE_SECONDS = 1"
    with two_hosts(tmp_path, train_line(tmp_path, 80), ["--out", tmp_path / "copy"], impatient) as hosts:
        for host in hosts:
            assert "do not see the same" in host.communicate(timeout=180)[1]
    assert latest_step(tmp_path) == 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("second_also", "cause"),
    [(["--first-seed", 1], "The hosts differ"), (["--data", "absent.h5"], "absent.h5: no such")],
)
def test_what_is_wrong_on_one_host_is_refused_on_both(second_also, cause, tmp_path):
    with two_hosts(tmp_path, train_line(tmp_path, 40), second_also) as hosts:
        for host in hosts:
            assert (cause in host.communicate(timeout=180)[1], host.returncode) == (True, 2)
    assert not (tmp_path / "run" / "run.json").exists()


@pytest.mark.slow
def test_a_rollout_that_fails_on_one_host_stops_both_with_a_checkpoint(tmp_path):
    line = [*train_line(tmp_path, 40), "--env", "CartPole-v1", "--set", "rollout_every=20"]
    broken = "from jaxrl_offline.envs import rollouts; rollouts._play = lambda *arguments: 1 / 0"
    with two_hosts(tmp_path, line, second_first=broken) as hosts:
        assert "failed on host 1: ZeroDivisionError" in hosts[0].communicate(timeout=180)[1]
        assert [host.wait(timeout=60) for host in hosts] == [1, 1]
    assert jo.restore(tmp_path / "run").step == 20


@pytest.mark.parametrize(
    "flags",
    ["--hosts 2", "--coordinator here:1 --hosts 2 --host-index 2", "--coordinator here --hosts 2 --host-index 0"],
)
def test_half_an_address_is_refused(flags, tmp_path):
    result = command(*train_line(tmp_path, 1), *flags.split())
    assert (result.returncode, "--coordinator" in result.stderr) == (2, True)
