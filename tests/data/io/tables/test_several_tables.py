"""Lists of tables: new rows in order, and logs whose episodes and groups may span files."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl_offline as jo
from jaxrl_offline.data.io.loading import is_table_source
from jaxrl_offline.data.io.tables.new_rows import NewRows, read_histories
from jaxrl_offline.data.options import DataOptions
from tests.clinic import clinic_rows, saved, without
from tests.logs import assert_same_log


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


def visits(ids, steps, last=None):
    """A row for each id and step, which earns its step's number. The step `last` terminates."""
    return [
        {"episode": id, "step": step, "obs": 0.5 * at, "action": "ab"[at % 2], "reward": at, "terminated": step == last}
        for id in ids
        for at, step in enumerate(steps)
    ]


def test_steps_that_carry_on_in_the_next_file_are_one_episode(tmp_path):
    paths = [
        saved(tmp_path / "a.csv", visits(range(4), [0, 1])),
        saved(tmp_path / "b.csv", visits(range(4), [2, 3], 3)),
    ]
    for order in (paths, paths[::-1]):
        summary = jo.inspect(order)
        assert (summary["episodes"], summary["terminated"], summary["mean_return"]) == (4, 4, 2)
    assert jo.load_dataset(paths, ids="separate").episodes == 8


@settings(max_examples=25)
@given(st.lists(st.integers(0, 2), min_size=18, max_size=18))
def test_a_log_divided_between_files_in_any_way_equals_the_whole(files):
    rows = visits([0, 1, 2], range(6), last=5)
    parts = [[row for row, file in zip(rows, files, strict=True) if file == each] for each in set(files)]
    joined, whole = jo.load_dataset(parts), jo.load_dataset(rows)
    assert joined.episode_lengths.tolist() == [6, 6, 6]
    assert joined.rewards.tolist() == whole.rewards.tolist()


def test_named_episodes_with_timestamps_go_on_until_their_flag():
    rows = [row | {"episode": f"mrn{4711 + int(row['episode'][1:])}"} for row in clinic_rows()]
    assert_same_log(jo.load_dataset([rows[:4], rows[4:]]), jo.load_dataset(rows))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (visits(range(3), [0, 1]), visits(range(3), [0, 1, 2], 2)),
        (visits(range(3), [0, 1]), visits(range(3), [1, 2])),
        (visits(range(3), [100, 107], 107), visits(range(3), [300, 302], 302)),
        (without(visits(range(3), [0, 1]), "step"), without(visits(range(3), [0, 1]), "step")),
    ],
)
def test_files_that_number_their_own_episodes_stay_apart(first, second):
    assert jo.load_dataset([first, second]).episodes == 6


@pytest.mark.parametrize("names", [["ann", "bob"], [0, 1]])
def test_ids_that_may_or_may_not_go_on_need_the_option(names):
    parts = [visits(names, [100, 107]), visits(names, [300, 302])]
    with pytest.raises(jo.InputError, match=f'episode "?{names[0]}.*--ids shared'):
        jo.load_dataset(parts)
    assert [jo.load_dataset(parts, ids=ids).episodes for ids in ("shared", "separate")] == [2, 4]


def test_files_that_overlap_are_refused():
    with pytest.raises(jo.InputError, match="Remove rows that two files both hold"):
        jo.load_dataset([visits(range(3), [0, 1, 2]), visits(range(3), [2, 3], 3)])


@pytest.mark.parametrize(
    ("first", "second", "ids", "expected"),
    [
        (["Lyon", "Oslo"], ["Bern", "Oslo"], None, [1, 2, 0, 2]),
        (["Lyon", "Oslo"], ["Bern", "Oslo"], "separate", [0, 1, 2, 3]),
        ([0, 1], [0, 1], None, [0, 1, 2, 3]),
        ([0, 1], [0, 1], "shared", [0, 1, 0, 1]),
    ],
)
def test_a_named_group_is_one_group_in_every_file(first, second, ids, expected):
    parts = [
        [row | {"group": groups[row["episode"]]} for row in visits(range(2), [0, 1], 1)] for groups in (first, second)
    ]
    assert jo.load_dataset(parts, ids=ids).groups.tolist() == expected
