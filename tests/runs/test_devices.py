"""Sharing out devices and their memory, and what must not depend on the device."""

import os
import subprocess
import sys
import threading
from typing import NamedTuple

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_offline as jo
from jaxrl_offline.learners.td3 import gradient_if
from jaxrl_offline.platforms import FORCING_VARIABLE
from jaxrl_offline.trials import footprint
from jaxrl_offline.trials.batch import TrialBatch
from jaxrl_offline.trials.placement import Placement, allocate
from jaxrl_offline.trials.sweep import Sweep
from tests.logs import TINY, assert_close, assert_identical, random_log, symbolic_log

BRIEF = {"steps": 8, "log_every": 4, "progress": False}


class Card(NamedTuple):
    id: int
    process_index: int
    platform: str


def cards(hosts, each, platform="gpu"):
    return [Card(host * each + index, host, platform) for host in range(hosts) for index in range(each)]


@given(
    groups=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 1000)), min_size=1, max_size=12),
    hosts=st.integers(1, 4),
    each=st.integers(1, 4),
    platform=st.sampled_from(["cpu", "gpu"]),
)
def test_every_trial_has_exactly_one_host_and_every_chosen_device_a_trial(groups, hosts, each, platform):
    allocations = allocate(*zip(*groups, strict=True), cards(hosts, each, platform))
    for (trials, _), allocation in zip(groups, allocations, strict=True):
        assert (len(set(allocation.devices)) - 1) * allocation.trials_per_device < trials
        shares = []
        for host in range(hosts):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(jax, "process_index", lambda host=host: host)
                shares += allocation.local_trials
        assert shares == list(range(trials))


@pytest.mark.parametrize(
    ("trials", "costs", "platform", "widths"),
    [
        ([8] * 4, [1] * 4, "gpu", [2] * 4),
        ([2] * 4, [1, 4, 16, 64], "gpu", [2] * 4),
        ([60] * 2, [1, 3], "gpu", [2, 6]),
        ([8] * 2, [1, 3], "cpu", [8, 8]),
    ],
)
def test_accelerators_are_divided_by_work_and_cores_are_shared(trials, costs, platform, widths):
    allocations = allocate(trials, costs, cards(2, 4, platform))
    assert [len(each.devices) for each in allocations] == widths
    assert len({device for each in allocations for device in each.devices}) == 8


def in_a_new_process(function, **environment):
    code = f"import tests.runs.test_devices as t; t.{function.__name__}()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | environment, check=True)


def four_groups_on_eight_devices():
    advance, all_under_way, used = TrialBatch.advance, threading.Barrier(4, timeout=60), set()

    def watched(stack, *arguments):
        all_under_way.wait()  # Breaks unless all four groups are in their chunks at once.
        used.update(stack.devices)
        return advance(stack, *arguments)

    TrialBatch.advance = watched
    run = jo.train(TINY["fqi"], random_log(), seeds=2, sweep={"hidden": [[4], [8], [16], [8, 8]]}, **BRIEF)
    TrialBatch.advance = advance
    assert used == set(jax.devices()) and len(used) == 8
    for trial in run.trials:
        solo = jo.train(run.learner_of(trial.trial), random_log(), first_seed=trial.seed, **BRIEF)
        assert_close(run.state(trial.trial), solo.state())


@pytest.mark.slow
@pytest.mark.parametrize("forced", ["0", "1"])
def test_four_shapes_with_two_seeds_keep_eight_devices_busy_and_match_their_solo_runs(forced):
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8", FORCING_VARIABLE: forced}
    in_a_new_process(four_groups_on_eight_devices, **environment)


def test_groups_that_share_a_device_take_turns_in_the_callers_precision(monkeypatch):
    advance, busy, seen = TrialBatch.advance, threading.Lock(), []

    def watched(stack, *arguments):
        assert busy.acquire(blocking=False)
        seen.append(jax.config.jax_default_matmul_precision)
        result = advance(stack, *arguments)
        busy.release()
        return result

    monkeypatch.setattr(TrialBatch, "advance", watched)
    monkeypatch.setattr(jax, "devices", lambda devices=jax.devices(): devices[:1])  # noqa: B008
    with jax.default_matmul_precision("highest"):
        jo.train(TINY["fqi"], random_log(), sweep={"hidden": [[4], [8]]}, **BRIEF)
    assert seen == ["highest"] * 4


@pytest.mark.device
def test_trials_that_do_not_fit_run_in_waves_and_one_that_cannot_is_refused(monkeypatch, caplog):
    monkeypatch.setenv(FORCING_VARIABLE, "1")
    learner, log, devices = TINY["fqi"].replace(batch_size=512), random_log(), jax.device_count()
    whole = jo.train(learner, log, seeds=5 * devices, **BRIEF)
    one = footprint.bytes_per_trial(Sweep([[learner]], [0] * 2).stacked(0), log, Placement.for_trials(2 * devices), 4)
    shared = footprint.size_in_bytes(log.for_learners())

    monkeypatch.setattr(footprint, "device_memory", lambda device: int(shared + 3 * one))
    with caplog.at_level("INFO"):
        waved = jo.train(learner, log, seeds=5 * devices, **BRIEF)
    assert "in 3 waves" in caplog.text
    assert_close(waved.progress, whole.progress, rtol=1e-2, atol=1e-3)

    monkeypatch.setattr(footprint, "device_memory", lambda device: shared + 100)
    with pytest.raises(jo.InputError, match="are free"):
        jo.train(learner, log, **BRIEF)


def test_uneven_waves_change_nothing_on_a_cpu(caplog):
    whole = jo.train(TINY["fqi"], random_log(), seeds=5, **BRIEF)
    with caplog.at_level("INFO"):
        waved = jo.train(TINY["fqi"], random_log(), seeds=5, trials_at_once=2, **BRIEF)
    assert "in 3 waves" in caplog.text
    assert_identical(waved.progress, whole.progress)
    assert waved.metrics == whole.metrics


def test_training_runs_the_programs_that_were_compiled_to_size_its_waves(monkeypatch, caplog):
    monkeypatch.setenv(FORCING_VARIABLE, "1")
    with jax.log_compiles():
        jo.train(TINY["causal"].replace(restarts=3), symbolic_log(), seeds=2, **BRIEF)
    for name in ("init_trials", "train_chunk", "finish_trials"):
        assert caplog.text.count(f"Finished XLA compilation of jit({name})") == 1


def test_a_wave_is_halved_while_the_compiler_runs_out_of_memory(monkeypatch):
    def compiler(trials, log, placement, length):
        if placement.trials > 20:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return 1000

    monkeypatch.setattr(footprint, "bytes_per_trial", compiler)
    trials = Sweep([[TINY["fqi"]]], list(range(64))).stacked(0)
    assert footprint.wave_placement(trials, random_log(), jax.devices()[:1], 4, memory=10**9).trials == 16


@pytest.mark.parametrize(("due", "calls"), [([False, False], 0), ([False, True], 2)])
def test_under_vmap_a_gradient_is_taken_only_when_some_trial_needs_it(due, calls):
    taken = []

    def loss(x):
        jax.debug.callback(taken.append, x)
        return x**2

    gradients = jax.jit(jax.vmap(lambda due, x: gradient_if(due, loss, x)))(np.array(due), np.float32([1, 3]))
    jax.effects_barrier()
    assert (len(taken), gradients[1]) == (calls, 6 * due[1])


@pytest.mark.slow
def test_nothing_depends_on_the_default_generator(tmp_path):
    def results(name):
        log = random_log("continuous")
        run = jo.train(TINY["bcq"], log, seeds=8, **BRIEF)  # So many tiny trials are vmapped on a CPU too.
        jo.export(run, tmp_path / name, trial=5)
        exported = jax.export.deserialize(bytearray((tmp_path / name).read_bytes()))
        returns = jo.rollout(run.policy(5), "Pendulum-v1", episodes=2, horizon=3).mean_return.mean
        return run.progress, exported.call(log.observations, np.uint32([0, 1])), returns

    usual = results("usual")
    jax.clear_caches()
    with jax.default_prng_impl("rbg"):
        assert_identical(results("rbg"), usual)
