"""Minimising -r is maximising r: the same policy, with every value in the user's own sign."""

import jax
import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.learners.fqe import FQEInputs
from jaxrl_offline.learners.return_range import RewardExtremes
from jaxrl_offline.learners.tabular import TabularLearner
from tests.logs import TINY, assert_close, one_step_log, random_arrays

VALUE_METRICS = ("logged_q", "actor_q", "perturbed_q")
CASES = [(name, kind) for name, cls in jo.LEARNERS.items() for kind in cls.action_kinds if cls is not jo.Causal]


def mirrored_logs(kind, symbolic=False):
    """A log to maximise, and the same with its rewards negated, to minimise."""
    arrays = random_arrays(kind)
    if symbolic:
        arrays |= {name: arrays[name][:, 0] > 0 for name in ("observations", "next_observations")}
    return jo.load_dataset(arrays), jo.load_dataset(arrays | {"rewards": -arrays["rewards"]}, minimize=True)


def dropout_log(**options):
    """Action 1 leads to a dropout in 10% of its rows, and action 0 in 30%."""
    rewards = np.concatenate([np.arange(200) < 60, np.arange(200) < 20])
    return one_step_log(np.zeros(400), np.repeat([0, 1], 200), rewards, minimize=True, **options)


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_minimising_negated_rewards_learns_the_same_and_reports_negated_values(name, kind):
    learner, key = TINY[name], jax.random.key(0)
    logs = [learner.prepared(log) for log in mirrored_logs(kind, isinstance(learner, TabularLearner))]

    def trained(log):
        state, metrics = learner.step(key, learner.init(key, log, None), log, None)
        return jax.tree.leaves(state), metrics | learner.measure(state, log, None)

    # Compiling takes all of the time, and optimising most of that.
    both = jax.jit(lambda logs: list(map(trained, logs)), compiler_options={"xla_backend_optimization_level": 0})
    (state, metrics), (mirrored_state, mirrored_metrics) = both(logs)
    assert_close(mirrored_state, state)
    assert_close(mirrored_metrics, {key: -value if key in VALUE_METRICS else value for key, value in metrics.items()})


def test_a_users_learner_is_given_rewards_of_which_more_is_better():
    log, mirrored = mirrored_logs("discrete")
    batch = mirrored.batch(np.arange(120))
    np.testing.assert_array_equal(batch.rewards, log.batch(np.arange(120)).rewards)
    np.testing.assert_allclose(batch.rewards * mirrored.scaling.signed_reward_unit, mirrored.rewards, rtol=1e-6)


def test_a_restored_policy_avoids_dropouts_and_values_them_in_the_users_sign(tmp_path):
    jo.train(
        jo.FQI(hidden=(8,), learning_rate=0.03, rounds=1, steps_per_round=500), dropout_log(), out=tmp_path / "run"
    )
    run = jo.restore(tmp_path / "run")
    assert run.policy(0).act(np.zeros(1), jax.random.key(0)) == 1
    np.testing.assert_allclose(run.policy(0).q_values(np.zeros(1)), [0.3, 0.1], atol=0.02)
    assert run.trials[0].status == "ok"
    assert run.metrics[-1]["logged_q"] == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("planner", ["point_based", "actor_critic"])
@pytest.mark.slow
def test_the_causal_planners_avoid_dropouts(planner):
    learner = jo.Causal(latent_states=3, restarts=2, planner=planner, actor_critic_updates=200)
    log = learner.prepared(dropout_log().replace(offline=np.zeros(400, bool)))

    @jax.jit
    def trained(key):
        state = learner.init(key, log, None)
        state = jax.lax.fori_loop(0, 50, lambda _, state: learner.step(key, state, log, None)[0], state)
        return learner.policy(learner.finish(state, log, None))

    policy = trained(jax.random.key(0))
    assert policy.decide(policy.start(0), jax.random.key(0)) == 1
    np.testing.assert_allclose(policy.model.expected_rewards(policy.start(0).belief), [0.3, 0.1], atol=0.02)


def test_fqe_estimates_the_same_value_whichever_way_is_better():
    fqe, key, log = jo.FQE(hidden=(8,), batch_size=8, decay_steps=10), jax.random.key(0), mirrored_logs("discrete")[0]
    actions = np.asarray(log.action_space.encode(log.actions))
    inputs = FQEInputs(actions, actions[log.first_rows, None], RewardExtremes.of(log), np.float32(0), np.float32(1))
    step = jax.jit(lambda log, inputs: fqe.step(key, fqe.init(key, log, inputs), log, inputs))
    assert_close(step(log.replace(scaling=log.scaling.replace(minimize=True)), inputs), step(log, inputs))


@pytest.mark.slow
def test_the_critic_beside_a_rollout_keeps_the_users_sign():
    runs = [jo.train(TINY["fqi"], log, steps=4, env="CartPole-v1") for log in mirrored_logs("discrete")]
    claim, mirrored = (jo.rollout(run, episodes=2).trials[0].critic_estimate for run in runs)
    assert mirrored == pytest.approx(-claim)
    assert claim != 0
