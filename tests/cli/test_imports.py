"""A run's files never make a command import code. Only the user does, with `--import` or `--env`."""

import sys

import gymnasium as gym
import pytest

import jaxrl_offline as jo
from tests.commands import command, json_of
from tests.logs import TINY, random_log

MODULE = """
import pathlib
import gymnasium
pathlib.Path("imported").touch()
gymnasium.register("Mine-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=5)
"""


@pytest.fixture
def marker(tmp_path, monkeypatch):
    """Return the file that the module `mine`, in the current folder, writes when it is imported."""
    (tmp_path / "mine.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "imported"
    forget(tmp_path / "imported")


def forget(marker):
    marker.unlink(missing_ok=True)
    sys.modules.pop("mine", None)
    gym.registry.pop("Mine-v0", None)


def test_an_environment_that_a_run_names_is_imported_only_when_the_user_names_it_too(marker):
    jo.train(TINY["fqi"], random_log(), env="mine:Mine-v0", steps=3, out="run")
    forget(marker)

    refusal = command("rollout", "run")
    assert refusal.returncode == 2 and "--import mine" in refusal.stderr
    page = command("report", "run", "--out", "page.html")
    assert page.returncode == 0 and "--import mine" in page.stderr
    for episodes in (0, 1):
        assert command("compare", "run", "--episodes", episodes).returncode == 2
    assert not marker.exists()

    for naming in (["--import", "json", "--import", "mine"], ["--env", "mine:Mine-v0"]):
        assert json_of("rollout", "run", "--horizon", 5, *naming)["trials"][0]["mean_return"] == 5
        assert marker.exists()
        forget(marker)


@pytest.mark.parametrize(
    "line",
    [
        "rollout absent",
        "evaluate absent --data log.csv",
        "predict absent --data log.csv --out new.csv",
        "export absent --out policy.jax",
        "compare absent",
        "report absent --out page.html",
        "collect --env CartPole-v1 --policy ./absent --steps 1 --out new.h5",
        "train absent.yaml --out run",
        "online absent.yaml --out run",
    ],
)
def test_every_command_that_opens_a_run_imports_first(marker, line):
    assert 'There is no module "yours"' in command(*line.split(), "--import", "yours").stderr
    assert "absent" in command(*line.split(), "--import", "mine").stderr
    assert marker.exists()
