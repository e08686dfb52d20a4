"""The critic's estimate beside the simulator's value, the diverged status, and normalised scores."""

import gymnasium as gym
import numpy as np
import pytest

import jaxrl_offline as jo
import tests.runs.probes  # noqa: F401
from jaxrl_offline.envs.rollouts import normalized_score
from jaxrl_offline.learners.return_range import RewardExtremes
from jaxrl_offline.trials.divergence import PossibleValues
from tests.commands import command, json_of
from tests.logs import TINY, assert_identical, random_arrays, random_log


@pytest.mark.parametrize(("env", "value", "logged_q"), [("Drip-v0", 1.75, 2), ("OneDrip-v0", 1, 1)])
def test_the_critics_estimate_covers_the_same_steps_as_the_return(env, value, logged_q):
    learner = jo.DQN(hidden=(8,), gamma=0.5, target_rate=0.1, learning_rate=0.01)
    run = jo.train(learner, jo.collect(env, steps=120), env=env, steps=1000, rollout_every=1000)
    row = run.metrics[-1]
    assert row["mean_discounted_return"] == value
    assert (row["critic_estimate"], row["logged_q"]) == pytest.approx((value, logged_q), abs=0.01)
    assert jo.rollout(run, gamma=0.9).trials[0].critic_estimate is None


def test_a_simulator_that_raises_loses_no_training(tmp_path):
    log, settings = jo.collect("Drip-v0", steps=12), {"seeds": 2, "steps": 12, "log_every": 4}
    with pytest.raises(Exception, match="the simulator is down"):
        jo.train(TINY["fqi"], log, env="Broken-v0", rollout_every=8, out=tmp_path, **settings)
    assert jo.restore(tmp_path).step == 8
    resumed = jo.train(TINY["fqi"], log, env="Broken-v0", out=tmp_path, **settings)
    unbroken = jo.train(TINY["fqi"], log, env="Broken-v0", **settings)
    assert resumed.metrics == unbroken.metrics
    assert_identical(resumed.progress, unbroken.progress)


def test_the_estimate_is_of_the_first_states_and_in_the_users_units():
    run = jo.train(TINY["fqi"], random_log().with_rewards(50 * random_log().rewards), steps=4, log_every=4)
    with gym.make("CartPole-v1") as env:
        firsts = np.array([env.reset(seed=seed)[0] for seed in range(131)])  # More than one wave.
    played = jo.rollout(run, "CartPole-v1", episodes=131, horizon=500, seed=0).trials[0]
    assert played.critic_estimate == pytest.approx(float(run.policy().q_values(firsts).max(axis=1).mean()), rel=1e-4)


@pytest.mark.parametrize(
    ("rewards", "terminated", "gamma", "fine", "impossible"),
    [
        ([1, 2], [0, 0], 0.9, [0, 21.9, -1.9], [22.1, -2.1]),
        ([-3, -1], [0, 0], 0.9, [0, -32.9], [-33.1, 3.1]),
        ([0, 1], [0, 1], 1, [0, 1.9], [2.1, -1.1]),
        ([1, 1], [0, 1], 1, [1e30], [-1.1]),
    ],
)
def test_which_values_are_ruled_out(rewards, terminated, gamma, fine, impossible):
    extremes = RewardExtremes.of_rewards(np.array(rewards, float), np.array(terminated, bool))
    possible = PossibleValues.of(extremes, 1.0, gamma)
    assert [value for value in fine + impossible if possible.rule_out(value)] == impossible


def test_a_diverged_learner_is_named_wherever_its_run_is_used(tmp_path):
    arrays = random_arrays("continuous")
    arrays["rewards"] += arrays["actions"][:, 0]
    arrays["actions"] /= 100  # The critic's slope on these is carried on to the bounds.
    np.savez(tmp_path / "log.npz", **arrays)
    flags = ["--learner", "ddpg", "--data", tmp_path / "log.npz", "--env", "Pendulum-v1", "--out", tmp_path / "run"]
    flags += ["--set", "learner={hidden: [32], learning_rate: 0.03, target_rate: 0.5, gamma: 0.9}"]

    assert json_of("train", *flags, "--steps", 1)["trials"][0]["status"] == "ok"
    result = command("train", *flags, "--steps", 1500)
    assert result.returncode == 0
    assert result.stderr.count("ddpg, seed 0 (trial 0) has diverged") == 1
    assert "ddpg has diverged on seed 0" in result.stdout

    run = jo.restore(tmp_path / "run")
    assert run.metrics[-1]["logged_q"] > arrays["rewards"].max() / 0.1
    assert jo.restore(tmp_path / "run", step=1).trials[0].status == "ok"
    (played,) = json_of("rollout", tmp_path / "run", "--episodes", 2)["trials"]
    assert (played["status"], played["mean_return"] < 0) == ("diverged", True)
    result = command("predict", tmp_path / "run", "--data", tmp_path / "log.npz", "--out", tmp_path / "actions.csv")
    assert "has diverged" in result.stderr


def test_normalised_scores_need_the_task_and_its_full_horizon():
    assert normalized_score("Hopper-v5", 1000, 3234.3) == pytest.approx(100)
    assert normalized_score("HalfCheetah-v4", 1000, (12135 - 280.178953) / 2) == pytest.approx(50)
    assert normalized_score("Hopper-v5", 500, 100) is None
    assert normalized_score("MyHopper-v0", 1000, 100) is None


def test_a_rollout_reports_normalised_scores(monkeypatch):
    monkeypatch.setattr("jaxrl_offline.envs.rollouts.RANDOM_AND_EXPERT", {"OneDrip": (-1, 7)})
    run = jo.train(TINY["bc"], jo.collect("OneDrip-v0", steps=20), env="OneDrip-v0", steps=1, seeds=2)
    result = jo.rollout(run, horizon=1000, episodes=2)
    assert (result.normalized_score.mean, result.trials[1].normalized_score) == (25, 25)
    assert result.trials[0].critic_estimate is None
    assert jo.rollout(run, episodes=2).normalized_score is None
