"""Runs the demo, then every example in the docs, in a folder that holds only the demo's run and the configs."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import jaxrl_offline as jo
from tests.commands import command, json_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOOR_PAGES = [ROOT / "docs" / "confounding.md", ROOT / "docs" / "causal.md"]  # The second uses the first's run.

# One worker runs them all, so that the demo runs once.
pytestmark = pytest.mark.xdist_group("manual")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    return folder, json_of("demo", "--out", folder / "runs" / "demo")


def examples(page):
    """Python blocks, and shell lines that call the installed command."""
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            yield compile(code, page.name, "exec")
        else:
            yield from (
                shlex.split(line)[1:]
                for line in code.replace("\\\n", "").splitlines()
                if line.startswith("jaxrl-offline ")
            )


def test_the_demo_improves_on_its_log_and_fqe_agrees_with_the_simulator(demo):
    evaluation, rollout = demo[1]["evaluation"], demo[1]["rollout"]
    assert (evaluation["gamma"], evaluation["horizon"]) == (rollout["gamma"], rollout["horizon"])
    for estimated, simulated in zip(evaluation["trials"], rollout["trials"], strict=True):
        assert simulated["mean_discounted_return"] > evaluation["logged_value"] + 20
        assert estimated["estimates"]["fqe"]["value"] == pytest.approx(simulated["mean_discounted_return"], rel=0.1)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(examples(page)) and page not in DOOR_PAGES], ids=lambda page: page.name
)
def test_examples(page, demo, tmp_path, monkeypatch):
    shutil.copytree(demo[0] / "runs", tmp_path / "runs")
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(jo.LEARNERS, "cloning", jo.BCQ)  # So that the example's entry is removed afterwards.
    run_examples(page)


def test_the_door_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for page in DOOR_PAGES:
        run_examples(page)
    assert jo.restore("runs/door").record.learner["latent_states"] == 8


def run_examples(page):
    for example in examples(page):
        if isinstance(example, list):
            result = command(*example)
            assert result.returncode == 0, result.stderr
            assert not re.search("refused|No value for fqe", result.stdout)
        else:
            exec(example, {"__name__": __name__})


@pytest.mark.parametrize("learner", [*jo.LEARNERS.values(), jo.FQE])
def test_every_setting_is_documented(learner):
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in vars(learner()) if not re.search(rf"[`.-]{name}`", manual)] == []
