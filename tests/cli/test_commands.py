import subprocess
import sys

import numpy as np
import pytest

import jaxrl_offline as jo
from tests.commands import TINY_FQI, command, json_of
from tests.logs import files_in, random_arrays

TRAIN = ["train", *TINY_FQI, "--seeds", "3", "--steps", "12", "--set", "log_every=4"]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    arrays, continuous = random_arrays(), random_arrays("continuous")
    files = {
        "log": arrays,
        "other": random_arrays(seed=1),
        "no_rewards": {key: value for key, value in arrays.items() if key != "rewards"},
        "short": arrays | {"actions": arrays["actions"][1:]},
        "nan": arrays | {"rewards": np.full(120, np.nan)},
        "too_strong": continuous | {"actions": 3 * continuous["actions"]},
        "floats": arrays | {"actions": arrays["actions"].astype(float)},
    }
    for name, content in files.items():
        np.savez(folder / name, **content)
    (folder / "cut.npz").write_bytes((folder / "log.npz").read_bytes()[:500])
    (folder / "notes").mkdir()
    (folder / "notes" / "keep.txt").write_text("mine")
    assert command(*TRAIN, "--data", folder / "log.npz", "--out", folder / "run").returncode == 0
    return folder


@pytest.fixture
def folder(prepared, monkeypatch):
    monkeypatch.chdir(prepared)
    return prepared


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("TRAIN --data absent.h5 --out new", "absent.h5: no such file"),
        ("TRAIN --data cut.npz --out new", "cut.npz: cannot be read; it may be cut off"),
        ("TRAIN --data no_rewards.npz --out new", 'no_rewards.npz: key "rewards" is missing'),
        ("TRAIN --data short.npz --out new", 'short.npz: "actions" has 119 rows'),
        ("TRAIN --data nan.npz --out new", 'nan.npz: "rewards", row 0'),
        ("TRAIN --data log.npz --env Pendulum-v1 --out new", "Pendulum-v1 has observations of shape (3,)"),
        ("TRAIN --data log.npz --env CartPol-v1 --out new", "CartPole"),
        ("TRAIN --data log.npz --set checkpoint_evry=5 --out new", 'Did you mean "checkpoint_every"'),
        ("TRAIN --data log.npz --set learner.gamma=2 --out new", '"learner.gamma" is 2'),
        ("TRAIN --data log.npz --set learner.gamma=0.5 --out run", "learner.gamma is 0.99 there, and 0.5 here"),
        ("TRAIN --data other.npz --out run", "run holds a run with other data"),
        ("TRAIN --data log.npz --out notes", "notes exists and is not a run"),
        ("TRAIN --data log.npz --out log.npz", "log.npz exists and is not a run"),
        ("train --learner bcq --data too_strong.npz --env Pendulum-v1 --out new", "outside Pendulum-v1's bounds"),
        ("train --learner bcq --data log.npz --out new", 'discrete actions, but "bcq" needs continuous'),
        ("train absent.yaml --out new", "absent.yaml: No such file"),
        ("rollout notes", "notes is not a run"),
        ("rollout run", "--env"),
        ("rollout run --env CartPole-v1 --episodes 0", '"episodes" is 0'),
        ("evaluate absent --data log.npz", "absent is not a run"),
        ("evaluate run --data log.npz --horizon long", '--horizon is "long"'),
        ("evaluate run --data log.npz --estimators fqi", 'Did you mean "fqe"'),
        ("evaluate run --data log.npz --set step=5", 'Did you mean "steps"'),
        ("evaluate run --data log.npz --step 5", "no checkpoint at step 5"),
        ("evaluate run --data log.npz --out run", "run holds a run with another config"),
        ("evaluate --data log.npz", "Name one policy"),
        ("evaluate run --data log.npz --target uniform", "Name one policy"),
        ("evaluate --data log.npz --target run", "neither uniform nor columns"),
        ("evaluate --data log.npz --target uniform --refits 1", '"refits" is 1'),
        ("evaluate --data log.npz --target uniform --refits 5 --estimators is", "fqe is not among"),
        ("evaluate --data log.npz --target uniform --worst-return 50", "a logged episode's is worse"),
        ("improve --data log.npz --out run", "that improve did not make"),
        ("improve --data log.npz --out notes", "is not a run"),
        ("improve --data log.npz --horizon 20 --out new", "--horizon 12"),
        ("inspect floats.npz", "--actions discrete"),
    ],
)
def test_bad_input_is_one_line_with_status_2_and_touches_nothing(folder, line, message):
    before = files_in(folder), set(folder.iterdir())
    result = command(*[part for word in line.split() for part in (TRAIN if word == "TRAIN" else [word])])
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr.splitlines()[-1]
    assert (files_in(folder), set(folder.iterdir())) == before


def test_inspect(folder):
    summary = json_of("inspect", "log.npz")
    assert (summary["episodes"], summary["terminated"], summary["steps"]) == (10, 5, 120)
    assert summary["mean_return"] == pytest.approx(random_arrays()["rewards"].sum() / 10)
    assert "10 (5 terminated, 5 timed out or cut off)" in command("inspect", "log.npz").stdout


def test_flags_override_the_config_and_the_run_remembers_its_data_options(folder, tmp_path):
    (tmp_path / "c.yaml").write_text("learner: discrete_bcq\nseeds: 9\nfirst_seed: 4\ndata: floats.npz\n")
    trials = json_of(*TRAIN, tmp_path / "c.yaml", "--actions", "discrete", "--out", tmp_path / "run")["trials"]
    assert [(trial["trial"], trial["seed"], trial["status"]) for trial in trials] == [
        (n, n + 4, "ok") for n in range(3)
    ]
    assert trials[0]["settings"]["name"] == "fqi"

    result = json_of("evaluate", tmp_path / "run", "--data", "floats.npz", "--horizon", "inf", "--set", "steps=40")
    assert (result["gamma"], result["horizon"]) == (0.99, None)
    for trial in result["trials"]:
        assert "not converged" in trial["estimates"]["fqe"]["refused"]
        # No episode of 12 random actions follows a greedy policy throughout, so every weight is 0.
        assert (trial["primary"], trial["overlap"]["ess"], trial["overlap"]["mean_weight"]) == (None, 0, 0)


def test_rollout_prints_what_the_api_returns(folder):
    line = ["rollout", "run", "--env", "CartPole-v1", "--episodes", 3, "--gamma", 0.5, "--horizon", 50]
    expected = jo.rollout(jo.restore("run"), "CartPole-v1", episodes=3, gamma=0.5, horizon=50)
    assert [trial["mean_return"] for trial in json_of(*line)["trials"]] == [t.mean_return for t in expected.trials]
    text = command(*line).stdout
    assert "gamma 0.5, horizon 50" in text
    assert "training randomness only" in text


def test_a_run_whose_seeds_all_fail_exits_with_1(folder, tmp_path):
    result = command(*TRAIN, "--data", "log.npz", "--set", "learner.learning_rate=1e38", "--out", tmp_path / "run")
    assert result.returncode == 1
    assert result.stdout.count("failed") == 3


def test_help_and_import_load_no_heavy_library():
    code = "import sys, jaxrl_offline.cli; assert not {'jax', 'numpy', 'gymnasium'} & set(sys.modules)\n"
    code += "from jaxrl_offline import train; assert not {'gymnasium', 'h5py'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
