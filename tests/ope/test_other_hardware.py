"""An evaluation's folder must know its policy again where the rounding differs, and no other policy."""

import json
import os
import platform
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_offline as jo
from jaxrl_offline.data.hashing import hash_arrays
from jaxrl_offline.ope.targets.policy_calls import program_hash
from jaxrl_offline.ope.targets.target_policy import first_observations
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.record import RunRecord, policy_fingerprint, same_policies
from jaxrl_offline.runs.view import PolicyView
from jaxrl_offline.trials.config import RunSettings
from tests.commands import command, start
from tests.logs import TINY, files_in, random_arrays, random_log

STORED = Path(__file__).parents[1] / "stored_runs" / "format_3"
QUICK = {"estimators": "fqe", "steps": 40, "fqe": {"hidden": [8]}}


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flag is for x86")
def test_an_evaluation_begun_with_older_instructions_resumes_without_them(tmp_path):
    np.savez(tmp_path / "log.npz", **random_arrays("continuous"))
    jo.train(TINY["bcq"], tmp_path / "log.npz", seeds=2, steps=4, out=tmp_path / "run")
    line = [
        "evaluate",
        tmp_path / "run",
        "--data",
        tmp_path / "log.npz",
        "--estimators",
        "fqe",
        "--out",
        tmp_path / "out",
    ]
    line += ["--set", "steps=40", "--set", "checkpoint_every=20", "--set", "learner.hidden=[8]"]
    older = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": os.environ["XLA_FLAGS"] + " --xla_cpu_max_isa=SSE4_2"}
    first = start(*line, env=os.environ | older)
    assert (first.communicate(timeout=180), first.returncode)[1] == 0
    shutil.rmtree(tmp_path / "out" / "checkpoints" / "40")
    begun = RunFolder(tmp_path / "out").read_record().target

    resumed = command(*line)
    assert (resumed.returncode, "Resuming from step 20" in resumed.stderr) == (0, True), resumed.stderr
    ended = RunFolder(tmp_path / "out").read_record().target
    assert begun["policy"] != ended["policy"], "the flag changed no rounding, so this shows nothing"
    assert begun["program"] == ended["program"]
    assert same_policies(begun | {"program": None}, ended)


@given(rows=st.integers(1, 200_000), seed=st.integers(0, 10**6))
def test_rounding_passes_and_another_choice_at_one_row_does_not(rows, seed):
    rng = np.random.default_rng(seed)
    actions = rng.uniform(-1, 1, (rows, 2)).astype(np.float32)
    rounded, changed = actions + rng.normal(0, 1e-6, actions.shape).astype(np.float32), actions.copy()
    changed[rng.integers(rows), 0] += 0.05
    same, near, other = (policy_fingerprint([each], None) for each in (actions, rounded, changed))
    assert (same_policies(same, near), same_policies(same, other)) == (True, False)


@pytest.mark.parametrize("by_callback", [False, True])
def test_new_code_around_the_same_arrays_is_another_policy(by_callback, tmp_path):
    def policy_with(threshold):
        def rule(observation):
            return (observation[0] > threshold).astype(np.int32)

        class Rule(jo.Policy):
            weights: np.ndarray

            def act(self, observation, key):
                if by_callback:
                    return jax.pure_callback(rule, np.int32(0), observation, vmap_method="sequential")
                return rule(observation * self.weights)

        return Rule(np.ones(4, np.float32))

    for _ in range(2):
        jo.evaluate(policy_with(0.0), random_log(), out=tmp_path, **QUICK)
    with pytest.raises(jo.InputError, match="the evaluated policy"):
        jo.evaluate(policy_with(0.1), random_log(), out=tmp_path, **QUICK)


@pytest.mark.parametrize("as_array", [np.asarray, jax.numpy.asarray])
def test_an_array_that_the_code_closes_over_is_part_of_the_program(as_array):
    def hash_with(last):
        table = as_array(np.append(np.arange(5000) % 2, last))

        class Lookup(jo.Policy):
            @jax.jit
            def act(self, observation, key):
                return jax.numpy.asarray(table)[observation[0].astype(int)]

        log = random_log()
        return program_hash([Lookup()], log, PolicyView(log.action_space))

    assert hash_with(0) == hash_with(0) != hash_with(1)


def test_an_evaluation_of_format_3_opens_and_resumes(tmp_path):
    shutil.copytree(STORED / "evaluation", tmp_path / "evaluation")
    jo.write_report(tmp_path / "evaluation", tmp_path / "report.html")
    shutil.rmtree(tmp_path / "evaluation" / "checkpoints" / "40")
    run = jo.restore(STORED.with_name("format_1") / "fqi")
    jo.evaluate(run, random_log(), out=tmp_path / "evaluation", checkpoint_every=20, **QUICK)
    earlier, now = (RunFolder(folder / "evaluation").metrics.read(40) for folder in (STORED, tmp_path))
    assert now[:40] == earlier[:40]
    assert now[-1]["estimate"] == pytest.approx(earlier[-1]["estimate"], abs=1e-2)


def test_a_folder_of_format_3_still_knows_a_policy_whose_rounding_depends_on_the_blocks(tmp_path):
    log, policy = random_log("continuous"), jo.train(jo.BC(), random_log("continuous"), steps=1).policy()
    jo.evaluate(policy, log, out=tmp_path, **QUICK)

    @jax.jit
    def as_then(policy, space, observations):
        return jax.lax.map(lambda row: space.encode(policy.act(row, jax.random.key(0))), observations, batch_size=64)

    later, first = (
        as_then(policy, log.action_space, each) for each in (log.next_observations, first_observations(log))
    )
    record = json.loads((tmp_path / "run.json").read_text()) | {"format_version": 3}
    record["target"] = {
        "signal": "reward",
        "trials": [0],
        "policy": hash_arrays([later, first.reshape(10, -1, 1)])[:16],
    }
    (tmp_path / "run.json").write_text(json.dumps(record))
    before = files_in(tmp_path / "checkpoints")
    jo.evaluate(policy, log, out=tmp_path, **QUICK)
    assert files_in(tmp_path / "checkpoints") == before


def test_hosts_must_evaluate_the_same_policy_up_to_rounding(monkeypatch):
    def record_of(action):
        target = {"signal": "reward", "trials": [0]} | policy_fingerprint([np.full(9, action)], None)
        return RunRecord.of(jo.FQE(), random_log(), RunSettings(), target)

    def check_beside(action):
        monkeypatch.setattr("jaxrl_offline.runs.record.from_every_host", lambda own: [own, record_of(action).target])
        record_of(0.5).check_same_on_all_hosts()

    check_beside(0.5000001)
    with pytest.raises(jo.InputError, match="The hosts differ"):
        check_beside(0.6)
