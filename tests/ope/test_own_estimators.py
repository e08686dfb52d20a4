"""A user's estimator, from Python and from the command line, and the arrays that it reads."""

import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import jaxrl_offline as jo
from tests.clinic import saved
from tests.commands import command, json_of
from tests.logs import one_step_log
from tests.ope.judging import problem_of

TASK = jo.known_task("treatment")
LOG = TASK.sample(1000)
ACTIONS = np.arange(400) % 2
COINS = one_step_log(0 * ACTIONS, ACTIONS, ACTIONS + np.arange(400) // 2 % 2, propensities=np.full(400, 0.5))

MODULE = """
import numpy as np
import jaxrl_offline as jo

class ClippedIS(jo.Estimator):
    assumptions = "Weights above 10 are rare."

    def estimate(self, problem):
        weights = np.minimum(problem.cumulative_weights, 10)
        return jo.EstimatorResult.mean_of(problem.sum_by_episode(weights * problem.discounts * problem.rewards))
"""


class StepwiseDR(jo.Estimator):
    """Jiang and Li's form, which reads Q and V in place of the Bellman errors."""

    doubly_robust = True

    def estimate(self, problem):
        before = np.where(problem.time > 0, np.roll(problem.cumulative_weights, 1), 1)
        terms = problem.cumulative_weights * (problem.rewards - problem.q_values) + before * problem.state_values
        return jo.EstimatorResult.mean_of(problem.sum_by_episode(problem.discounts * terms))


class Occupancy(jo.MarkovEstimator):
    def estimate(self, problem):
        corrections = problem.sum_by_episode(problem.occupancy_weights * problem.bellman_errors)
        return jo.EstimatorResult.mean_of(problem.first_values + corrections)


class Giving(jo.Estimator):
    def __init__(self, result):
        self.result = result

    def estimate(self, problem):
        return self.result(problem) if callable(self.result) else self.result


def evaluated(*estimators, policy=lambda _: [0.25, 0.75]):
    return jo.evaluate(policy, COINS, estimators=list(estimators)).trials[0]


@pytest.mark.parametrize(("own", "shipped"), [(StepwiseDR(), "dr"), (Occupancy, "marginal_dr")])
def test_a_shipped_estimator_written_anew_gets_its_value_and_interval(own, shipped):
    trial = jo.evaluate(TASK.policy("logging"), LOG, gamma=0.9, estimators=[own, shipped]).trials[0]
    assert trial.primary == shipped
    assert asdict(trial.estimates[own.name]) == pytest.approx(asdict(trial.estimates[shipped]), abs=1e-6)


def test_the_problems_arrays_are_exact_and_cannot_be_changed():
    log = jo.from_arrays(
        observations=[0, 1, 0], actions=[1, 0, 0], rewards=[1, 2, 4], terminated=[0, 1, 1], propensities=[0.5] * 3
    )
    problem = problem_of(lambda _: [0.25, 0.75], log, 0.5)
    expected = {
        "episode": [0, 0, 1],
        "time": [0, 1, 0],
        "rewards": [1, 2, 4],
        "discounts": [1, 0.5, 1],
        "returns": [2, 4],
        "ratios": [1.5, 0.5, 0.5],
        "cumulative_weights": [1.5, 0.75, 0.5],
        "episode_weights": [0.75, 0.5],
    }
    for name, values in expected.items():
        assert getattr(problem, name) == pytest.approx(values)
        with pytest.raises(ValueError, match="read-only"):
            getattr(problem, name)[0] = 7
    overlap = problem.overlap()
    assert (overlap.ess, overlap.mean_weight, overlap.largest_share) == pytest.approx((25 / 13, 0.625, 0.6))


def test_it_inherits_the_refusals_and_may_add_its_own():
    class Wary(StepwiseDR):
        def refusal(self, problem):
            return super().refusal(problem) or f"Only {problem.data.episodes} episodes."

    assert evaluated(Wary()).estimates["wary"] == jo.Estimate(refused="Only 400 episodes.")
    assert "never logged" in evaluated(Wary(), policy=lambda _: 2).estimates["wary"].refused
    assert evaluated(Giving(jo.EstimatorResult(refused="No."))).estimates["giving"] == jo.Estimate(refused="No.")
    bare = evaluated(Giving(jo.EstimatorResult(1.25))).estimates["giving"]
    assert bare == jo.Estimate(1.25, withheld="The estimator gives no influence values.")


def test_an_array_that_the_log_cannot_give_refuses_only_the_estimator_that_reads_it():
    log = one_step_log(np.zeros(200), np.linspace(-1, 1, 200), np.arange(200) % 2)

    class Weighing(jo.MarkovEstimator):
        def estimate(self, problem):
            return jo.EstimatorResult.mean_of(problem.ratios * problem.rewards)

    estimates = jo.evaluate(lambda _: 0.0, log, estimators=[Weighing(), "lstd"]).trials[0].estimates
    assert "states no density" in estimates["weighing"].refused
    assert estimates["lstd"].value == pytest.approx(0.5, abs=0.05)


def test_it_can_take_a_conclusion_away_but_never_make_one():
    alone = evaluated(StepwiseDR())
    assert alone.estimates["stepwisedr"].value == pytest.approx(1.25, abs=0.01)
    assert (alone.primary, alone.gain, list(alone.estimates)) == (None, None, ["stepwisedr"])
    wrong = Giving(lambda problem: jo.EstimatorResult.mean_of(problem.returns / 4))
    assert "First check your own giving" in evaluated(wrong).estimates["giving"].withheld
    assert (evaluated("wdr").primary, evaluated("wdr", wrong).primary) == ("wdr", None)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (Giving(1.0), "returned float"),
        (Giving(jo.EstimatorResult(1.0, np.ones(3))), r"shape \(3,\). Give one for each of the 400 episodes"),
        (Giving(jo.EstimatorResult(np.nan)), "1 NaN or infinite"),
        (Giving(jo.EstimatorResult()), "None as its value"),
        (Giving(lambda problem: problem.sum_by_episode([1, 2])), "each of the log's 400 rows"),
        (Giving, "Giving needs arguments"),
        (type("Empty", (jo.Estimator,), {"__module__": "mine"}), "does not define estimate"),
        (type("WDR", (StepwiseDR,), {"__module__": "mine"}), 'already called "wdr"'),
        (np.mean, "is not an estimator"),
        ("wrd", "Unknown estimator"),
        ("math:pi", "is not an estimator"),
        ("absent_module:Mine", 'no module "absent_module"'),
    ],
)
def test_a_mistake_is_named(estimator, message):
    with pytest.raises(jo.InputError, match=message):
        evaluated(estimator)


def test_from_the_command_line_to_a_report_that_imports_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("clipped_is.py").write_text(MODULE)
    rows = [{"obs": 0, "action": "ab"[row % 2], "reward": row % 4, "propensity": 0.5} for row in range(400)]
    line = ["evaluate", "--target", "uniform", "--data", saved(tmp_path / "log.csv", rows), "--one-step"]
    result = json_of(*line, "--estimators", "clipped_is:ClippedIS,pdis", "--out", "evaluation")
    estimates = result["trials"][0]["estimates"]
    assert estimates["clippedis"] == estimates["pdis"] and estimates["pdis"]["value"] == 1.5
    assert "Weights above 10 are rare." in result["assumption"]

    del sys.modules["clipped_is"]
    assert command("report", "evaluation", "--out", "report.html").returncode == 0
    assert "clippedis" in Path("report.html").read_text() and "clipped_is" not in sys.modules
