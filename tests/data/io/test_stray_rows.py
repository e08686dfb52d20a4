"""Rows in which no decision was made are left out, and ordinary logs that resemble them are kept whole."""

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pytest

import jaxrl_offline as jo
from tests.logs import assert_same_log, random_arrays


def as_table(arrays):
    roles = {"observations": "obs", "next_observations": "next_obs", "actions": "action", "rewards": "reward"}
    roles |= {"terminals": "terminated", "timeouts": "truncated"}
    return pa.table({roles[key]: values.tolist() for key, values in arrays.items()})


def taken(arrays, rows):
    return {key: values[rows] for key, values in arrays.items()}


def lacking(arrays, *keys):
    return {key: values for key, values in arrays.items() if key not in keys}


def assert_reads_as(arrays, decisions, **options):
    clean = jo.load_dataset(taken(arrays, decisions), actions="discrete", **options)
    for layout in (arrays, as_table(arrays)):
        log = jo.load_dataset(layout, actions="discrete", **options)
        assert_same_log(log, clean)
        assert jo.inspect(log)["left_out"][0].startswith(f"{(~decisions).sum():,} row(s)")
    assert jo.load_dataset(arrays, all_rows=True).steps == len(decisions)


def maze(flicker=False):
    """Twenty episodes of 30 rows. Every second one reaches its goal, and is still recorded until the time-out."""
    rng, step = np.random.default_rng(0), np.arange(30)
    arrival = np.where(np.arange(20) % 2, rng.integers(3, 15, 20), 99)[:, None]
    at_goal = ((step >= arrival) & ~(flicker & (step == 20))).ravel()
    path = rng.normal(size=(20, 31, 2)).cumsum(axis=1)
    arrays = {"observations": path[:, :-1].reshape(600, 2), "next_observations": path[:, 1:].reshape(600, 2)}
    arrays |= {"actions": rng.integers(2, size=600), "rewards": at_goal * 1.0, "terminals": at_goal}
    return arrays | {"timeouts": np.tile(step == 29, 20)}, (step <= arrival).ravel()


@pytest.mark.parametrize(
    ("flicker", "absent"), [(False, ""), (False, "next_observations"), (True, "next_observations"), (True, "")]
)
def test_an_end_flag_that_stays_on_ends_the_episode_once(flicker, absent, caplog):
    arrays, decisions = maze(flicker)
    assert_reads_as(lacking(arrays, absent), decisions)
    summary = jo.inspect(lacking(arrays, absent))
    assert (summary["episodes"], summary["mean_return"]) == (20, 0.5)
    assert f"left out {(~decisions).sum()} row(s) after a termination" in caplog.text


def test_without_time_outs_the_next_observations_or_a_time_limit_show_the_resets():
    arrays, _ = maze()
    assert jo.inspect(lacking(arrays, "timeouts"))["mean_return"] == 0.5
    bare = lacking(arrays, "timeouts", "next_observations")
    with pytest.raises(jo.InputError, match=r"stays on.*--time-limit"):
        jo.load_dataset(bare)
    assert jo.inspect(jo.load_dataset(bare, time_limit=30))["mean_return"] == 0.5


def vector_log(name, mode, steps=600):
    """Return the arrays of one environment in a vector, and which rows do not follow an end."""
    env, rng = gym.make_vec(name, 1, "sync", {"autoreset_mode": mode}), np.random.default_rng(0)
    observation, rows = env.reset(seed=0)[0], []
    for action in rng.integers(env.single_action_space.n, size=(steps, 1)):
        after, *outcome, _ = env.step(action)
        rows.append((observation, action, after, *outcome))
        observation = after
    keys = ("observations", "actions", "next_observations", "rewards", "terminals", "timeouts")
    arrays = dict(zip(keys, map(np.concatenate, zip(*rows, strict=True)), strict=True))
    return arrays, np.append(True, ~(arrays["terminals"] | arrays["timeouts"])[:-1])


@pytest.mark.parametrize(
    ("name", "absent"), [("CartPole-v1", ""), ("CartPole-v1", "next_observations"), ("FrozenLake-v1", "")]
)
def test_the_rows_that_reset_a_vector_environment_are_left_out(name, absent):
    arrays, decisions = vector_log(name, "NextStep")
    assert_reads_as(lacking(arrays, absent), decisions)


def test_with_sparse_rewards_the_states_show_the_resets():
    arrays, decisions = vector_log("CartPole-v1", "NextStep")
    arrays["rewards"] = 1.0 * arrays["terminals"]
    assert_reads_as(arrays, decisions)
    with pytest.raises(jo.InputError, match="as when a vector environment resets"):
        jo.load_dataset(lacking(arrays, "next_observations"))


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1"])
def test_a_reset_within_the_last_step_loses_no_row(name):
    arrays, _ = vector_log(name, "SameStep")
    arrays["rewards"] = 1.0 * arrays["terminals"]
    assert jo.load_dataset(arrays).steps == jo.load_dataset(lacking(arrays, "next_observations")).steps == 600


@pytest.mark.parametrize("absent", ["", "next_observations"])
def test_the_unfilled_rows_of_a_buffer_are_left_out(absent):
    filled = lacking(random_arrays(), absent)
    filled["actions"] += 1
    arrays = {key: np.concatenate([values, np.zeros_like(values[:50])]) for key, values in filled.items()}
    assert_reads_as(arrays, np.arange(170) < 120)
    log = jo.load_dataset(arrays | {"propensities": arrays["actions"] / 4, "actions": np.eye(3)[arrays["actions"], 1:]})
    assert (log.steps, log.action_space.labels.tolist()) == (120, [0, 1])


def test_zeros_that_are_a_state_are_kept_unless_they_go_on_for_too_long():
    def log(states):
        zeros = np.zeros(len(states), int)
        return jo.from_arrays(observations=states, actions=zeros, rewards=states, terminated=zeros, time_limit=100)

    assert log([1, 0, 0, 2, 1, 0, 0, 0]).steps == 8
    with pytest.raises(jo.InputError, match="the last 60 rows, from row 5"):
        log([1, 0, 0, 2, 1] + [0] * 60)


@pytest.mark.parametrize("seed", range(20))
def test_many_one_step_episodes_among_longer_ones_are_kept(seed):
    rng = np.random.default_rng(seed)
    lengths = np.minimum(rng.geometric(0.8, 300), 3)
    last = np.isin(np.arange(lengths.sum()), lengths.cumsum() - 1)
    timeouts = last & np.repeat(lengths == 3, lengths)
    states = rng.integers(2, size=(2, len(last)))
    states[1, :-1][~last[:-1]] = states[0, 1:][~last[:-1]]
    arrays = {"observations": states[0], "actions": states[0], "rewards": rng.integers(2, size=len(last))}
    arrays |= {"terminals": last & ~timeouts, "timeouts": timeouts}
    for log in (arrays, arrays | {"next_observations": states[1]}):
        assert jo.load_dataset(log).episode_lengths.tolist() == lengths.tolist()


@pytest.mark.parametrize("limit", [2, 4])
def test_episodes_that_are_sorted_by_length_are_kept(limit):
    cut = [0] * limit
    ends = np.concatenate(([[1]] * 2 * limit + [[*cut[1:], 1]] * 3 + [cut] * 9) * 10)
    log = jo.from_arrays(observations=0 * ends, actions=ends, rewards=1 + 0 * ends, terminated=ends, time_limit=limit)
    assert log.steps == len(ends)


def walks(extra_rows, labels=False):
    """Make 150 walks of 3 to 9 steps. Each stands still for `extra_rows(number, length)` rows after its end."""
    rng, states, steps_left = np.random.default_rng(0), [], []
    for number, length in enumerate(rng.integers(3, 10, 150)):
        step = np.arange(length + extra_rows(number, length))
        path = np.arange(length + 1) if labels else rng.normal(1, 0.2, length + 1).cumsum()
        states.append(path[np.minimum(step, length)])
        steps_left.append(length - 1 - step)
    left = np.concatenate(steps_left)
    arrays = {"observations": np.concatenate(states), "actions": rng.integers(2, size=len(left))}
    return arrays | {"rewards": 1.0 * (left == 0), "terminals": left <= 0}, left >= 0


@pytest.mark.parametrize("extra_rows", [lambda number, _: 1 + number % 3, lambda number, _: number % 3 > 0])
def test_a_flag_that_stays_on_is_refused_where_nothing_shows_the_resets(extra_rows):
    arrays, decisions = walks(extra_rows)
    for layout in (arrays, as_table(arrays)):
        with pytest.raises(jo.InputError, match=f"stays on.*{(~decisions).sum()} one-step episodes"):
            jo.load_dataset(layout, actions="discrete")
    assert jo.load_dataset(taken(arrays, decisions)).episodes == 150


@pytest.mark.parametrize(
    ("extra_rows", "labels"),
    [(lambda _, length: 9 - length, False), (lambda _, length: 9 - length, True), (min, False)],
)
def test_zeros_that_pad_each_episode_are_left_out(extra_rows, labels):
    arrays, decisions = walks(lambda number, length: extra_rows(number + 1, length), labels)
    for values in arrays.values():
        values[~decisions] = 0
    assert_reads_as(arrays, decisions)


def test_zeros_with_which_every_episode_starts_are_kept():
    arrays, _ = walks(lambda *_: 0, labels=True)
    arrays["actions"] = np.sign(arrays["observations"])
    assert jo.load_dataset(arrays).steps == len(arrays["rewards"])
