import csv
import json

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxrl_offline as jo
from tests.clinic import TREATMENTS, as_text, changed, clinic_rows, renamed, saved, without
from tests.commands import TINY_FQI, command, json_of, start
from tests.logs import TINY, random_log

pytestmark = pytest.mark.xdist_group("prediction")

ROWS = renamed(clinic_rows(40), episode="patient", reward="gain")
NEW = without(clinic_rows(20, seed=1), "action", "reward", "terminated", "propensity")
ROLES = ["--column", "episode=patient", "--column", "reward=gain"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clinic")
    json_of(
        "train", *TINY_FQI, "--data", saved(folder / "log.csv", ROWS), *ROLES, "--steps", 30, "--out", folder / "run"
    )
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return jo.restore(folder / "run")


def key_of(seed, row):
    return jax.random.fold_in(jax.random.key(seed), row)


def test_a_new_process_predicts_what_the_policy_does(folder, run, tmp_path):
    backwards = [dict(reversed(row.items())) for row in renamed(NEW, obs_ward="OBS Ward")]
    new = saved(tmp_path / "new.csv", as_text(backwards, ";"))
    process = start("predict", folder / "run", "--data", new, "--seed", 4, "--out", tmp_path / "out.parquet")
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert '7 in "obs_pressure"' in errors
    written = pd.read_parquet(tmp_path / "out.parquet")
    actions = [run.policy().act(row, key_of(4, index)) for index, row in enumerate(NEW)]
    assert written["action"].tolist() == actions
    assert len(set(actions)) > 1
    assert list(written) == ["action", *(f"prob_{label}" for label in TREATMENTS)]
    assert all(written.loc[index, f"prob_{label}"] == 1 for index, label in enumerate(actions))


def test_new_rows_are_encoded_as_the_training_rows_were(folder, run):
    log = jo.load_dataset(folder / "log.csv", columns={"episode": "patient", "reward": "gain"})
    policy, frame = run.policy(), pd.DataFrame(ROWS)
    np.testing.assert_array_equal(policy.q_values(frame), policy.q_values(log.observations))
    np.testing.assert_allclose(policy.q_values(frame.iloc[3]), policy.q_values(log.observations)[3], atol=1e-6)
    np.testing.assert_array_equal(policy.q_values(ROWS), policy.q_values(log.observations))
    # Alone, a row's empty cells must still be filled from training, and its category keep its code.
    for index in (3, 5, 6):
        np.testing.assert_allclose(policy.q_values(ROWS[index]), policy.q_values(log.observations)[index], atol=1e-6)


def test_a_stochastic_policy_is_drawn_by_seed_and_row():
    rows = [row | {"dose_a": 0.37 * index, "dose_b": -0.1 * index} for index, row in enumerate(clinic_rows())]
    log = jo.load_dataset(pa.Table.from_pylist(rows), columns={"action": "dose_*"})
    policy = jo.train(TINY["bcq"], log, steps=3).policy()
    table = jo.predict(policy, pd.DataFrame(NEW), seed=7)
    assert table.column_names == ["dose_a", "dose_b"]
    np.testing.assert_allclose(table, [policy.act(row, key_of(7, index)) for index, row in enumerate(NEW)], atol=1e-5)
    assert table != jo.predict(policy, pd.DataFrame(NEW), seed=8)


def test_fractional_doses_come_back_as_written_and_no_row_goes_missing(tmp_path, caplog):
    table = pa.table({"obs": [0, 1, 2] * 9, "action": np.repeat([0.1, 2.5, 250], 9), "reward": [1] * 9 + [0] * 18})
    log = jo.load_dataset(table, one_step=True, actions="discrete")
    jo.train(jo.FQI(hidden=(8,), learning_rate=0.03), log, steps=250, out=tmp_path / "run")
    predicted = jo.predict(jo.restore(tmp_path / "run"), {"obs": 1}).to_pylist()
    assert predicted == [{"action": 0.1, "prob_0.1": 1, "prob_2.5": 0, "prob_250": 0}]
    assert len(jo.predict(jo.restore(tmp_path / "run"), saved(tmp_path / "a.csv", "obs\n1\n\n2\n"))) == 3
    assert len(jo.predict(jo.restore(tmp_path / "run"), saved(tmp_path / "b.csv", "id,obs\na,1\n\nb,\n"))) == 2
    assert "skipped 1 empty row" in caplog.text


def test_a_formula_stays_text_in_a_csv_and_reads_back(run, tmp_path):
    expected = jo.predict(run, pd.DataFrame(ROWS), out=tmp_path / "out.csv")["action"].to_pylist()
    assert "=watch" in expected
    with (tmp_path / "out.csv").open() as file:
        assert [row["action"] for row in csv.DictReader(file)] == [label.replace("=", "'=") for label in expected]
    log = jo.load_dataset(tmp_path / "out.csv", one_step=True, columns={"obs": "prob_drug", "reward": "prob_rest"})
    assert "=watch" in log.action_space.names


def test_an_unseen_category_counts_as_missing_and_is_reported(run, caplog):
    values = [run.policy().q_values(NEW[0] | {"obs_ward": ward}).tolist() for ward in ("west", None, " NORTH", "north")]
    assert values[0] == values[1] != values[2] == values[3]
    assert 'never seen in training, which count as missing: "west"' in caplog.text


def test_amounts_in_other_units_are_reported(run, caplog):
    jo.predict(run, pd.DataFrame(NEW))
    assert "units" not in caplog.text
    jo.predict(run, pd.DataFrame(NEW).eval("obs_pressure = obs_pressure * 100"))
    assert '"obs_pressure" lie far from the training mean' in caplog.text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (without(NEW, "obs_ward"), 'lacks "obs_ward"'),
        (changed(NEW, 2, obs_pressure="high"), 'line 4: column "obs_pressure" is "high"'),
        ([row | {"obs_ward": 2} for row in NEW], "none of the training categories"),
        ([row | {"allowed_drug": 0} for row in NEW], "trained without such columns"),
        ([*NEW, dict.fromkeys(NEW[0]) | {"episode": "Total"}], "totals row"),
    ],
)
def test_bad_rows_write_nothing(rows, message, run, tmp_path):
    with pytest.raises(jo.InputError, match=message):
        jo.predict(run, saved(tmp_path / "new.csv", rows), out=tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


def test_only_earlier_predictions_are_overwritten(folder, tmp_path):
    line = ["predict", folder / "run", "--data", saved(tmp_path / "new.csv", NEW), "--out"]
    assert json_of(*line, tmp_path / "out.jsonl") == json_of(*line, tmp_path / "out.jsonl")
    assert len([json.loads(row) for row in (tmp_path / "out.jsonl").read_text().splitlines()]) == len(NEW)
    for kept in (tmp_path / "new.csv", folder / "log.csv"):
        before = kept.read_bytes()
        assert "does not hold predictions" in command(*line, kept).stderr
        assert kept.read_bytes() == before


def test_a_policy_trained_on_arrays_takes_numbered_or_listed_columns():
    log = random_log()
    policy = jo.train(TINY["fqi"], log, steps=3).policy()
    expected = policy.act(log.observations, jax.random.key(0)).tolist()
    frame = pd.DataFrame(log.observations, columns=list("dcba"))
    assert jo.predict(policy, frame, columns={"obs": "d,c,b,a"})["action"].to_pylist() == expected
    assert jo.predict(policy, {"obs": log.observations})["action"].to_pylist() == expected
    with pytest.raises(jo.InputError, match="--column obs="):
        jo.predict(policy, frame)


def test_a_run_is_not_resumed_on_a_table_whose_categories_mean_something_else(folder, tmp_path):
    other = saved(tmp_path / "log.csv", as_text(ROWS).replace("south", "west"))
    assert "other data" in command("train", *TINY_FQI, "--data", other, *ROLES, "--out", folder / "run").stderr


PUBLIC = {
    "obd/men_random.csv": (10_000, 0.0046),
    "obd/men_bts.csv": (10_000, 0.0069),
    "heartsteps/heartsteps_v1_decisions.csv": (7886, None),
}


@pytest.mark.parametrize("file", PUBLIC)
def test_public_tables_go_to_predictions_by_the_command_line(file, real_data, tmp_path):
    if file.startswith("obd"):
        roles = ["obs=user_feature_*,position", "action=item_id", "reward=click", "propensity=propensity_score"]
    else:
        roles = ["obs=jbsteps30pre,avail", "action=send", "reward=step_count_in_window", "group=user.index"]
    data, (rows, mean_return) = real_data / file, PUBLIC[file]
    options = ["--one-step", "--actions", "discrete", *(f"--column={role}" for role in roles)]
    summary = json_of("inspect", data, *options)
    assert summary["episodes"] == summary["steps"] == rows
    if mean_return:
        assert (summary["mean_return"], len(summary["actions"]["labels"])) == (pytest.approx(mean_return), 34)
    else:
        assert (summary["groups"], summary["missing_cells"]) == (37, {"jbsteps30pre": 708})
    json_of("train", *TINY_FQI, "--data", data, *options, "--steps", 10, "--out", tmp_path / "run")
    assert json_of("predict", tmp_path / "run", "--data", data, "--out", tmp_path / "out.csv")["rows"] == rows
    assert set(pd.read_csv(tmp_path / "out.csv")["action"]) <= set(summary["actions"]["labels"])
