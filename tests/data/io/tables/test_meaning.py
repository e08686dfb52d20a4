"""What a table's columns come to mean."""

import tracemalloc
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest

import jaxrl_offline as jo
from tests.clinic import changed, clinic_rows, renamed, saved, without
from tests.logs import assert_same_log

ROWS = clinic_rows()


def load(rows, **options):
    return jo.load_dataset(pa.Table.from_pylist(rows), **options)


def decisions(obs, action="x", reward=0, **options):
    columns = {"obs": obs, "action": action, "reward": reward}
    count = max(len(cells) for cells in columns.values() if isinstance(cells, list))
    table = {name: cells if isinstance(cells, list) else [cells] * count for name, cells in columns.items()}
    return jo.load_dataset(table, one_step=True, **options)


def test_only_columns_with_a_role_are_used_and_the_rest_are_reported(caplog):
    odd = 'x"; DROP TABLE t; --'
    rows = [row | {"later_outcome": row["gain"], odd: 1.5} for row in renamed(ROWS, episode="id", reward="gain")]
    with caplog.at_level("INFO"):
        log = load(rows, columns={"episode": "ID", "reward": "gain", "obs": [odd, "obs_*"]})
    summary = jo.inspect(log)
    assert summary["observation_columns"] == [odd, "obs_pressure", "obs_smoker", "obs_ward"]
    assert summary["unused_columns"] == ["note", "later_outcome"]
    assert 'Not used: "note", "later_outcome"' in caplog.text
    assert summary["missing_cells"] == {"obs_pressure": 4, "obs_ward": 3}
    assert "7 missing cell(s)" in caplog.text


def test_a_pattern_for_observations_takes_no_column_with_another_role():
    assert_same_log(load(without(ROWS, "note"), columns={"obs": "*"}), load(ROWS))


@pytest.mark.parametrize("labels", [[0, 250, 500], [-1, 0.1, 2.5], ["007", "08", "9"], ["None", "no", "yes"]])
def test_action_labels_are_kept(labels, tmp_path):
    rows = [{"obs": 0, "action": label, "reward": 0} for label in labels]
    log = jo.load_dataset(saved(tmp_path / "log.csv", rows), one_step=True, actions="discrete")
    assert jo.inspect(log)["actions"] == {"kind": "discrete", "labels": labels, "counts": [1, 1, 1]}


def test_long_ids_stay_apart(tmp_path):
    rows = [{"episode": 10**20 + index, "step": 0, "obs": 0, "action": "x", "reward": index} for index in range(3)]
    assert jo.load_dataset(saved(tmp_path / "log.csv", rows), episode_end="terminal").rewards.tolist() == [0, 1, 2]


def test_empty_cells_become_the_training_mean_with_an_indicator():
    amounts = decisions([1.0, None, 5.0]).scaling
    assert amounts.standardize(np.float32([[1], [np.nan], [7]])).tolist() == [[-1, 0], [0, 1], [2, 0]]
    words = decisions(["a", "a", "a", "b", None]).scaling
    expected = [[0.25, -0.25, 0], [-0.75, 0.75, 0], [0, 0, 1], [0, 0, 1]]
    assert words.standardize(np.float32([[0], [1], [np.nan], [9]])).tolist() == expected


def test_a_feature_that_never_varied_cannot_sway_a_policy():
    np.testing.assert_allclose(decisions([5, 5]).scaling.standardize(np.float32([1e6])), 0, atol=1e-20)


def test_ragged_lists_matter_only_if_they_are_used():
    table = pa.table({"tags": [[1], [1, 2]], "obs": [0, 1], "action": ["x", "y"], "reward": [0, 1]})
    assert jo.load_dataset(table, one_step=True).steps == 2
    with pytest.raises(jo.InputError, match="flat lists of one length"):
        jo.load_dataset(table, one_step=True, columns={"obs": "tags"})


@pytest.mark.parametrize("unit", ["s", "us", "ns"])
def test_durations_are_seconds(unit):
    table = {"obs": pa.array([timedelta(days=2), None], pa.duration(unit)), "action": ["x", "y"], "reward": [0, 1]}
    log = jo.load_dataset(pa.table(table), one_step=True)
    np.testing.assert_array_equal(np.sort(log.observations[:, 0]), [172_800, np.nan])


def test_numbers_can_be_categories():
    log = decisions([10, 30, 20, 10], categorical="obs")
    assert (log.observation_size, jo.inspect(log)["categories"]) == (3, {"obs": [10, 20, 30]})
    assert log.scaling.standardize(np.float32([30])).tolist() == [-0.5, -0.25, 0.75]


def test_categorical_takes_labels_literally():
    log = decisions(["Aa", "AA", "NA", "1"], categorical="obs")
    assert jo.inspect(log)["categories"] == {"obs": ["1", "AA", "Aa", "NA"]}


@pytest.mark.parametrize(
    ("flags", "episode_end", "expected"),
    [
        ({}, "terminal", [1, 1]),
        ({}, "timeout", [0, 0]),
        ({"terminated": [1, 0]}, None, [1, 0]),
        ({"terminated": [1, 0]}, "terminal", [1, 1]),
        ({"truncated": [1, 1]}, None, [0, 0]),
        ({"truncated": [1, 0]}, "terminal", [0, 1]),
        ({"terminated": [1, 0], "truncated": [1, 1]}, None, [1, 0]),
    ],
)
def test_how_episodes_end(flags, episode_end, expected):
    table = pa.table({"episode": [1, 2], "obs": [0, 0], "action": ["x", "x"], "reward": [0, 0], **flags})
    log = jo.load_dataset(table, episode_end=episode_end)
    assert log.terminated.tolist() == log.has_target.tolist() == expected


def test_the_files_order_stands_in_only_when_asked_or_when_nothing_else_could():
    assert_same_log(load(without(ROWS, "step", "note")), load(ROWS))
    assert_same_log(load(without(ROWS, "step"), columns={"step": ""}), load(ROWS))
    flagged = [
        row | {"truncated": after["episode"] != row["episode"]}
        for row, after in zip(ROWS, ROWS[1:] + ROWS[:1], strict=True)
    ]
    assert_same_log(load(without(flagged, "episode"), columns={"episode": None}), load(ROWS))
    with pytest.raises(jo.InputError, match="does not follow the row above"):
        load(without(ROWS, "episode"), columns={"episode": None})


def test_next_observations_pair_by_name_and_may_be_absent():
    table = {
        "episode": [1, 1, 2],
        "a": [1, 2, 3],
        "b": ["u", "u", "v"],
        "next_b": [None, "w", None],
        "next_a": [None, 9, None],
        "action": ["x"] * 3,
        "reward": [0] * 3,
    }
    log = jo.load_dataset(pa.table(table), columns={"obs": "b,a", "next_obs": "next_*"}, episode_end="timeout")
    assert log.next_observations[:2].tolist() == [[0, 2], [2, 9]]
    assert log.has_target.tolist() == [True, True, False]


def test_a_time_out_has_no_target_when_what_is_allowed_next_is_unknown():
    table = {"episode": [1, 1], "obs": [1, 2], "next_obs": [2, 3], "action": ["x", "y"], "reward": [0, 0]}
    log = jo.load_dataset(pa.table(table | {"allowed_y": [1, 1], "allowed_x": [1, 0]}), episode_end="timeout")
    assert log.next_observations[0].tolist() == [2, 0, 1]
    assert log.has_target.tolist() == [True, False]


def test_costs_groups_and_regimes_follow_their_rows():
    rows = [
        row | {"cost": index, "group": len(row["episode"]), "regime": ["Online", "offline"][row["episode"] == "p1"]}
        for index, row in enumerate(ROWS)
    ]
    log = load(rows[::-1])
    assert log.costs.tolist() == list(range(len(ROWS)))
    assert log.groups.tolist() == [0] * 10 + [1] * 2
    assert np.flatnonzero(log.offline).tolist() == [1]


def test_one_step_rows_of_an_episode_form_a_group():
    summary = jo.inspect(load(ROWS, one_step=True))
    assert (summary["episodes"], summary["terminated"], summary["groups"]) == (30, 30, 12)


def test_a_clean_log_is_not_suspicious_and_odd_ones_are():
    rows = [row | {"step": row["step"].toordinal() // 11} for row in clinic_rows(40)]
    assert jo.inspect(load(rows))["suspicious"] == []
    odd = [row | {"obs_leak": 2 * row["reward"], "obs_site": 1} for row in rows[:4] + rows[5:]]
    found = "\n".join(
        jo.inspect(load(changed(odd, 0, obs_pressure=-99_999, action="new", propensity=1e-5)))["suspicious"]
    )
    for part in ('in episode "p2"', '"obs_leak" all but', '"obs_site"', "-99999", 'judge: "new"', "1 propensities"):
        assert part in found


def test_one_long_episode_among_many_short_ones_is_not_padded():
    episode = np.append(np.zeros(100_000, int), np.arange(1, 100_001))
    row = np.arange(len(episode))
    table = pa.table({"episode": episode, "step": row, "obs": np.sin(row), "action": row % 2, "reward": np.cos(row)})
    tracemalloc.start()
    summary = jo.inspect(jo.load_dataset(table, actions="discrete", episode_end="terminal"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (summary["episodes"], summary["max_length"]) == (100_001, 100_000)
    assert peak < 100e6


@pytest.mark.parametrize(
    ("names", "labels"), [(["give_drug", "give_diet"], ["drug", "diet", "drug"]), (["a_10", "a_15"], [10, 15, 10])]
)
def test_one_hot_columns_are_a_choice_named_after_them(names, labels):
    table = {"episode": [0, 1, 2], "obs": [0, 1, 2], names[0]: [1.0, 0, 1], names[1]: [0.0, 1, 0], "reward": [0, 0, 1]}
    log = jo.load_dataset(table, columns={"action": names}, episode_end="terminal")
    assert [log.action_space.user_labels[at] for at in log.action_space.positions(log.actions)] == labels


@pytest.mark.parametrize(
    "form", ['{{"age": {}}}', "{{'age': {}}}", '["a", "{}"]', "[0.5 {}]", "(0.5, {})", "array([{}])"]
)
def test_lists_and_records_as_text_are_not_taken_for_categories(form):
    cells = [form.format(index) for index in range(20)]
    with pytest.raises(jo.InputError, match=r"a list or a record written as text.*JSON Lines"):
        decisions(cells)
    assert decisions(cells, categorical="obs").observation_size == 20


def test_ranges_and_grid_cells_are_categories():
    assert decisions(["[0, 10]", "[10, 20]"]).observation_size == 2
    assert decisions([f"({index}, 1)" for index in range(20)]).observation_size == 20


def test_a_list_of_probabilities_is_no_propensity():
    with pytest.raises(jo.InputError, match="only the entry of the action that was taken"):
        load([row | {"propensity": "[0.75,0.25]"} for row in ROWS])


def test_one_step_drops_no_role_that_the_user_named():
    with pytest.raises(jo.InputError, match=r'row 0 .*"terminated" is "0", but --one-step'):
        load(ROWS, one_step=True, columns={"terminated": "terminated"})
    summary = jo.inspect(load(ROWS, one_step=True, columns={"step": "step"}))
    assert '"step" orders nothing' in summary["notes"][0]


def test_loose_transitions_keep_their_next_observations():
    moves = [(1, "right", 2), (0, "right", 1), (2, "left", 1), (1, "left", 0), (2, "right", 2), (0, "left", 0)]
    rewards = [0, 0, 0, 0, 10, 1]
    rows = [{"s": s, "action": a, "reward": r, "s2": s2} for (s, a, s2), r in zip(moves, rewards, strict=True)]
    columns = {"obs": "s", "next_obs": "s2"}
    for one_step in (False, True):
        with pytest.raises(jo.InputError, match="--column episode= --episode-end timeout"):
            load(rows, columns=columns, one_step=one_step)
    log = load(rows, columns=columns | {"episode": None}, episode_end="timeout")
    assert log.next_observations[:, 0].tolist() == [after for _, _, after in moves]
    assert log.has_target.all() and not log.terminated.any()
