"""What a released version stored opens, acts and resumes as it did, and estimates have not moved."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxrl_offline as jo
from tests import golden
from tests.commands import json_of

GOLDEN = json.loads((golden.STORED.parents[1] / "golden.json").read_text())


@pytest.fixture
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(golden.STORED, tmp_path / "copy"))


def as_floats(values):
    return np.array(values, float)  # None, for a withheld number, becomes NaN.


@pytest.mark.parametrize("name", golden.RUNS)
@pytest.mark.slow
def test_a_run_opens_acts_and_resumes_under_its_own_command(name, in_a_copy):
    expected = GOLDEN["runs"][name]
    np.testing.assert_allclose(golden.choices(name), expected["choices"], atol=1e-5)

    resumed = golden.resumed(name)
    np.testing.assert_allclose(resumed["choices"], expected["resumed"]["choices"], atol=1e-5)
    for row, golden_row in zip(resumed["metrics"], expected["resumed"]["metrics"], strict=True):
        assert row == pytest.approx(golden_row, rel=1e-4, abs=1e-5)

    golden.resumed(name, steps=11)  # Now from what this version wrote, with the older checkpoints beside it.
    assert jo.restore(name, step=6).step == 6


def test_an_evaluation_reopens_and_reports(in_a_copy):
    stored = json.loads((golden.STORED / "evaluation" / "evaluation.json").read_text())
    jo.write_report(["spibb", "evaluation"], "report.html")
    assert "fqe" in Path("report.html").read_text()
    for trial, earlier in zip(json_of(*golden.COMMANDS["evaluation"].split())["trials"], stored["trials"], strict=True):
        assert trial["estimates"]["fqe"]["value"] == pytest.approx(earlier["estimates"]["fqe"]["value"], rel=0.02)


def test_an_improvement_opens_and_repeats_its_verdict(in_a_copy):
    stored = json.loads((golden.STORED / "improvement" / "improvement.json").read_text())
    assert jo.restore("improvement").verdict.verdict == stored["verdict"]
    repeated = json_of(*golden.COMMANDS["improvement"].split())
    assert (repeated["verdict"], repeated["chosen"]) == (stored["verdict"], stored["chosen"])
    assert repeated["gain"]["value"] == pytest.approx(stored["gain"]["value"], abs=1e-6)


@pytest.mark.parametrize("case", golden.CASES)
def test_estimates_that_need_no_training_have_not_moved(case):
    found, expected = golden.estimates(case), GOLDEN["estimates"][case]
    assert found["primary"] == expected["primary"]
    for name, numbers in expected["numbers"].items():
        np.testing.assert_allclose(as_floats(found["numbers"][name]), as_floats(numbers), 1e-6, 1e-6, err_msg=name)
