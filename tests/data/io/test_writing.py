from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxrl_offline as jo
from jaxrl_offline.data.io.writing import Destination
from tests.logs import assert_same_log

# Negative zero is read from a table as zero, which is equal but hashes differently.
NUMBERS = st.floats(-(2.0**60), 2.0**60, width=32).map(lambda number: number + 0.0)


@st.composite
def logs(draw):
    lengths = draw(st.lists(st.integers(1, 4), min_size=1, max_size=12))
    steps, width, discrete = sum(lengths), draw(st.sampled_from([1, 2, 11])), draw(st.booleans())
    paths = [draw(arrays(np.float32, (length + 1, width), elements=NUMBERS)) for length in lengths]
    ends = np.isin(np.arange(steps), np.cumsum(lengths) - 1)
    space = spaces.Discrete(600, start=-3) if discrete else spaces.Box(-np.inf, np.inf, (draw(st.integers(1, 2)),))
    labels = st.sampled_from([-3, 0, 250, 500])
    log = jo.from_arrays(
        observations=np.concatenate([path[:-1] for path in paths]),
        next_observations=np.concatenate([path[1:] for path in paths]),
        actions=draw(arrays(space.dtype, (steps, *space.shape), elements=labels if discrete else NUMBERS)),
        rewards=draw(arrays(np.float32, steps, elements=NUMBERS)),
        terminated=ends & draw(arrays(bool, steps)),
        truncated=ends,
        propensities=draw(st.none() | arrays(float, steps, elements=st.floats(1e-60, 1 if discrete else 1e60))),
        action_kind="discrete" if discrete else "continuous",
    )
    return log, SimpleNamespace(observation_space=spaces.Box(-np.inf, np.inf, (width,)), action_space=space, spec=None)


@pytest.mark.parametrize("name", ["a.h5", "a.parquet", "a.csv", "a.tsv.gz", "a.jsonl", "a-v0"])
@settings(max_examples=30)
@given(logs())
def test_what_is_written_reads_back_the_same(tmp_path_factory, name, log_and_env):
    path = tmp_path_factory.mktemp("written") / name
    Destination.of(path).write(*log_and_env)
    assert_same_log(jo.load_dataset(path), log_and_env[0])
    assert list(path.parent.iterdir()) == [path]
