import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl_offline as jo
from jaxrl_offline.platforms import FORCING_VARIABLE
from jaxrl_offline.trials import policy_pass
from jaxrl_offline.trials.policy_pass import HistoryRow, along_episodes, over_rows
from tests.logs import TINY, random_log


class Noisy(jo.Policy):
    weights: np.ndarray

    def act(self, observation, key):
        return (observation @ self.weights).sum() + jax.random.normal(key)


class Tally(jo.Policy):
    """Remembers the episode's rewards, each times `gain`."""

    gain: float

    def start(self, observation):
        return jnp.zeros(())

    def observe(self, memory, action, reward, observation):
        return memory + self.gain * reward


def acted(policy, row, key):
    return policy.act(row, key)


def remembered(policy, memory_and_observation, key):
    return memory_and_observation[0], jax.random.key_data(key)


@pytest.mark.device
@pytest.mark.parametrize("forced", ["0", "1"])
@pytest.mark.parametrize("block_bytes", [100, 10**6])
def test_each_policy_and_row_gets_its_own_result_however_they_are_grouped(block_bytes, forced, monkeypatch):
    monkeypatch.setenv(FORCING_VARIABLE, forced)
    for name in ("CPU_BLOCK_BYTES", "ACCELERATOR_BLOCK_BYTES"):
        monkeypatch.setattr(policy_pass, name, block_bytes)
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(23, 3)).astype(np.float32)
    policies = [Noisy(rng.normal(size=(3, width)).astype(np.float32)) for width in (2, 2, 2, 4, 2)]
    keys = [jax.random.key(seed) for seed in range(5)]
    for policy, key, found in zip(policies, keys, over_rows(acted, policies, keys, rows), strict=True):
        noise = [jax.random.normal(jax.random.fold_in(key, row)) for row in range(23)]
        np.testing.assert_allclose(found, (rows @ policy.weights).sum(axis=1) + np.array(noise), atol=1e-5)


def test_a_policy_with_large_arrays_still_takes_large_blocks(monkeypatch):
    class Scaled(Noisy):
        def act(self, observation, key):
            return observation @ (2 * self.weights)[:3, 0]

    blocks, pass_block = [], policy_pass.pass_block
    monkeypatch.setattr(policy_pass, "pass_block", lambda *each: blocks.append(len(each[3])) or pass_block(*each))
    over_rows(acted, [Scaled(np.ones((3000, 1000), np.float32))], [jax.random.key(0)], np.ones((5000, 3), np.float32))
    assert blocks == [5000]


@settings(max_examples=12)
@given(lengths=st.lists(st.integers(1, 9), min_size=1, max_size=30))
def test_a_memory_starts_afresh_in_each_episode(lengths):
    first = np.concatenate([np.arange(length) == 0 for length in lengths])
    rewards, key = np.arange(len(first), dtype=np.float32), jax.random.key(3)
    sums = np.concatenate([np.cumsum(part) - part[0] for part in np.split(rewards, np.cumsum(lengths)[:-1])])
    rows = HistoryRow(rewards[:, None], first, np.zeros(len(first), np.int32), rewards)
    (single, keys), (double, _) = along_episodes(remembered, [Tally(1.0), Tally(2.0)], [key, key], rows)
    np.testing.assert_array_equal([single, double], [sums, 2 * sums])
    np.testing.assert_array_equal(keys, jax.random.key_data(jax.random.split(key, len(first))))


def precisions(module):
    return {"HIGHEST" in line for line in re.findall(r"stablehlo.dot_general.*", module)}


def test_policies_multiply_in_full_precision_and_training_in_the_devices_default(tmp_path):
    class Mixin:
        def act(self, observation, key):
            return observation @ self.weights

    class Mixed(Mixin, jo.Policy):
        weights: np.ndarray

    log, key = random_log("continuous"), jax.random.key(0)
    run = jo.train(TINY["bcq"], log, steps=1)
    for policy in (run.policy(), Noisy(np.ones((3, 2))), Mixed(np.ones((3, 2)))):
        assert precisions(jax.jit(acted).lower(policy, log.observations, key).as_text()) == {True}
    jo.export(run, tmp_path / "policy")
    assert precisions(jax.export.deserialize(bytearray((tmp_path / "policy").read_bytes())).mlir_module()) == {True}
    assert precisions(jax.jit(run.learner.step).lower(key, run.state(), log.for_learners(), None).as_text()) == {False}
