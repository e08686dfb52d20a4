import gymnasium as gym
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl_offline as jo
import tests.runs.probes  # noqa: F401
from jaxrl_offline.data.buffer import COLUMNS, GrowingBuffer
from jaxrl_offline.trials.chunk import train_chunk
from tests.commands import command, json_of
from tests.logs import TINY, assert_identical, assert_same_log, files_in, random_log

# They share compiled programs.
pytestmark = pytest.mark.xdist_group("online")

BRIEF = {"seeds": 3, "warmup": 30, "steps_per_round": 5, "log_every": 7, "capacity": 60}
AGENTS = {"Pendulum-v1": TINY["ddpg"], "FrozenLake-v1": TINY["dqn"]}


def online(env="Pendulum-v1", **changes):
    return jo.train_online(AGENTS[env], env, **BRIEF | changes)


@settings(max_examples=8)
@given(st.lists(st.sampled_from([1, 4]), min_size=1, max_size=5))
def test_the_buffer_gives_the_latest_rows_and_no_others(rounds):
    buffer = GrowingBuffer(
        **{name: jax.numpy.zeros(6) for name in COLUMNS}, **dict.fromkeys(("has_target", "episode_bounds", "scaling"))
    )
    numbers = np.arange(1.0, sum(rounds) + 1)
    for rows in np.split(numbers, np.cumsum(rounds)[:-1]):
        buffer = buffer.with_rows(dict.fromkeys(COLUMNS, rows))
    assert set(buffer.rewards[buffer.sample_rows(jax.random.key(0), 500)].tolist()) == set(numbers[-6:])


@pytest.mark.parametrize("env", AGENTS)
def test_stopping_within_a_round_and_an_episode_changes_nothing(env, tmp_path):
    train_chunk.clear_cache()
    unbroken = online(env, steps=233)
    assert train_chunk._cache_size() == 1

    online(env, steps=42, out=tmp_path)
    with (tmp_path / "experience.bin").open("ab") as file:
        file.write(b"what a kill leaves after the checkpoint")
    resumed = online(env, steps=233, out=tmp_path)

    assert_identical(jo.restore(tmp_path).progress, unbroken.run.progress)
    assert resumed.run.metrics == unbroken.run.metrics
    assert_same_log(resumed.logs[2], unbroken.logs[2])
    categorical = ["obs"] * (env == "FrozenLake-v1")
    written = jo.load_dataset(tmp_path / "logs" / "233" / "seed-2.h5", categorical=categorical)
    assert jo.inspect(written)["fingerprint"] == jo.inspect(unbroken.logs[2])["fingerprint"]
    assert (written.steps, jo.load_dataset(tmp_path / "logs" / "42" / "seed-2.h5").steps) == (30 + 235, 30 + 45)


def test_the_log_is_what_the_environment_does():
    log = online(steps=233).logs[1]
    assert (log.episode_lengths.tolist(), log.terminated.any()) == ([200, 65], False)
    with gym.make("Pendulum-v1") as env:
        env.reset()
        for row in range(0, log.steps, 11):
            cos, sin, speed = log.observations[row]
            env.unwrapped.state = np.array([np.arctan2(sin, cos), speed])
            observation, reward, *_ = env.unwrapped.step(log.actions[row])
            assert [*observation, reward] == pytest.approx([*log.next_observations[row], log.rewards[row]], abs=1e-4)


def test_a_seed_alone_takes_the_steps_that_it_takes_in_a_stack():
    stacked, alone = online(steps=20), online(steps=20, seeds=1, first_seed=2)
    np.testing.assert_allclose(alone.logs[0].actions, stacked.logs[2].actions, atol=1e-4)
    assert not np.allclose(stacked.logs[1].observations[0], stacked.logs[2].observations[0])


def test_a_learner_beside_the_agent_has_its_very_buffer_at_every_update(tmp_path):
    jo.train_beside(TINY["ddpg"], online(steps=42), first_seed=0, out=tmp_path)
    agent = online(steps=100)
    assert_identical(jo.train_beside(TINY["ddpg"], agent, first_seed=0, out=tmp_path).progress, agent.run.progress)
    assert [trial.seed for trial in jo.train_beside(TINY["ddpg"], agent).trials] == [3, 4, 5]
    with pytest.raises(jo.InputError, match=r"agent's first seed is 0 there, and 7 here"):
        jo.train_beside(TINY["ddpg"], online(steps=100, first_seed=7), first_seed=0, out=tmp_path)
    with pytest.raises(jo.InputError, match="whole log at once"):
        jo.train_beside(jo.SPIBB(), agent)


def test_ddpg_learns_to_aim_with_the_noise_that_was_asked_for():
    result = jo.train_online(jo.DDPG(hidden=(32, 32), learning_rate=3e-3), "Aim-v0", steps=3000, warmup=300, noise=0.4)
    goals, log = np.linspace(-0.8, 0.8, 5)[:, None], result.logs[0]
    np.testing.assert_allclose(result.run.policy().act(goals, jax.random.key(0)), 10 + goals, atol=0.2)
    assert log.actions[:300].std() == pytest.approx(6 / 12**0.5, rel=0.1)
    assert (log.actions - log.observations)[-500:].std() == pytest.approx(0.4, rel=0.15)


def test_only_large_features_are_standardised():
    scaling = jo.train_online(TINY["dqn"], "Gauges-v0", steps=1, warmup=500).run.policy().scaling
    np.testing.assert_allclose(scaling.standardize(np.array([0.01, 1100, 53])), [0.01, 3**0.5, 3], rtol=0.1)


def test_the_command_picks_dqn_for_discrete_actions_and_only_a_termination_stops_bootstrapping(tmp_path):
    flags = ["--env", "Drip-v0", "--steps", 1000, "--set", "warmup=20", "--out", tmp_path]
    summary = json_of(
        "online", *flags, "--set", "learner={hidden: [8], gamma: 0.5, target_rate: 0.1, learning_rate: 0.01}"
    )
    assert summary["learner"] == "dqn"
    assert summary["trials"][0]["metrics"]["logged_q"] == pytest.approx(2, abs=0.01)


def test_evaluation_knows_the_agents_own_log(tmp_path):
    online("FrozenLake-v1", steps=233, out=tmp_path)
    own = jo.load_dataset(tmp_path / "logs" / "233" / "seed-1.h5", categorical=["obs"])
    sketch = jo.restore(tmp_path).record.data.sketch
    assert sketch.shares_episodes_with(own)
    assert not sketch.shares_episodes_with(online("FrozenLake-v1", steps=233, first_seed=10).logs[0])


def test_an_episode_that_does_not_replay_is_cut_off(tmp_path, caplog):
    for steps in (10, 20):
        result = jo.train_online(TINY["dqn"], "Unseeded-v0", **BRIEF | {"seeds": 1}, steps=steps, out=tmp_path)
    assert result.logs[0].episode_lengths.tolist() == [40, 10]
    assert "does not replay" in caplog.text


def test_seeds_that_turn_non_finite_within_a_chunk_are_named():
    run = jo.train_online(TINY["ddpg"].replace(learning_rate=1e30), "Pendulum-v1", **BRIEF, steps=40).run
    assert [(row["step"], row["status"]) for row in run.metrics] == [(7, "failed")] * 3


def test_a_folder_that_cannot_resume_is_refused_and_left_alone(tmp_path):
    online(steps=42, out=tmp_path)
    (tmp_path / "experience.bin").write_bytes((tmp_path / "experience.bin").read_bytes()[:-1])
    before = files_in(tmp_path)
    for attempt, cause in (
        (lambda: online(steps=42, out=tmp_path), "cut off"),
        (lambda: online(steps=50, noise=0.5, out=tmp_path), "noise is 0.2 there, and 0.5 here"),
        (lambda: jo.train(TINY["ddpg"], random_log("continuous"), out=tmp_path), "grew during training"),
    ):
        with pytest.raises(jo.InputError, match=cause):
            attempt()
    assert files_in(tmp_path) == before

    (tmp_path / "experience.bin").write_bytes(bytes(40) + before[tmp_path / "experience.bin"][40:] + bytes(9))
    with pytest.raises(jo.InputError, match="damaged"):
        online(steps=50, out=tmp_path)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "No environment"),
        ("--env CartPole-v1 --learner ddpg", "CartPole-v1 has discrete actions"),
        ("--env Pendulum-v1 --learner bcq", "online agents are"),
        ("--env CartPole-v1 --noise 0.1", "--epsilon"),
        ("--env CartPole-v1 --set capacity=10", "less than a round"),
        ("--env CartPole-v1 --set warmpu=10", "warmup"),
        ("--env CartPole-v1 --set out=here", '"out"'),
        ("--env CartPole-v1 --seeds 129", "limit is 128"),
        ("--env CartPole-v1 --seeds 100 --steps 1000000000", "logs would take"),
    ],
)
def test_bad_input_writes_nothing(flags, cause, tmp_path):
    result = command("online", *flags.split(), "--out", tmp_path / "run")
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert cause in result.stderr
