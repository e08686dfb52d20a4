from pathlib import Path

import pytest
import yaml

import jaxrl_offline as jo
from jaxrl_offline.learners import learner_from_config
from jaxrl_offline.trials.config import parse_overrides, read_config, resolve_config
from jaxrl_offline.trials.study_config import run_configs

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
D4RL = sorted(CONFIGS[0].with_name("d4rl").iterdir())
CLEAN = "# réglages\nlearner:\n  name: bcq\n  learning_rate: 3e-4\n  hidden: [64, 64]\ndata: log.h5\nsteps: 15_000\n"


def test_every_learner_has_a_valid_shipped_config():
    names = {resolve_config(read_config(path) | {"data": "log.h5"}).learner.name for path in [*CONFIGS, *D4RL]}
    assert names == set(jo.LEARNERS)


def test_the_experiments_name_valid_learners():
    for path in CONFIGS[0].with_name("experiments").iterdir():
        content = yaml.safe_load(path.read_text())
        studies = [each for each in (content, *content.values()) if isinstance(each, dict) and "learners" in each]
        runs = run_configs([read_config(path)]) if "sweep" in content else {}
        assert studies or runs
        for place, values in runs.items():
            assert resolve_config(values).learner.name in place
        for name, settings in (pair for study in studies for pair in study["learners"].items()):
            assert learner_from_config({"name": name} | settings.get("learner", settings)).name == name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_as_editors_save_it(tmp_path, encoding, newline):
    (tmp_path / "c.yaml").write_text(CLEAN, encoding=encoding, newline=newline)
    config = resolve_config(read_config(tmp_path / "c.yaml"))
    assert config.learner == jo.BCQ(learning_rate=3e-4, hidden=(64, 64))
    assert config.settings.steps == 15_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "steps: 5\n", 'line 8 .* "steps" is set twice'),
        ("seeds: [1\n", "line 2 is not valid YAML"),
        ("- bcq\n", "YAML mapping"),
        ("seeds: !!python/object/apply:os.getpid []\n", "not valid YAML"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(jo.InputError, match=message):
        read_config(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("learner.learning_rat=1", 'Did you mean "learner.learning_rate"'),
        ("gamma=0.9", 'Did you mean "learner.gamma"'),
        ("learner=bcqq", 'Did you mean "bcq"'),
        ("learner.gamma=1.01", "less than or equal to 1"),
        ("learner.gamma=.nan", "learner.gamma"),
        ("learner.hidden=64", r"such as \[64,64\]"),
        ("seeds=yes", "should be a number"),
        ("seeds=0", "greater than or equal to 1"),
        ("seeds", "KEY=VALUE"),
    ],
)
def test_bad_settings(assignment, message):
    with pytest.raises(jo.InputError, match=message):
        resolve_config(parse_overrides(["learner=bcq", "data=log.h5", assignment]))


def test_a_learner_built_in_python_is_checked_too():
    with pytest.raises(jo.InputError, match=r"learner\.batch_size"):
        jo.train(jo.BCQ(batch_size=0), "unread.h5")
