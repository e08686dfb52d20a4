import json

import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.improvement import search
from jaxrl_offline.improvement.verdict import verdict_on
from jaxrl_offline.ope.results import Estimate, Overlap
from tests.clinic import saved
from tests.commands import json_of
from tests.logs import assert_identical, one_step_log, random_log
from tests.ope.judging import covers

pytestmark = pytest.mark.xdist_group("improve")

TASK = jo.known_task("treatment")


def test_from_a_table_to_a_verdict_and_predictions(tmp_path):
    log = TASK.sample(2000)
    columns = np.repeat(np.arange(2000), log.episode_lengths), log.observations[:, 0], log.actions, log.rewards
    rows = [
        {"episode": episode, "step": step, "obs": f"s{seen:g}", "action": "abc"[action], "reward": reward}
        for step, (episode, seen, action, reward) in enumerate(zip(*columns, strict=True))
    ]
    data, out = saved(tmp_path / "log.csv", rows), tmp_path / "run"
    line = ["improve", "--data", data, "--episode-end", "terminal", "--gamma", 1, "--out", out]
    result = json_of(*line)
    assert result["verdict"] == "better" and "no hidden confounding" in result["reason"]
    assert result == json.loads((out / "improvement.json").read_text()) == json_of(*line)

    predicted = jo.predict(jo.restore(out), {"obs": [f"s{state}" for state in range(7)]})
    table = np.column_stack([*(predicted[f"prob_{label}"] for label in "abc"), np.zeros(7)])
    for name, truth in (("baseline", TASK.value("logging")), ("candidate", TASK.value(table))):
        assert result[name]["low"] < truth < result[name]["high"]
    assert json_of("evaluate", out, "--data", data, "--estimators", "wdr")["same_data_as_training"]


def test_test_episodes_touch_neither_the_choice_nor_the_policy_and_are_used_once(monkeypatch):
    log, seen, evaluated = TASK.sample(1000), [], search._evaluated
    numbered = log.replace(first_rewards=np.arange(1000.0))
    monkeypatch.setattr(search, "_evaluated", lambda *args, **options: seen.append(args) or evaluated(*args, **options))
    first = jo.improve(numbered, gamma=1)
    *validations, test = (behaviour.dataset.buffer.first_rewards for _, behaviour in seen)
    assert len(test) == 400 and not np.isin(np.concatenate(validations), test).any()
    assert_identical(seen[-1][0], first.run.policy())

    flipped = np.isin(np.arange(1000), test).repeat(log.episode_lengths) & log.terminated
    second = jo.improve(numbered.replace(rewards=np.where(flipped, 1 - log.rewards, log.rewards)), gamma=1)
    assert_identical(first.run.policy(), second.run.policy())
    assert (first.verdict, second.verdict) == ("better", "not_better")


def test_a_log_of_the_best_policy_is_not_improved_on():
    for seed in range(3):
        result = jo.improve(TASK.sample(1000, "best", seed=seed), gamma=1)
        assert result.verdict == "inconclusive" and covers(result.gain, 0)


@pytest.mark.slow
def test_features_get_networks():
    rng = np.random.default_rng(0)
    seen, actions = rng.normal(size=2000), rng.integers(2, size=2000)
    result = jo.improve(one_step_log(seen, actions, (actions == (seen > 0)) + rng.normal(0, 0.3, 2000)), steps=500)
    assert result.verdict == "better" and result.candidate.value > 0.9 and "fqi" in result.validation_gains


def test_the_count_of_episodes_gives_80_percent_power():
    verdict, reason, needed = verdict_on(Estimate(1, 1 - 1.96, 1 + 1.96), Overlap(), 1000)
    assert (verdict, needed) == ("inconclusive", 7800) and "7,800" in reason
    assert verdict_on(Estimate(0, -1, 1), Overlap(), 1000)[2] is None


def test_continuous_actions_are_refused():
    with pytest.raises(jo.InputError, match="needs discrete"):
        jo.improve(random_log("continuous"))
