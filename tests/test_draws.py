import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_offline.draws import normal_draws, row_draws

rows_of, normals_of = jax.jit(row_draws, static_argnums=1), jax.jit(normal_draws, static_argnums=1)


@pytest.mark.parametrize(
    "make_key", [jax.random.key, jax.random.PRNGKey, lambda seed: jax.random.key(seed, impl="rbg")]
)
@given(seed=st.integers(0, 10**9), rows=st.integers(1, 10**9))
def test_the_draws_are_those_of_jax(make_key, seed, rows):
    key = jax.random.fold_in(make_key(seed), 1)
    np.testing.assert_array_equal(rows_of(key, 7, rows), jax.random.randint(key, (7,), 0, rows))
    np.testing.assert_allclose(normals_of(key, (5, 3, 2)), jax.random.normal(key, (5, 3, 2)), rtol=1e-6)
