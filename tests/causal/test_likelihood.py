"""The likelihood and its fitting, against enumeration of the latent paths."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl_offline as jo
from jaxrl_offline.causal import packing
from jaxrl_offline.causal.fitting import EM, Gradient, log_prior
from jaxrl_offline.causal.inference import expected_counts, log_likelihood
from jaxrl_offline.causal.model import POMDPParameters
from jaxrl_offline.causal.packing import PackedSequences, Packer
from jaxrl_offline.causal.vocabulary import CodedLog
from tests.causal.exact import path_weights

bit = st.integers(0, 1)
steps = st.lists(st.tuples(bit, bit, bit), min_size=1, max_size=3)
episodes = st.tuples(steps, st.sampled_from([None, 0, 1]), st.sampled_from([None, 0, 1]), st.booleans(), st.booleans())
# Rows of (observation, action, reward), the first reward, the final observation, terminated, offline.
EVERY_SYMBOL = ([(0, 0, 0), (1, 1, 1)], None, None, True, False)


def random_tables(seed, states=2):
    rng = np.random.default_rng(seed)
    shapes = [(states,), (2, states, states), *[(states, 2)] * 4]
    return POMDPParameters(*(rng.dirichlet(np.ones(shape[-1]), shape[:-1]).astype(np.float32) for shape in shapes))


def packed_of(log):
    parts = []
    for rows, first_reward, final, terminated, offline in log:
        observations, actions, rewards = np.transpose(rows)
        last = np.arange(len(rows)) == len(rows) - 1
        part = jo.from_arrays(
            observations=observations,
            actions=actions,
            rewards=rewards,
            next_observations=None if final is None else [*observations[1:], final],
            terminated=last & terminated,
            truncated=last,
            regimes="offline" if offline else "online",
            first_rewards=first_reward,
        )
        parts.append(part)
    stacked = Packer(CodedLog.of(jo.load_dataset(parts))).pack_each([np.arange(len(log))])
    return jax.tree.map(lambda array: array[0], stacked)


def as_symbols(rows, first_reward, final, terminated, _):
    observations, actions, rewards = zip(*rows, strict=True)
    endings = [0] * len(rows) + [int(terminated)]
    return list(zip([*observations, final], [first_reward, *rewards], endings, [*actions, None], strict=True))


def in_one_shape(packed):
    """More padding, so that all examples share one compiled program."""
    padding = [(0, size - have) for size, have in zip((1, 4, 8), packed.event.shape, strict=True)]
    events = np.pad(packed.events, [(0, 32 - len(packed.events)), (0, 0)])
    previous_action = np.pad(packed.previous_action, padding, constant_values=-1)
    return PackedSequences(events, np.pad(packed.event, padding), previous_action, np.pad(packed.weight, padding))


counted = jax.jit(lambda tables, packed: (log_likelihood(tables, packed), *expected_counts(tables, packed)))


@given(st.lists(episodes, max_size=3), st.integers(0, 100))
@settings(max_examples=40)
def test_likelihood_and_counts_equal_enumeration(log, seed):
    log, tables = [EVERY_SYMBOL, *log, *log[:1]], random_tables(seed)
    total, counts = 0, jax.tree.map(lambda table: np.zeros(table.shape), tables)
    for episode in log:
        symbols, seen_acting = as_symbols(*episode), episode[-1]
        paths = dict(path_weights(tables, symbols, seen_acting))
        total += np.log(evidence := sum(paths.values()))
        for path, weight in paths.items():
            counts.start[path[0]] += weight / evidence
            for time, (state, (*emitted, action)) in enumerate(zip(path, symbols, strict=True)):
                tallies = (counts.observation, counts.reward, counts.ending, counts.expert)
                for tally, symbol in zip(tallies, [*emitted, action if seen_acting else None], strict=True):
                    if symbol is not None:
                        tally[state, symbol] += weight / evidence
                if action is not None:
                    counts.transition[action, state, path[time + 1]] += weight / evidence

    forward, backward, found = counted(tables, in_one_shape(packed_of(log)))
    assert (forward, backward) == pytest.approx((total, total), rel=1e-5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, counts)


def test_one_episode_of_10000_steps_is_exact_and_does_not_pad_the_others():
    rng = np.random.default_rng(0)
    long = (rng.integers(2, size=(10_000, 3)).tolist(), 0, 1, False, True)
    log = [EVERY_SYMBOL, long, *[(rng.integers(2, size=(3, 3)).tolist(), 0, 0, True, False) for _ in range(200)]]
    packed = packed_of(log)
    assert packed.event.size <= 2 * 10_001

    # States that all emit alike make the likelihood a plain product.
    tables = random_tables(1)
    tables = tables.replace(
        **{name: getattr(tables, name)[[0, 0]] for name in ("observation", "reward", "ending", "expert")}
    )
    emitting = (tables.observation, tables.reward, tables.ending, tables.expert)
    expected = sum(
        np.log(float(table[0, symbol]))
        for episode in log
        for position in as_symbols(*episode)
        for table, symbol in zip(emitting[: 3 + episode[-1]], position, strict=False)
        if symbol is not None
    )
    total, _, counts = counted(tables, packed)
    assert total == pytest.approx(expected, rel=1e-5)
    assert counts.transition.sum() == pytest.approx(10_602, rel=1e-3)


@pytest.fixture(scope="module")
def several_blocks():
    rng = np.random.default_rng(0)
    log = [(rng.binomial(1, 0.2, (rng.integers(1, 20), 1)).repeat(3, 1), None, 0, True, at % 2) for at in range(40)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "BLOCK_POSITIONS", 1)
        packed = packed_of(log)
    assert len(packed.event) > 1
    return packed


objective = jax.jit(lambda tables, packed: log_likelihood(tables, packed) + log_prior(tables, 0.1))


def test_em_never_lowers_its_objective_and_gradient_ascent_reaches_the_same(several_blocks):
    em_step, best = jax.jit(EM.step), -np.inf
    for seed in range(4):
        em, values = EM.starting_at(random_tables(seed, 3)), []
        for _ in range(200):
            em = em_step(em, several_blocks, 0.1)
            values.append(float(objective(em.tables, several_blocks)))
        assert np.diff(values).min() > -1e-6 * abs(values[0])
        assert values[-1] > values[0] + 100
        assert em.objective == pytest.approx(values[-1], rel=1e-5)
        best = max(best, values[-1])

    climb, ends = jax.jit(Gradient.step), []
    for seed in range(2):
        ascent = Gradient.starting_at(random_tables(seed, 3))
        for key in jax.random.split(jax.random.key(0), 1500):
            ascent = climb(ascent, key, several_blocks, 0.1, 0.03)
        ends.append(float(objective(ascent.tables, several_blocks)))
    assert max(ends) == pytest.approx(best, rel=0.01)
