import json
import math
from dataclasses import asdict

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.ope.estimators import fqe as fqe_estimator
from jaxrl_offline.runs.checkpoints import Checkpoints
from tests.clinic import saved
from tests.commands import command, json_of
from tests.corridor import STATES, TablePolicy, corridor_log, exact_values, from_first_states
from tests.logs import TINY, files_in, random_arrays, random_log

LOG = corridor_log(exits=False, limit=4, episodes=2000, starts=range(STATES))
QUICK = {"estimators": "fqe", "steps": 4000, "checkpoint_every": 2000}
RIGHT = TablePolicy(np.eye(2)[[1] * STATES])


@pytest.fixture(scope="module")
def run():
    """Barely trained, so that its seeds disagree."""
    return jo.train(TINY["fqi"].replace(gamma=0.8), LOG, seeds=3, steps=4)


def test_each_trial_gets_its_own_policys_value_and_a_failed_one_none(run):
    failed_first = run.progress.replace(failed_at=np.array([4, 0, 0]))
    result = jo.evaluate(jo.Run(run.learner, run.record, run.step, failed_first, []), LOG, **QUICK)

    tables = [np.asarray(run.policy(trial).probabilities(np.eye(STATES))) for trial in (1, 2)]
    exact = [from_first_states(LOG, exact_values(LOG, table, 0.8, 4)) for table in tables]
    assert abs(exact[0] - exact[1]) > 0.5
    assert (result.gamma, result.horizon, result.same_data_as_training) == (0.8, 4, True)
    assert [trial.estimates["fqe"].value for trial in result.trials] == pytest.approx([None, *exact], abs=0.1)
    assert result.mean_estimates["fqe"].left_out == [0]


def test_an_interrupted_evaluation_resumes_to_the_same_result(tmp_path, monkeypatch):
    unbroken = jo.evaluate(RIGHT, LOG, **QUICK)
    exact = from_first_states(LOG, exact_values(LOG, RIGHT.table, 0.99, 4))
    assert unbroken.trials[0].estimates["fqe"].value == pytest.approx(exact, abs=0.1)
    save = Checkpoints.save

    def die_at_the_last(self, step, *arguments):
        if step == 4000:
            raise KeyboardInterrupt
        save(self, step, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoints, "save", die_at_the_last)
        jo.evaluate(RIGHT, LOG, out=tmp_path, **QUICK)
    assert Checkpoints(tmp_path / "checkpoints").steps() == [2000]

    assert jo.evaluate(RIGHT, LOG, out=tmp_path, **QUICK) == unbroken
    assert json.loads((tmp_path / "evaluation.json").read_text()) == asdict(unbroken)

    before = files_in(tmp_path)
    with pytest.raises(jo.InputError, match="the evaluated policy"):
        jo.evaluate(TablePolicy(np.eye(2)[[0] * STATES]), LOG, out=tmp_path, **QUICK)
    with pytest.raises(jo.InputError, match=r"learner\.gamma"):
        jo.evaluate(RIGHT, LOG, out=tmp_path, gamma=0.5, **QUICK)
    with pytest.raises(jo.InputError, match="holds an evaluation"):
        jo.restore(tmp_path)
    assert files_in(tmp_path) == before


def test_the_policy_is_not_called_during_fitting(monkeypatch):
    fit, fits = fqe_estimator.fit, []

    def fit_without_policy(*arguments, **options):
        monkeypatch.setattr(TablePolicy, "probabilities", None)
        fits.append(fit(*arguments, **options))
        return fits[0]

    monkeypatch.setattr(fqe_estimator, "fit", fit_without_policy)
    jo.evaluate(RIGHT, LOG, **QUICK)
    assert fits[0].step == 4000


class Constant(jo.Policy):
    action: np.ndarray

    def act(self, observation, key):
        return jnp.asarray(self.action)


@pytest.mark.parametrize(
    ("policy", "log", "options", "message"),
    [
        (RIGHT, LOG, {"gamma": 1, "horizon": math.inf}, "gamma 1 have no end"),
        (RIGHT, LOG, {"gamma": 1.5}, '"gamma" is 1.5'),
        (RIGHT, LOG, {"horizon": 0}, '"horizon" is 0'),
        (RIGHT, LOG, {"fqe": {"hiden": [4]}}, 'Did you mean "learner.hidden"'),
        (RIGHT, LOG, {"fqe": {"steps": 5}}, "steps=N"),
        (RIGHT, LOG, {"fqe": {"gamma": 0.5}}, "--gamma"),
        (RIGHT, random_log(), {"signal": "cost"}, "no costs"),
        (TablePolicy(np.ones((STATES, 2))), LOG, {}, "sum to 1"),
        (Constant(np.float32([0.5])), LOG, {}, "do not fit"),
        (Constant(np.zeros(2)), random_log("continuous"), {}, "do not fit"),
        (Constant(np.float32([np.nan])), random_log("continuous"), {}, "non-finite"),
        (jo.Policy(), LOG, {}, "does not define act"),
        ("runs/bcq", LOG, {}, "restore"),
    ],
)
def test_bad_requests(policy, log, options, message):
    with pytest.raises(jo.InputError, match=message):
        jo.evaluate(policy, log, **options)


@pytest.mark.parametrize("left_out", [None, "timeouts"])
def test_shuffled_rows_hide_the_first_states(left_out):
    order = np.random.default_rng(0).permutation(120)
    shuffled = jo.load_dataset({key: array[order] for key, array in random_arrays().items() if key != left_out})
    with pytest.raises(jo.InputError, match="first states are unknown"):
        jo.evaluate(Constant(np.int32(0)), shuffled)


def test_a_log_of_another_task_is_refused(run):
    with pytest.raises(jo.InputError, match="4 observation features"):
        jo.evaluate(run, random_log())


@pytest.mark.slow
def test_refits_are_not_reused_for_other_sampling_units(tmp_path):
    log, grouped = random_log(), random_log().replace(groups=np.arange(10) // 2)
    options = {"estimators": "fqe", "refits": 5, "steps": 40, "fqe": {"hidden": []}}
    jo.evaluate("uniform", log, out=tmp_path / "episodes", **options)
    before = files_in(tmp_path / "episodes")
    with pytest.raises(jo.InputError, match="resampled episodes, and this log needs refits on its groups"):
        jo.evaluate("uniform", grouped, out=tmp_path / "episodes", **options)
    assert files_in(tmp_path / "episodes") == before

    first = jo.evaluate("uniform", grouped, out=tmp_path / "groups", **options)
    assert jo.evaluate("uniform", grouped, out=tmp_path / "groups", **options) == first
    for other, message in ((log, "resampled groups"), (log.replace(groups=np.arange(10) % 5), "other groups")):
        with pytest.raises(jo.InputError, match=message):
            jo.evaluate("uniform", other, out=tmp_path / "groups", **options)


def test_importance_sampling_is_not_refused_for_what_only_bellman_methods_need():
    """The outcome comes with each episode's time-out, after which nothing is logged. Always taking 1 earns 10."""
    actions, last = np.tile([0, 0, 0, 1, 1, 0, 1, 1], 100), np.tile([0, 1], 400)
    log = jo.from_arrays(
        observations=last,
        actions=actions,
        rewards=last * (9 + actions),
        terminated=0 * last,
        truncated=last,
        propensities=np.full(800, 0.5),
    )
    estimates = jo.evaluate(lambda _: 1, log, gamma=1, horizon=2, estimators="is,wdr,fqe").trials[0].estimates
    assert estimates["is"].value == pytest.approx(10)
    assert all("Bellman updates would lose the outcome" in estimates[name].refused for name in ("wdr", "fqe"))
    with pytest.raises(jo.InputError, match="Bellman updates would lose the outcome"):
        jo.evaluate(lambda _: 1, log, estimators="wdr")

    endless = jo.evaluate(lambda _: 1, log, gamma=1, horizon=math.inf, estimators="is").trials[0].estimates["is"]
    assert "Pass --horizon 2" in endless.refused


def test_every_data_flag_is_read_and_minimising_turns_the_bound_round(tmp_path):
    flags = []
    for month, (count, reward) in enumerate([(300, 1), (100, 9)]):
        rows = [{"obs": 0, "action": "ab"[row % 2], "reward": reward, "propensity": 0.5} for row in range(count)]
        flags += ["--data", saved(tmp_path / f"{month}.csv", rows)]
    flags = ["evaluate", "--target", "uniform", *flags, "--one-step", "--estimators", "wis"]
    result = json_of(*flags, "--minimize", "--worst-return", 9)
    assert (result["episodes"], result["logged_value"], result["minimize"]) == (400, 3, True)
    assert 3 < result["trials"][0]["bound"]["value"] < 9
    assert "At most" in command(*flags, "--minimize").stdout and "At least" in command(*flags).stdout
