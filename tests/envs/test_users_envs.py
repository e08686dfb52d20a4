"""Factories of Gymnasium environments and pure JAX environments, wherever an id is taken."""

import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.envs.spaces import time_limit_of
from jaxrl_offline.envs.users_envs import given_env
from tests.commands import TINY_FQI, command, json_of
from tests.envs.test_rollouts import Alternate, Fixed
from tests.logs import TINY, assert_same_log, random_arrays, random_log
from tests.runs.probes import Drip

DRIFT = np.array([1, -0.5], np.float32)


class Params(NamedTuple):
    max_steps_in_episode: int = 6
    edge: float = 3.0
    noise: float = 0.0


class Walk:
    """A walk that pays its new position and ends at the edge. Like gymnax, it resets itself when an episode ends."""

    default_params = Params()

    def observation_space(self, params):
        return SimpleNamespace(low=-100 * jnp.ones(4), high=100, shape=(4,))

    def action_space(self, params):
        return SimpleNamespace(n=2)

    def seen(self, position, time):
        return jnp.array([position, time, 0, 1], jnp.float32)

    def reset(self, key, params):
        position = params.noise * jax.random.normal(key) if params.noise else 0.0
        return self.seen(position, 0), (position, 0)

    def step(self, key, state, action, params):
        position, time = state[0] + jnp.asarray(DRIFT)[action] + params.noise * jax.random.normal(key), state[1] + 1
        ends, last = (position >= params.edge, time >= params.max_steps_in_episode), self.seen(position, time)
        after = jax.tree.map(partial(jnp.where, ends[0] | ends[1]), self.reset(key, params), (last, (position, time)))
        return *after, position, *ends, {"final_observation": last}


class OlderWalk(Walk):
    def step(self, key, state, action, params):
        observation, state, reward, terminated, truncated, _ = super().step(key, state, action, params)
        return observation, state, reward, terminated | truncated, {}


class GymWalk(gym.Env):
    observation_space, action_space = gym.spaces.Box(-100, 100, (4,)), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.row = np.array([0, 0, 0, 1], np.float32)
        return self.row, {}

    def step(self, action):
        self.row = self.row + np.array([DRIFT[action], 1, 0, 0], np.float32)
        return self.row, float(self.row[0]), bool(self.row[0] >= 3), False, {}


def gym_walk():
    return gym.wrappers.TimeLimit(GymWalk(), 6)


@pytest.mark.parametrize("env", [Walk(), OlderWalk, (Walk(), Params()), gym_walk], ids=["jax", "older", "pair", "gym"])
@pytest.mark.parametrize(("horizon", "steps"), [(None, 6), (2, 2), (8, 8), (50, 9)])
def test_returns_are_exact_at_the_limit_at_other_horizons_and_at_the_edge(env, horizon, steps):
    rewards = np.array([1, 0.5, 1.5, 1, 2, 1.5, 2.5, 2, 3])[:steps]
    result = jo.rollout(Alternate(), env, episodes=2, gamma=0.5, horizon=horizon)
    (trial,) = result.trials
    assert (result.horizon, trial.mean_return) == (horizon or 6, rewards.sum())
    assert trial.mean_discounted_return == rewards @ 0.5 ** np.arange(steps)


class Coin(jo.DiscretePolicy):
    def probabilities(self, observation):
        return jnp.array([0.7, 0.3])


@pytest.mark.slow
def test_a_jax_environment_gives_what_the_same_task_does_in_gymnasium(monkeypatch):
    monkeypatch.setattr("jaxrl_offline.envs.jax_simulation.MAX_EPISODES_AT_ONCE", 8)
    run = jo.train(TINY["fqi"], random_log(), seeds=3, steps=12, log_every=4)
    for subject in (Coin(), run):
        ours, theirs = (jo.rollout(subject, env, episodes=11, horizon=5).trials for env in (Walk, gym_walk))
        for one, other in zip(ours, theirs, strict=True):
            figures = [
                {name: value for name, value in vars(each).items() if isinstance(value, float)} for each in (one, other)
            ]
            assert figures[0] == pytest.approx(figures[1], rel=1e-5, abs=1e-6)
    assert ours[0].critic_estimate is not None

    # One flag for both ends hides the last observation, without which the critic's estimate would be wrong.
    older = OlderWalk(), Params(edge=99.0)
    estimates = [jo.rollout(run, older, episodes=2, horizon=horizon).trials[0].critic_estimate for horizon in (5, 6)]
    assert [estimate is None for estimate in estimates] == [False, True]


class KeyedWalk(Walk):
    def observation_space(self, params):
        box = SimpleNamespace(low=-100, high=100, shape=(2,))
        return SimpleNamespace(spaces={"when": SimpleNamespace(n=7), "at": box})

    def seen(self, position, time):
        return {"when": jnp.int32(time), "at": jnp.array([9, position], jnp.float32)}


class BackFromTwo(jo.Policy):
    def act(self, observation, key):
        return (observation[1] >= 2).astype(int)


def test_a_dictionary_is_flattened_in_the_order_of_a_logs_columns():
    log = jo.collect(KeyedWalk, BackFromTwo(), episodes=1)
    played = jo.rollout(BackFromTwo(), KeyedWalk, episodes=2)
    assert played.mean_return.mean == log.rewards.sum() == 1 + 2 + 1.5 + 2.5 + 2 + 1.5


class DrawnWalk(Walk):
    def observation_space(self, params):
        image = SimpleNamespace(low=0, high=255, shape=(8, 8, 1), dtype=jnp.uint8)
        return SimpleNamespace(spaces={"image": image, "when": SimpleNamespace(low=0, high=6, shape=(1,))})

    def seen(self, position, time):
        return {"image": jnp.full((8, 8, 1), 100 + 20 * position).astype(jnp.uint8), "when": jnp.float32([time])}


@pytest.mark.slow
def test_a_policy_on_images_plays_in_the_compiled_loop_as_it_does_step_by_step():
    log = jo.collect(DrawnWalk, episodes=4)
    run = jo.train(TINY["dqn"], log, env=DrawnWalk, steps=2, rollout_every=2, rollout_episodes=1)
    assert run.metrics[-1]["mean_return"] == jo.collect(DrawnWalk, run.best(), episodes=1).rewards.sum()
    assert np.isfinite(run.metrics[-1]["critic_estimate"])


def test_each_episode_and_step_has_random_numbers_of_its_own():
    env = Walk(), Params(max_steps_in_episode=3, edge=99.0, noise=1.0)
    (trial,) = jo.rollout(Fixed(0), env, episodes=4000).trials
    # The positions add up to 6, with the start and the three steps' noise counted 3, 3, 2 and 1 times.
    assert trial.standard_error == pytest.approx(np.sqrt(23 / 4000), rel=0.05)
    assert trial.mean_return == pytest.approx(6, abs=4 * trial.standard_error)


def test_training_compiles_its_rollouts_once_and_its_run_remembers_the_environment(tmp_path):
    calls = []

    class Counted(Walk):
        def step(self, *arguments):
            calls.append(1)
            return super().step(*arguments)

    settings = {"seeds": 3, "steps": 12, "log_every": 4, "rollout_every": 4, "rollout_episodes": 2}
    run = jo.train(TINY["fqi"], random_log(), env=Counted(), out=tmp_path, **settings)
    assert (len(calls), sum("mean_return" in row for row in run.metrics)) == (1, 9)
    returns = [row["mean_return"] for row in run.metrics[-3:]]
    assert [trial.mean_return for trial in jo.rollout(run, episodes=2).trials] == returns
    (result,) = jo.compare(tmp_path, env=Counted(), episodes=2).results
    assert ([trial.mean_return for trial in result.trials], result.curve.x) == (returns, [4, 8, 12])


@pytest.mark.slow
def test_a_run_with_a_lambda_opens_resumes_and_asks_for_its_environment(tmp_path):
    def train(limit, steps):
        settings = {"steps": steps, "log_every": 4, "rollout_every": 4, "rollout_episodes": 1, "out": tmp_path}
        return jo.train(TINY["fqi"], random_log(), env=lambda: gym.wrappers.TimeLimit(GymWalk(), limit), **settings)

    train(6, steps=4)
    assert train(6, steps=8).step == 8
    with pytest.raises(jo.InputError, match="env is <lambda"):
        train(7, steps=12)
    with pytest.raises(jo.InputError, match=r"was given in Python.*env="):
        jo.rollout(jo.restore(tmp_path))
    tracked = jo.compare(tmp_path, episodes=0).results[0].mean.value
    assert jo.rollout(jo.restore(tmp_path), gym_walk, episodes=1).mean_return.mean == tracked


@pytest.mark.slow
def test_a_factory_that_changes_as_it_is_called_is_one_task_in_a_study():
    made = []
    learners, logs = [TINY["fqi"], TINY["fqi"].replace(gamma=0.5)], {"walk": random_log()}
    runs = jo.train_study(learners, logs, env=lambda: made.append(1) or gym_walk(), seeds=3, steps=4, log_every=4)
    assert len(jo.compare(runs, episodes=1).tasks) == 1


@pytest.mark.slow
def test_logs_and_online_agents_take_both_kinds():
    assert_same_log(*(jo.collect(env, Coin(), episodes=5) for env in (Walk, gym_walk)))
    assert_same_log(*(jo.collect(env, steps=20) for env in ("CartPole-v1", partial(gym.make, "CartPole-v1"))))
    with pytest.raises(jo.InputError, match="one flag for terminations and time-outs"):
        jo.collect(OlderWalk, Alternate(), episodes=1)

    settings = {"steps": 4, "warmup": 16, "steps_per_round": 4, "rollout_every": 4, "rollout_episodes": 1}
    agents = [jo.train_online(TINY["dqn"], env, **settings) for env in (Walk, lambda: gym_walk())]
    assert_same_log(*(agent.logs[0] for agent in agents))
    assert jo.train_beside(TINY["dqn"], agents[1]).best().trials[0].step == 4


SHARED = GymWalk()


@pytest.mark.parametrize(
    ("env", "action", "cause"),
    [
        (SHARED, 0, "is one environment"),
        (lambda: gym.wrappers.TimeLimit(SHARED, 3), 0, "is one environment"),
        (3, 0, "is neither"),
        (lambda: "CartPole-v1", 0, "is neither"),
        (GymWalk, 0, "no time limit"),
        (Walk, 2, "A policy gave actions"),
        (Walk, 0.5, "A policy gave actions"),
        (Walk, np.zeros(2, int), "A policy gave actions"),
    ],
)
def test_what_cannot_be_played_is_refused(env, action, cause):
    with pytest.raises(jo.InputError, match=cause):
        jo.rollout(Fixed(action), env, episodes=2)


@pytest.mark.filterwarnings("ignore:.*latest versioned")
@pytest.mark.slow
def test_a_class_is_not_taken_for_the_id_under_which_it_is_registered():
    log = jo.collect("tests.runs.probes:Drip", episodes=2)  # Gymnasium's Drip-v0, which has a time limit.
    assert jo.train(TINY["bc"], log, env=Drip, steps=1).record.settings.env.startswith("<Drip")


@pytest.mark.slow
def test_the_command_line_names_a_factory_which_a_runs_files_cannot(tmp_path, monkeypatch):
    (tmp_path / "walks.py").write_text(
        f"from {__name__} import Walk, gym_walk\npure = Walk()\ndef make():\n    return gym_walk()\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def as_in_a_new_process():
        sys.modules.pop("walks", None)
        monkeypatch.setattr("jaxrl_offline.user_code._given", {})
        monkeypatch.setattr("jaxrl_offline.user_code._named_modules", set())

    np.savez("log.npz", **random_arrays())
    json_of("train", *TINY_FQI, "--data", "log.npz", "--env", "walks:make", "--steps", 4, "--out", "run")
    as_in_a_new_process()
    for line in (["rollout", "run"], ["compare", "run"], ["train", "--out", "run", "--steps", 8]):
        result = command(*line)
        assert (result.returncode, "--import walks" in result.stderr, "walks" in sys.modules) == (2, True, False)
    own, pure = (json_of("rollout", "run", *flags) for flags in (["--import", "walks"], ["--env", "walks:pure"]))
    assert (own["env"], own["mean_return"]) == ("walks:make", pure["mean_return"])

    run = jo.restore("run")
    for name in ("builtins:dict", "walks:gym_walk"):  # Loaded but not named, and only imported by a named module.
        record = replace(run.record, settings=replace(run.record.settings, env=name))
        with pytest.raises(jo.InputError, match="never calls by itself"):
            jo.rollout(replace(run, record=record))
    as_in_a_new_process()


def test_the_lambdas_of_a_loop_each_keep_their_own_environment():
    names = [given_env(lambda: gym.wrappers.TimeLimit(GymWalk(), limit)) for limit in (3, 4)]  # noqa: B023
    factory = eval("lambda: gym.wrappers.TimeLimit(GymWalk(), limit)", script := dict(globals()))
    for script["limit"] in (5, 6):
        names.append(given_env(factory))
    assert (len(set(names)), list(map(time_limit_of, names))) == (4, [3, 4, 5, 6])


def test_the_older_gyms_interface_and_a_reset_without_a_state_are_named():
    class OldReset(GymWalk):
        def reset(self, seed=None, options=None):
            return super().reset(seed)[0]

    class OldStep(GymWalk):
        def step(self, action):
            return self.row, 0.0, False, {}

    class Stateless(Walk):
        def reset(self, key, params):
            return self.seen(0, 0)

    for env, cause in [(OldReset, "older Gym"), (OldStep, "older Gym"), (Stateless(), r"\(observation, state\)")]:
        with pytest.raises(jo.InputError, match=cause):
            jo.collect(env, steps=3)
