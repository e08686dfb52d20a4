"""The manual's examples run, its links resolve, and its reference is complete and matches the code.

Each page's `python` and `sh` blocks run in order, in a folder that holds only the demo's run and the configs. Its
Python blocks share one namespace. A block whose first line is a comment with a file's name, such as `# awac.py`, is
written to that file in place of being run.
"""

import dataclasses
import importlib
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import pytest

import jaxrl_offline as jo
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.settings import meanings_of
from jaxrl_offline.training.exploration import Exploration
from jaxrl_offline.trials.config import RunSettings
from tests.commands import command, json_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
SLOW_PAGES = {"confounding.md", "evaluation.md", "extending.md", "training.md"}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)

# One worker runs them all, so that the demo runs once.
pytestmark = pytest.mark.xdist_group("manual")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    return folder, json_of("demo", "--out", folder / "runs" / "demo")


@pytest.fixture(scope="module")
def reference():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "build_reference.py")))


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return BLOCK.sub("", text_of(page))


def links(page):
    """Return the file and the anchor of each link that stays within the repository."""
    targets = (target.partition("#") for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)))
    return [((page.parent / name).resolve() if name else page, anchor) for name, _, anchor in targets]


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def run_examples(page, namespace):
    for language, code in BLOCK.findall(text_of(page)):
        if named := re.match(r"# ([\w-]+\.\w+)\n", code):
            Path(named[1]).write_text(code, encoding="utf-8")
            importlib.invalidate_caches()
        elif language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "sh":
            for line in re.findall(r"^jaxrl-offline (.*)", code.replace("\\\n", ""), re.MULTILINE):
                result = command(*shlex.split(line))
                assert result.returncode == 0, result.stderr
                assert not re.search("refused|No value for fqe", result.stdout)


def test_the_demo_improves_on_its_log_and_fqe_agrees_with_the_simulator(demo):
    evaluation, rollout = demo[1]["evaluation"], demo[1]["rollout"]
    assert (evaluation["gamma"], evaluation["horizon"]) == (rollout["gamma"], rollout["horizon"])
    for estimated, simulated in zip(evaluation["trials"], rollout["trials"], strict=True):
        assert simulated["mean_discounted_return"] > evaluation["logged_value"] + 20
        assert estimated["estimates"]["fqe"]["value"] == pytest.approx(simulated["mean_discounted_return"], rel=0.1)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] if page.name in SLOW_PAGES else [])
        for page in PAGES
        if re.search("```(python|sh)\n", text_of(page))
    ],
)
def test_examples(page, request, tmp_path, monkeypatch):
    if "runs/demo" in text_of(page):
        shutil.copytree(request.getfixturevalue("demo")[0] / "runs", tmp_path / "runs")
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    # A real module, because a run finds the classes that an example defines by their module's name.
    module = ModuleType(f"{page.stem.lower()}_examples")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    try:
        with patch.dict(jo.LEARNERS):
            run_examples(page, vars(module))
    finally:
        for written in tmp_path.glob("*.py"):
            sys.modules.pop(written.stem, None)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert [file for file, _ in links(page) if not file.exists()] == []
    assert [f"{file.name}#{anchor}" for file, anchor in links(page) if anchor and anchor not in anchors(file)] == []


def test_the_scripts_and_configs_that_the_manual_names_exist():
    manual = "".join(text_of(page) for page in PAGES)
    named = set(re.findall(r"\b(?:scripts|configs)/[\w/]+\.(?:py|sh|yaml)", manual))
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_every_page_and_figure_is_linked_to():
    linked = {file for page in PAGES for file, _ in links(page) if file != page}
    assert [file for file in (ROOT / "docs").rglob("*.*") if file not in linked] == []


@pytest.mark.slow
def test_the_site_builds_without_warnings_and_fetches_nothing(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    result = subprocess.run(build, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    api = text_of(tmp_path / "reference" / "api.html")
    assert [name for name in jo.__all__ if f'id="jaxrl_offline.api.{name}"' not in api] == []
    for page in tmp_path.rglob("*.html"):
        assert re.findall(r'<(?:script|link|img)\b[^>]*="(?:https?:)?//[^>]*>', text_of(page)) == []


def test_the_reference_is_up_to_date(reference):
    for path, text in reference.pages().items():
        assert text_of(path) == text, "Run scripts/build_reference.py."


@pytest.mark.parametrize("cls", [*jo.LEARNERS.values(), jo.FQE, RunSettings, DataOptions, Exploration])
def test_every_setting_has_its_own_description(cls):
    descriptions = {field.name: meanings_of(cls).get(field.name) for field in dataclasses.fields(cls)}
    assert [name for name, text in descriptions.items() if not text] == []
    assert len(set(descriptions.values())) == len(descriptions)


def test_every_public_name_has_a_docstring_that_starts_with_a_sentence(reference):
    assert [name for name in jo.__all__ if not re.fullmatch(r"[A-Z`].* .*\.", reference.summary(name))] == []


def test_the_reference_states_a_settings_default_and_range(reference):
    rows = reference.settings_table(jo.IQL).splitlines()
    assert any(row.startswith("| `expectile` | `0.7` | number > 0 and < 1 | ") for row in rows)
    assert any(row.startswith("| `batch_size`\\* | `256` | integer ≥ 1 and ≤ 65,536 | ") for row in rows)
