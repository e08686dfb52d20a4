import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_offline.learners.vae import normal_draws
from jaxrl_offline.runs.inlined_keys import inlined
from tests.logs import assert_identical


@jax.jit
def draws(key, number):
    first, second = jax.random.split(jax.random.fold_in(key, number))
    return jax.random.randint(first, (7,), 0, 10**6), jax.random.bits(second, (3, 2)), jax.random.bits(key, (4,), "u1")


@given(st.integers(0, 10**9), st.integers(0, 10**9))
def test_inlined_keys_draw_what_jax_draws(seed, number):
    key = jax.random.key(seed)
    assert_identical(draws(inlined(key), number), draws(key, number))


def test_a_kernel_of_its_own_changes_no_draw():
    key = jax.random.key(1)
    np.testing.assert_allclose(normal_draws(key, (5, 3, 2)), jax.random.normal(key, (5, 3, 2)), rtol=1e-6)
