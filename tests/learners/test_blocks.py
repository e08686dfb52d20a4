import jax
import numpy as np
import pytest

from jaxrl_offline.learners.cql import sum_in_blocks


@pytest.mark.parametrize("count", [7, 12, 64])
def test_blocks_give_least_squares_its_exact_value_and_gradient(count):
    rng = np.random.default_rng(count)
    weights, x, y = (rng.standard_normal(shape, np.float32) for shape in (3, (count, 3), count))

    def halved(weights):
        return sum_in_blocks(lambda w, x, y: ((x @ w - y) ** 2).sum(), weights, (x, y)) / 2

    value, gradient = jax.value_and_grad(halved)(weights)
    errors = x @ weights - y
    np.testing.assert_allclose([value, *gradient], [errors @ errors / 2, *(errors @ x)], rtol=1e-4)
