"""What every learner must do. A learner added to LEARNERS is tested here once `TINY` has a small one."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.learners.fqe import FQEInputs
from jaxrl_offline.learners.return_range import RewardExtremes
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.training.loop import fit
from jaxrl_offline.trials.chunk import finish_trials, for_devices, init_key, init_trials, step_key, train_chunk
from jaxrl_offline.trials.config import RunSettings
from jaxrl_offline.trials.placement import Placement
from jaxrl_offline.trials.sweep import Sweep
from tests.logs import TINY, assert_close, assert_identical, random_log, symbolic_log

TINY_FQE = jo.FQE(hidden=(8,), batch_size=8, decay_steps=100)
CASES = {
    f"{name}-{kind}" if len(cls.action_kinds) > 1 else name: (TINY[name], kind)
    for name, cls in jo.LEARNERS.items()
    for kind in cls.action_kinds
} | {
    "fqe-discrete": (TINY_FQE, "discrete"),
    "fqe-continuous": (TINY_FQE.replace(horizon=5), "continuous"),
}
every_learner = pytest.mark.parametrize("case", CASES)
pytestmark = [pytest.mark.device, pytest.mark.xdist_group("contract")]  # They share traced and compiled programs.


def log_for(case):
    learner, kind = CASES[case]
    if not learner.needs_whole_log:
        return random_log(kind)
    return symbolic_log() if learner.deconfounds else symbolic_log().replace(offline=None)


def set_up(case, seeds):
    """The learner, its prepared data, and its inputs for this many trials."""
    learner, _ = CASES[case]
    log = log_for(case)
    if not isinstance(learner, jo.FQE):
        return learner, learner.prepared(log), None
    actions = np.asarray(log.action_space.encode(log.actions))
    inputs = FQEInputs(actions, actions[log.first_rows, None], RewardExtremes.of(log), np.float32(0), np.float32(1))
    return learner, log, jax.tree.map(lambda array: np.stack([array] * seeds), inputs)


def fitted(case, steps, folder=None, seeds=3, first_seed=0, checkpoint_every=6):
    learner, log, inputs = set_up(case, seeds)
    settings = RunSettings(seeds, first_seed, steps, log_every=4, checkpoint_every=checkpoint_every)
    if folder:
        folder.mkdir(exist_ok=True)
    return fit(learner, log, settings, inputs=inputs, folder=folder and RunFolder(folder))


def placed(case):
    """Three trials as an accelerator would hold them."""
    learner, log, inputs = set_up(case, 3)
    placement = replace(Placement.for_trials(3), accelerator=True, vectorized=True)
    return (
        placement,
        placement.split(Sweep([[learner]], [0, 1, 2]).stacked(0, inputs)),
        placement.share(for_devices(log)),
    )


@every_learner
def test_a_run_and_a_numeric_sweep_trace_and_compile_one_chunk(case, monkeypatch):
    cls = type(CASES[case][0])
    chex.clear_trace_counter()
    monkeypatch.setattr(cls, "step", chex.assert_max_traces(cls.step, n=1))
    if case == next(iter(CASES)):  # Only once, as the tests below reuse what these compile.
        train_chunk.clear_cache()
    compiled = train_chunk._cache_size()
    result = fitted(case, 13)
    assert sorted({row["step"] for row in result.metrics}) == [4, 6, 8, 12, 13]
    assert train_chunk._cache_size() - compiled == 1

    learner, data, inputs = set_up(case, 3)
    swept = fit(learner, data, RunSettings(steps=4, log_every=4, sweep={"gamma": [0.3, 0.6, 0.9]}), inputs=inputs)
    assert (len(swept.metrics), train_chunk._cache_size() - compiled) == (3, 1)  # Other numbers reuse the compilation.


@every_learner
def test_every_learned_array_moves(case):
    placement, trials, log = placed(case)
    before = placement.gather(init_trials(trials, log, placement=placement)).state
    after = fitted(case, 12).progress.state
    for (path, old), new in zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True):
        name = jax.tree_util.keystr(path)
        moved = (old != new).reshape(3, -1).any(axis=1)
        fixed = "scaling|alphabet|knows_first_reward|tried|observations|logged_shares|worst_return"
        assert moved.tolist() == [not re.search(fixed, name)] * 3, name


@every_learner
def test_a_seed_is_the_same_whatever_its_neighbours_and_chunks(case):
    stacked = fitted(case, 12).progress.state
    moved = fitted(case, 12, first_seed=2, checkpoint_every=5).progress.state
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a[2], b[0], rtol=1e-4, atol=1e-5), stacked, moved)


@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith("fqe")])
def test_the_pure_functions_in_a_users_own_jit_vmap_and_scan_give_what_train_gives(case):
    learner, log = CASES[case][0], log_for(case)

    def policy_of(seed, data):
        def step(state, number):
            return learner.step(step_key(seed, number), state, data, None)

        state, metrics = jax.lax.scan(step, learner.init(init_key(seed), data, None), np.arange(4))
        return learner.policy(learner.finish(state, data)), metrics

    # Compiling takes all of the time, and optimising most of that.
    train = jax.jit(jax.vmap(policy_of, (0, None)), compiler_options={"xla_backend_optimization_level": 0})
    policies, metrics = train(np.array([2]), learner.prepared(log))
    run = jo.train(learner, log, seeds=3, steps=4, log_every=4)
    chex.assert_trees_all_close(jax.tree.map(lambda array: array[0], policies), run.policy(2), rtol=1e-4, atol=1e-5)
    for name, values in metrics.items():
        assert values.mean() == pytest.approx(run.metrics[2][name], rel=1e-3, abs=1e-5)


def in_a_new_process(function, folder, devices=2):
    """Processes are slow to start, so one serves every learner."""
    code = f"import pathlib, sys, tests.learners.test_contract as t; t.{function.__name__}(pathlib.Path(sys.argv[1]))"
    subprocess.run(
        [sys.executable, "-c", code, folder], env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}, check=True
    )


def carry_on(folder):
    for case in CASES:
        fitted(case, 12, folder / case)


@pytest.mark.slow
def test_a_new_process_carries_on_exactly(tmp_path):
    for case in CASES:
        fitted(case, 7, tmp_path / case)
    in_a_new_process(carry_on, tmp_path)
    for case in CASES:
        folder, unbroken = RunFolder(tmp_path / case), fitted(case, 12).progress
        assert folder.checkpoints.steps() == [6, 7, 12], case
        assert_identical({case: folder.checkpoints.load(12, unbroken)}, {case: unbroken})


def decisions(run, observations):
    policy = run.policy(trial=2)
    return policy.decide(policy.start(observations), jax.random.key(5))


def decide_from_folders(folder):
    given = np.load(folder / "observations.npz")
    np.savez(folder / "actions.npz", **{case: decisions(jo.restore(folder / case), given[case]) for case in given})


@pytest.mark.slow
def test_a_policy_restored_on_other_devices_without_the_data_acts_the_same(tmp_path):
    observations, expected = {}, {}
    for case in (case for case in CASES if not case.startswith("fqe")):
        learner, log = CASES[case][0], log_for(case)
        run = jo.train(learner, log, seeds=3, steps=12, log_every=4, out=tmp_path / case)
        observations[case] = (
            log.observations[0] if case == "causal" else log.observations
        )  # A belief is of one episode.
        expected[case] = decisions(run, observations[case])
    np.savez(tmp_path / "observations.npz", **observations)
    in_a_new_process(decide_from_folders, tmp_path, devices=1)
    assert_identical(dict(np.load(tmp_path / "actions.npz")), expected)


@every_learner
def test_the_chunk_lowers_for_accelerators_without_host_callbacks(case):
    placement, trials, log = placed(case)
    progress = init_trials(trials, log, placement=placement)
    exported = jax.export.export(train_chunk, platforms=["cuda", "tpu"])(
        progress, trials, log, np.int32(0), np.int32(4), placement=placement, length=4
    )
    module = exported.mlir_module()
    assert exported.platforms == ("cuda", "tpu")
    assert "stablehlo.while" in module
    for call in ("python_cpu_callback", "python_gpu_callback", "stablehlo.send", "stablehlo.recv", "stablehlo.outfeed"):
        assert call not in module


@every_learner
@pytest.mark.slow
def test_a_vmapped_chunk_matches_the_loop_donates_its_state_and_transfers_nothing(case):
    placement, trials, log = placed(case)
    progress = init_trials(trials, log, placement=placement)
    start, stop = placement.share((np.int32(0), np.int32(4)))
    with jax.transfer_guard("disallow"):
        after, _ = train_chunk(progress, trials, log, start, stop, placement=placement, length=4)
    assert all(array.is_deleted() for array in jax.tree.leaves(progress))
    after, expected = finish_trials(after, trials, log, placement=placement), fitted(case, 4).progress
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), placement.gather(after), expected)


@pytest.mark.slow
@every_learner
def test_the_device_trains_and_acts_as_a_cpu_does(case):
    """With only a CPU, it compares the two code paths. On an accelerator, it compares the hardware too."""
    learner, log, inputs = set_up(case, 3)
    cpu = jax.devices("cpu")[0]
    in_turn = replace(Placement.for_trials(3, jax.devices("cpu")), accelerator=False, vectorized=False)
    results = []
    for placement in (in_turn, placed(case)[0]):
        trials = placement.split(Sweep([[learner]], [0, 1, 2]).stacked(0, inputs))
        shared, steps = placement.share(for_devices(log)), placement.share((np.int32(0), np.int32(3)))
        # Training may round its products, and Adam magnifies that. A policy may not.
        with jax.default_matmul_precision("highest" if jax.default_backend() != "cpu" else None):
            progress = init_trials(trials, shared, placement=placement)
            progress, _ = train_chunk(progress, trials, shared, *steps, placement=placement, length=4)
            results.append(placement.gather(finish_trials(progress, trials, shared, placement=placement)))
    assert_close(*results, rtol=1e-3, atol=1e-4)

    if not case.startswith("fqe"):
        policy = learner.policy(jax.tree.map(lambda array: array[2], results[0].state))
        observations = log_for(case).observations[0 if case == "causal" else slice(None)]
        decide = jax.jit(lambda policy, seen: policy.decide(policy.start(seen), jax.random.key(5)))
        assert_close(*(decide(*jax.device_put((policy, observations), each)) for each in (cpu, jax.devices()[-1])))
