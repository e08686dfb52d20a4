"""Every script runs from start to finish at a tiny scale, and prints what it promises.

The Slurm and TPU launchers run against stand-ins in tests/cli/test_cluster.py.
"""

import csv
import json
import os
import re
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import numpy as np
import pytest
import yaml

import jaxrl_offline as jo
from tests.logs import random_arrays

SCRIPTS = Path(__file__).parents[2] / "scripts"
TINY = {"hidden": [8], "batch_size": 8}
TRACKED = {"steps": 4, "log_every": 2, "rollout_every": 2, "rollout_episodes": 1}
PNG = b"\x89PNG"
D3RLPY_STAND_IN = """#!/bin/sh
echo 0.0
while read -r job; do echo "$job" >> jobs.jsonl; echo ready; read -r go; echo 50; done
"""

slow = pytest.mark.slow
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads peak memory in Linux's units")


@pytest.fixture
def run(tmp_path):
    """Return a function that runs a script in an empty folder, and returns what it printed."""

    def run_script(name, *arguments, **variables):
        line = [*[sys.executable] * name.endswith(".py"), SCRIPTS / name, *map(str, arguments)]
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        # At these sizes the time goes on compiling, not on running what was compiled.
        flags = os.environ["XLA_FLAGS"].replace("optimization_level=1", "optimization_level=0")
        environment = os.environ | {"PATH": path, "XLA_FLAGS": flags, "OMP_NUM_THREADS": "1"} | variables
        done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run_script


@pytest.fixture
def d3rlpy_jobs(tmp_path):
    """Stand in for d3rlpy's environment, with 50 updates a second. Return a function that lists the jobs it got."""
    python = tmp_path / ".venv-d3rlpy" / "bin" / "python"
    python.parent.mkdir(parents=True)
    python.write_text(D3RLPY_STAND_IN)
    python.chmod(0o755)
    return lambda: [json.loads(line) for line in (tmp_path / "jobs.jsonl").read_text().splitlines()]


def rows_of(output):
    """Return the rows of the Markdown tables in the output, each with its cells under their headings."""
    rows = []
    for table in re.findall(r"(?m)(?:^\|.*\n)+", output):
        header, _, *lines = ([cell.strip() for cell in line[1:-1].split("|")] for line in table.splitlines())
        rows += [dict(zip(header, cells, strict=True)) for cells in lines]
    return rows


def number(cell):
    return float(re.match(r"-?[\d,.]+", cell)[0].replace(",", ""))


def test_no_script_shadows_a_module():
    """A script's folder comes first on its path, so a library that imports such a module would get the script."""
    taken = {*sys.stdlib_module_names, *packages_distributions(), "coverage", "tables"}
    names = {path.stem for path in SCRIPTS.rglob("*.py")}
    assert "training" in names
    assert names & taken == set()


@slow
def test_train_and_evaluate_runs_both_stages(run, tmp_path):
    np.savez(tmp_path / "log.npz", **random_arrays())
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"learner": {"name": "bc", **TINY}}))
    run("launchers/train_and_evaluate.sh", "config.yaml", "log.npz", "my run/", "--steps", 3, "--seeds", 1)
    assert jo.restore(tmp_path / "my run").step == 3
    assert any((tmp_path / "my run-evaluation").iterdir())


@slow
@on_linux
def test_the_device_launcher_runs_the_marked_tests(run):
    output = run("launchers/test_device.sh", "--collect-only", "-q", "tests/learners", PYTHON=sys.executable)
    assert re.search(r"^jax \S+ on ", output)
    assert re.search(r"[1-9]\d*/\d+ tests collected", output)


@slow
def test_causal_curves(run, tmp_path):
    sizes = ["--offline", 32, "--online", 4, 8, "--seeds", 2, "--latent-states", 4]
    rows = rows_of(run("reproductions/causal.py", "door", "--loop", "--estimators", "augmented", *sizes))
    assert len({(row["Expert"], row["Online"], row["Estimator"]) for row in rows}) == 2 * 2
    assert all(0 < number(row["JS"]) < np.log(2) for row in rows)
    assert len(json.loads((tmp_path / "runs/causal/door-loop.json").read_text())) == 2 * len(rows)
    assert (tmp_path / "runs/causal/door-loop.png").read_bytes().startswith(PNG)


@slow
def test_classic_control(run, tmp_path):
    jo.collect("CartPole-v1", lambda state: int(state[2] * 1000) % 2, steps=600, out=tmp_path / "cartpole_v1.1.0.h5")
    sizes = ["--seeds", 1, "--steps", 250, "--episodes", 2]
    output = run("reproductions/classic_control.py", ".", "--learners", "fqi", *sizes)
    assert re.match(r"fqi on CartPole-v1, horizon \d+: return \d.*\n  gamma 0.99, seed 200: simulated \d", output)


@slow
def test_the_confounding_test_fires_only_for_an_expert_who_sees_the_state(run):
    rows = rows_of(run("reproductions/confounding_test.py", "--tasks", "door", "--logs", 2))
    fired = {row["Expert"]: row["Fired"] for row in rows}
    assert (len(fired), fired["random"], fired["perfect_good"]) == (4, "0.0%", "100.0%")


@slow
def test_coverage_and_its_tables(run, tmp_path):
    output = run("reproductions/interval_coverage.py", "--tasks", "aliased", "--logs", 1)
    rows = list(csv.DictReader(output.splitlines()))
    assert {row["policy"] for row in rows} == {"logging", "near", "halfway", "best", "uniform"}
    own = [row for row in rows if (row["policy"], row["estimator"], row["episodes"]) == ("logging", "is", "2000")]
    assert abs(float(own[0]["bias"])) < float(own[0]["width"]) < abs(float(own[0]["truth"]))

    (tmp_path / "coverage.csv").write_text(output)
    tables = rows_of(run("reproductions/coverage_tables.py", "coverage.csv"))
    assert [row["Task, episodes"] for row in tables] == ["aliased, 200", "aliased, 2,000"] * 4
    primary = [row for row in rows if (row["policy"], row["estimator"]) == ("logging", "primary")]
    assert [number(row["logging"]) for row in tables[:2]] == [100 * int(row["covered"]) for row in primary]


@slow
def test_extrapolation(run, tmp_path):
    config = {
        "scale": "tiny",
        "learners": {"ddpg": TINY},
        "agent": TRACKED,
        "offline": TRACKED | {"seeds": 2},
        "concurrent": {"agent": {"seeds": 2}, "beside": ["ddpg"]},
        "imitation": {"log": {"steps": 450}},
    }
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(config))
    options = ["--env", "Pendulum-v1", "--config", "tiny.yaml"]
    rows = rows_of(run("reproductions/extrapolation.py", "concurrent", "imitation", *options))
    assert [row["Learner"] for row in rows] == ["agent", "ddpg", "ddpg"]
    assert all(number(row["Return"]) < -500 for row in rows)  # Nothing has learned to swing up.
    assert [path.read_bytes()[:4] for path in tmp_path.glob("runs/tiny/*/*.png")] == [PNG] * 2


@slow
def test_medium_logs(run, tmp_path):
    shapes = {"fc0": (4, 3), "fc1": (4, 4), "last_fc": (1, 4), "last_fc_log_std": (1, 4)}
    weights = {f"{name}_weight": np.zeros(shape) for name, shape in shapes.items()}
    biases = {f"{name}_bias": np.zeros(shape[0]) for name, shape in shapes.items()}
    np.savez(tmp_path / "d4rl_medium_pendulum.npz", **weights, **biases)
    run("reproductions/medium_logs.py", ".", "--envs", "Pendulum-v1", "--steps", "450")
    log = jo.load_dataset(tmp_path / "logs/Pendulum-v1.h5")
    # With zero weights the actions are tanh of a standard normal, whose spread is 0.628.
    assert (log.steps, float(log.actions.std())) == (450, pytest.approx(0.628, abs=0.05))


@slow
def test_fine_tuning(run, tmp_path):
    jo.collect("Pendulum-v1", steps=450, seed=0, out=tmp_path / "runs/fine_tuning/from-seed-0/warm_start/log-0.h5")
    jo.collect("Pendulum-v1", steps=450, seed=9, out=tmp_path / "runs/fine_tuning/from-seed-0/warm_start/log-1.h5")
    study = {"env": "Pendulum-v1", "logged_steps": 450, "learners": {"ddpg": {"steps": 4, "learner": TINY}}}
    online = {"online": {"steps": 4, "warmup": 10}, "from_scratch": TINY}
    config = {"seeds": 2, "episodes": 1, "warm_start": study | {"steps": 4}, "fine_tuning": study | online}
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(config))

    warm, *tuned = rows_of(run("reproductions/fine_tuning.py", ".", "--config", "tiny.yaml"))
    assert warm["Largest change in an action with no steps"] == "0"
    assert [row["Return"] for row in tuned if row["Training"] == "offline"] == [warm["Source"]]
    assert [row["Training"] for row in tuned[-2:]] == ["fine-tuned without the log", "fine-tuned"]


@slow
def test_improve_does_not_beat_the_optimal_policy(run):
    (row,) = rows_of(run("reproductions/improve.py", "--cases", "optimal", "--logs", 1))
    assert (row["Logs"], row["better"], row["wrongly"]) == ("1", "0", "0")
    assert number(row["Mean true value"]) <= number(row["Logged value"])


@slow
def test_the_bootstraps_coverage_grows_with_the_seeds(run):
    rows = rows_of(run("reproductions/bootstrap_coverage.py", "--studies", 100))
    assert number(rows[0]["IQM"].rstrip("%")) < 85 < number(rows[-1]["IQM"].rstrip("%"))


@slow
def test_the_naive_limit_is_the_documented_one(run):
    assert float(run("reproductions/naive_limit.py", "--episodes", 10_000)) == pytest.approx(0.42, abs=0.02)


@slow
def test_the_training_benchmark(run, d3rlpy_jobs):
    rows = rows_of(run("benchmarks/training.py", "fqe", "--seeds", 2, "--seconds", 0.1))
    assert [(row["Learner"], row["Seeds"]) for row in rows] == [("`fqe`", "2")]
    assert rows[0]["Against one seed at a time"] == "1.0x"  # A failed row has none.
    assert rows[0]["FLOP/s"].endswith("%")
    assert rows[0]["Against d3rlpy"].endswith("x")


@slow
def test_the_speed_benchmark(run, d3rlpy_jobs):
    sizes = ["--seeds", 2, "--cores", 2, "--seconds", 0.1, "--repeats", 1]
    (row,) = rows_of(run("benchmarks/speed.py", "dqn 64x64", *sizes))
    assert (number(row["d3rlpy, 2 threads"]), number(row["d3rlpy, 2 processes"])) == (50, 100)
    assert number(row["Ratio"]) == pytest.approx(number(row["jaxrl-offline"]) / 100, abs=0.1)
    assert {(job["name"], *job["hidden"], job["batch_size"]) for job in d3rlpy_jobs()} == {("dqn", 64, 64, 32)}


@slow
def test_the_d3rlpy_worker():
    pytest.importorskip("d3rlpy")
    from d3rlpy_baseline import Workers

    workers = Workers(Path(sys.executable), processes=1, cores=1, device="cpu:0")
    assert workers.rate(jo.DQN(hidden=(8,)), "discrete", processes=1, seconds=0.1, rows=2000) > 0


@slow
@on_linux
def test_the_evaluation_benchmark(run, d3rlpy_jobs):
    output = run("benchmarks/evaluation.py", "--episodes", 25_000, "--rows", 1000, "--updates", 100, "--repeats", 1)
    assert [row["Episodes"] for row in rows_of(output)] == ["25,000"]
    assert re.search(r"FQE, 100 updates: .* a second: 2 s,", output)
    assert [(job["name"], job["rows"]) for job in d3rlpy_jobs()] == [("bcq", 1000)]


@slow
def test_the_overheads_benchmark(run):
    output = run("benchmarks/overheads.py", "--learner", "bc", "--seeds", 1, "--steps", 2000, "--repeats", 1)
    assert output.startswith("To the first update: ")
    assert 0 <= float(re.search(r"Logging and checkpoints: (\S+)%", output)[1]) < 100


@slow
@on_linux
@pytest.mark.parametrize(
    ("arguments", "first_cell", "memory"),
    [
        ("causal.py --case door 32 8 2 --repeats 1", "door", "Peak memory"),
        ("memory.py --rows 2000 --seeds 2 --steps 2", "2,000", "2 seeds"),
        ("table_reading.py --episodes 40 --repeats 1", "2,000", "Peak memory"),
    ],
)
def test_the_benchmarks_of_a_command_s_memory(arguments, first_cell, memory, run):
    (row,) = rows_of(run(*f"benchmarks/{arguments}".split()))
    assert next(iter(row.values())) == first_cell
    assert 0.05 < number(row[memory]) < 5  # In GB: more than a bare interpreter's, and in the right unit.


@slow
def test_the_h100_counts(run):
    pytest.importorskip("jax_cuda13_plugin", reason="the H100 compiler is not installed")
    rows = rows_of(run("benchmarks/count_h100.py", "bc", "--seeds", 2, JAX_ENABLE_COMPILATION_CACHE="false"))
    assert [row["Actions"] for row in rows] == list(jo.BC.action_kinds)
    assert all(5 < number(row["Kernels an update"]) < 100 for row in rows)
