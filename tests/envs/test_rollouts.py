import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrl_offline as jo
from jaxrl_offline.runs.ranking import mean_over_seeds


class Alternate(jo.Policy):
    """Needs its memory: it repeats a pattern, whatever it sees."""

    def start(self, observation):
        return jnp.int32(0)

    def decide(self, memory, key):
        return memory % 2

    def observe(self, memory, action, reward, observation):
        return memory + 1


def test_batched_rollouts_match_a_plain_loop():
    lengths = []
    with gym.make("CartPole-v1") as env:
        for seed in range(7, 7 + 131):
            env.reset(seed=seed)
            lengths.append(next((time + 1 for time in range(30) if env.step(time % 2)[2]), 30))
    assert min(lengths) < max(lengths) == 30

    trial = jo.rollout(Alternate(), "CartPole-v1", episodes=131, gamma=0.9, horizon=30, seed=7).trials[0]

    discounted = (1 - 0.9 ** np.array(lengths)) / 0.1
    assert trial.mean_return == pytest.approx(np.mean(lengths))
    assert trial.mean_discounted_return == pytest.approx(discounted.mean())
    assert trial.discounted_standard_error == pytest.approx(stats.sem(discounted))


class Fixed(jo.Policy):
    action: float

    def act(self, observation, key):
        return self.action


@pytest.mark.parametrize(
    ("action", "env"), [(1, "Pendulum-v1"), (np.nan, "Pendulum-v1"), (5, "CartPole-v1"), (0.5, "CartPole-v1")]
)
def test_actions_that_do_not_fit_the_environment(action, env):
    with pytest.raises(jo.InputError, match="A policy gave actions"):
        jo.rollout(Fixed(action), env, episodes=2)


def test_the_mean_over_seeds_has_a_t_interval_and_names_what_it_left_out():
    mean = mean_over_seeds([1.0, None, 2.0, 6.0])
    assert (mean.low, mean.high) == pytest.approx(stats.ttest_1samp([1, 2, 6], 0).confidence_interval(0.95))
    assert (mean.mean, mean.seeds, mean.left_out) == (3, 3, [1])
    assert mean_over_seeds([1.0]).low is None


class AlwaysThree(jo.Policy):
    def act(self, observation, key):
        return jnp.int32(3)


class KnowsDrip(jo.Learner):
    """Its critic is exact for Drip, which pays 1 for ever. Its policy has no scaling."""

    name = "knows_drip"
    action_kinds = ("discrete",)

    def init(self, key, buffer, inputs):
        return {"scaling": buffer.scaling}

    def step(self, key, state, buffer, inputs):
        return state, {}

    def policy(self, state):
        return AlwaysThree()

    def critic(self, state, observations, actions):
        return jnp.ones(len(actions)) / (1 - self.gamma) / state["scaling"].reward_unit


class KeepsNoScaling(KnowsDrip):
    name = "keeps_no_scaling"

    def init(self, key, buffer, inputs):
        return {"unused": jnp.zeros(())}

    def critic(self, state, observations, actions):
        return jnp.ones(len(actions))


@pytest.mark.parametrize(("learner", "estimate"), [(KnowsDrip, pytest.approx(1.75)), (KeepsNoScaling, None)])
def test_a_users_critic_whose_policy_has_no_scaling(learner, estimate, monkeypatch):
    monkeypatch.setitem(jo.LEARNERS, learner.name, learner)
    env = "tests.runs.probes:Drip-v0"
    run = jo.train(learner(gamma=0.5), jo.collect(env, episodes=4), env=env, steps=1)
    trial = jo.rollout(run, episodes=2).trials[0]
    assert (trial.mean_discounted_return, trial.critic_estimate) == (1.75, estimate)
