"""The verdict of `improve` heeds costs and the direction, and only what it tested is deployed."""

import json
import math
import shutil
from dataclasses import replace

import jax
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import jaxrl_offline as jo
from jaxrl_offline.data.buffer import select_episodes
from jaxrl_offline.improvement import search
from jaxrl_offline.improvement.candidates import Family
from jaxrl_offline.improvement.folder import stored_improvement
from jaxrl_offline.improvement.verdict import Cost, verdict_on
from jaxrl_offline.ope.results import Estimate, Overlap
from jaxrl_offline.runs.folder import RunFolder
from tests.commands import command, json_of
from tests.logs import files_in
from tests.ope.judging import covers

pytestmark = pytest.mark.xdist_group("verdicts")

NEW = {"obs": [0, 1]}


def offers(costs=(1, 3), seed=0):
    """Action b earns 1 and action a nothing. The log takes each half of the time."""
    rng = np.random.default_rng(seed)
    seen, actions = rng.integers(2, size=(2, 2000))
    rewards = actions + rng.normal(0, 0.3, 2000)
    cells = {"obs": seen, "action": np.take(["a", "b"], actions), "reward": rewards, "propensity": np.full(2000, 0.5)}
    return pa.table(cells | ({"cost": np.take(costs, actions)} if costs else {}))


def improved(table, minimize=False, **options):
    return jo.improve(jo.load_dataset(table, one_step=True, minimize=minimize), progress=False, **options)


@pytest.fixture(scope="module", autouse=True)
def one_candidate():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "families", lambda *_: [Family({"greedy": jo.ModelBased()}, 100)])
        yield


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("improved")
    pyarrow.csv.write_csv(offers(), folder / "log.csv")
    pyarrow.csv.write_csv(pa.table(NEW), folder / "new.csv")
    improved(folder / "log.csv", max_cost=math.inf, out=folder / "better")
    improved(folder / "log.csv", out=folder / "costly")
    return folder


@pytest.fixture
def copied(folders, tmp_path):
    return shutil.copytree(folders / "better", tmp_path / "run")


def test_a_gain_that_raises_the_cost_is_not_better(folders):
    line = ["improve", "--data", folders / "log.csv", "--one-step", "--out", folders / "costly"]
    result = json_of(*line)
    assert (result["verdict"], result["max_cost"]) == ("not_better", "logged") and result["gain"]["low"] > 0
    for name, truth in (("baseline", 2), ("candidate", 3), ("gain", 1)):
        assert result["cost"][name]["value"] == pytest.approx(truth, abs=0.1)  # Three standard errors.
    text = command(*line).stdout
    assert "above its limit, the logged cost" in text and "candidate's cost" in text


@pytest.mark.parametrize(
    ("costs", "limit", "verdict"),
    [
        ((1, 3), 3.5, "better"),
        ((1, 3), "2.5", "not_better"),
        ((3, 1), None, "better"),
        ((0, 0), None, "better"),
    ],
)
def test_better_needs_a_cost_within_the_limit(costs, limit, verdict):
    assert improved(offers(costs), max_cost=limit).verdict == verdict


def test_a_cost_that_may_be_over_the_limit_leaves_the_verdict_open():
    change = Estimate(-1, -1 - 1.96, -1 + 1.96)
    cost, gain = Cost(Estimate(5, 4, 6), Estimate(4, 2, 6), change), Estimate(2, 1, 3)
    verdict, reason, needed = verdict_on(gain, Overlap(), 1000, False, cost, "logged")
    assert (verdict, needed) == ("inconclusive", 7800) and "may be above" in reason
    unknown = replace(cost, candidate=Estimate(4), gain=Estimate(refused="Too few."))
    assert verdict_on(gain, Overlap(), 1000, False, unknown, 9.0)[::2] == ("inconclusive", None)


def test_the_choice_heeds_the_limit(monkeypatch):
    class Mixing(jo.ModelBased):
        name = "mixing"
        share: float = 1.0

        def policy(self, state):
            return Mixed(self.share)

    class Mixed(jo.DiscretePolicy):
        share: float

        def probabilities(self, observation):
            return jax.numpy.array([1 - self.share, self.share])

    monkeypatch.setitem(jo.LEARNERS, "mixing", Mixing)
    members = {str(share): Mixing(share=share) for share in (0.6, 0.7, 1.0)}
    monkeypatch.setattr(search, "families", lambda *_: [Family(members, 100)])
    results = [improved(offers(), max_cost=limit) for limit in (2.6, math.inf)]
    assert [(each.chosen, each.verdict) for each in results] == [("0.7", "better"), ("1.0", "better")]


@pytest.mark.parametrize(("costs", "limit", "message"), [(None, 1, "has no costs"), ((1, 3), "nan", "Give a number")])
def test_a_limit_that_means_nothing_is_refused(costs, limit, message):
    with pytest.raises(jo.InputError, match=message):
        improved(offers(costs), max_cost=limit)


def test_propensities_that_the_actions_contradict_give_no_verdict():
    table = offers(None)
    mostly_b = table.filter((np.array(table["action"]) == "b") | (np.arange(2000) % 5 == 0))
    with pytest.raises(jo.InputError, match="contradict the logged propensities"):
        improved(mostly_b)


def test_minimizing_seeks_a_negative_gain():
    result = improved(offers(None), minimize=True)
    assert result.verdict == "better" and "lower is better" in result.reason and result.cost is None
    assert covers(result.candidate, 0) and covers(result.gain, -0.5)
    assert jo.predict(result.run, NEW)["action"].to_pylist() == ["a", "a"]
    assert verdict_on(Estimate(2, 1, 3), Overlap(), 1000, minimize=True)[0] == "not_better"


def test_the_test_episodes_count_as_seen(folders):
    log, policy = jo.load_dataset(folders / "log.csv", one_step=True), jo.restore(folders / "better").policy()
    parts = np.resize(search.PARTS, 2000)[np.random.default_rng(0).permutation(2000)]
    fresh = jo.load_dataset(offers(seed=1), one_step=True)
    for data in (log, select_episodes(log, parts == "test"), fresh):
        result = jo.evaluate(policy, data, estimators="wis")
        assert result.same_data_as_training is (data is not fresh) is (result.trials[0].bound is None)


def test_the_verdict_is_shown_and_not_better_needs_force(folders, tmp_path):
    for line in (
        ["predict", "--data", folders / "new.csv", "--out", tmp_path / "a.csv"],
        ["export", "--out", tmp_path / "a"],
    ):
        refused = command(*line, folders / "costly")
        assert refused.returncode == 2 and "not_better" in refused.stderr and not line[-1].exists()
        assert "Verdict: not_better" in command(*line, folders / "costly", "--force").stdout
        assert json_of(*line[:-1], tmp_path / f"b{line[-1].suffix}", folders / "better")["verdict"] == "better"
    assert json.loads((tmp_path / "a.json").read_text())["verdict"] == "not_better"

    costly = jo.restore(folders / "costly")
    for subject in (costly, costly.policy(), jax.jit(lambda policy: policy)(costly.policy()), improved(offers()).run):
        with pytest.raises(jo.InputError, match="not_better"):
            jo.predict(subject, NEW)
    assert jo.predict(costly.policy(), NEW, force=True).schema.metadata[b"verdict"] == b"not_better"


def test_a_policy_that_was_changed_loses_its_verdict(folders):
    policy = jo.restore(folders / "better").policy()
    changed = policy.replace(scaling=policy.scaling.replace(reward_unit=np.float32(7)))
    with pytest.raises(jo.InputError, match="does not carry over"):
        jo.predict(changed, NEW)
    assert jo.predict(changed, NEW, force=True).schema.metadata[b"verdict"] == b"changed"


def test_an_improve_that_stopped_before_its_test_is_refused_until_it_is_repeated(monkeypatch, tmp_path):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(search, "verdict_on", stop)
        improved(offers(None), out=tmp_path / "run")
    run = jo.restore(tmp_path / "run")
    for deploy in (lambda: jo.predict(run.policy(), NEW, force=True), lambda: jo.export(run, tmp_path / "policy")):
        with pytest.raises(jo.InputError, match=r"unfinished.*Repeat the improve command"):
            deploy()
    jo.write_report(tmp_path / "run", tmp_path / "report.html")
    assert "Verdict: unfinished" in (tmp_path / "report.html").read_text()
    with pytest.raises(jo.InputError, match="another --gamma"):
        improved(offers(None), gamma=0.5, out=tmp_path / "run")
    improved(offers(None), out=tmp_path / "run")
    assert jo.predict(jo.restore(tmp_path / "run"), NEW).schema.metadata[b"verdict"] == b"better"


def test_a_verdict_holds_only_for_the_step_that_was_tested(folders, copied):
    log = jo.load_dataset(folders / "log.csv", one_step=True)
    parts = np.resize(search.PARTS, 2000)[np.random.default_rng(0).permutation(2000)]
    jo.train(jo.ModelBased(), select_episodes(log, parts != "test"), steps=200, out=copied)
    with pytest.raises(jo.InputError, match="--step 100"):
        jo.predict(jo.restore(copied), NEW)
    assert stored_improvement(RunFolder(copied)).verdict == "unfinished"
    assert jo.predict(jo.restore(copied, 100), NEW).schema.metadata[b"verdict"] == b"better"


def test_a_damaged_verdict_is_refused(copied):
    (copied / "improvement.json").write_text('{"verdict": "bet')
    with pytest.raises(jo.InputError, match="damaged"):
        jo.predict(jo.restore(copied), NEW)


def test_a_folder_without_the_fields_of_format_4_predicts_and_is_repeated(folders, copied):
    result = json.loads((copied / "improvement.json").read_text())
    for name in ("step", "cost", "max_cost", "minimize", "validation_costs"):
        del result[name]
    (copied / "improvement.json").write_text(json.dumps(result))
    (copied / "request.json").unlink()
    assert jo.predict(jo.restore(copied), NEW).schema.metadata[b"verdict"] == b"better"
    with pytest.raises(jo.InputError, match="another --seed: 0 there"):
        improved(folders / "log.csv", seed=1, out=copied)
    assert improved(folders / "log.csv", max_cost="inf", out=copied).verdict == "better"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "another --seed: 0 there, and 1 here"),
        ({"gamma": 0.5}, "another --gamma: 0.99 there"),
        ({"horizon": 5}, "another --horizon"),
        ({"steps": 7}, "another --steps: the default there"),
        ({"max_cost": 4}, "another --max-cost: inf there, and 4.0 here"),
        ({"minimize": True}, "another --minimize"),
    ],
)
def test_another_question_for_a_folder_is_refused_before_any_training(change, message, folders, monkeypatch):
    monkeypatch.setattr(search, "train", lambda *_, **__: pytest.fail("It trained."))
    before = files_in(folders / "better")
    with pytest.raises(jo.InputError, match=message):
        improved(offers(), **{"max_cost": math.inf} | change, out=folders / "better")
    assert files_in(folders / "better") == before


def test_other_costs_for_a_folder_are_refused(folders):
    log = jo.load_dataset(offers(), one_step=True)
    with pytest.raises(jo.InputError, match="other costs"):
        jo.improve(log.replace(costs=2 * log.costs), max_cost=math.inf, out=folders / "better")
