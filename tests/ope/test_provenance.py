"""A policy knows the episodes that it has seen, however it is handed about."""

import copy
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest

import jaxrl_offline as jo
from jaxrl_offline.data.buffer import select_episodes
from jaxrl_offline.data.fingerprints import Sketch
from jaxrl_offline.ope.targets.policy_calls import program_hash
from jaxrl_offline.ope.targets.seen import has_seen
from jaxrl_offline.runs.run import scaling_of
from jaxrl_offline.runs.view import PolicyView
from tests.logs import TINY, one_step_log, random_log

pytestmark = pytest.mark.xdist_group("provenance")


class Wrapped(jo.DiscretePolicy):
    inner: jo.DiscretePolicy

    def probabilities(self, observation):
        return 0.5 * self.inner.probabilities(observation) + 0.25


def bandit(seed, rows=400, columns=3):
    rng = np.random.default_rng(seed)
    actions = rng.integers(2, size=rows)
    rewards = 5 * actions + rng.normal(size=rows)
    return one_step_log(rng.normal(size=(rows, columns)), actions, rewards, propensities=np.full(rows, 0.5))


def first(log, count):
    return select_episodes(log, np.arange(log.episodes) < count)


def seen(subject, log):
    return has_seen(subject, log, log, PolicyView.of(log, scaling_of(subject)))


def trained(log):
    return jo.train(jo.DiscreteBCQ(hidden=(4,)), log, steps=2, seeds=2, progress=False)


@pytest.fixture(scope="module")
def runs():
    return [trained(bandit(seed)) for seed in (0, 1)]


def test_a_lone_policy_gets_no_interval_or_bound_on_its_training_episodes(runs):
    policy = runs[0].policy(1)
    own = jo.evaluate(policy, bandit(0), estimators="wis", worst_return=-10)
    assert own.same_data_as_training and own.trials[0].bound is own.trials[0].estimates["wis"].low is None
    fresh = jo.evaluate(policy, bandit(1), estimators="wis", worst_return=-10)
    assert fresh.same_data_as_training is False and fresh.trials[0].bound.kind == "guaranteed"


@pytest.mark.parametrize(
    ("change", "on_fresh_episodes"),
    [
        (lambda policy: policy, False),
        (jax.device_put, False),
        (jax.device_get, False),
        (copy.deepcopy, False),
        (jax.jit(lambda policy: policy), False),
        (lambda policy: policy.replace(threshold=0.9), None),
        (lambda policy: dataclasses.replace(policy, threshold=0.9), None),
        (
            lambda policy: jax.tree.map(lambda leaf: 1.5 * leaf if np.ndim(leaf) == 2 else leaf, policy),
            None,
        ),
        (Wrapped, None),
        (jax.jit(Wrapped), None),
    ],
)
def test_each_policy_keeps_its_own_provenance(runs, change, on_fresh_episodes):
    for seed, run in enumerate(runs):
        policy = change(run.policy(0))
        assert seen(policy, first(bandit(seed), 50)) is True
        assert seen(policy, bandit(1 - seed)) is on_fresh_episodes


def test_provenance_changes_no_structure_compilation_or_program(runs):
    policies, log, traces = [run.policy(0) for run in runs], bandit(0), []
    act = jax.jit(lambda policy: traces.append(1) or policy.probabilities(jnp.zeros(3)))
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *policies)
    np.testing.assert_allclose([act(policy) for policy in policies], jax.vmap(act)(stacked), atol=1e-6)
    assert len(traces) == 1
    second = jax.tree.map(lambda leaf: leaf[1], stacked)
    assert (seen(second, log), seen(second, bandit(1))) == (False, True)
    bare, view = runs[0].learner.policy(runs[0].state(0)), PolicyView(log.action_space)
    assert program_hash([bare], log, view) == program_hash(policies[:1], log, view) is not None


def test_a_policy_trained_outside_a_run_is_known_by_its_scaling():
    learner = jo.DiscreteBCQ(hidden=(4,))
    policy = learner.policy(learner.init(jax.random.key(0), bandit(0), None))
    assert seen(policy, bandit(0).with_rewards(bandit(1).rewards)) is True
    assert seen(policy, bandit(1)) is None


def test_a_table_is_recognised_with_more_columns_and_fewer_labels():
    def table(seed):
        rng = np.random.default_rng(seed)
        cells = {"x": rng.normal(size=300), "more": rng.normal(size=300), "ward": rng.choice(list("abc"), 300)}
        return pa.table(cells | {"action": rng.choice(list("uvw"), 300), "reward": rng.normal(size=300)})

    policy = trained(jo.load_dataset(table(0), one_step=True, columns={"obs": "x,ward"})).policy(0)
    for seed in (0, 1):
        part = table(seed).filter((pa.compute.field("ward") != "a") & (pa.compute.field("action") != "u"))
        assert seen(policy, jo.load_dataset(part, one_step=True, columns={"obs": "ward,more,x"})) is (seed == 0)


def test_a_few_shared_episodes_are_noticed():
    large = bandit(0, 50_000)
    assert Sketch.of(large).shares_episodes_with(first(large, 100))
    assert not Sketch.of(large).shares_episodes_with(bandit(1, 50_000))
    own = bandit(2)
    assert Sketch.of(own).shares_episodes_with(jo.load_dataset([bandit(3), select_episodes(own, np.arange(400) < 3)]))


def test_episodes_are_known_under_other_rewards_but_a_new_experiment_on_the_same_contexts_is_not():
    own, other = bandit(0), bandit(1)
    assert Sketch.of(own).shares_episodes_with(first(own.with_rewards(other.rewards), 100))
    assert not Sketch.of(own).shares_episodes_with(other.replace(observations=own.observations))
    task = jo.known_task("treatment")
    log = task.sample(1000)
    joined = jo.load_dataset([log.with_rewards(log.rewards + 1), task.sample(500, seed=1)])
    assert Sketch.of(log).shares_episodes_with(joined)
    assert not any(Sketch.of(log).shares_episodes_with(task.sample(1000, seed=seed)) for seed in range(1, 6))


def test_a_small_log_and_a_large_one_do_not_match_by_chance():
    task = jo.known_task("treatment")
    large = task.sample(2000)
    for small in (task.sample(30, seed=seed) for seed in range(1, 11)):
        assert not Sketch.of(small).shares_episodes_with(large) and not Sketch.of(large).shares_episodes_with(small)
    assert Sketch.of(first(large, 200)).shares_episodes_with(large)


def test_a_policy_whose_rewards_were_not_scaled_knows_its_episodes():
    own, fresh = (random_log("continuous", seed) for seed in (0, 1))
    policy = jo.train(TINY["iql"].replace(reward_scaling="none"), own, steps=1, progress=False).policy()
    assert (seen(policy, first(own, 3)), seen(policy, fresh)) == (True, False)


def test_a_table_is_recognised_when_its_rewards_are_read_another_way():
    rng = np.random.default_rng(0)
    cells = {"episode": np.arange(300) // 3, "obs": rng.normal(size=300), "action": rng.choice(list("ab"), 300)}
    table = pa.table(cells | {"step": np.arange(300) % 3, "reward": rng.normal(size=100).repeat(3)})
    steps, final = (jo.load_dataset(table, rewards=way, episode_end="terminal") for way in ("steps", "final"))
    assert Sketch.of(steps).shares_episodes_with(first(final, 5))


@pytest.mark.parametrize(("states", "chance"), [(1, 0.5), (4, 0.5), (20, 0.5), (1, 0.01)])
def test_a_stretch_of_a_log_whose_episodes_all_recur_is_noticed_and_a_fresh_log_is_not(states, chance):
    def coins(seed):
        rng = np.random.default_rng(seed)
        return one_step_log(rng.integers(states, size=2000), rng.integers(2, size=2000), rng.random(2000) < chance)

    sketch = Sketch.of(coins(0))
    assert sketch.shares_episodes_with(select_episodes(coins(0), abs(np.arange(2000) - 700) < 100))
    assert not any(sketch.shares_episodes_with(coins(seed)) for seed in range(1, 30))


def test_a_fixed_design_with_rare_outcomes_is_not_taken_for_the_same_log():
    arms = np.arange(2000) % 2
    logs = [one_step_log(0 * arms, arms, np.random.default_rng(seed).random(2000) < 0.005) for seed in range(20)]
    assert not any(Sketch.of(logs[0]).shares_episodes_with(log) for log in logs[1:])
