"""Updates with a user's optimiser, set beside optax used directly."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_offline as jo
from jaxrl_offline import descriptions
from jaxrl_offline.networks import Trainable
from jaxrl_offline.trials.sweep import Sweep
from tests.logs import TINY, random_log
from tests.networks import parts

START = {"weights": jnp.array([1.0, -2.0, 3.0])}
GRADIENTS = [{"weights": jnp.array(row)} for row in ([3.0, 0.0, 4.0], [0.1, 0.2, -0.1], [-6.0, 8.0, 0.0])]
LOG = random_log()


def by_optax(transformation):
    parameters, state = START, transformation.init(START)
    for gradients in GRADIENTS:
        updates, state = transformation.update(gradients, state, parameters)
        parameters = optax.apply_updates(parameters, updates)
    return parameters


def by_trainable(optimizer, **options):
    trainable = Trainable.create(START, optimizer, 0.1)
    for gradients in GRADIENTS:
        trainable = trainable.descend(gradients, 0.1, **options)
    return trainable.model


def test_clipping_and_decay_make_adam_a_clipped_adamw():
    expected = by_optax(optax.chain(optax.clip_by_global_norm(2.0), optax.adamw(0.1, weight_decay=0.3)))
    chex.assert_trees_all_close(by_trainable(optax.adam, weight_decay=0.3, max_grad_norm=2.0), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "optimizer",
    [
        parts.warmed_up,
        optax.inject_hyperparams(optax.sgd),
        partial(optax.noisy_sgd, key=1),
        lambda rate: optax.MultiSteps(optax.lion(rate), 2),
    ],
    ids=["schedule", "rate in its state", "key in its state", "accumulating"],
)
def test_a_transformation_works_as_it_does_alone_and_survives_a_checkpoint(optimizer, tmp_path):
    chex.assert_trees_all_close(by_trainable(optimizer), by_optax(optimizer(0.1)), rtol=1e-5)
    learner, options = TINY["bc"].replace(optimizer=optimizer), {"log_every": 3, "progress": False}
    jo.train(learner, LOG, steps=3, out=tmp_path, **options)
    resumed = jo.train(learner, LOG, steps=6, out=tmp_path, **options)
    chex.assert_trees_all_equal(resumed.state(), jo.train(learner, LOG, steps=6, **options).state())


@pytest.mark.parametrize(("optimizer", "compilations"), [(optax.adamw, 1), (parts.warmed_up, 2)])
def test_a_sweep_compiles_once_unless_the_optimiser_needs_its_rate_as_a_number(optimizer, compilations):
    sweep = {"learning_rate": [0.01, 0.1], "weight_decay": [0, 0.5], "max_grad_norm": [0.01, 10]}
    learner = TINY["bc"].replace(optimizer=optimizer)
    run = jo.train(learner, LOG, steps=5, sweep=sweep, progress=False)
    assert len(Sweep.of(run.learner, run.record.settings).groups) == compilations
    alone = jo.train(learner.replace(learning_rate=0.1, weight_decay=0.5, max_grad_norm=10), LOG, steps=5)
    chex.assert_trees_all_close(run.state(7), alone.state(), atol=1e-6)
    assert len({row["cloning_loss"] for row in run.metrics}) == 8


def test_a_run_opens_without_its_optimiser_but_does_not_train_on(tmp_path, monkeypatch):
    learner = TINY["bc"].replace(optimizer=lambda rate: parts.warmed_up(rate))
    run = jo.train(learner, LOG, steps=5, sweep={"learning_rate": [0.01, 0.1]}, out=tmp_path)
    monkeypatch.setattr(descriptions, "_described", {})  # As in a new process.
    restored = jo.restore(tmp_path)
    assert restored.state(1).network.optimizer_state == ()
    np.testing.assert_array_equal(*(each.policy(1).probabilities(LOG.observations) for each in (run, restored)))
    with pytest.raises(jo.InputError, match="not at hand"):
        jo.train(restored.learner, LOG, steps=6)


def test_a_name_from_a_run_never_calls_a_function_that_the_user_did_not_give(monkeypatch):
    monkeypatch.setattr(parts, "trap", lambda *_: pytest.fail("It was called."), raising=False)
    with pytest.raises(jo.InputError, match="not at hand"):
        jo.train(jo.BC(optimizer="tests.networks.parts:trap"), LOG)


def test_an_optimiser_that_reads_a_changed_global_is_traced_again():
    factor = [0.0]
    learner = TINY["bc"].replace(optimizer=lambda rate: optax.sgd(factor[0] * rate))
    frozen = jo.train(learner, LOG, steps=2).state().network.model
    factor[0] = 100.0
    moved = jo.train(learner, LOG, steps=2).state().network.model
    assert all((old != new).any() for old, new in zip(*map(jax.tree.leaves, (frozen, moved)), strict=True))


@pytest.mark.parametrize("optimizer", [optax.adam(1e-3), "adamw", lambda rate: rate, lambda: optax.adam(1e-3)])
def test_what_is_no_function_of_the_learning_rate_is_refused(optimizer):
    with pytest.raises(jo.InputError, match="a function from the learning rate"):
        jo.train(jo.BC(optimizer=optimizer), LOG)
