"""Rewards and costs that are an episode's final outcome, and which way is better."""

import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.data.episodes import episode_returns
from jaxrl_offline.trials.config import resolve_config
from tests.clinic import saved
from tests.commands import command, json_of

LENGTHS = np.tile([1, 3, 2, 4], 5)
OUTCOMES = np.tile([1.0, 1, 0, 0, 1], 4)
ENDS = np.isin(np.arange(LENGTHS.sum()), LENGTHS.cumsum() - 1)
REPEATED = np.repeat(OUTCOMES, LENGTHS)
ROWS = np.arange(len(ENDS))


def as_arrays(rewards, ends=ENDS, **others):
    arrays = {"observations": ROWS, "actions": ROWS % 2, "rewards": rewards, "terminated": ends, "truncated": ends}
    return arrays | {f"{name}s": values for name, values in others.items()}


def as_table(rewards, ends=ENDS, **others):
    columns = {"episode": ends.cumsum() - ends, "step": ROWS, "obs": ROWS, "reward": rewards, "terminated": ends}
    return [
        {name: values[row].item() for name, values in (columns | others).items()} | {"action": "ab"[row % 2]}
        for row in ROWS[::-1]
    ]


layouts = pytest.mark.parametrize("layout", [as_arrays, as_table])


@layouts
def test_an_outcome_on_every_row_is_asked_about_and_then_counts_once(layout):
    with pytest.raises(jo.InputError, match=r"--rewards final .*\(a mean of 0.6 .*--rewards steps .*\(1.5\)"):
        jo.load_dataset(layout(REPEATED))
    assert jo.load_dataset(layout(REPEATED), rewards="final").rewards.tolist() == (REPEATED * ENDS).tolist()
    assert episode_returns(jo.load_dataset(layout(REPEATED), rewards="steps")).tolist() == (OUTCOMES * LENGTHS).tolist()


@layouts
@pytest.mark.parametrize("rewards", [None, "final"])
def test_an_outcome_on_the_last_row_alone_needs_no_option(layout, rewards):
    log = jo.load_dataset(layout(np.where(ENDS, REPEATED, np.nan)), rewards=rewards)
    assert log.rewards.tolist() == (REPEATED * ENDS).tolist()
    assert "final outcomes" in jo.inspect(log)["notes"][0]


@layouts
@pytest.mark.parametrize(
    ("values", "rewards", "message"),
    [
        (ROWS + 1.0, "final", "but 4 on the episode's last row.*--rewards steps"),
        (np.where(ROWS == 3, np.nan, REPEATED), "final", "on an episode's last row"),
        (np.where(ENDS, REPEATED, np.nan), "steps", "--rewards final"),
    ],
)
def test_a_column_that_contradicts_the_option_is_refused(layout, values, rewards, message):
    with pytest.raises(jo.InputError, match=message):
        jo.load_dataset(layout(values), rewards=rewards)


@layouts
def test_costs_are_read_by_their_own_option(layout):
    assert jo.load_dataset(layout(REPEATED, cost=ROWS), rewards="final").costs.tolist() == ROWS.tolist()
    with pytest.raises(jo.InputError, match="--costs final"):
        jo.load_dataset(layout(REPEATED, cost=5 * REPEATED), rewards="final")
    assert jo.inspect(jo.load_dataset(layout(ROWS, cost=5 * REPEATED), costs="final"))["mean_cost"] == 3


@layouts
@pytest.mark.parametrize(
    ("values", "ends"),
    [
        (np.ones(50), ENDS),
        (-1.0 * ~ENDS, ENDS),
        (REPEATED * ENDS, ENDS),
        (REPEATED, np.ones(50, bool)),
        (-1.0 * (ROWS // 5 % 3 > 0), ROWS % 5 == 4),
    ],
    ids=["constant", "-1 until the goal", "sparse", "one step", "at the goal from the start, or never"],
)
def test_ordinary_rewards_need_no_option(layout, values, ends):
    log = jo.load_dataset(layout(values, ends))
    assert log.rewards.tolist() == values.tolist()
    assert not any("--rewards" in doubt for doubt in jo.inspect(log)["suspicious"])


def test_files_that_are_divided_by_outcome_are_asked_about_too():
    with pytest.raises(jo.InputError, match="--rewards final"):
        jo.load_dataset([as_arrays(np.ones(50)), as_arrays(np.zeros(50))])


def test_a_log_too_small_to_tell_is_suspicious():
    log = jo.load_dataset({key: values[:6] for key, values in as_arrays(REPEATED).items()})
    assert any("--rewards final" in doubt for doubt in jo.inspect(log)["suspicious"])


def test_the_options_as_flags_and_config_keys(tmp_path):
    path = saved(tmp_path / "log.csv", as_table(REPEATED))
    summary = json_of("inspect", path, "--rewards", "final", "--minimize")
    assert (summary["mean_return"], summary["minimize"]) == (0.6, True)
    assert "a lower return" in command("inspect", path, "--rewards", "final", "--minimize").stdout
    assert "--minimize" in command("inspect", path, "--column", "reward=", "--column", "cost=reward").stderr
    options = resolve_config({"learner.name": "fqi", "data": "a", "rewards": "final", "minimize": True}).data_options
    assert (options.rewards, options.minimize) == ("final", True)


def stays(rewards):
    """Episodes of three steps as a table's rows."""
    return [
        {"episode": f"p{at // 3}", "step": at % 3, "obs": at, "action": "ab"[at % 2], "reward": reward}
        for at, reward in enumerate(rewards)
    ]


@pytest.mark.parametrize("row", [30, 31, 32, 35])
def test_one_wrong_cell_does_not_hide_a_repeated_outcome(row):
    values = np.repeat(np.arange(60) % 2, 3)
    values[row] ^= 1
    with pytest.raises(jo.InputError, match=r"within only 1 of 60 episodes.*--rewards final"):
        jo.load_dataset(stays(values.tolist()), episode_end="terminal")
    with pytest.raises(jo.InputError, match=rf"row {row} .*Correct the wrong cell"):
        jo.load_dataset(stays(values.tolist()), episode_end="terminal", rewards="final")


def test_rare_rewards_are_no_repeated_outcome():
    values = np.isin(np.arange(600), [4, 50, 99, 100, 101, 300]).astype(int).tolist()
    assert jo.load_dataset(stays(values), episode_end="terminal").rewards.sum() == 6


def test_an_episode_without_its_outcome_is_the_one_that_is_named():
    rows = stays([None, None, 1, None, None, 0, None, None])
    with pytest.raises(jo.InputError, match=r'row 7 .*remove episode "p2"'):
        jo.load_dataset(rows, episode_end="terminal")
    assert jo.load_dataset(rows[:6], episode_end="terminal").rewards.tolist() == [0, 0, 1, 0, 0, 0]
