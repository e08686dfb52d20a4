"""Figures known for public data."""

import numpy as np
import pyarrow.compute as pc
import pytest
from pyarrow import csv

import jaxrl_offline as jo
from jaxrl_offline.tabular.chain import Chain
from jaxrl_offline.tabular.counts import Transitions
from tests.commands import json_of


def test_open_bandit(real_data):
    roles = ["obs=user_feature_*", "action=item_id", "reward=click", "propensity=propensity_score"]
    options = ["--one-step", "--actions", "discrete", "--estimators", "is,wis", *(f"--column={role}" for role in roles)]
    (trial,) = json_of("evaluate", "--target", "uniform", "--data", real_data / "obd/men_bts.csv", *options)["trials"]
    assert [trial["estimates"][name]["value"] for name in ("is", "wis")] == pytest.approx(
        [0.00300863, 0.00318942], abs=1e-8
    )
    overlap = trial["overlap"]
    assert (overlap["ess"], overlap["mean_weight"]) == pytest.approx((655.7, 0.943), rel=5e-4)
    assert overlap["largest_share"] * overlap["mean_weight"] * 10_000 == pytest.approx(178.3, abs=0.05)


def test_heartsteps(real_data):
    table = csv.read_csv(real_data / "heartsteps/heartsteps_v1_decisions.csv").filter(pc.field("avail") == 1)
    table = table.append_column("propensity", [np.where(np.array(table["send"]) == 1, 0.6, 0.4)])
    columns = {"obs": "avail", "action": "send", "reward": "step_count_in_window", "group": "user.index"}
    log = jo.load_dataset(table, one_step=True, actions="discrete", columns=columns)
    always, never = (jo.evaluate(lambda _, a=a: a, log, estimators="is,wis").trials[0].estimates for a in (1, 0))
    values = [each[name].value for each in (always, never) for name in ("is", "wis")]
    assert values == pytest.approx([7742.55, 7839.10, 7733.34, 7593.06], abs=0.006)
    # The published error lacks the small-sample factor for 37 participants.
    assert always["is"].standard_error * (36 / 37) ** 0.5 == pytest.approx(595.5, abs=0.05)


@pytest.mark.parametrize(
    ("gamma", "values"), [(1, [0.781845, 0.780071, 0.875142]), (0.99, [0.722158, 0.719095, 0.793780])]
)
def test_icu_sepsis_from_its_true_tables(gamma, values):
    task = jo.known_task("icu-sepsis")
    tables = [task.tables[name] for name in ("logging", "uniform", "best")]
    assert [task.value(table, gamma) for table in tables] == pytest.approx(values, abs=1e-6)

    # The count model too, with each possible transition weighed by its probability.
    state, action, arrival = np.nonzero(task.transition[:713])
    pairs = Transitions(716, state, action, np.where(task.terminal[arrival], 716, arrival))
    counts = pairs.counted(task.reward[arrival], task.transition[state, action, arrival])
    chain = Chain(counts, tables[0][pairs.state, pairs.action])
    assert task.start @ chain.values(gamma) == pytest.approx(values[0], abs=1e-6)
