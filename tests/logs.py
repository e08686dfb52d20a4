"""Small logs and learners for tests that need something to train on."""

import jax
import numpy as np

import jaxrl_offline as jo

TINY = {
    "bcq": jo.BCQ(hidden=(8,), batch_size=8, target_candidates=2, acting_candidates=3),
    "bc": jo.BC(hidden=(8,), batch_size=8),
    "vae_bc": jo.VAEBC(hidden=(8,), batch_size=8),
    "ddpg": jo.DDPG(hidden=(8,), batch_size=8),
    "dqn": jo.DQN(hidden=(8,), batch_size=8, bins=4),
    "td3_bc": jo.TD3BC(hidden=(8,), batch_size=8),
    "iql": jo.IQL(hidden=(8,), batch_size=8),
    "cql": jo.CQL(hidden=(8,), batch_size=8, penalty_samples=2),
    "rebrac": jo.ReBRAC(hidden=(8,), batch_size=8),
    "edac": jo.EDAC(hidden=(8,), batch_size=8, critics=3),
    "fql": jo.FQL(hidden=(8,), batch_size=8, flow_steps=2),
    "causal": jo.Causal(latent_states=2, restarts=2, horizon="inf", lookahead=2),
    "discrete_bcq": jo.DiscreteBCQ(hidden=(8,), batch_size=8),
    "fqi": jo.FQI(hidden=(8,), batch_size=8, steps_per_round=3),
    "model_based": jo.ModelBased(),
    "bcql": jo.BCQL(),
    "spibb": jo.SPIBB(rare_visits=3),
    "mbs": jo.MBS(rare_visits=3),
}


def random_arrays(kind="discrete", seed=0):
    """Ten episodes of 12 steps, the even ones terminated. Shapes fit CartPole if discrete, else Pendulum."""
    rng = np.random.default_rng(seed)
    discrete = kind == "discrete"
    path = rng.normal(size=(10, 13, 4 if discrete else 3)).astype(np.float32)
    row = np.arange(120)
    return {
        "observations": path[:, :-1].reshape(120, -1),
        "next_observations": path[:, 1:].reshape(120, -1),
        "actions": rng.integers(2, size=120) if discrete else rng.uniform(-2, 2, (120, 1)).astype(np.float32),
        "rewards": rng.normal(size=120).astype(np.float32),
        "terminals": row % 24 == 11,
        "timeouts": row % 24 == 23,
    }


def random_log(kind="discrete", seed=0):
    return jo.load_dataset(random_arrays(kind, seed))


def symbolic_log():
    """`random_log` in a few values, half of its episodes offline."""
    arrays = random_arrays()
    for name in ("observations", "next_observations", "rewards"):
        arrays[name] = arrays[name].reshape(120, -1)[:, 0] > 0
    return jo.load_dataset(arrays | {"regimes": ["offline"] * 5 + ["online"] * 5})


def one_step_log(observations, actions, rewards, **options):
    ends = np.ones(len(rewards), bool)
    return jo.from_arrays(
        observations=observations, actions=actions, rewards=rewards, terminated=ends, truncated=~ends, **options
    )


def assert_identical(tree, other):
    jax.tree.map(np.testing.assert_array_equal, tree, other)


def assert_close(tree, other, rtol=1e-4, atol=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=rtol, atol=atol), tree, other)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_log(log, other):
    for name in ("observations", "actions", "rewards", "next_observations", "terminated", "has_target"):
        np.testing.assert_array_equal(getattr(log, name), getattr(other, name), name, strict=True)
    for name in ("episode_bounds", "costs", "propensities", "groups", "offline", "first_rewards"):
        np.testing.assert_array_equal(getattr(log, name), getattr(other, name), name)
    assert jo.inspect(log)["fingerprint"] == jo.inspect(other)["fingerprint"]
    assert list(jo.inspect(log)["categories"].values()) == list(jo.inspect(other)["categories"].values())
    assert log.action_space.describe().get("labels") == other.action_space.describe().get("labels")
