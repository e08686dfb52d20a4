"""A user's flax module in front of a network, in training, in a policy, in a checkpoint and in an export."""

import json
import re

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_offline as jo
from jaxrl_offline import descriptions
from jaxrl_offline.learners.neural import NeuralLearner
from jaxrl_offline.networks import Ensemble, Network, Trainable
from tests.commands import command, start
from tests.logs import TINY, random_arrays, random_log
from tests.networks import parts

KEY = jax.random.key(0)
ROWS = np.random.default_rng(0).normal(3, 2, (400, 2)).astype(np.float32)
NEURAL = [name for name, learner in TINY.items() if isinstance(learner, NeuralLearner)]


def only(encoder):
    """A network that passes the encoder's two numbers on unchanged."""
    network = Network.create(KEY, 2, (), 2, encoder=encoder)
    return network.replace(params=network.params | {"layer_0": {"kernel": jnp.eye(2), "bias": jnp.zeros(2)}})


def outputs_in_training(trainable):
    return trainable.minimize(lambda network: (network(ROWS).sum(), network(ROWS)), 0.0, ROWS)


@pytest.mark.parametrize("dropout", [nn.Dropout(0.25), nn.Dropout(0.25, deterministic=False, rng_collection="own")])
def test_dropout_drops_anew_at_each_update_and_never_in_a_policy(dropout):
    trainable, first = outputs_in_training(Trainable.create(only(nn.Sequential([dropout]))))
    _, second = outputs_in_training(trainable)
    np.testing.assert_allclose(first[first != 0], ROWS[first != 0] / 0.75, rtol=1e-5)
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.05)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.25**2, abs=0.03)
    np.testing.assert_allclose(trainable.model(ROWS), ROWS)


@pytest.mark.parametrize("flag", [None, False])
def test_batch_normalisation_uses_the_batch_in_training_and_its_running_means_afterwards(flag):
    trainable = Trainable.create(only(nn.BatchNorm(use_running_average=flag, momentum=0.9, epsilon=0)))
    trained, seen = outputs_in_training(trainable)
    np.testing.assert_allclose(seen, (ROWS - ROWS.mean(0)) / ROWS.std(0), atol=1e-4)
    mean, variance = 0.1 * ROWS.mean(0), 0.9 + 0.1 * ROWS.var(0)
    np.testing.assert_allclose(trained.model(ROWS[0]), (ROWS[0] - mean) / np.sqrt(variance), rtol=1e-4)
    with pytest.raises(jo.InputError, match="running statistics"):
        trainable.minimize(lambda network: (network(ROWS).sum(), None), 0.0)


def test_a_module_may_be_written_for_one_observation_or_for_a_batch():
    np.testing.assert_allclose(only(nn.Sequential([lambda row: row[::-1]]))(ROWS), ROWS[:, ::-1])
    np.testing.assert_allclose(only(nn.Sequential([lambda rows: rows[:, ::-1]]))(ROWS), ROWS[:, ::-1])
    assert Network.create(KEY, 2, (), 3, encoder=parts.WantsABatch())(ROWS.reshape(4, 100, 2)).shape == (4, 100, 3)


@pytest.mark.parametrize("size", [2, 3])
def test_an_ensemble_acts_and_updates_as_its_members_would_alone(size):
    def make(key):
        return Network.create(key, (2, 2), (4,), 1, encoder=parts.Regularised())

    def updated(model):
        trainable = Trainable.create(model, optax.sgd)
        return trainable.minimize(lambda model: (model(ROWS, -ROWS).sum(), None), 1e-4, ROWS)[0].model

    keys = jax.random.split(KEY, size)
    ensemble = jax.jit(lambda: updated(Ensemble.create(make, keys)))()
    members = list(map(jax.jit(lambda key: updated(make(key))), keys))
    chex.assert_trees_all_close(list(ensemble), members, atol=1e-5)
    np.testing.assert_allclose(ensemble(ROWS, -ROWS), [member(ROWS, -ROWS)[:, 0] for member in members], atol=1e-4)


def test_the_program_does_not_grow_with_the_number_of_critics():
    def program(critics):
        learner, log = TINY["td3_bc"].replace(critics=critics), random_log("continuous")
        return jax.make_jaxpr(lambda log: learner.step(KEY, learner.init(KEY, log), log))(log)

    assert len(program(3).eqns) == len(program(100).eqns)


@pytest.mark.slow
@pytest.mark.parametrize("name", NEURAL)
def test_every_learner_trains_resumes_and_exports_with_a_users_parts(name, tmp_path, unoptimised):
    learner = TINY[name].replace(encoder=parts.Regularised(), optimizer=parts.warmed_up, activation="elu")
    learner = learner.replace(layer_norm=True, weight_decay=0.1, max_grad_norm=5.0, hidden=(8, 8), bfloat16=True)
    learner = learner.replace(**{each: 3 for each in ("critics", "n_step") if hasattr(learner, each)})
    log, options = random_log(learner.action_kinds[-1]), {"seeds": 2, "log_every": 3, "progress": False}
    early = jo.train(learner, log, steps=3, out=tmp_path / "run", **options)
    resumed = jo.train(learner, log, steps=6, out=tmp_path / "run", **options)
    chex.assert_trees_all_equal(resumed.state(1), jo.train(learner, log, steps=6, **options).state(1))
    for (path, old), new in zip(
        jax.tree.leaves_with_path(early.state(1)), jax.tree.leaves(resumed.state(1)), strict=True
    ):
        # A target network never drops, so its seed is not read.
        assert (old != new).any() or re.search("scaling|target.*dropout_seed", jax.tree_util.keystr(path)), path

    jo.export(jo.restore(tmp_path / "run"), tmp_path / "policy.jax", trial=1)
    exported = jax.export.deserialize((tmp_path / "policy.jax").read_bytes())
    actions = exported.call(log.observations, jax.random.key_data(KEY))
    np.testing.assert_allclose(actions, resumed.policy(1).act(log.observations, KEY), atol=1e-5)


@pytest.mark.parametrize(
    "encoder",
    [parts.Regularised(width=3), nn.Sequential([nn.Dense(3, dtype=jnp.float32), nn.tanh, parts.Regularised()])],
)
def test_a_module_is_rebuilt_from_its_description(encoder):
    description = json.loads(json.dumps(descriptions.describe(encoder)))
    rebuilt = descriptions.rebuild_module(description)
    assert descriptions.describe(rebuilt) == description
    outputs = [Network.create(KEY, 2, (), 1, encoder=each)(ROWS) for each in (encoder, rebuilt)]
    np.testing.assert_array_equal(*outputs)


def test_modules_that_differ_only_inside_a_lambda_or_an_array_are_told_apart():
    class Projected(nn.Module):
        matrix: np.ndarray

    def scaled(factor):
        return nn.Sequential([lambda features: factor * features])

    modules = [scaled(1), scaled(2), nn.Sequential([lambda x: x + 1]), Projected(np.eye(2)), Projected(np.ones((2, 2)))]
    assert len({json.dumps(descriptions.describe(module)) for module in modules}) == 5
    assert descriptions.describe(scaled(2)) == descriptions.describe(modules[1])


@pytest.mark.parametrize(
    "description",
    [
        "os:getcwd",
        {"module": "pathlib:Path", "fields": {}},
        {"module": "flax.linen:Sequential", "fields": {"layers": [{"object": "os:getcwd"}]}},
    ],
)
def test_a_description_builds_nothing_but_flax_modules(description):
    with pytest.raises(ValueError, match=r"flax module|cannot be built"):
        descriptions.rebuild_module(description)


@pytest.mark.slow
def test_the_command_line_takes_parts_by_name_and_imports_them_only_when_told(tmp_path):
    np.savez(tmp_path / "log.npz", **random_arrays("continuous"))
    settings = (
        "{hidden: [8], encoder: 'tests.networks.parts:with_a_lambda', optimizer: 'tests.networks.parts:warmed_up'}"
    )
    line = ["train", "--learner", "bc", "--data", tmp_path / "log.npz", "--set", f"learner={settings}"]
    for steps in (2, 4):
        result = command(*line, "--steps", steps, "--out", tmp_path / "run")
        assert result.returncode == 0, result.stderr

    line = ["export", tmp_path / "run", "--out", tmp_path / "policy.jax"]
    assert "--import tests.networks.parts" in start(*line).communicate()[1]
    assert start(*line, "--import", "tests.networks.parts").wait() == 0
    exported, rows = jax.export.deserialize((tmp_path / "policy.jax").read_bytes()), np.eye(3, dtype=np.float32)
    expected = jo.restore(tmp_path / "run").policy().act(rows, KEY)
    np.testing.assert_allclose(exported.call(rows, jax.random.key_data(KEY)), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("encoder", "cause"),
    [
        (parts.Regularised, r"an instance, as in Regularised\(\)"),
        (np.tanh, "should be a flax module"),
        (nn.Sequential([jnp.sum]), r"4 features into one vector, but it gives the shape \(\)"),
    ],
)
def test_what_is_no_encoder_is_refused_before_anything_is_written(encoder, cause, tmp_path):
    with pytest.raises(jo.InputError, match=cause):
        jo.train(jo.BC(encoder=encoder), random_log(), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
