"""The forms that a target can take, and the logs that it may be judged on."""

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest

import jaxrl_offline as jo
from jaxrl_offline.data.buffer import select_episodes
from jaxrl_offline.data.fingerprints import Sketch
from tests.clinic import as_text, changed, saved, without
from tests.commands import command, json_of
from tests.logs import one_step_log
from tests.ope.judging import MARKOV, WEIGHTED, covers, evaluated, on_task

PAYS = {("north", "drug"): 4, ("north", "rest"): 0, ("south", "drug"): 1, ("south", "rest"): 2}
ROWS = [
    {"obs": ward, "action": action, "reward": reward, "propensity": 0.5, "PI_rest": rest, "pi_Drug": 1 - rest}
    for _ in range(100)
    for (ward, action), reward in PAYS.items()
    for rest in [0.25 if ward == "north" else 1.0]
]


def by_columns(tmp_path, rows, *options):
    return ["evaluate", "--target", "pi_*", "--data", saved(tmp_path / "log.csv", rows), "--one-step", *options]


def test_columns_and_functions_of_named_cells_agree(tmp_path):
    result = json_of(*by_columns(tmp_path, ROWS, "--estimators", "is,model", "--out", tmp_path / "kept"))
    assert [each["value"] for each in result["trials"][0]["estimates"].values()] == pytest.approx([2.5, 2.5])
    assert (tmp_path / "kept" / "evaluation.json").exists()
    log, rng = jo.load_dataset(pa.Table.from_pylist(ROWS), one_step=True), np.random.default_rng(0)
    for function, tolerance in [
        (lambda row: {"drug": 0.75, "rest": 0.25} if row["obs"] == "north" else "rest", 1e-6),
        (lambda row: [0.75, 0.25] if row["obs"] == "north" else [0, 1], 1e-6),
        (lambda row: "drug" if row["obs"] == "north" and rng.random() < 0.75 else "rest", 0.06),
    ]:
        assert evaluated(function, log).estimates["is"].value == pytest.approx(2.5, abs=tolerance)
    for answer in ([0.5, 0.6], [1, 0, 0], 1, None, {"drug": "all"}):
        with pytest.raises(jo.InputError, match="The function gave"):
            evaluated(lambda _, answer=answer: answer, log)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (without(ROWS, "PI_rest"), 'probability of the action "rest"'),
        (changed(ROWS, 2, PI_rest=0.5), "line 4"),
        (changed(ROWS, 2, PI_rest=None), "line 4"),
        (changed(ROWS, 2, PI_rest=2, pi_Drug=-1), "from 0 to 1"),
    ],
)
def test_bad_columns(tmp_path, rows, message):
    result = command(*by_columns(tmp_path, as_text(rows)))
    assert result.returncode == 2 and message in result.stderr


def test_a_never_logged_action_is_refused_by_name_by_every_estimator(tmp_path):
    rows = [row | {"PI_rest": 0.5, "pi_Drug": 0.4, "pi_surgery": 0.1} for row in ROWS]
    (trial,) = json_of(*by_columns(tmp_path, rows))["trials"]
    task = jo.known_task("treatment")
    estimates = jo.evaluate(task.policy("uniform"), task.sample(500), gamma=1).trials[0].estimates
    assert len(trial["estimates"]) == 10 and trial["primary"] is trial["bound"] is None
    assert all(each["value"] is None and 'action "surgery"' in each["refused"] for each in trial["estimates"].values())
    assert all(each.value is None and "action 3" in each.refused for each in estimates.values())
    assert trial["overlap"]["unsupported_share"] == pytest.approx(0.1)


@pytest.mark.parametrize("logged", [True, False])
def test_an_action_never_logged_in_one_state(logged):
    task = jo.known_task("treatment")
    logging = task.tables["logging"].copy()
    logging[4] = [0.5, 0.5, 0, 0]
    log = task.sample(1000, logging)
    trial = on_task("treatment", "best", log if logged else log.replace(propensities=None))
    assert all("action 2 at the observation [obs=4]" in each.refused for each in trial.estimates.values())


def test_among_features_an_action_never_logged_in_one_region():
    rng = np.random.default_rng(0)
    seen = rng.uniform(size=3000)
    log = one_step_log(seen, rng.integers(2, size=3000) * (seen < 0.8), rng.normal(size=3000))
    assert "action 1 at" in evaluated(lambda _: 1, log).estimates["dr"].refused
    supported = evaluated(lambda x: int(x[0] < 0.7), log)
    assert supported.overlap.unsupported_share == 0 and covers(supported.estimates[supported.primary], 0)


class Repeats(jo.DiscretePolicy):
    """Tosses a coin, then repeats its action."""

    def start(self, observation):
        return jnp.array([0.5, 0.5])

    def observe(self, memory, action, reward, observation):
        return jnp.eye(2)[action]

    def probabilities_given(self, memory):
        return memory


def test_a_policy_with_memory_is_left_to_trajectory_weights():
    trial = jo.evaluate(Repeats(), jo.known_task("aliased").sample(2000), gamma=1).trials[0]
    assert all(covers(trial.estimates[name], (0.5 + 0.9) / 2) for name in WEIGHTED)
    assert all("holds a belief" in trial.estimates[name].refused for name in [*MARKOV, "fqe"])


def test_offline_episodes_count_only_if_assumed_unconfounded():
    door = jo.TASKS["door"]
    offline = door.sample(4000, "perfect_good")
    log = jo.load_dataset([offline, door.sample(1000)])
    assert covers(evaluated(lambda _: 0, log).estimates["wdr"], 0.6)
    assert evaluated(lambda _: 0, log, assume_unconfounded=True).estimates["wdr"].low > 0.85
    for attempt in (lambda: evaluated("uniform", offline), lambda: jo.improve(offline)):
        with pytest.raises(jo.InputError, match="--assume-unconfounded"):
            attempt()


def test_training_episodes_are_recognised_in_part_and_among_others():
    task = jo.known_task("treatment")
    log, fresh = task.sample(2000), task.sample(2000, seed=1)
    run = jo.train(jo.SPIBB(gamma=1), log, steps=100)
    part = select_episodes(log, np.arange(2000) % 3 == 0)
    for subject, data in [(run, log), (run.policy(), log), (run, jo.load_dataset([fresh, part]))]:
        result = jo.evaluate(subject, data, estimators="marginal_dr")
        trial = result.trials[0]
        assert result.same_data_as_training and trial.primary is trial.gain is trial.bound is None
        assert "no independent test" in trial.estimates["marginal_dr"].withheld
    result = jo.evaluate(run, fresh, estimators="marginal_dr")
    assert result.same_data_as_training is False and result.trials[0].gain.low > 0


def test_training_rows_are_recognised_where_every_row_recurs():
    def log(seed):
        rng = np.random.default_rng(seed)
        return one_step_log(*(rng.integers(count, size=3000) for count in (60, 3, 2)))

    sketch = Sketch.of(log(0))
    assert all(sketch.shares_episodes_with(select_episodes(log(0), np.arange(3000) < rows)) for rows in (2999, 1000))
    assert not any(sketch.shares_episodes_with(log(seed)) for seed in range(1, 50))


@pytest.mark.parametrize(("cells", "wanted"), [(["yes", "no"], "yes"), ([20240101, 20240103], 20240101)])
def test_a_function_cannot_silently_miss_a_cell_that_reading_changed(cells, wanted):
    log = jo.load_dataset(pa.table({"obs": cells, "action": ["a", "b"], "reward": [0, 1]}), one_step=True)
    with pytest.raises(jo.InputError, match="The function"):
        evaluated(lambda row: "a" if row["obs"] == wanted else "b", log)
