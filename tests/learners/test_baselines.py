"""What the baselines and the standard learners end up doing, on logs with known answers."""

import jax
import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.data.episodes import episode_returns
from tests.corridor import STATES, corridor_log, value_iteration
from tests.logs import TINY, assert_close, one_step_log, random_log

KEY = jax.random.key(0)
SMALL = {"hidden": (32,), "batch_size": 64, "learning_rate": 3e-3}


def uphill_log():
    """The bounds are 0 and 20. Logged actions lie within 1 of 5 in one state and of 9 in the other; more pays more."""
    rng = np.random.default_rng(0)
    side, offsets = rng.integers(2, size=2000), rng.uniform(-1, 1, 2000)
    return one_step_log(1000 + 5 * side, 5 + 4 * side + offsets, 100 * offsets, action_bounds=(0, 20))


@pytest.mark.parametrize(
    ("learner", "least", "most"),
    [
        (jo.BC(**SMALL), -0.2, 0.2),
        (jo.VAEBC(**SMALL), -1, 1),
        (jo.IQL(**SMALL), 0.5, 1),  # The mean under weights exp(3 x 1.73 x offset) is 0.81.
        (jo.CQL(**SMALL, actor_learning_rate=3e-3, penalty_samples=3, penalty_weight=1), 0.25, 1),  # More than cloning.
        (jo.CQL(**SMALL, actor_learning_rate=3e-3, penalty_samples=3, penalty_weight=0), 5, 15),
        (jo.TD3BC(**SMALL, value_weight=0.002), 0.05, 1),
        # Q is linear, so the slope of its relative value is 1 / move. The penalty's is 500 x move, in tenths.
        (jo.ReBRAC(**SMALL, actor_penalty=250), 10 * 500**-0.5 - 0.1, 10 * 500**-0.5 + 0.1),
        (jo.DDPG(**SMALL), 5, 15),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_how_far_each_moves_from_the_logged_actions(learner, least, most):
    policy = jo.train(learner, uphill_log(), steps=1500).policy()
    offsets = policy.act(np.array([[1000.0], [1005.0]]), jax.random.key(0))[:, 0] - np.array([5, 9])
    assert ((least <= offsets) & (offsets <= most)).all(), offsets


@pytest.mark.slow
def test_flow_q_learning_keeps_both_good_modes_where_cloning_takes_the_bad_middle():
    def reward(observations, actions):  # The best is 1.
        return np.exp(-(((np.abs(actions - 0.2 * observations) - 0.6) / 0.15) ** 2) / 2)

    rng = np.random.default_rng(1)
    observations = rng.uniform(-1, 1, 4000)
    actions = np.clip(0.2 * observations + rng.choice([-0.6, 0.6], 4000) + rng.normal(0, 0.15, 4000), -1, 1)
    log = one_step_log(observations, actions, reward(observations, actions), action_bounds=(-1, 1))
    cloned, flowed = (
        jo.train(cls(**SMALL | {"hidden": (32, 32)}), log, steps=2000).policy().act(log.observations, KEY)[:, 0]
        for cls in (jo.BC, jo.FQL)
    )
    assert reward(observations, cloned).mean() < 0.1 < log.rewards.mean() < 0.9 < reward(observations, flowed).mean()
    assert np.mean(flowed > 0.2 * observations) == pytest.approx(0.5, abs=0.15)


@pytest.mark.slow
def test_edacs_critics_disagree_away_from_the_log_and_more_so_than_sac_ns():
    rng = np.random.default_rng(0)
    observations = rng.uniform(-1, 1, 2000)
    actions = np.stack([observations, -observations], axis=1) / 2  # They lie on a line, and tell nothing across it.
    log = one_step_log(observations, actions, np.cos(observations), action_bounds=([-1, -1], [1, 1]))
    run = jo.train(jo.EDAC(**SMALL, critics=4), log, steps=800, sweep={"diversity_weight": [0, 1]})
    batch = log.batch(np.arange(200))
    sac_n, edac = (
        [critics(batch.observations, batch.actions + move).std(axis=0).mean() for move in (0, 0.4)]
        for critics in (run.state(0).critics.model, run.state(1).critics.model)
    )
    assert edac[1] > 5 * edac[0]
    assert edac[1] > sac_n[1] > sac_n[0]


def test_binned_dqn_takes_the_centre_of_the_best_bin_in_each_dimension():
    actions = np.random.default_rng(0).uniform([0, -8], [4, 0], (2000, 2))
    rewards = -np.abs(actions - [2.5, -7]).sum(axis=1)
    log = one_step_log(np.zeros(2000), actions, rewards, action_bounds=([0, -8], [4, 0]))
    policy = jo.train(jo.DQN(**SMALL, bins=4), log, steps=500).policy()
    assert policy.act(np.zeros(1), jax.random.key(0)) == pytest.approx([2.5, -7])


def test_dqn_finds_the_optimal_values():
    log = corridor_log(exits=True, limit=30, episodes=300)
    learner = jo.DQN(hidden=(32,), gamma=0.7, batch_size=512, target_rate=0.05)
    values = jo.train(learner, log, steps=2000).policy().q_values(np.eye(STATES))
    np.testing.assert_allclose(values, value_iteration(log, 0.7, 200), atol=0.1)


def test_discrete_cloning_gives_the_logged_shares():
    shares = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
    log = corridor_log(exits=False, limit=20, episodes=300, behaviour=shares, starts=range(STATES))
    logged = log.actions @ log.observations / log.observations.sum(axis=0)
    policy = jo.train(jo.BC(hidden=(16,), batch_size=512), log, steps=1000).policy()
    np.testing.assert_allclose(policy.probabilities(np.eye(STATES))[:, 1], logged, atol=0.03)


def test_discrete_cql_passes_over_a_rare_lucky_action_that_dqn_takes():
    actions = (np.arange(1000) < 10).astype(int)
    log = one_step_log(np.zeros(1000), actions, 1 + 0.5 * actions)
    for learner, choice in ((jo.CQL(**SMALL), 0), (jo.DQN(**SMALL), 1)):
        assert jo.train(learner, log, steps=500).policy().act(np.zeros(1), jax.random.key(0)) == choice


@pytest.mark.parametrize("averaged", [None, False])
def test_td3_bc_acts_by_its_averaged_actor_unless_told_not_to(averaged):
    run = jo.train(TINY["td3_bc"].replace(averaged_policy=averaged), random_log("continuous"), steps=2)
    state = run.state()
    assert not np.array_equal(*(each.params["layer_1"]["bias"] for each in (state.actor.model, state.target_actor)))
    assert_close(run.policy().actor, state.actor.model if averaged is False else state.target_actor)


def test_td3_bc_moves_its_actor_and_targets_on_every_second_step():
    learner, log = TINY["td3_bc"], random_log("continuous").for_learners()
    states, step = [learner.init(jax.random.key(0), log, None)], jax.jit(learner.step)
    for number in range(4):
        states.append(step(jax.random.key(number), states[-1], log, None)[0])
    assert [int(state.actor.updates_done) for state in states] == [0, 0, 1, 1, 2]
    biases = [float(state.target_critics[0].params["layer_1"]["bias"][0]) for state in states]
    assert (np.diff(biases) != 0).tolist() == [False, True, False, True]


def test_iqls_actor_rate_falls_along_a_cosine_and_then_starts_again():
    learner, log, key = TINY["iql"].replace(actor_decay_steps=4), random_log("continuous"), jax.random.key(0)
    state, step, shares = learner.init(key, log, None), jax.jit(jo.IQL.step), []
    for _ in range(6):
        decayed, steady = (step(each, key, state, log, None)[0] for each in (learner, TINY["iql"]))
        before = state.actor.model.log_std[0]
        shares.append((decayed.actor.model.log_std[0] - before) / (steady.actor.model.log_std[0] - before))
        state = decayed
    np.testing.assert_allclose(shares, (1 + np.cos(np.pi * (np.arange(6) % 4) / 4)) / 2, rtol=1e-3)


@pytest.mark.parametrize(("name", "kind", "rule"), [("iql", "continuous", "return_span"), ("cql", "discrete", "none")])
def test_reward_scaling_applies_when_init_and_step_are_called_directly(name, kind, rule):
    log, key = random_log(kind), jax.random.key(0)
    log = log.with_rewards(30 * log.rewards)
    unit = np.float32(1 if rule == "none" else np.ptp(episode_returns(log)) / 1000)

    @jax.jit
    def stepped(learner, log):
        return learner.step(key, learner.init(key, log, None), log, None)

    by_hand = log.replace(scaling=log.scaling.replace(reward_unit=unit))
    assert_close(stepped(TINY[name].replace(reward_scaling=rule), log), stepped(TINY[name], by_hand))


def test_a_tabular_learner_that_is_called_directly_asks_for_its_counts():
    with pytest.raises(jo.InputError, match="prepared"):
        TINY["bcql"].init(jax.random.key(0), random_log(), None)


def test_reward_scaling():
    log = random_log("continuous")
    assert jo.CQL(reward_scaling="none").prepared(log).scaling.reward_unit == 1
    unit = jo.IQL(reward_scaling="return_span").prepared(log).scaling.reward_unit
    assert np.ptp(episode_returns(log) / unit) == pytest.approx(1000)
    with pytest.raises(jo.InputError, match="all episodes have one return"):
        jo.train(jo.IQL(reward_scaling="return_span"), log.with_rewards(np.ones(120, np.float32)))
