"""What a sweep's ranking goes by, and when it names no winner."""

import logging
from dataclasses import asdict

import gymnasium as gym
import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.ope.ranking import estimated_ranking
from jaxrl_offline.ope.results import Estimate, EvaluatedTrial
from jaxrl_offline.report.ranking import ranking_lines


class Patience(gym.Env):
    """Action 0 earns 1 and ends the episode. Action 1 earns 0, but the next step earns 3, and ends it."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    seeds = []  # noqa: RUF012

    def __init__(self, sign=1):
        self.sign = sign

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.waited = False
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward, over = (3, True) if self.waited else (1 - action, not action)
        self.waited = True
        return np.ones(1, np.float32), float(self.sign * reward), over, False, {}


gym.register("Patience-v0", Patience, max_episode_steps=5)
gym.register("CostlyPatience-v0", Patience, max_episode_steps=5, kwargs={"sign": -1})


def patience_sweep(env="Patience-v0", minimize=False, **settings):
    """Threshold 1 copies the log's commonest action, which is to wait. Threshold 0 is too short-sighted to."""
    sign, waits = -1 if minimize else 1, np.array([[0, 1, 0, 0], [1, 0, 3, 1]])
    rows = np.vstack([waits, waits, [[0, 0, 1, 1]]])
    observations, actions, rewards, ends = rows.T
    log = jo.from_arrays(
        observations=observations,
        actions=actions,
        rewards=sign * rewards,
        terminated=ends,
        truncated=0 * ends,
        minimize=minimize,
    )
    return jo.train(jo.BCQL(gamma=0.2), log, env=env, sweep={"threshold": [0, 1]}, steps=4, **settings)


def order(ranking):
    return [(each.rank, each.setting["threshold"], each.value.mean) for each in ranking.settings]


def test_a_rollout_ranks_by_undiscounted_return_unless_a_discount_is_asked_for():
    run = patience_sweep()
    assert order(jo.rollout(run).ranking) == [(1, 1, 3), (2, 0, 1)]
    assert order(jo.rollout(run, gamma=0.2).ranking) == [(1, 0, 1), (2, 1, pytest.approx(0.6))]
    assert [each.tied for each in jo.rollout(run).ranking.settings] == [False, False]
    assert [each.tied for each in jo.rollout(run, episodes=1).ranking.settings] == [True, True]


def test_a_run_that_minimises_ranks_lowest_first():
    assert order(jo.rollout(patience_sweep("CostlyPatience-v0", minimize=True)).ranking) == [(1, 1, -3), (2, 0, -1)]


def test_a_rollout_does_not_replay_the_episodes_of_training(caplog):
    Patience.seeds.clear()
    run = patience_sweep(rollout_every=4)
    tracked = set(Patience.seeds)
    assert len(tracked) >= 10
    Patience.seeds.clear()
    with caplog.at_level(logging.WARNING):
        jo.rollout(run)
        assert (len(set(Patience.seeds) - tracked), caplog.text) == (20, "")
        jo.rollout(run, seed=0)
    assert "Training played these episodes" in caplog.text


@pytest.mark.parametrize(
    ("margin", "ranks", "tied", "no_winner"),
    [
        (None, [(None, 0, 1), (None, 1, 2)], [False, False], True),
        (0.6, [(1, 1, 2), (2, 0, 1)], [True, True], True),
        (0.4, [(1, 1, 2), (2, 0, 1)], [False, False], False),
    ],
)
def test_estimates_name_a_winner_only_if_their_intervals_set_it_apart(margin, ranks, tied, no_winner):
    run = patience_sweep()
    estimates = [Estimate(value, value - margin, value + margin) if margin else Estimate(value) for value in (1, 2)]
    rows = [
        EvaluatedTrial(**asdict(trial), estimates={"wdr": estimate}, primary=margin and "wdr")
        for trial, estimate in zip(run.trials, estimates, strict=True)
    ]
    result = estimated_ranking(run, rows, False, minimize=False)
    assert (order(result), [each.tied for each in result.settings]) == (ranks, tied)
    assert any(each.inflated for each in result.settings) == bool(margin)
    assert ("No winner" in "\n".join(ranking_lines(result))) == no_winner
