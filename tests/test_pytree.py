"""Compiled code is looked up by a pytree's structure, so classes with like fields must not have equal structures."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxrl_offline as jo
from jaxrl_offline.settings import static
from tests.logs import one_step_log


def always(action, actions):
    class Always(jo.DiscretePolicy):
        def probabilities(self, observation):
            return jax.nn.one_hot(action, actions)

    return Always()


def test_policies_with_like_fields_each_take_their_own_action():
    count = 60  # A mix-up needs two hashes to collide, which is likely only among many.
    taken = [int(always(action, count).act(np.zeros(1), jax.random.key(0))) for action in range(count)]
    assert taken == list(range(count))


def test_no_two_policies_or_learners_of_different_classes_have_equal_structures():
    trees = [always(0, 2), always(1, 2), *(cls() for cls in jo.LEARNERS.values())]
    for one, other in itertools.combinations(trees, 2):
        assert jax.tree.structure(one) != jax.tree.structure(other), (one, other)


class Scaled(jo.Policy):
    weights: jax.Array
    power: int = struct.field(pytree_node=False)
    offset: float = 0.0
    name: str = static("scaled")

    def act(self, observation, key):
        return (self.weights * observation) ** self.power + self.offset


def test_a_new_default_takes_effect_or_is_refused():
    class Shifted(Scaled):
        offset: float = 5.0

    assert Shifted(1.0, 1).act(1.0, None) == 6
    with pytest.raises(jo.InputError, match='"learning_rate" without a type'):

        class Fast(jo.FQI):
            learning_rate = 0.05


def test_fields_are_named_leaves_unless_static():
    policy = Scaled(jnp.array(2.0), 3, 1.0)
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(policy)] == [".weights", ".offset"]
    assert jax.tree.map(lambda leaf: 2 * leaf, policy) == Scaled(4.0, 3, 2.0)
    act = jax.jit(Scaled.act)
    variants = [policy, policy.replace(power=2), policy.replace(offset=0.5)]
    assert [act(each, 1.0, None) for each in variants] == [9, 5, 8.5]
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.power = 2


def test_a_users_policy_is_read_again_when_what_it_refers_to_has_changed():
    chosen = [0]

    class Fixed(jo.DiscretePolicy):
        def probabilities(self, observation):
            return jax.nn.one_hot(chosen[0], 2)

    actions = np.arange(200) % 2
    log = one_step_log(np.zeros(200), actions, 1.0 + actions, propensities=np.full(200, 0.5))
    for chosen[0] in (0, 1):
        estimate = jo.evaluate(Fixed(), log, estimators="wis").trials[0].estimates["wis"]
        assert estimate.value == pytest.approx(1 + chosen[0])
        assert set(jo.collect("CartPole-v1", Fixed(), episodes=1).actions.tolist()) == set(chosen)
