import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_offline as jo
from jaxrl_offline.report.comparison.text import titled_tables
from jaxrl_offline.report.page.charts import Axis
from tests.commands import command
from tests.logs import TINY, random_log

pytestmark = pytest.mark.xdist_group("report")

LABELS = ["<script>", "</style><img src=x onerror=alert(1)>"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += f"{data}|"


def clinic(seed):
    rng = np.random.default_rng(seed)
    states, actions = rng.integers(2, size=(2, 1500))
    rewards = (states == actions) + rng.normal(size=1500)
    table = pa.table({LABELS[0]: states, LABELS[1]: 1 - states, "action": actions, "reward": rewards})
    table = table.append_column("cost", [1.0 + actions])
    return jo.load_dataset(table, one_step=True, actions="discrete", columns={"obs": LABELS})


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    improved = jo.improve(clinic(0), steps=20, out=folder / "<b>improved")
    evaluation = jo.evaluate(improved.run, clinic(1), estimators="wdr,is", out=folder / "evaluation")
    sweep = {"learning_rate": [0.001, 0.01, 1e30]}
    jo.train(
        TINY["fqi"],
        random_log(),
        env="CartPole-v1",
        seeds=3,
        sweep=sweep,
        steps=8,
        rollout_every=4,
        out=folder / "sweep",
    )
    result = command("report", *sorted(folder.iterdir()), "--episodes", 3, "--out", folder / "page.html")
    assert result.returncode == 0, result.stderr
    return folder, improved, evaluation


def test_the_page_holds_the_results(report):
    folder, improved, evaluation = report
    text = Page((folder / "page.html").read_text()).text
    estimate = evaluation.trials[0].estimates["wdr"]
    assert f"|wdr|{estimate.value:.4g}|{estimate.low:.4g}|{estimate.high:.4g}|" in text
    assert f"Logged: {evaluation.logged_value:.4g}" in text
    assert f"Verdict: {improved.verdict}" in text
    cost = improved.cost.candidate
    assert f"|candidate's cost|{cost.value:.4g}|{cost.low:.4g}|{cost.high:.4g}|" in text
    assert "effective sample" in text
    assert f"An evaluation of {improved.run.learner.name} in {improved.run.path} at step" in text

    played = jo.rollout(jo.restore(folder / "sweep"), episodes=3, gamma=1, seed=1_000_000)
    best = played.ranking.settings[0]
    assert re.search(
        rf"\|1\|{best.setting['learning_rate']}\|\d-\d\|{best.value.mean:.4g}\|[^|]+\|[^|]+\|inflated", text
    )
    assert "|fqi learning_rate=1e+30|3 of 3 failed|" in text
    assert "6 ok, 3 failed" in text


def test_labels_stay_text_and_nothing_is_fetched(report):
    page = Page((report[0] / "page.html").read_text())
    assert all(label in page.text for label in [*LABELS, "<b>improved"])
    assert {"svg", "polyline", "polygon"} <= page.tags
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert not page.attributes & {"src", "href", "onerror"}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_chromium_reads_it_the_same_way(report, tmp_path):
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    flags += ["--disable-component-update", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--user-data-dir={tmp_path}", *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)]
    line = ["chromium", *flags, "--dump-dom", (report[0] / "page.html").as_uri()]
    shown = Page(subprocess.run(line, capture_output=True, text=True, check=True, timeout=120).stdout)
    assert shown.tags == Page((report[0] / "page.html").read_text()).tags
    assert all(label in shown.text for label in LABELS)


def test_only_a_report_is_replaced(report, tmp_path):
    mine = tmp_path / "mine.html"
    mine.write_text("<p>notes")
    assert command("report", report[0] / "evaluation", "--out", mine).returncode == 2
    assert mine.read_text() == "<p>notes"
    shutil.copy(report[0] / "page.html", mine)
    jo.write_report(report[0] / "sweep", mine, episodes=0)
    assert "Verdict" not in mine.read_text()


def test_an_evaluation_from_when_only_fqe_existed_and_a_damaged_one(report, tmp_path):
    folder = shutil.copytree(report[0] / "evaluation", tmp_path / "old")
    trial = {"trial": 0, "seed": 0, "settings": {}, "status": "ok", "failed_at": None, "primary": "fqe"}
    trial |= {"estimates": {"fqe": {"value": 12.5, "low": None, "high": None, "refused": None}}}
    trial |= {"overlap": {"ess": None, "mean_weight": None}}
    old = {"gamma": 0.9, "horizon": None, "signal": "reward", "logged_value": 3.0, "same_data_as_training": False}
    (folder / "evaluation.json").write_text(json.dumps(old | {"trials": [trial], "mean_estimates": {}}))
    jo.write_report(folder, tmp_path / "page.html")
    assert "|fqe|12.5|" in Page((tmp_path / "page.html").read_text()).text

    (folder / "evaluation.json").write_text("{")
    with pytest.raises(jo.InputError, match="damaged"):
        jo.write_report(folder, tmp_path / "page.html")


def test_the_page_holds_the_comparison_that_compare_prints(report):
    text = Page((report[0] / "page.html").read_text()).text
    for _, (_, rows) in titled_tables(jo.compare(report[0] / "sweep", episodes=3)):
        assert all("|".join(filter(None, row)) in text for row in rows)


@given(st.lists(st.floats(-1e30, 1e30, allow_subnormal=False).filter(lambda x: x == 0 or abs(x) > 1e-45), min_size=1))
def test_an_axis_shows_every_value_and_some_ticks(values):
    axis = Axis.over(values, 0, 100)
    assert all(0 <= axis(value) <= 100 for value in [*values, *axis.ticks()])
    assert 2 <= len(axis.ticks()) <= 5
