"""No learner backs up or recommends an action that is not allowed."""

import jax
import numpy as np
import pyarrow as pa
import pytest

import jaxrl_offline as jo
from jaxrl_offline.learners.tabular import TabularLearner

DISCRETE = [name for name, learner in jo.LEARNERS.items() if "discrete" in learner.action_kinds]
TABULAR = [name for name in DISCRETE if issubclass(jo.LEARNERS[name], TabularLearner)]
NEURAL = [name for name in DISCRETE if name not in (*TABULAR, "causal", "bc", "iql")]


def vault_log():
    """Two steps. Both ways lead to the same vault, where "grab" pays 10 and "leave" 1. After "knock", which pays 2,
    "grab" is ruled out. So "sneak" is worth 10 and "knock" 3, but 12 to a learner that backs up "grab" there.
    """
    rows = []
    for episode in range(200):
        first = ("knock", "sneak")[episode % 2]
        second = "grab" if episode % 4 == 1 else "leave"
        for step, action, allowed in (
            (0, first, ["knock", "sneak"]),
            (1, second, ["leave", "grab" * (first == "sneak")]),
        ):
            reward = {"knock": 2, "sneak": 0, "grab": 10, "leave": 1}[action]
            flags = {f"allowed_{label}": label in allowed for label in ("knock", "sneak", "grab", "leave")}
            rows.append({"episode": episode, "step": step, "obs": step, "action": action, "reward": reward} | flags)
    return pa.Table.from_pylist(rows)


@pytest.mark.parametrize("name", NEURAL)
def test_values_and_choices_heed_what_is_allowed(name):
    table = vault_log()
    settings = {
        "discrete_bcq": {"threshold": 0, "target_rate": 0.05},
        "fqi": {"steps_per_round": 200},
        "dqn": {"target_rate": 0.05},
        "cql": {"target_rate": 0.05, "penalty_weight": 0.001},
    }[name]
    learner = jo.LEARNERS[name](hidden=(16,), gamma=1, learning_rate=0.01, **settings)
    policy = jo.train(learner, jo.load_dataset(table, episode_end="terminal"), steps=1000).policy()
    values = dict(zip(policy.scaling.action_space.names, policy.q_values(table.to_pylist()[0]).tolist(), strict=True))
    assert (values["knock"], values["sneak"]) == pytest.approx((3, 10), abs=0.2)
    assert jo.predict(policy, table[:4])["action"].to_pylist() == ["sneak", "leave", "sneak", "grab"]

    flags = np.array([[(number >> bit) & 1 for bit in range(4)] for number in range(1, 16)])
    labels = policy.scaling.action_space.names
    rows = {"obs": np.ones(15)} | {f"allowed_{label}": column for label, column in zip(labels, flags.T, strict=True)}
    chosen = jo.predict(policy, rows)["action"].to_pylist()
    assert all(rows[f"allowed_{label}"][index] for index, label in enumerate(chosen))
    for nothing_allowed in (dict.fromkeys(rows, 0), np.zeros(5)):
        with pytest.raises(jo.InputError, match="none of the logged actions"):
            policy.act(nothing_allowed, jax.random.key(0))


def test_iql_plans_ahead_and_heeds_what_is_allowed():
    table = vault_log()
    learner = jo.IQL(hidden=(16,), gamma=1, learning_rate=0.01, target_rate=0.05, batch_size=64)
    policy = jo.train(learner, jo.load_dataset(table, episode_end="terminal"), steps=600).policy()
    assert jo.predict(policy, table[:4])["action"].to_pylist() == ["sneak", "leave", "sneak", "grab"]


def test_cloning_heeds_what_is_allowed():
    table = vault_log()
    policy = jo.train(
        jo.BC(hidden=(16,), batch_size=512), jo.load_dataset(table, episode_end="terminal"), steps=1000
    ).policy()
    expected = [[0, 0.5, 0, 0.5], [0, 0, 1, 0], [0, 0.5, 0, 0.5], [0.5, 0, 0.5, 0]]
    probabilities = policy.probabilities(table[:4])
    np.testing.assert_allclose(probabilities, np.array(expected), atol=0.05)
    assert ((probabilities == 0) == (np.array(expected) == 0)).all()


@pytest.mark.parametrize("name", TABULAR)
def test_tables_heed_what_is_allowed_even_in_an_unseen_state(name):
    table = vault_log()
    policy = jo.train(jo.LEARNERS[name](gamma=1), jo.load_dataset(table, episode_end="terminal"), steps=100).policy()
    assert jo.predict(policy, table[:4])["action"].to_pylist() == ["sneak", "leave", "sneak", "grab"]
    unseen = {"obs": 7, "allowed_grab": 1, "allowed_knock": 1, "allowed_leave": 0, "allowed_sneak": 0}
    assert policy.probabilities(unseen) == pytest.approx([1 / 3, 2 / 3, 0, 0])


@pytest.mark.slow
def test_the_causal_planner_heeds_what_is_allowed():
    table = vault_log().append_column("regime", [["online"] * 400])
    log = jo.load_dataset(table, episode_end="terminal")
    policy = jo.train(jo.Causal(gamma=1, latent_states=12), log).policy()
    assert jo.predict(policy, table[:4])["action"].to_pylist() == ["sneak", "leave", "sneak", "grab"]
    values = policy.plan.action_values(policy.start(log.observations[0])).tolist()
    values = dict(zip(policy.model.action_labels, values, strict=True))
    assert (values["knock"], values["sneak"]) == pytest.approx((3, 10), abs=0.2)


def test_evaluation_refuses_a_policy_that_ignores_what_is_allowed():
    class Uniform(jo.DiscretePolicy):
        def probabilities(self, observation):
            return jax.numpy.full(4, 0.25)

    with pytest.raises(jo.InputError, match="rule out"):
        jo.evaluate(Uniform(), jo.load_dataset(vault_log(), episode_end="terminal"))
