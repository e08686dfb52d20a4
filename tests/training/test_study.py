import json
import shlex

import numpy as np
import pytest
import yaml

import jaxrl_offline as jo
from jaxrl_offline.trials.study_config import folder_names, run_configs
from tests.commands import command, json_of
from tests.logs import TINY, assert_identical, files_in, random_arrays, random_log

SHARED = ["--set", "learner={hidden: [8], batch_size: 8}", "--set", "log_every=4", "--seeds", 3, "--steps", 4]


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, kind, seed in [("a", "discrete", 0), ("b", "discrete", 1), ("c", "continuous", 0)]:
        np.savez(f"{name}.npz", **random_arrays(kind, seed))


def test_each_run_of_a_study_is_the_one_that_train_gives_alone(logs, tmp_path):
    sweep = {
        "learner": ["bc", {"name": "fqi", "steps_per_round": 3}],
        "data": ["a.npz", {"data": "b.npz", "learner": {"gamma": 0.5}}],
    }
    (tmp_path / "study.yaml").write_text(yaml.safe_dump({"sweep": sweep, "env": "CartPole-v1"}))
    result = json_of("train", "study.yaml", *SHARED, "--out", "study")
    assert [run["run"] for run in result["runs"]] == ["study/a/bc", "study/a/fqi", "study/b/bc", "study/b/fqi"]
    alone = jo.train(TINY["fqi"].replace(gamma=0.5), random_log(seed=1), seeds=3, steps=4, log_every=4)
    assert_identical(jo.restore("study/b/fqi").progress, alone.progress)

    before = files_in(tmp_path / "study")
    runs = jo.train_study(
        [TINY["bc"], TINY["fqi"]], {"a": "a.npz"}, env={"a": "CartPole-v1"}, out="study", seeds=3, steps=4
    )
    assert ([run.learner.name for run in runs], files_in(tmp_path / "study")) == (["bc", "fqi"], before)

    assert [run["step"] for run in json_of("train", "--out", "study", "--steps", 8)["runs"]] == [8] * 4
    compared = jo.compare("study", episodes=1)
    assert (len(compared.methods), len(compared.tasks)) == (2, 2)
    assert "such as study/a/bc" in command("rollout", "study").stderr
    assert "holds a study" in command("train", "--learner", "bc", "--data", "a.npz", "--out", "study").stderr

    (tmp_path / "study/study.json").write_text(json.dumps({"runs": ["a/bc", "a/iql"]}))
    assert "1 of the 2 runs" in command("train", "--out", "study", "--steps", 12).stderr
    (tmp_path / "study/study.json").write_text(json.dumps({"runs": ["../elsewhere"]}))
    assert "damaged" in command("train", "--out", "study", "--steps", 12).stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data a.npz --sweep learner=[bc,td3_bc]", "td3_bc: "),
        ("--data a.npz --sweep learner=[bc,iqll]", 'Did you mean "iql"'),
        ("--data a.npz --sweep learner=[iql,bc] --set learner.expectile=0.9", 'bc: Unknown setting "learner.expectile'),
        ("--data a.npz --sweep learner=[bc,bc]", "twice"),
        ("--data a.npz --sweep learner=bc", "Give a list"),
        ("--data a.npz --sweep 'learner=[{gamma: 0.5}]'", "names no learner"),
        ("--learner bc --sweep data=[a.npz,missing.npz]", "missing.npz"),
        ("--learner bc --sweep data=[a.npz,c.npz] --env CartPole-v1", "c: "),
        ("--sweep 'data=[{data: a.npz, learner: bc}]'", "cannot set or sweep"),
    ],
)
def test_a_bad_study_is_refused_before_any_run_is_trained(flags, cause, logs, tmp_path):
    result = command("train", *shlex.split(flags), "--out", "study")
    assert (result.returncode, (tmp_path / "study").exists()) == (2, False)
    assert cause in result.stderr


def test_an_entry_overrides_its_own_layer_and_later_layers_override_it():
    file = {"steps": 1, "seeds": 1, "sweep.learner.name": ["bc", {"name": "iql", "steps": 2, "seeds": 2}]}
    assert run_configs([file, {"seeds": 3}]) == {
        "bc": {"learner.name": "bc", "steps": 1, "seeds": 3},
        "iql": {"learner.name": "iql", "steps": 2, "seeds": 3},
    }
    assert run_configs([file, {"learner.name": "bcq"}]) == {"": {"learner.name": "bcq", "steps": 1, "seeds": 1}}


def test_a_log_tunes_one_learner_for_its_own_task():
    tuned = {"data": "b", "learner": {"gamma": 0.5}, "learners": {"iql": {"gamma": 0.1, "steps": 3}}}
    configs = run_configs([{"sweep.data": ["a", tuned], "sweep.learner.name": ["bc", {"name": "iql", "gamma": 0.9}]}])
    assert [each.get("learner.gamma") for each in configs.values()] == [None, 0.9, 0.5, 0.1]
    assert configs["b/iql"] == {"data": "b", "learner.name": "iql", "learner.gamma": 0.1, "steps": 3}
    with pytest.raises(jo.InputError, match=r"learners.iql. must give settings to one of the swept learners \(bc\)"):
        run_configs([{"sweep.data": [tuned], "sweep.learner.name": ["bc"]}])


def test_folders_are_distinct_and_stay_inside_the_study():
    assert folder_names(["iql", "IQL", "iql-2", "../x y", ".."]) == ["iql", "IQL-2", "iql-2-2", "x-y", "log"]
    datasets = ["hopper/log.h5", "walker/log.h5", ["logs/one.csv", "logs/two.csv"]]
    assert list(run_configs([{"sweep.data": datasets}])) == ["hopper-log", "walker-log", "one"]
