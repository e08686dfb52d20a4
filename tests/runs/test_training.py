import json
import shutil
from importlib.metadata import Distribution
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow.csv
import pytest

import jaxrl_offline as jo
from jaxrl_offline.data.fingerprints import Sketch
from jaxrl_offline.trials.placement import Placement
from tests.logs import TINY, assert_identical, files_in, random_log


def train(out=None, learner=TINY["fqi"], **settings):
    return jo.train(learner, random_log(), out=out, **{"seeds": 3, "steps": 12, "log_every": 4} | settings)


@pytest.mark.device
def test_extending_equals_training_at_once_and_earlier_steps_stay_open(tmp_path):
    short = train(tmp_path, steps=5)
    train(tmp_path)
    assert_identical(jo.restore(tmp_path).progress, train().progress)
    assert_identical(jo.restore(tmp_path, step=5).progress, short.progress)
    assert [row["step"] for row in jo.restore(tmp_path).metrics if row["trial"] == 0] == [4, 5, 8, 12]


def test_a_smaller_budget_changes_nothing(tmp_path):
    train(tmp_path)
    before = files_in(tmp_path)
    assert train(tmp_path, steps=4).step == 12
    assert files_in(tmp_path) == before


def test_extending_a_run_keeps_as_many_checkpoints_as_it_was_told_to(tmp_path):
    train(tmp_path, steps=16, checkpoint_every=4, keep_checkpoints=4)
    train(tmp_path, steps=20)
    assert {entry.name for entry in (tmp_path / "checkpoints").iterdir()} == {"8", "12", "16", "20"}


def test_a_half_written_metrics_row_is_replaced(tmp_path):
    train(tmp_path, steps=8)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 12, "tri')
    train(tmp_path)
    assert jo.restore(tmp_path).metrics == train().metrics


def test_the_record_holds_the_resolved_config_versions_and_fingerprint(tmp_path):
    train(tmp_path)
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["format_version"] == 4
    assert record["learner"]["learning_rate"] == jo.FQI().learning_rate
    assert record["versions"]["jax"] == jax.__version__
    assert record["data"]["fingerprint"] == jo.inspect(random_log())["fingerprint"]


def test_a_checkout_that_is_not_installed_records_its_version(tmp_path, monkeypatch):
    from_name = Distribution.from_name
    monkeypatch.setattr(Distribution, "from_name", lambda name: from_name(name.replace("jaxrl", "absent")))
    assert train(tmp_path).record.versions["jaxrl-offline"] == jo.__version__


class Fragile(jo.FQI):
    """Seed 1 overflows at its sixth step."""

    name = "fragile"

    def step(self, key, state, buffer, inputs):
        doomed = jax.random.fold_in(jax.random.split(jax.random.key(1))[1], 5)
        state, metrics = super().step(key, state, buffer, inputs)
        model = jax.tree.map(lambda array: jnp.where(key == doomed, jnp.inf, array), state.q.model)
        return state.replace(q=state.q.replace(model=model)), metrics


def test_a_non_finite_seed_is_named_and_stopped_while_the_others_finish(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(jo.LEARNERS, "fragile", Fragile)
    train(tmp_path, Fragile(hidden=(8,), batch_size=8, steps_per_round=3))
    run = jo.restore(tmp_path)

    assert "Seed 1 (trial 1) turned non-finite by step 8" in caplog.text
    assert [trial.status for trial in run.trials] == ["ok", "failed", "ok"]
    assert [row["step"] for row in run.metrics if row["trial"] == 1] == [4, 8]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), run.state(2), train().state(2))
    with pytest.raises(jo.InputError, match="non-finite by step 8"):
        run.policy(1)
    result = jo.rollout(run, "CartPole-v1", episodes=2)
    assert (result.mean_return.left_out, result.trials[1].mean_return) == ([1], None)


def test_rollouts_during_training_are_logged_and_change_nothing():
    run = train(env="CartPole-v1", rollout_every=8, rollout_episodes=2)
    assert [row["step"] for row in run.metrics if "mean_return" in row] == [8, 8, 8]
    assert_identical(run.progress.replace(best=None), train().progress)


def test_action_bounds_come_from_the_environment():
    space = jo.train(TINY["bcq"], random_log("continuous"), env="Pendulum-v1", steps=4).policy().scaling.action_space
    assert (space.low.tolist(), space.high.tolist()) == ([-2], [2])


def test_devices_share_the_buffer_and_split_the_trials():
    if jax.default_backend() != "cpu":
        pytest.skip("only CPU devices have memory in common")
    placement = Placement.for_trials(3)
    shards = placement.share(random_log()).observations.addressable_shards
    assert len(shards) == 2
    assert len({shard.data.unsafe_buffer_pointer() for shard in shards}) == 1
    assert [shard.data.tolist() for shard in placement.split(np.arange(3)).addressable_shards] == [[0, 1], [2, 2]]


def test_damaged_and_newer_runs_are_named(tmp_path):
    train(tmp_path)
    with pytest.raises(jo.InputError, match="It has: 12"):
        jo.restore(tmp_path, step=3)
    with pytest.raises(jo.InputError, match="Name one, from 0 to 2"):
        jo.restore(tmp_path).policy()
    for path in (tmp_path / "checkpoints").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(jo.InputError, match="cut off or damaged"):
        jo.restore(tmp_path)
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(jo.InputError, match="Upgrade"):
        jo.restore(tmp_path)


STORED = Path(__file__).parents[1] / "stored_runs" / "format_1"


@pytest.mark.device
@pytest.mark.parametrize("name", ["bcq", "discrete_bcq", "fqi"])
def test_a_stored_run_opens_acts_as_it_did_and_resumes(name, tmp_path):
    run = jo.restore(STORED / name)
    log = jo.load_dataset(STORED / f"{run.learner.action_kinds[0]}.npz")
    expected = json.loads((STORED / "actions.json").read_text())[name]
    np.testing.assert_allclose(run.policy(1).act(log.observations[:20], jax.random.key(0)), expected, atol=1e-3)

    shutil.copytree(STORED / name, tmp_path / name)
    extended = jo.train(run.learner, log, seeds=2, steps=run.step + 4, out=tmp_path / name)
    assert extended.metrics[:-2] == run.metrics


def test_a_stored_run_of_a_table_opens_predicts_as_it_did_and_resumes(tmp_path):
    stored = STORED.with_name("format_2")
    run = jo.restore(stored / "fqi")
    jo.predict(run, stored / "log.csv", trial=1, out=tmp_path / "actions.csv")
    assert (tmp_path / "actions.csv").read_text() == (stored / "actions.csv").read_text()

    shutil.copytree(stored / "fqi", tmp_path / "fqi")
    extended = jo.train(run.learner, stored / "log.csv", seeds=2, steps=run.step + 4, out=tmp_path / "fqi")
    assert extended.metrics[:-2] == run.metrics


def test_a_stored_causal_run_opens_predicts_as_it_did_and_resumes(tmp_path):
    stored = STORED.with_name("format_2")
    run = jo.restore(stored / "causal")
    predicted, expected = jo.predict(run, stored / "regimes.csv"), pyarrow.csv.read_csv(stored / "causal_actions.csv")
    assert predicted["action"].to_pylist() == expected["action"].to_pylist()
    np.testing.assert_allclose(predicted["expected_reward_left"], expected["expected_reward_left"], atol=1e-3)

    shutil.copytree(stored / "causal", tmp_path / "causal")
    extended = jo.train(run.learner, stored / "regimes.csv", steps=run.step + 4, out=tmp_path / "causal")
    assert extended.metrics[:-1] == run.metrics


def test_a_stored_tabular_run_opens_predicts_as_it_did_and_knows_its_episodes():
    stored = STORED.with_name("format_2")
    run, log = jo.restore(stored / "spibb"), jo.load_dataset(stored / "regimes.csv")
    predicted, expected = jo.predict(run, stored / "regimes.csv"), pyarrow.csv.read_csv(stored / "spibb_actions.csv")
    np.testing.assert_allclose(predicted["prob_left"], expected["prob_left"], atol=1e-6)
    assert run.record.data.sketch == Sketch.of(log)


def test_stored_sweeps_online_runs_and_baselines_open_and_act_as_they_did(tmp_path):
    stored, observations = STORED.with_name("format_3"), random_log("continuous").observations[:5]
    for name, expected in json.loads((stored / "actions.json").read_text()).items():
        actions = jo.restore(stored / name).policy(1).act(observations, jax.random.key(0))
        np.testing.assert_allclose(actions, expected, atol=1e-3, err_msg=name)

    shutil.copytree(stored / "online", tmp_path / "online")
    settings = {"seeds": 2, "steps": 15, "warmup": 30, "steps_per_round": 5}
    extended = jo.train_online(TINY["dqn"], "Pendulum-v1", out=tmp_path / "online", **settings)
    assert (extended.run.metrics[:-2], extended.logs[1].steps) == (jo.restore(stored / "online").metrics, 45)


def test_a_stored_run_of_two_hosts_opens_acts_as_it_did_and_resumes_on_one(tmp_path):
    stored = STORED.with_name("format_4")
    run, log = jo.restore(stored / "hosts"), random_log("continuous")
    actions = [run.policy(trial).act(log.observations[:5], jax.random.key(0)) for trial in range(3)]
    np.testing.assert_allclose(actions, json.loads((stored / "actions.json").read_text()), atol=1e-3)

    shutil.copytree(stored / "hosts", tmp_path / "hosts")
    assert jo.train(run.learner, log, seeds=3, steps=run.step + 4, out=tmp_path / "hosts").metrics[:-3] == run.metrics
