import itertools
import signal

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from scipy.stats import kstest, truncnorm

import jaxrl_offline as jo
from tests.commands import command, json_of
from tests.logs import TINY, assert_same_log, random_log


class Counter(gym.Env):
    """Nested observations, in arrays that it reuses."""

    observation_space = spaces.Dict([("time", spaces.Box(0, 9, (1,))), ("last", spaces.Discrete(3, start=5))])
    action_space = spaces.Discrete(3, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = np.zeros(1, np.float32)
        return {"time": self.time, "last": 5}, {}

    def step(self, action):
        self.time += 1
        return {"time": self.time, "last": action}, float(action), False, False, {}


gym.register("Counter-v0", Counter, max_episode_steps=3, disable_env_checker=True)


def test_a_log_replays_in_the_environment():
    log = jo.collect("CartPole-v1", steps=100, seed=3)
    env = gym.make("CartPole-v1")
    observation, _ = env.reset(seed=3)
    for row in range(100):
        np.testing.assert_array_equal(log.observations[row], observation)
        observation, reward, terminated, _, _ = env.step(int(log.actions[row]))
        np.testing.assert_array_equal(log.next_observations[row], observation)
        assert (log.rewards[row], log.terminated[row], log.propensities[row]) == (reward, terminated, 0.5)
        if terminated:
            assert row in log.last_rows
            observation, _ = env.reset()
    assert_same_log(jo.collect("CartPole-v1", steps=100, seed=3), log)


@pytest.mark.parametrize(
    ("policy", "epsilon", "expected"),
    [
        (lambda _: 6, 0.3, [0.1, 0.8, 0.1]),
        (lambda _: [0.2, 0, 0.8], 0, [0.2, 0, 0.8]),
        (lambda _: [0.5, 0.5, 0], 0.3, [0.45, 0.45, 0.1]),
    ],
)
def test_discrete_propensities_are_the_frequencies(policy, epsilon, expected):
    log = jo.collect("Counter-v0", policy, steps=3000, epsilon=epsilon)
    np.testing.assert_allclose(log.propensities, np.array(expected)[log.actions - 5])
    np.testing.assert_allclose(np.bincount(log.actions - 5, minlength=3) / 3000, expected, atol=0.03)


@pytest.mark.parametrize("epsilon", [0, 0.25, 1])
def test_continuous_propensities_are_the_density(epsilon):
    log = jo.collect("Pendulum-v1", lambda _: [1.5], steps=2000, noise=0.7, epsilon=epsilon)
    noise, actions = truncnorm(-3.5 / 0.7, 0.5 / 0.7, 1.5, 0.7), log.actions[:, 0].astype(float)
    np.testing.assert_allclose(log.propensities, (1 - epsilon) * noise.pdf(actions) + epsilon / 4)
    assert kstest(actions, lambda x: (1 - epsilon) * noise.cdf(x) + epsilon * (x + 2) / 4).pvalue > 0.01


def test_no_propensity_is_made_up():
    assert jo.collect("Counter-v0", lambda _: 6, steps=5).propensities is None
    assert jo.collect("Pendulum-v1", lambda _: [0.0], steps=5, epsilon=0.5).propensities is None


def test_minari_opens_what_is_written_and_the_same_log_comes_back(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    log = jo.collect("Counter-v0", episodes=4, out="counting/random-v0")
    dataset = minari.load_dataset("counting/random-v0")
    assert (dataset.total_episodes, dataset.total_steps) == (4, 12)
    assert list(minari.list_local_datasets()) == ["counting/random-v0"]
    assert dataset[1].observations["time"].ravel().tolist() == [0, 1, 2, 3]
    assert dataset[1].observations["last"][1:].tolist() == dataset[1].actions.tolist() == log.actions[3:6].tolist()
    assert dataset[1].truncations.tolist() == [False, False, True]
    assert_same_log(jo.load_dataset("counting/random-v0"), log)


def test_a_minari_folder_may_be_relative(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "elsewhere"))
    log = jo.collect("CartPole-v1", steps=30, out="./random-v0")
    assert minari.MinariDataset(tmp_path / "random-v0" / "data").recover_environment().spec.id == "CartPole-v1"
    assert_same_log(jo.load_dataset("random-v0"), log)


def test_nested_observations_go_from_a_table_back_into_the_environment(tmp_path):
    log = jo.collect("Counter-v0", episodes=20, out=tmp_path / "log.csv")
    table = jo.load_dataset(tmp_path / "log.csv", categorical="obs_last")
    assert_same_log(table, log)
    run = jo.train(jo.FQI(hidden=(8,), gamma=0, learning_rate=0.03), table, env="Counter-v0", steps=250)
    assert jo.rollout(run, episodes=2).trials[0].mean_return == 21
    greedy = jo.collect("Counter-v0", run, steps=60, epsilon=0.3)
    np.testing.assert_allclose(greedy.propensities, np.where(greedy.actions == 7, 0.8, 0.1))


def test_the_command_takes_a_function_or_a_run(tmp_path):
    (tmp_path / "control.py").write_text("def push(observation):\n    return [5.0]\n")
    summary = json_of(
        "collect",
        "--env",
        "Pendulum-v1",
        "--policy",
        f"{tmp_path}/control.py:push",
        "--steps",
        5,
        "--out",
        tmp_path / "a.h5",
    )
    assert (summary["steps"], jo.load_dataset(tmp_path / "a.h5").actions.tolist()) == (5, [[2]] * 5)

    jo.train(TINY["bcq"], random_log("continuous"), seeds=3, steps=12, log_every=4, out=tmp_path / "run")
    line = ["collect", "--env", "Pendulum-v1", "--policy", tmp_path / "run", "--episodes", 2, "--time-limit", 7]
    assert "Name one" in command(*line, "--out", tmp_path / "b.parquet").stderr
    assert json_of(*line, "--trial", 1, "--noise", 0.1, "--out", tmp_path / "b.parquet")["propensity_range"][0] > 0
    assert jo.load_dataset(tmp_path / "b.parquet").episode_lengths.tolist() == [7, 7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either --steps or --episodes"),
        ({"steps": 5, "episodes": 1}, "either --steps or --episodes"),
        ({"steps": 5, "noise": 0.1}, "--epsilon"),
        ({"steps": 5, "epsilon": 2}, "epsilon"),
        ({"steps": 10**9}, "quarter of this machine's memory"),
        ({"steps": 5, "policy": lambda _: 2}, "neither an action"),
        ({"steps": 5, "policy": lambda _: [0.5, 0.6]}, "neither an action"),
        ({"steps": 5, "policy": lambda _: None}, "not a finite action"),
        ({"steps": 5, "out": "log.xlsx"}, "must end in"),
        ({"steps": 5, "out": "kept.csv"}, "exists already"),
    ],
)
def test_bad_requests(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxrl_offline.data.limits.memory_limit", lambda: 10**9)
    (tmp_path / "kept.csv").write_text("mine")
    with pytest.raises(jo.InputError, match=message):
        jo.collect("CartPole-v1", **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("amount", [{"steps": 1000}, {"episodes": 1000}])
def test_a_stop_signal_keeps_the_steps_so_far(amount, tmp_path, caplog):
    calls = itertools.count(1)

    def policy(observation):
        if next(calls) == 8:
            signal.raise_signal(signal.SIGTERM)
        return 3

    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            jo.collect("tests.runs.probes:Drip-v0", policy, out=tmp_path / "log.h5", **amount)
    finally:
        signal.signal(signal.SIGTERM, handler)
    log = jo.load_dataset(tmp_path / "log.h5")
    assert (log.episode_lengths.tolist(), log.terminated.any()) == ([3, 3, 2], False)
    assert ("Stopped after 8 of 1,000 steps" if "steps" in amount else "after 3 of 1,000 episodes") in caplog.text


def test_noise_whose_density_cannot_be_computed_is_refused():
    with pytest.raises(jo.InputError, match="1e-12 to 1e"):
        jo.collect("Pendulum-v1", lambda _: [0], steps=5, noise=3e38)
