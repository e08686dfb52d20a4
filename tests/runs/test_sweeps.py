import gymnasium as gym
import jax
import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.data.buffer import select_episodes
from jaxrl_offline.runs.ranking import ranking
from jaxrl_offline.trials import footprint
from jaxrl_offline.trials.chunk import train_chunk
from tests.commands import command, json_of
from tests.corridor import corridor_log
from tests.logs import TINY, assert_close, random_arrays, random_log

pytestmark = pytest.mark.xdist_group("sweeps")

BRIEF = {"steps": 8, "log_every": 4}
MIXED = {"hidden": [[8], [4, 4]], "learning_rate": [0.01, 0.001]}


@pytest.mark.slow
def test_numbers_share_one_compilation_and_each_trial_matches_its_solo_run():
    rates, discounts, log = [1e-4, 1e-3, 1e-2, 3e-2], [0.5, 0.99], random_log("continuous")
    train_chunk.clear_cache()
    run = jo.train(TINY["bcq"], log, seeds=4, sweep={"learning_rate": rates, "learner.gamma": discounts}, **BRIEF)
    assert train_chunk._cache_size() == 1

    recipes = [(gamma, rate, seed) for gamma in discounts for rate in rates for seed in range(4)]
    assert [(each.settings["gamma"], each.settings["learning_rate"], each.seed) for each in run.trials] == recipes
    for trial, (gamma, rate, seed) in enumerate(recipes):
        solo = jo.train(TINY["bcq"].replace(gamma=gamma, learning_rate=rate), log, first_seed=seed, **BRIEF)
        assert_close(run.state(trial), solo.state())


def test_shapes_make_groups_which_resume_restore_and_take_waves_alike(tmp_path):
    train_chunk.clear_cache()
    whole = jo.train(TINY["fqi"], random_log(), seeds=3, sweep=MIXED, **BRIEF)
    assert train_chunk._cache_size() == 2

    jo.train(TINY["fqi"], random_log(), seeds=3, sweep=MIXED, steps=5, log_every=4, out=tmp_path)
    reordered = dict(reversed(MIXED.items()))
    jo.train(TINY["fqi"], random_log(), seeds=3, sweep=reordered, out=tmp_path, trials_at_once=5, **BRIEF)
    restored = jo.restore(tmp_path)
    assert_close(restored.progress, whole.progress)
    assert [row["trial"] for row in restored.metrics if row["step"] == 8] == list(range(12))

    assert restored.learner_of(10) == TINY["fqi"].replace(hidden=(4, 4), learning_rate=0.001)
    solo = jo.train(restored.learner_of(10), random_log(), seeds=3, **BRIEF)
    assert_close(restored.policy(10), solo.policy(1))
    with pytest.raises(jo.InputError, match="another config: sweep"):
        jo.train(TINY["fqi"], random_log(), seeds=3, sweep=MIXED | {"learning_rate": [0.01]}, out=tmp_path, **BRIEF)


def test_a_resumed_sweep_numbers_its_trials_as_its_folder_does(tmp_path, monkeypatch):
    sweep = {"gamma": [0.5, 0.9], "learning_rate": [0.01, 0.001]}
    with monkeypatch.context() as reordered:
        fields = jo.FQI.__dataclass_fields__
        reordered.setattr(jo.FQI, "__dataclass_fields__", dict(reversed(fields.items())))
        jo.train(TINY["fqi"], random_log(), sweep=sweep, steps=4, log_every=4, out=tmp_path)
    resumed = jo.train(TINY["fqi"], random_log(), sweep=sweep, out=tmp_path, **BRIEF)
    fresh = jo.train(TINY["fqi"], random_log(), sweep=sweep, **BRIEF)

    assert [trial.settings["gamma"] for trial in jo.restore(tmp_path).trials] == [0.5, 0.9, 0.5, 0.9]
    assert [trial.settings["gamma"] for trial in fresh.trials] == [0.5, 0.5, 0.9, 0.9]
    assert_close(resumed.state(1), fresh.state(2))


def test_a_trials_policy_has_its_own_setting():
    run = jo.train(TINY["discrete_bcq"], random_log(), sweep={"follow_log": [0, 1]}, **BRIEF)
    greedy, cloned = (run.policy(trial).probabilities(random_log().observations) for trial in (0, 1))
    assert (greedy.max(axis=1).min(), cloned.max() < 1) == (1, True)


def test_the_ranking_goes_by_means_and_passes_over_a_setting_that_lost_a_seed():
    run = jo.train(TINY["fqi"], random_log(), seeds=3, sweep=MIXED, **BRIEF)
    values = [1, 2, 3, 100, None, 100, 9, 0, 0, -5, -5, -5]
    ranked = ranking(run, "luck", values).settings
    assert [(each.rank, each.trials[0], each.inflated) for each in ranked] == [
        (1, 6, True),
        (2, 0, False),
        (3, 9, False),
        (None, 3, False),
    ]
    assert (ranked[1].value.high, ranked[3].value.left_out) == (pytest.approx(2 + 4.3027 / 3**0.5, abs=1e-3), [4])
    assert ranking(run, "cost", values, lowest_first=True).settings[0].trials == [9, 10, 11]


def test_rollout_ranks_at_one_discount_which_a_swept_one_must_be_told(tmp_path):
    np.savez(tmp_path / "log.npz", **random_arrays())
    (tmp_path / "sweep.yaml").write_text(
        "learner: {name: dqn, batch_size: 8}\nsweep:\n  learner:\n    gamma: [0.5, 0.9]\n    target_rate: [0.1, 0.2]\n"
    )
    flags = ["--data", tmp_path / "log.npz", "--env", "CartPole-v1", "--seeds", 2, "--steps", 4]
    flags += ["--sweep", "learner.hidden=[[8],[4]]", "--set", "learner.target_rate=0.5", "--set", "rollout_every=4"]
    trained = json_of("train", tmp_path / "sweep.yaml", *flags, "--out", tmp_path / "run")
    assert trained["sweep"] == {"gamma": [0.5, 0.9], "hidden": [[8], [4]]}
    assert all(
        trial["metrics"]["mean_discounted_return"] <= 1 / (1 - trial["settings"]["gamma"])
        for trial in trained["trials"]
    )

    for refused in (command("rollout", tmp_path / "run"), command("evaluate", tmp_path / "run", *flags[:2])):
        assert (refused.returncode, "Pass --gamma" in refused.stderr) == (2, True)
    played = json_of("rollout", tmp_path / "run", "--gamma", 0.9, "--episodes", 1, "--horizon", 50)
    assert played["mean_return"] is None
    with gym.make("CartPole-v1") as env:
        for setting in played["ranking"]["settings"]:
            values = []
            for policy in map(jo.restore(tmp_path / "run").policy, setting["trials"]):
                observation, steps, over = env.reset(seed=1_000_000)[0], 0, False
                while not over and steps < 50:
                    observation, _, over, *_ = env.step(int(policy.act(observation, jax.random.key(0))))
                    steps += 1
                values.append((1 - 0.9**steps) / 0.1)
            assert setting["value"]["mean"] == pytest.approx(np.mean(values))
    assert "inflated by selection" in command("rollout", tmp_path / "run", "--gamma", 0.9, "--episodes", 1).stdout


def test_evaluate_ranks_the_far_sighted_setting_first():
    """From states 0 and 1, the best first reward is to the left, and the best return to the right."""
    log = corridor_log(exits=True, limit=6, episodes=600)
    log = log.with_rewards(np.where(log.terminated, 30, log.rewards).astype(np.float32))
    training, held_out = (select_episodes(log, np.arange(600) % 2 == half) for half in (0, 1))
    run = jo.train(jo.ModelBased(), training, sweep={"gamma": [0, 0.9]}, steps=50)
    result = jo.evaluate(run, held_out, gamma=0.9, estimators="model")
    best, worst = result.ranking.settings
    assert (best.setting, best.inflated, worst.setting) == ({"gamma": 0.9}, True, {"gamma": 0})
    assert (result.mean_estimates, best.value.mean) == ({}, result.trials[1].estimates["model"].value)
    assert "overfit" not in result.ranking.by
    assert "overfit" in jo.evaluate(run, training, gamma=0.9, estimators="model").ranking.by


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--sweep learner.gamma=0.9", "Give a list"),
        ("--sweep learner.gamma=[]", "Give a list"),
        ("--sweep learner.gamma=[0.9,2]", '"learner.gamma" is 2'),
        ("--sweep learner.learning_rate=[1e-3,0.001]", "a value twice"),
        ("--sweep learner.hidden=[64,64]", "should be a list"),
        ("--sweep learner.gama=[0.9]", "learner.gamma"),
        ("--sweep steps=[1,2]", "cannot be swept"),
        ("--sweep name=[bcq,iql]", "cannot be swept"),
        ("--sweep learner.gamma=[0.1] --sweep learner.gamma=[0.2]", "twice"),
        ("--sweep learner.gamma", "KEY=VALUE"),
        ("--sweep learner.rounds=[1,2]", "different default budgets"),
        ("--sweep learner.gamma=[0.5,0.6] --seeds 4096", "limit is 4,096"),
        ("--sweep learner.hidden=[[8192,8192]] --seeds 4000", "states take"),
    ],
)
def test_a_bad_sweep_writes_nothing(flags, cause, tmp_path):
    np.savez(tmp_path / "log.npz", **random_arrays())
    result = command(
        "train", "--learner", "fqi", "--data", tmp_path / "log.npz", *flags.split(), "--out", tmp_path / "run"
    )
    assert (result.returncode, (tmp_path / "run").exists()) == (2, False)
    assert cause in result.stderr


def test_many_tiny_trials_advance_together_on_a_cpu_and_still_match_a_solo_run():
    small, large = jo.DQN(hidden=(64, 64), batch_size=32), jo.DQN()
    assert footprint.has_tiny_steps(small, footprint.state_shapes(small, random_log()))
    assert not footprint.has_tiny_steps(large, footprint.state_shapes(large, random_log()))
    together = jo.train(TINY["td3_bc"], random_log("continuous"), seeds=8, steps=7, log_every=4)
    alone = jo.train(TINY["td3_bc"], random_log("continuous"), first_seed=6, steps=7, log_every=4)
    assert_close(together.state(6), alone.state())
