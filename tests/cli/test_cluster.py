"""Joining hosts and the launch scripts, with stand-ins for the network, Slurm and gcloud. Nothing here connects."""

import os
import shlex
import signal
import socket
import subprocess
import time
from pathlib import Path

import jax
import pytest

import jaxrl_offline as jo
from jaxrl_offline.cli import cluster

SCRIPTS = Path(__file__).parents[2] / "scripts" / "launchers"
ROUTES = "Iface\tDestination\tGateway\nib0\t0000010A\t00000000\neth0\t00000000\t0100000A\n"
SLURM = {"JOB_ID": 5, "STEP_NODELIST": "node[0-1]", "STEP_NUM_NODES": 2, "NTASKS": 2, "PROCID": 0, "LOCALID": 0}


@pytest.fixture
def joined(monkeypatch, tmp_path):
    """Return what `join_hosts` asks of JAX, on a machine with the given names, addresses and variables."""

    def join(*flags, resolves_to="10.0.0.1", addresses=None, slurm=None, **variables):
        for name in ("CUDA_VISIBLE_DEVICES", *(name for name in os.environ if name.startswith("SLURM_"))):
            monkeypatch.delenv(name, raising=False)
        variables |= {f"SLURM_{name}": value for name, value in (SLURM | slurm).items()} if slurm is not None else {}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        (tmp_path / "route").write_text(ROUTES)
        asked = {}
        monkeypatch.setattr(cluster, "ROUTES", tmp_path / "route")
        monkeypatch.setattr(cluster, "_network_addresses", lambda: addresses or {})
        monkeypatch.setattr(socket, "gethostbyname", lambda name: resolves_to)
        monkeypatch.setattr(jax.config, "update", lambda name, value: None)
        monkeypatch.setattr(jax.distributed, "initialize", lambda to, *_, **options: asked.update(options, to=to))
        cluster.join_hosts(*(flags or [None] * 3))
        return asked

    return join


DEBIAN = {"resolves_to": "127.0.1.1", "addresses": {"10.1.0.7": "ib0", "10.0.0.7": "eth0"}}


@pytest.mark.parametrize(
    ("coordinator", "machine", "to", "bound"),
    [
        ("node0:7070", {}, "node0:7070", "node0:7070"),
        ("node0:7070", DEBIAN, "10.0.0.7:7070", "10.0.0.7:7070"),
        ("node0:7070", DEBIAN | {"addresses": {"10.1.0.7": "ib0"}}, "10.1.0.7:7070", "10.1.0.7:7070"),
        ("node0:7070", DEBIAN | {"addresses": {}}, "node0:7070", "node0:7070"),
        ("node0:7070", DEBIAN | {cluster.BIND_VARIABLE: "10.1.0.7:7070"}, "10.1.0.7:7070", "10.1.0.7:7070"),
        ("node0:7070", DEBIAN | {cluster.BIND_VARIABLE: "[::]:7070"}, "node0:7070", "[::]:7070"),
        ("node0:7070", {cluster.BIND_VARIABLE: "10.1.0.7:7070"}, "node0:7070", "10.1.0.7:7070"),
        ("localhost:7070", DEBIAN, "localhost:7070", "localhost:7070"),
        ("127.0.0.1:7070", DEBIAN, "127.0.0.1:7070", "127.0.0.1:7070"),
    ],
)
def test_the_coordinator_listens_at_one_address_that_the_others_can_reach(coordinator, machine, to, bound, joined):
    asked = joined(coordinator, 2, 0, **machine)
    assert (asked["to"], asked["coordinator_bind_address"]) == (to, bound)


@pytest.mark.parametrize("addresses", [{"10.1.0.7": "ib0", "10.2.0.7": "ib1"}, {"11.0.0.7": "eth0"}])
def test_an_unclear_or_public_address_is_left_to_the_user(addresses, joined):
    with pytest.raises(jo.InputError, match=f"{next(iter(addresses))}.*{cluster.BIND_VARIABLE}"):
        joined("node0:7070", 2, 0, resolves_to="127.0.1.1", addresses=addresses)


@pytest.mark.parametrize(("nodes", "bound"), [(2, "10.0.0.7:61445"), (1, "node0:61445")])
def test_a_slurm_job_does_not_listen_on_every_interface(nodes, bound, joined):
    assert joined(slurm={"STEP_NUM_NODES": nodes}, **DEBIAN)["coordinator_bind_address"] == bound


@pytest.mark.parametrize("flags", [(), ("node0:7070", 2, 0)])
@pytest.mark.parametrize(
    ("slurm", "visible", "gpus"),
    [({}, "0,1,2,3", None), ({"NTASKS": 8, "LOCALID": 2}, "0,1,2,3", [2]), ({"NTASKS": 8, "LOCALID": 2}, "0", None)],
)
def test_a_task_takes_one_gpu_only_if_it_shares_them(flags, slurm, visible, gpus, joined):
    asked = joined(*flags, slurm=slurm, CUDA_VISIBLE_DEVICES=visible)
    assert (asked["local_device_ids"], asked["cluster_detection_method"]) == (gpus, "deactivate")


def test_distributed_needs_a_scheduler(joined):
    with pytest.raises(jo.InputError, match="found no Slurm job"):
        joined()


def stand_ins(folder, **commands):
    for name, code in commands.items():
        (folder / name).write_text(f'#!/bin/sh\necho "{name} $*" >> calls\n{code}\n')
        (folder / name).chmod(0o755)
    variables = {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "5", "SLURM_CPUS_PER_TASK": "16"}
    return {"cwd": folder, "env": os.environ | variables}


SAVES_ON_SIGTERM = """
trap 'sleep 0.3; echo saved >> calls; exit 1' TERM
echo $$ > pid.draft; mv pid.draft pid
for _ in $(seq 600); do sleep 0.1; done
"""


def test_at_the_time_limit_the_job_saves_and_only_then_requeues(tmp_path):
    options = stand_ins(tmp_path, srun=SAVES_ON_SIGTERM, scancel='kill -TERM "$(cat pid)"', scontrol="")
    job = subprocess.Popen(["sh", SCRIPTS / "slurm.sh", "--out", "run"], **options)
    while not (tmp_path / "pid").exists():
        assert job.poll() is None
        time.sleep(0.02)
    job.send_signal(signal.SIGUSR1)
    job.wait(timeout=60)
    launch, *later = (tmp_path / "calls").read_text().splitlines()
    assert launch.endswith("--cpus-per-task=16 jaxrl-offline train --distributed --out run")
    assert later == ["scancel --signal=TERM 5", "saved", "scontrol requeue 5"]


@pytest.mark.parametrize("status", [0, 2])
def test_a_job_that_ends_or_is_refused_is_not_requeued(status, tmp_path):
    options = stand_ins(tmp_path, srun=f"exit {status}", scontrol="")
    assert subprocess.run(["sh", SCRIPTS / "slurm.sh"], **options).returncode == status
    assert "scontrol" not in (tmp_path / "calls").read_text()


def test_the_pod_script_uses_the_workers_own_python_and_keeps_arguments_whole(tmp_path):
    options = stand_ins(tmp_path, gcloud='for last; do :; done; printf %s "$last" > command')
    given = ["--set", "learner.hidden=[64, 64]", "--out", "my run; $HOME"]
    subprocess.run(["bash", SCRIPTS / "tpu_pod.sh", "pod", "zone", *given], check=True, **options)
    expected = [".venv/bin/python", "-m", "jaxrl_offline", "train", "--distributed", *given]
    assert shlex.split((tmp_path / "command").read_text()) == expected
