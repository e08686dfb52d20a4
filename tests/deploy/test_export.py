import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxrl_offline as jo
from tests.commands import command
from tests.learners.test_allowed import vault_log
from tests.logs import TINY, files_in, random_log, symbolic_log

pytestmark = pytest.mark.device

WITHOUT_THE_PACKAGE = """
import sys
sys.modules.update(dict.fromkeys(["jaxrl_offline", "flax", "optax"]))  # Importing them now fails.
import jax, numpy as np, pathlib
given, key = np.load("observations.npz"), jax.random.key_data(jax.random.key(5))
policies = {name: jax.export.deserialize(bytearray(pathlib.Path(name).read_bytes())) for name in given}
assert all(policy.platforms == ("cpu", "cuda", "tpu") for policy in policies.values())
np.savez("actions.npz", **{f"{name} {n}": policies[name].call(given[name][:n], key) for name in given for n in (1, 7)})
"""


def loaded(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


def test_every_kind_of_policy_acts_the_same_without_the_package(tmp_path):
    observations, expected = {}, {}
    for name in ("bcq", "vae_bc", "ddpg", "dqn", "bc", "discrete_bcq", "spibb"):
        learner = TINY[name]
        log = (
            symbolic_log().replace(offline=None)
            if name == "spibb"
            else random_log("continuous" if name == "dqn" else learner.action_kinds[0])
        )
        run = jo.train(learner, log, seeds=3, steps=12, log_every=4)
        jo.export(run, tmp_path / name, trial=2)
        observations[name] = log.observations
        expected |= {f"{name} {n}": run.policy(2).act(log.observations[:n], jax.random.key(5)) for n in (1, 7)}
    np.savez(tmp_path / "observations.npz", **observations)
    subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE], cwd=tmp_path, check=True)
    actions = np.load(tmp_path / "actions.npz")
    for name, wanted in expected.items():
        np.testing.assert_allclose(actions[name], wanted, atol=1e-5, err_msg=name, strict=True)


def test_the_schema_is_enough_to_go_from_named_cells_to_a_label(tmp_path):
    table = vault_log().append_column("light", [["red", "green", "amber", "red"] * 100])
    log = jo.load_dataset(table, episode_end="terminal", columns={"obs": ["obs", "light"]})
    policy = jo.train(TINY["fqi"], log, steps=4, out=tmp_path / "run").policy()
    assert command("export", tmp_path / "run", "--out", tmp_path / "policy").returncode == 0
    schema, key = json.loads((tmp_path / "policy.json").read_text()), np.zeros(2, np.uint32)

    def coded(row, column):
        codes = {each["label"]: each["code"] for each in column.get("categories", [])}
        return codes.get(row[column["name"]], row[column["name"]])

    rows = np.array([[coded(row, column) for column in schema["columns"]] for row in table[:4].to_pylist()], np.float32)
    labels = {each["code"]: each["label"] for each in schema["actions"]["labels"]}
    codes = loaded(tmp_path / "policy").call(rows, key).tolist()
    assert [labels[code] for code in codes] == jo.predict(policy, table[:4])["action"].to_pylist()
    assert schema["arguments"][0] == {"name": "observations", "shape": ["batch", 6], "dtype": "float32"}

    rows[:, [column["kind"] == "allowed" for column in schema["columns"]]] = 0
    assert set(loaded(tmp_path / "policy").call(rows, key).tolist()) == {schema["actions"]["none_allowed"]}
    assert schema["actions"]["none_allowed"] not in labels

    before = files_in(tmp_path)
    assert command("export", tmp_path / "run", "--out", tmp_path / "policy").returncode == 2
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("time", [1, 4])
def test_a_policy_with_a_belief_takes_histories(time, tmp_path):
    task = jo.TASKS["tiger-10"]
    policy, log = jo.plan(task.model(), horizon=10), jo.collect("tiger-10", lambda observation: 0, episodes=60)
    jo.export(policy, tmp_path / "policy")
    rows = log.first_rows[log.episode_lengths >= time][:, None] + np.arange(time)
    rewards = np.where(np.arange(time) > 0, log.rewards[rows - 1], np.nan).astype(np.float32)
    histories = (log.observations[rows], log.actions[rows - 1], rewards)

    @jax.vmap
    def expected(observations, actions, rewards):
        memory = policy.start(observations[0])
        for step in range(1, time):
            memory = policy.observe(memory, actions[step], rewards[step], observations[step])
        return policy.decide(memory, jax.random.key(0))

    actions = loaded(tmp_path / "policy").call(*histories)
    np.testing.assert_array_equal(actions, jax.jit(expected)(*histories))
    assert time == 1 or len(set(actions.tolist())) > 1
