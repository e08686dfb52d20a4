import jax
import jax.numpy as jnp
import numpy as np
import pytest
from workloads import Workload

import jaxrl_offline as jo
from jaxrl_offline.learners import learner_from_config
from jaxrl_offline.learners.neural import NeuralLearner
from jaxrl_offline.networks.precision import bfloat16_product
from jaxrl_offline.trials.footprint import state_shapes
from tests.logs import TINY, random_log

NEURAL = [name for name, cls in jo.LEARNERS.items() if issubclass(cls, NeuralLearner)]


def rounded(array):
    return array.astype(jnp.bfloat16).astype(float)


def test_the_product_and_its_gradients_round_their_factors_and_nothing_else():
    rng = np.random.default_rng(0)
    rows, kernel, slopes = (rng.standard_normal(shape, np.float32) for shape in ((2, 5, 7), (7, 3), (2, 5, 3)))
    product, backward = jax.vjp(bfloat16_product, rows, kernel)
    expected = (
        rounded(rows) @ rounded(kernel),
        rounded(slopes) @ rounded(kernel).T,
        np.einsum("abi,abo->io", rounded(rows), rounded(slopes)),
    )
    for found, exact in zip((product, *backward(slopes)), expected, strict=True):
        np.testing.assert_allclose(found, exact, atol=1e-5)
    assert np.abs(product - rows @ kernel).max() > 1e-3


@pytest.mark.parametrize("name", NEURAL)
def test_only_hidden_layers_are_rounded_and_only_on_request(name):
    plain = TINY[name].replace(hidden=(19, 19))
    log = random_log(plain.action_kinds[-1])

    def rounded_products(learner):
        products = [each for each in Workload(learner, log).step_operations() if each.primitive.name == "dot_general"]
        return [each for each in products if each.invars[0].aval.dtype == jnp.bfloat16]

    assert rounded_products(plain) == []
    found = rounded_products(plain.replace(bfloat16=True))
    assert found
    for each in found:
        assert [array.aval.shape[-2:] for array in (*each.invars, *each.outvars)].count((19, 19)) == 1
        assert each.outvars[0].aval.dtype == jnp.float32
    assert state_shapes(plain.replace(bfloat16=True), log) == state_shapes(plain, log)


def test_it_learns_the_mean_action_and_leaves_a_float32_policy(tmp_path):
    x = np.linspace(-1, 1, 400)
    log = jo.from_arrays(observations=x, actions=x**2, rewards=x, terminated=np.ones(400))
    options = {"steps": 1500, "out": tmp_path / "run"}
    jo.train(jo.BC(hidden=(32, 32), bfloat16=True), log, **options)
    act, inside = jo.restore(tmp_path / "run").policy().act, x[50:-50, None]
    np.testing.assert_allclose(act(inside, jax.random.key(0)), inside**2, atol=0.05)
    assert "bf16" not in str(jax.make_jaxpr(act)(inside, jax.random.key(0)))
    with pytest.raises(jo.InputError, match="bfloat16 is True there"):
        jo.train(jo.BC(hidden=(32, 32)), log, **options)


def test_a_learner_without_the_setting_lists_its_own():
    with pytest.raises(jo.InputError, match=r"Choose from: learner\.gamma, learner\.rare_visits"):
        learner_from_config({"name": "spibb", "bfloat16": True})
