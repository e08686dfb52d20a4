"""Lists of tables: new rows in order, and logs whose episodes and groups may span files."""

import numpy as np
import pyarrow as pa
import pytest

import jaxrl_offline as jo
from jaxrl_offline.data.loading import is_table_source
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.data.tables.histories import read_histories
from jaxrl_offline.data.tables.new_rows import NewRows
from tests.clinic import saved


def trained_scaling():
    table = {"obs_dose": [1.0, 2.0], "obs_ward": ["north", "south"], "action": ["x", "y"], "reward": [0, 1]}
    return jo.load_dataset(table, one_step=True).scaling


def test_new_rows_come_from_each_table_in_turn_however_it_spells_them(tmp_path):
    tables = [
        saved(tmp_path / "a.csv", "id,obs_dose,obs_ward\n7,1.250,south\n"),
        saved(tmp_path / "b.csv", "OBS_WARD;obs_dose\nnorth;2,5\n"),
        pa.table({"obs_dose": [4], "obs_ward": ["south"]}),
    ]
    assert is_table_source(tables) and not is_table_source([*tables, "log.npz"])
    observations = NewRows(tables, trained_scaling(), DataOptions()).read_and_report()
    assert observations.tolist() == [[1.25, 1], [2.5, 0], [4, 1]]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("obs_dose,obs_ward\n1,north\nlots,north\n", 'line 3 of .*b.csv: column "obs_dose" is "lots"'),
        ("obs_dose\n1\n", 'b.csv has no columns called "obs_ward"'),
    ],
)
def test_a_fault_in_new_rows_names_its_file(second, message, tmp_path):
    tables = [saved(tmp_path / "a.csv", "obs_dose,obs_ward\n1,south\n"), saved(tmp_path / "b.csv", second)]
    with pytest.raises(jo.InputError, match=message):
        NewRows(tables, trained_scaling(), DataOptions()).read()


def test_a_history_goes_on_in_the_next_table(tmp_path):
    header = "episode,step,obs_dose,obs_ward,action,reward\n"
    tables = [
        saved(tmp_path / "a.csv", header + "p,0,1,north,y,5\n"),
        saved(tmp_path / "b.csv", header + "p,1,2,south,,\n"),
    ]
    histories, order = read_histories(tables, trained_scaling(), DataOptions(), needs_episodes=True)
    assert (histories.firsts.tolist(), order.tolist()) == ([True, False], [0, 1])
    np.testing.assert_array_equal([histories.actions[1], histories.rewards[1]], [1, 5])
