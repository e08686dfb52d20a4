"""Everything that runs on a device, compiled by XLA's real H100 compiler, as `scripts/benchmarks/h100.py` sets up."""

import re

import h100
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from workloads import workload

import jaxrl_offline as jo
from jaxrl_offline.data.buffer import COLUMNS, GrowingBuffer
from jaxrl_offline.learners.neural import NeuralLearner
from jaxrl_offline.ope.targets import policy_calls
from jaxrl_offline.trials import footprint, policy_pass
from jaxrl_offline.trials.chunk import init_trials, train_chunk
from jaxrl_offline.trials.placement import Placement
from jaxrl_offline.trials.sweep import Sweep
from tests.images.dot import dot_log
from tests.learners.test_contract import CASES, log_for, set_up
from tests.logs import TINY, random_log

pytest.importorskip("jax_cuda13_plugin", reason="the H100 compiler is not installed")

LENGTH = 7
VARIANTS = {
    "causal-gradient": ("causal", {"method": "gradient"}),
    "causal-actor-critic": ("causal", {"planner": "actor_critic"}),
    "fqe-refits": ("fqe-continuous", {"logged_time": True}),
    "iql-bfloat16": ("iql-continuous", {"bfloat16": True, "hidden": (8, 8)}),
}

# Each trip of a loop launches its kernels anew, and a branch makes the host wait for its condition.
ALLOWED_IN_A_STEP = {
    "causal": ({"while"}, 3),  # The passes forward and back through time, in a loop over blocks of episodes.
    "td3_bc": ({"conditional"}, 1),  # It skips the actor's gradient, which saves more kernels than it costs.
    "rebrac": ({"conditional"}, 1),
}


def programs_of(learner, log, inputs=None):
    trials = Sweep([[learner]], [0, 1, 2]).stacked(0, inputs)
    compiled = footprint.compiled_programs(trials, log, Placement.for_trials(3, h100.devices()), LENGTH)
    return {name: h100.Program(program) for name, program in compiled.items()}


def faults_in(chunk, kinds=(), most=0):
    nested = [each for each in chunk.inside(chunk.step_loop(LENGTH)) if each.opcode in ("while", "conditional")]
    faults = ["loop of unknown length" for each in nested if each.opcode == "while" and not each.trip_count]
    return faults + [each.opcode for each in nested if each.opcode not in kinds or len(nested) > most]


@pytest.mark.parametrize("case", [*CASES, *VARIANTS])
def test_every_learner_compiles_to_a_loop_that_stays_on_the_device(case):
    base, settings = VARIANTS.get(case, (case, {}))
    learner, log, inputs = set_up(base, 3)
    if case == "fqe-refits":
        inputs = inputs.replace(bootstrap_counts=np.ones((3, log.episodes), np.int32))
    programs = programs_of(learner.replace(**settings), log, inputs)

    assert set(programs) == {"init", "chunk"} | ({"finish"} if base == "causal" else set())
    assert faults_in(programs["chunk"], *ALLOWED_IN_A_STEP.get(learner.name, ())) == []


def test_a_step_on_images_convolves_without_a_loop_or_branch():
    chunk = programs_of(TINY["discrete_bcq"].replace(n_step=2), dot_log("dictionary"))["chunk"]
    assert faults_in(chunk) == []


def test_fine_tuning_on_a_log_and_new_steps_adds_no_loop_or_branch():
    learner, log = TINY["iql"].replace(n_step=3), random_log("continuous").for_learners()
    rows = {name: getattr(log, name) for name in (*COLUMNS, "has_target", "scaling")}
    own = GrowingBuffer(**rows, episode_bounds=None, added=np.int32(9), log_share=0.5)
    own, placement = jax.tree.map(lambda array: np.stack([array] * 3), own), Placement.for_trials(3, h100.devices())
    trials = placement.split_shapes(Sweep([[learner]], [0, 1, 2]).stacked(0).replace(scaling=own.scaling))
    buffer = placement.split_shapes(own).replace(log=placement.shared_shapes(log))
    progress = placement.split_shapes(init_trials.lower(trials, buffer, placement=placement).out_info)
    chunk = train_chunk.lower(progress, trials, buffer, np.int32(0), np.int32(0), placement=placement, length=LENGTH)
    assert faults_in(h100.Program(chunk.compile())) == []


def printing(state, count):
    jax.debug.print("{}", count)
    return state


def asking_the_host(state, count):
    return optax.tree.scale(jax.pure_callback(np.float32, np.float32(0), count, vmap_method="expand_dims"), state)


def counting_up(state, count):
    extra = jax.lax.while_loop(lambda total: total < count, lambda total: 2 * total + 1, 0)
    return jax.tree.map(lambda array: array + extra, state)


def looping(state, count):
    return jax.lax.fori_loop(0, 50, lambda _, state: jax.tree.map(lambda a: jnp.sin(a).astype(a.dtype), state), state)


def chunk_with(addition):
    class Stalling(jo.FQI):
        def step(self, key, state, buffer, inputs):
            state, metrics = super().step(key, state, buffer, inputs)
            return state.replace(frozen_q=addition(state.frozen_q, state.q.updates_done)), metrics

    return programs_of(Stalling(hidden=(8,), batch_size=8), random_log())["chunk"]


@pytest.mark.parametrize("addition", [printing, asking_the_host])
def test_a_host_callback_is_caught(addition):
    with pytest.raises(RuntimeError, match="Unknown backend"):
        chunk_with(addition)


@pytest.mark.parametrize(("addition", "fault"), [(counting_up, "loop of unknown length"), (looping, "while")])
def test_a_nested_loop_is_caught(addition, fault):
    assert fault in faults_in(chunk_with(addition))


def test_a_branch_that_is_not_on_the_list_is_caught():
    assert faults_in(programs_of(TINY["td3_bc"], random_log("continuous"))["chunk"]) == ["conditional"]


@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith("fqe")])
def test_every_policy_passes_over_a_log_in_full_precision(case):
    (learner, data, _), log = set_up(case, 3), log_for(case)
    policy = jax.eval_shape(lambda key: learner.policy(learner.init(key, data, None)), jax.random.key(0))
    one = (policy, jax.eval_shape(jax.random.key, 0))
    placement, numbers = Placement.for_trials(3, h100.devices()), np.arange(120, dtype=np.int32)
    work, rows = policy_pass.OfRow(policy_calls.encoded_action), log.observations
    if case == "causal":
        work, numbers = policy_pass.OfSequence(policy_calls.remembered_choices), numbers.reshape(10, 12)
        rows = policy_pass.HistoryRow(*(a[numbers] for a in (rows, log.terminated, log.actions, log.rewards)))

    trials = placement.split_shapes(jax.tree.map(lambda a: jax.ShapeDtypeStruct((3, *a.shape), a.dtype), one))
    shared = placement.shared_shapes((rows, numbers, (log.action_space,)))
    compiled = policy_pass.pass_block.lower(work, trials, *shared, placement).compile()
    products = re.findall(r" dot\(.*|.*cublas.*", compiled.as_text())
    assert [line for line in products if "highest" not in line.lower()] == []
    assert products or not isinstance(learner, NeuralLearner)


def reported_bytes(name, seeds):
    """The peak of the hungriest program, by the compiler's own sums."""
    work = workload(name)
    trials, placement = (
        Sweep([[work.learner]], list(range(seeds))).stacked(0),
        Placement.for_trials(seeds, h100.devices()),
    )
    analyses = [
        each.memory_analysis() for each in footprint.compiled_programs(trials, work.log, placement, 25).values()
    ]
    return max(
        each.argument_size_in_bytes + each.output_size_in_bytes - each.alias_size_in_bytes + each.temp_size_in_bytes
        for each in analyses
    )


@pytest.mark.parametrize(("name", "memory"), [("iql", 10**9), ("cql", 4 * 10**9), ("causal", 5 * 10**8)])
def test_a_wave_is_planned_at_between_one_and_one_and_a_half_times_what_the_compiler_reports(name, memory):
    work = workload(name)
    trials = Sweep([[work.learner]], list(range(1024))).stacked(0)
    wave = footprint.wave_placement(trials, work.log, h100.devices(), 25, memory).trials
    assert 16 < wave < 512
    assert 1 <= memory / reported_bytes(name, wave) <= 1.5
