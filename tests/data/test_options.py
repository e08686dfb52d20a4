"""The options for reading a log are the same everywhere, and a wrong one is refused under the name that was typed."""

import dataclasses
import inspect

import numpy as np
import pandas as pd
import pytest

import jaxrl_offline as jo
from jaxrl_offline.data.options import DataOptions

TABLE = pd.DataFrame({"age": [30, 40], "ward": [1, 2], "action": ["a", "b"], "reward": [0, 1], "cost": [2, 3]})
ARRAYS = {"observations": [0, 1], "actions": [0.5, 1.5], "rewards": [0, 1], "terminated": [1, 1]}


def test_every_option_is_a_keyword_of_load_dataset_that_reaches_the_log():
    given = {"actions": "discrete", "episode_end": "terminal", "time_limit": 3, "one_step": True, "decimal": "comma"}
    given |= {"columns": {"obs": ("age", "ward")}, "categorical": ("ward",), "date_order": "dmy", "minimize": True}
    given |= {"rewards": "final", "costs": "steps", "ids": "shared", "all_rows": True}
    assert dataclasses.asdict(jo.load_dataset(TABLE, **given).options) == given
    assert jo.load_dataset(ARRAYS).options == DataOptions()


@pytest.mark.parametrize("function", [jo.load_dataset, jo.from_arrays, jo.inspect])
def test_every_argument_is_documented(function):
    assert [name for name in inspect.signature(function).parameters if f" {name}: " not in function.__doc__] == []


@pytest.mark.parametrize("names", ["age, ward", ["age", "ward"], np.array(["age", "ward"]), TABLE.columns[:2]])
def test_column_names_may_come_in_any_collection(names):
    log = jo.load_dataset(TABLE, columns={"obs": names, "cost": None}, categorical=names, one_step=True)
    assert jo.inspect(log)["categories"] == {"age": [30, 40], "ward": [1, 2]}
    assert log.costs is None


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"action_kind": "box"}, "\"action_kind\" is 'box'.*'discrete' or 'continuous'"),
        ({"cost_kind": "last"}, "\"cost_kind\" is 'last'.*'steps' or 'final'"),
        ({"time_limit": 0}, '"time_limit" is 0'),
        ({"action_bounds": (0, 1, 2)}, r'"action_bounds" is \(0, 1, 2\)'),
        ({"minimise": True}, 'Did you mean "minimize"'),
    ],
)
def test_a_wrong_keyword_is_refused_by_name(keywords, message):
    with pytest.raises(jo.InputError, match=message):
        jo.from_arrays(**ARRAYS, **keywords)
