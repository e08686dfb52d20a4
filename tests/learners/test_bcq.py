import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import jaxrl_offline as jo
from jaxrl_offline.learners.bcq import soft_clipped_value
from jaxrl_offline.learners.vae import VAE, generate_actions
from jaxrl_offline.networks import MLP, Network
from tests.logs import one_step_log


def linear(kernel, bias):
    return Network({"layer_0": {"kernel": jnp.array(kernel), "bias": jnp.array(bias)}}, MLP((len(bias),)))


def test_soft_clipping_blends_critics_before_choosing_a_candidate():
    q_values = jnp.array([[[0.0, 3.0]], [[8.0, 2.0]]])
    assert soft_clipped_value(q_values, 0.75) == pytest.approx([2.25])
    assert soft_clipped_value(q_values, 0.5) == pytest.approx([4.0])


def test_vae_losses_are_means_over_dimensions():
    vae = VAE(encoder=linear(np.zeros((2, 4)), [1.0, 0.0, np.log(2), 0.0]), decoder=linear(np.zeros((3, 1)), [0.0]))
    reconstruction, kl = vae.losses(jax.random.key(0), jnp.zeros((2, 1)), jnp.array([[1.0], [0.5]]))
    posterior = stats.norm(1, 2)
    first_kl, _ = integrate.quad(lambda z: posterior.pdf(z) * (posterior.logpdf(z) - stats.norm.logpdf(z)), -30, 30)
    assert (reconstruction, kl) == pytest.approx((0.625, first_kl / 2), rel=1e-5)


def test_latents_are_clipped_not_truncated():
    actions = generate_actions(jax.random.key(0), linear([[0.0], [1.0], [0.0]], [0.0]), jnp.zeros((20_000, 1)))
    assert np.isclose(np.abs(actions), np.tanh(0.5)).mean() == pytest.approx(2 * stats.norm.sf(0.5), abs=0.01)


def test_bcq_improves_on_the_log_but_stays_near_it():
    """Reward rises with the first action and falls with the second, without limit, in odd units."""
    rng = np.random.default_rng(0)
    side = rng.integers(2, size=2000)
    actions = np.column_stack([4 + 3 * side + rng.uniform(-0.5, 0.5, 2000), rng.uniform(-300, -200, 2000)])
    rewards = 100 * (actions[:, 0] - 3 * side) - actions[:, 1]
    log = one_step_log(1000 + 5 * side, actions, rewards, action_bounds=([2, -500], [10, 0]))

    policy = jo.train(jo.BCQ(hidden=(32, 32)), log, steps=1500).policy()

    chosen = np.asarray(policy.act(np.array([[1000.0], [1005.0]]), jax.random.key(0)))
    assert (chosen[:, 0] > [4.1, 7.1]).all()
    assert (chosen[:, 0] < [4.8, 7.8]).all()
    assert ((chosen[:, 1] > -320) & (chosen[:, 1] < -255)).all()


@pytest.mark.parametrize(("episode_end", "value"), [("timeout", 2), ("terminal", 1)])
def test_only_a_termination_stops_bootstrapping(episode_end, value):
    zeros = np.zeros(200)
    log = jo.from_arrays(
        observations=zeros,
        next_observations=zeros,
        actions=np.linspace(-1, 1, 200),
        rewards=zeros + 1,
        terminated=zeros,
        truncated=zeros + 1,
        episode_end=episode_end,
    )
    run = jo.train(jo.BCQ(hidden=(16,), gamma=0.5, target_rate=0.05), log, steps=1500)
    assert run.metrics[-1]["logged_q"] == pytest.approx(value, rel=0.02)
