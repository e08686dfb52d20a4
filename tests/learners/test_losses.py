"""Take one real step, read each network's gradient from Adam, and set it beside the reference terms' slopes."""

from dataclasses import fields
from functools import cache
from unittest.mock import patch

import jax
import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.learners import fql, sac, td3, vae
from jaxrl_offline.networks import Trainable
from tests.learners import reference_losses
from tests.logs import random_arrays

ROWS = 24
SMALL = {"hidden": (4,), "gamma": reference_losses.GAMMA, "learning_rate": 0.0, "batch_size": ROWS}
TARGET_RATE = 0.005

# For each term: the network that it trains, and its weight.
CASES = {
    "bc_continuous": (jo.BC(**SMALL), {"cloning_loss": ("network", 1)}),
    "bc_discrete": (jo.BC(**SMALL), {"cloning_loss": ("network", 1)}),
    "vae_bc": (jo.VAEBC(**SMALL), {"reconstruction_loss": ("vae", 1), "kl": ("vae", 0.5)}),
    "dqn_continuous": (jo.DQN(**SMALL, bins=4), {"critic_loss": ("q", 1)}),
    "dqn_discrete": (jo.DQN(**SMALL), {"critic_loss": ("q", 1)}),
    "ddpg": (
        jo.DDPG(**SMALL, actor_learning_rate=0.0, weight_decay=0.1),
        {"critic_loss": ("critics", 1), "decay": ("critics", 0.1), "actor_q": ("actor", -1)},
    ),
    "td3_bc": (
        jo.TD3BC(**SMALL, actor_every=1, target_noise=0.8, target_noise_clip=0.9, layer_norm=False),
        {"critic_loss": ("critics", 1), "cloning_loss": ("actor", 1), "relative_value": ("actor", -2.5)},
    ),
    "td3_bc_three_normalised_critics": (
        jo.TD3BC(**SMALL, actor_every=1, target_noise=0.8, target_noise_clip=0.9, critics=3, layer_norm=True),
        {"critic_loss": ("critics", 1), "cloning_loss": ("actor", 1), "relative_value": ("actor", -2.5)},
    ),
    "bcq": (
        jo.BCQ(**SMALL, target_candidates=3, max_perturbation=0.5),
        {
            "reconstruction_loss": ("vae", 1),
            "kl": ("vae", 0.5),
            "critic_loss": ("critics", 1),
            "perturbed_q": ("perturbation", -1),
        },
    ),
    "discrete_bcq": (
        jo.DiscreteBCQ(**SMALL, threshold=0.8, logit_penalty=0.3),
        {"critic_loss": ("q", 1), "cross_entropy": ("classifier", 1), "squared_logits": ("classifier", 0.3)},
    ),
    "fqi_discrete": (jo.FQI(**SMALL), {"critic_loss": ("q", 1)}),
    "iql": (
        jo.IQL(**SMALL, max_weight=1.2),
        {"value_loss": ("value", 1), "actor_loss": ("actor", 1), "critic_loss": ("critics", 1)},
    ),
    "iql_discrete": (
        jo.IQL(**SMALL, max_weight=1.2),
        {"value_loss": ("value", 1), "actor_loss": ("actor", 1), "critic_loss": ("critics", 1)},
    ),
    "rebrac": (
        jo.ReBRAC(**SMALL, actor_every=1, target_noise=0.8, target_noise_clip=0.9, actor_penalty=0.3, critic_penalty=2),
        {"critic_loss": ("critics", 1), "cloning_loss": ("actor", 0.3), "relative_value": ("actor", -1)},
    ),
    "edac": (
        jo.EDAC(**SMALL, actor_learning_rate=0.0, critics=3, diversity_weight=0.7, activation="tanh"),
        {
            "critic_loss": ("critics", 1),
            "similarity": ("critics", 0.7),
            "actor_q": ("actor", -1),
            "entropy_bonus": ("actor", -1),
            "entropy_gap": ("log_entropy_weight", 1),
        },
    ),
    "fql": (
        jo.FQL(**SMALL, flow_steps=3, distillation_weight=3, min_weight=0.25),
        {
            "flow_loss": ("velocity", 1),
            "critic_loss": ("critics", 1),
            "distillation_loss": ("actor", 3),
            "relative_value": ("actor", -1),
        },
    ),
    "cql_discrete": (jo.CQL(**SMALL), {"critic_loss": ("q", 1), "penalty": ("q", 1)}),
    "cql_continuous": (
        jo.CQL(**SMALL, actor_learning_rate=0.0, penalty_samples=3),
        {
            "critic_loss": ("critics", 1),
            "penalty": ("critics", 5),
            "actor_q": ("actor", -1),
            "entropy_bonus": ("actor", -1),
            "entropy_gap": ("log_entropy_weight", 1),
        },
    ),
}


def log_for(case):
    """Its first rows hold a termination, and a time-out that has no target."""
    rng, arrays = np.random.default_rng(1), random_arrays()
    del arrays["next_observations"]
    arrays["actions"] = rng.integers(3, size=120) if "discrete" in case else rng.uniform(-2, 5, (120, 2))
    log = jo.load_dataset(arrays)
    return log.replace(scaling=log.scaling.replace(reward_unit=np.float32(1)))


def networks_of(state):
    parts = {field.name: getattr(state, field.name) for field in fields(state) if field.name != "scaling"}
    return in_float64({name: part.model if isinstance(part, Trainable) else part for name, part in parts.items()})


def in_float64(tree):
    return jax.tree.map(lambda array: np.array(array, float), tree)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


@cache
def one_step(case):
    learner, log, rng, draws = CASES[case][0], log_for(case), np.random.default_rng(2), []

    def scrambled(path, leaf):
        """Target networks differ from the trained ones, and no parameter is 0."""
        name = jax.tree_util.keystr(path)
        return (
            np.zeros(leaf.shape, leaf.dtype)
            if "optimizer_state" in name or "updates_done" in name
            else rng.normal(0, 0.4, leaf.shape).astype(leaf.dtype)
        )

    shapes = jax.eval_shape(learner.init, jax.random.key(0), log.for_learners(), None)
    state = jax.tree.map_with_path(scrambled, shapes).replace(scaling=log.scaling)
    if case.startswith("iql"):  # Centres the advantages, so that both signs occur.
        batch, nets = in_float64(log.batch(np.arange(ROWS))), networks_of(state)
        state.value.model.params["layer_1"]["bias"] += np.median(reference_losses.advantages_of(nets, batch))

    def normal(key, shape):
        draws.append(rng.standard_normal(shape, np.float32))
        return draws[-1]

    def uniform(key, shape, minval=0, maxval=1):
        draws.append(rng.random(shape, np.float32))
        return minval + (maxval - minval) * draws[-1]

    with (
        patch.object(jax.random, "uniform", uniform),
        patch.object(vae, "normal_draws", normal),
        patch.object(td3, "normal_draws", normal),
        patch.object(sac, "normal_draws", normal),
        patch.object(fql, "normal_draws", normal),
        patch.object(jo.ReplayBuffer, "sample_rows", lambda *_: np.arange(ROWS)),
    ):
        after, metrics = jax.jit(lambda state: learner.step(jax.random.key(0), state, log, None))(state)
        metrics |= learner.measure(after, log, None)
    batch, fixed = in_float64(log.batch(np.arange(ROWS))), networks_of(state)
    return state, after, metrics, lambda nets: getattr(reference_losses, case)(nets, fixed, batch, in_float64(draws))


def slopes(terms, nets, name, width=1e-6):
    """Of each term in each of one network's parameters, by central differences."""
    rows = []
    for leaf in jax.tree.leaves(nets[name]):
        for index in np.ndindex(leaf.shape):
            leaf[index] += width
            above = terms(nets)
            leaf[index] -= 2 * width
            rows.append({term: (above[term] - below) / (2 * width) for term, below in terms(nets).items()})
            leaf[index] += width
    return {term: np.array([row[term] for row in rows]) for term in rows[0]}


@pytest.mark.xdist_group("losses")
@pytest.mark.parametrize("case", CASES)
class TestEachLoss:
    def test_has_the_reference_value(self, case):
        state, _, metrics, terms = one_step(case)
        expected = terms(networks_of(state))
        reported = expected.keys() - {"decay", "relative_value", "entropy_bonus", "entropy_gap", "squared_logits"}
        assert {name: metrics[name] for name in reported} == pytest.approx(
            {name: expected[name] for name in reported}, rel=1e-4
        )

    def test_sends_each_terms_gradient_to_its_network_and_no_other(self, case):
        state, after, _, terms = one_step(case)
        routes, nets = CASES[case][1], networks_of(state)
        trained = {name for name in nets if isinstance(getattr(state, name), Trainable)}
        assert trained == {network for network, _ in routes.values()}
        for name in trained:
            gradient = (
                flat(getattr(after, name).optimizer_state[0].mu) / 0.1
            )  # Adam's first mean is a tenth of the gradient.
            by_term = slopes(terms, nets, name)
            own = [weight * by_term[term] for term, (network, weight) in routes.items() if network == name]
            np.testing.assert_allclose(gradient, sum(own), atol=1e-4, err_msg=name)
            # So a dead term, or a leak from any other that depends on this network, would have been seen.
            assert all(np.abs(slope).max() > 0.003 for slope in own)
            assert all(np.abs(slope).max() > 0.003 for slope in by_term.values() if slope.any())


@pytest.mark.xdist_group("losses")
@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith(("bc_", "vae", "fqi"))])
def test_targets_only_drift_toward_the_trained_networks(case):
    before, after = map(networks_of, one_step(case)[:2])
    targets = [name for name in before if name.startswith("target_")]
    assert targets
    for name in targets:
        gap = flat(before[name.removeprefix("target_")]) - flat(before[name])
        np.testing.assert_allclose(flat(after[name]) - flat(before[name]), TARGET_RATE * gap, atol=1e-6)
