"""FQE's loss and gradient against the same written out in NumPy, and against finite differences of that."""

import chex
import jax
import numpy as np
import pytest

import jaxrl_offline as jo
from tests.logs import random_log

GAMMA, OFFSET, SCALE = 0.9, 0.4, 6.0
ROWS = np.arange(120)


def mlp(params, inputs):
    first, last = params["layer_0"], params["layer_1"]
    return np.maximum(inputs @ first["kernel"] + first["bias"], 0) @ last["kernel"] + last["bias"]


def possible_returns(log, rewards, steps):
    """The lowest and highest return over `steps`, by dynamic programming on the extreme rewards."""
    ending, going_on, low, high = rewards[log.terminated], rewards[~log.terminated], 0, 0
    for _ in range(int(min(steps, 300))):
        low, high = min(ending.min(), going_on.min() + GAMMA * low), max(ending.max(), going_on.max() + GAMMA * high)
    return low, high


def reference(log, horizon, steps_left, next_actions, target_params):
    """Return the loss over the whole log as a function of the parameters, and the share of targets that it clips."""
    scaling, discrete = log.scaling, log.action_space.kind == "discrete"
    rewards = log.rewards.astype(float) / scaling.reward_unit

    def q(params, observations, actions, left):
        seen, share = (observations - scaling.observation_mean) / scaling.observation_std, 1
        if horizon:
            share = (1 - GAMMA**left) / (1 - GAMMA**horizon)
            seen = np.column_stack([seen, 2 * share - 1, 2 * np.log(1 + left) / np.log(1 + horizon) - 1])
        if discrete:
            return OFFSET * share + SCALE * (mlp(params, seen) * actions).sum(axis=1)
        return OFFSET * share + SCALE * mlp(params, np.hstack([seen, actions]))[:, 0]

    onward = q(target_params, log.next_observations, next_actions, steps_left - 1)
    clipped = np.clip(onward, *np.array([possible_returns(log, rewards, left - 1) for left in steps_left]).T)
    targets = rewards + GAMMA * ~log.terminated * clipped
    if discrete:
        logged = np.eye(2)[log.actions]
    else:
        logged = 2 * (log.actions - log.action_space.low) / (log.action_space.high - log.action_space.low) - 1

    def loss(params):
        return np.mean(((q(params, log.observations, logged, steps_left) - targets)[log.has_target] / SCALE) ** 2)

    return loss, np.mean(clipped != onward)


def finite_differences(loss, params):
    params = jax.tree.map(lambda array: np.array(array, float), params)
    slopes = jax.tree.map(np.zeros_like, params)
    for array, slope in zip(jax.tree.leaves(params), jax.tree.leaves(slopes), strict=True):
        for index in np.ndindex(array.shape):
            for change in (1e-6, -1e-6):
                array[index] += change
                slope[index] += loss(params) / (2 * change)
                array[index] -= change
    return slopes


def set_up(kind, horizon, **settings):
    log, rng = random_log(kind), np.random.default_rng(1)
    log = log.replace(has_target=log.has_target & (ROWS % 24 != 23))
    fqe = jo.FQE(gamma=GAMMA, horizon=horizon, hidden=(5,), **settings)
    next_actions = (rng.dirichlet([1, 1], 120) if kind == "discrete" else rng.uniform(-1, 1, (120, 1))).astype("f4")
    inputs = fqe.inputs(log, next_actions, next_actions[:10, None]).replace(value_offset=OFFSET, value_scale=SCALE)
    state, other = (fqe.init(jax.random.key(seed), log, inputs) for seed in (0, 1))
    return fqe, log, inputs, state.replace(target_q=jax.tree.map(lambda array: 3 * array, other.target_q))


@pytest.mark.parametrize(("kind", "horizon"), [("discrete", None), ("discrete", 6), ("continuous", 6)])
def test_the_loss_and_its_gradient(kind, horizon):
    fqe, log, inputs, state = set_up(kind, horizon)
    steps_left = (ROWS % horizon + 1.0) if horizon else np.full(120, np.inf)

    @jax.jit
    @jax.value_and_grad
    def found(q):
        targets = fqe.targets(state, log, inputs, ROWS, steps_left)
        return fqe.critic_loss(q, log.batch(ROWS), steps_left, targets, log.scaling, inputs)[0]

    loss, clipped = reference(log, horizon, steps_left, inputs.next_actions, jax.device_get(state.target_q.params))
    value, gradient = found(state.q.model)
    assert 0 < clipped < 1
    assert value == pytest.approx(loss(jax.device_get(state.q.model.params)), rel=1e-4)
    chex.assert_trees_all_close(gradient.params, finite_differences(loss, state.q.model.params), rtol=1e-3, atol=1e-5)


def test_a_step_goes_down_that_gradient_and_moves_the_target_network():
    """Adam's first step is the learning rate times the gradient's sign, which a huge batch shares with the log."""
    fqe, log, inputs, state = set_up("continuous", None, batch_size=60_000)
    after = jax.jit(lambda: fqe.step(jax.random.key(0), state, log, inputs)[0])()

    loss, _ = reference(log, None, np.full(120, np.inf), inputs.next_actions, jax.device_get(state.target_q.params))
    slopes, old, new, old_target, new_target = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
        for tree in (
            finite_differences(loss, state.q.model.params),
            *(network.params for network in (state.q.model, after.q.model, state.target_q, after.target_q)),
        )
    )
    clear = abs(slopes) > 0.05
    assert clear.sum() >= 10
    np.testing.assert_allclose((new - old)[clear], -fqe.learning_rate * np.sign(slopes[clear]), rtol=1e-3)
    np.testing.assert_allclose(new_target, 0.98 * old_target + 0.02 * new, atol=1e-6)


def test_targets_of_the_wrong_shape_are_not_broadcast():
    fqe, log, inputs, state = set_up("discrete", None)
    with pytest.raises(AssertionError, match="shape"):
        fqe.critic_loss(state.q.model, log.batch(ROWS), np.ones(120), np.zeros((120, 1)), log.scaling, inputs)
