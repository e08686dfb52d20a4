"""The page holds no value of a single row. Recognisable values are planted in logs, and sought in the page."""

import json
from dataclasses import asdict

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pytest

import jaxrl_offline as jo
import tests.runs.probes  # noqa: F401
from jaxrl_offline.ope.results import Estimate, Overlap, Unsupported
from jaxrl_offline.report.page.redaction import redacted
from tests.logs import TINY, one_step_log

UNLOGGED = "The policy relies on actions that were never logged: about 9% of its episodes take one"
CLOSING = "The log cannot say what follows them."
QUOTED = f'{UNLOGGED}, such as action "rest" at the observation [name="Zebulon", income=7351]. {CLOSING}'


def page_of(folder):
    jo.write_report(folder, page := folder.with_suffix(".html"))
    return page.read_text()


def test_an_evaluations_unsupported_examples_stay_out(tmp_path):
    table = {
        "obs_name": ["Zebulon", "other"] * 100,
        "obs_income": [7351.0, 1.5] * 100,
        "action": ["drug", "drug", "drug", "rest"] * 50,
        "reward": np.arange(200) % 3,
        "pi_drug": np.zeros(200),
        "pi_rest": np.ones(200),
    }
    log = jo.load_dataset(pa.table(table), one_step=True, columns={"target": "pi_*"})
    result = jo.evaluate("pi_*", log, estimators="is", out=tmp_path / "evaluation")
    assert "Zebulon" in result.trials[0].overlap.unsupported[0].observation
    page = page_of(tmp_path / "evaluation")
    assert "in about 50.0% of episodes" in page
    assert "never logged" in page
    assert not [planted for planted in ("Zebulon", "7351") if planted in page]

    stored = json.loads((path := tmp_path / "evaluation" / "evaluation.json").read_text())
    stored["trials"][0]["estimates"] = {"is": {"refused": QUOTED}, "fqe": {"value": 1.0, "withheld": QUOTED}}
    path.write_text(json.dumps(stored))
    page = page_of(tmp_path / "evaluation")
    assert page.count(f"{UNLOGGED}. {CLOSING}") == 2
    assert "Zebulon" not in page


def test_a_rare_label_and_a_verdicts_examples_stay_out(tmp_path):
    rng = np.random.default_rng(0)
    actions = np.array(["drug", "rest", "Zebulon's own diet"])[np.append(rng.integers(2, size=299), 2)]
    table = pa.table({"obs": rng.integers(2, size=300), "action": actions, "reward": rng.normal(size=300)})
    jo.train(TINY["bcql"], jo.load_dataset(table, one_step=True), steps=2, out=tmp_path / "run")
    overlap = Overlap(unsupported_share=0.09, unsupported=[Unsupported("[income=7351]", '"rest"', 0.09)])
    stored = {"verdict": "inconclusive", "reason": QUOTED, "gamma": 1, "horizon": 1, "chosen": "bcql"}
    stored |= dict.fromkeys(["baseline", "candidate", "gain"], asdict(Estimate(refused=QUOTED)))
    stored |= {"overlap": asdict(overlap), "episodes": {"test": 100}, "step": 2}
    (tmp_path / "run" / "improvement.json").write_text(json.dumps(stored))
    page = page_of(tmp_path / "run")
    assert "Verdict: inconclusive" in page
    assert "Actions: 3 label(s). Often taken: drug, rest<" in page
    assert "in about 9.0% of episodes" in page
    assert not [planted for planted in ("Zebulon", "7351") if planted in page]


def test_the_extremes_of_continuous_actions_stay_out(tmp_path):
    log = one_step_log(np.arange(50), np.linspace(-6173.5, 8429.5, 50), np.zeros(50))
    jo.train(TINY["bc"], log, steps=2, out=tmp_path / "run")
    page = page_of(tmp_path / "run")
    assert "Actions: 1 continuous" in page
    assert not [planted for planted in ("6173.5", "8429.5") if planted in page]


def test_why_a_run_cannot_be_simulated_goes_to_the_terminal(tmp_path, monkeypatch, caplog):
    jo.train(TINY["bcql"], jo.collect("Drip-v0", steps=12), env="Drip-v0", steps=2, out=tmp_path / "run")
    monkeypatch.delitem(gym.registry, "Drip-v0")
    assert "it could not be played in Drip-v0. The command rollout says why.<" in page_of(tmp_path / "run")
    assert "was not simulated" in caplog.text


@pytest.mark.parametrize(
    "example",
    [
        "such as [0.7351] at the observation [1.5, 7351, ...]",
        "for example at the observation [7351] (the log holds only the actions [0, 7351])",
        f'such as action "a. {CLOSING}\n" at the observation [income=7351]',
    ],
)
def test_every_released_wording_of_an_example_is_taken_out(example):
    assert redacted(f"{UNLOGGED}, {example}. {CLOSING} More.") == f"{UNLOGGED}. {CLOSING} More."


def test_the_range_of_the_rewards_is_taken_out_of_a_refusal():
    reason = "The estimate lies outside -6174 to 8.43e+04, the returns that the logged rewards allow."
    assert redacted(reason) == "The estimate lies outside the returns that the logged rewards allow."
