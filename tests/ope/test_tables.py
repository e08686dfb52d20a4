"""Evaluating on a table other than the training one, where the same labels have other codes."""

from itertools import product

import pyarrow as pa
import pytest

import jaxrl_offline as jo
from tests.clinic import saved

pytestmark = pytest.mark.xdist_group("tables")

BEST = {"north": "rest", "south": "walk", None: "walk"}
QUICK = {"steps": 1500, "fqe": {"hidden": (32,)}}


def visits(wards, actions, gain):
    return [
        {"ward": ward, "age": age, "choice": action, "gain": gain * (BEST[ward] == action)}
        for ward, age, action, _ in product(wards, (1, 2), actions, range(25))
    ]


@pytest.fixture(scope="module")
def run():
    table = pa.Table.from_pylist(visits(BEST, ["drug", "rest", "walk"], 1))
    log = jo.load_dataset(table, one_step=True, columns={"obs": "ward,age", "action": "choice", "reward": "gain"})
    return jo.train(jo.FQI(hidden=(16,), learning_rate=0.03), log, steps=250)


def test_a_run_remembers_its_options_and_labels_are_matched_by_name(run, tmp_path):
    rows = visits(["south", None], ["rest", "walk"], 3)
    assert jo.evaluate(run, saved(tmp_path / "log.csv", rows), **QUICK).trials[0].estimates[
        "fqe"
    ].value == pytest.approx(3, abs=0.05)


def test_columns_are_matched_by_name_and_an_unlogged_action_is_refused(run):
    table = pa.Table.from_pylist(visits(["north", "south"], ["drug", "walk"], 1))
    log = jo.load_dataset(table, one_step=True, columns={"obs": "age,ward", "action": "choice", "reward": "gain"})
    reason = jo.evaluate(run.policy(), log, **QUICK).trials[0].estimates["fqe"].refused
    assert 'such as action "rest" at' in reason and 'ward="north"]' in reason
    log = jo.load_dataset(table, one_step=True, columns={"obs": "age", "action": "choice", "reward": "gain"})
    with pytest.raises(jo.InputError, match='lacks "ward"'):
        jo.evaluate(run, log)


def test_columns_in_alphabetical_order_never_meet_an_environment_by_position():
    table = pa.table({name: [0.5, 1.5] for name in ("obs_x", "obs_y", "obs_speed", "action", "reward")})
    with pytest.raises(jo.InputError, match="alphabetical order"):
        jo.train(jo.BCQ(), jo.load_dataset(table, one_step=True), env="Pendulum-v1")
