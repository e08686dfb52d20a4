import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_offline as jo
from tests.logs import assert_same_log, random_arrays, random_log

rows = st.lists(
    st.tuples(st.sampled_from(["calm", "ill", "well"]), st.sampled_from(["dose", "rest", "wait"]), st.integers(0, 2)),
    min_size=1,
    max_size=6,
)


def table(rows, regime, first_id=0):
    states, actions, rewards = zip(*rows, strict=True)
    steps = np.arange(len(rows))
    columns = {"episode": first_id + steps // 2, "step": steps % 2, "obs": states, "action": actions, "reward": rewards}
    return pa.table(columns | {"regime": [regime] * len(rows)})


@given(rows, rows)
def test_joined_logs_equal_one_table_of_both(offline, online):
    joined = jo.load_dataset([table(offline, "offline"), table(online, "online")], episode_end="terminal")
    whole = pa.concat_tables([table(offline, "offline"), table(online, "online", first_id=10)])
    assert_same_log(joined, jo.load_dataset(whole, episode_end="terminal"))


def test_logs_of_different_problems_are_not_joined():
    log = random_log()
    for other, message in [
        (random_log("continuous"), "has the columns"),
        (log.replace(offline=np.ones(10, bool)), "Give both a regime"),
    ]:
        with pytest.raises(jo.InputError, match=message):
            jo.load_dataset([log, other])


def test_logs_that_disagree_on_the_direction_are_not_joined():
    lower = jo.load_dataset(random_arrays(), minimize=True)
    with pytest.raises(jo.InputError, match="same minimize"):
        jo.load_dataset([lower, random_log(seed=1)])
    assert jo.inspect(jo.load_dataset([lower, random_log(seed=1)], minimize=True))["minimize"]


@pytest.mark.parametrize("row", [5, 12, 24, 119])
def test_arrays_that_were_cut_into_files_join_up_again(row):
    parts = [{key: values[rows] for key, values in random_arrays().items()} for rows in (slice(row), slice(row, None))]
    assert_same_log(jo.load_dataset(parts), random_log())
