import gc
import os
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest
from hypothesis import settings

# Before JAX loads, and inherited by subprocesses: every test also exercises sharding.
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
# Most tests spend their time compiling, and this shortens that.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"
if version("jaxlib").startswith("0.10."):  # Later versions abort on this flag.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

# On a GPU, so that two runs can be compared bit for bit, and other arrangements of the trials to rounding.
os.environ["XLA_FLAGS"] += " --xla_gpu_deterministic_ops=true" * bool(list(Path("/dev").glob("nvidia[0-9]*")))

# Workers and subprocesses compile many of the same programs. They share them for one test run.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _compiled = TemporaryDirectory()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _compiled.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


_memory_limit = 3e9


@pytest.fixture(autouse=True)
def _bounded_memory():
    """JAX keeps every program that it has compiled, which over the whole suite would take 14 GB in each worker."""
    global _memory_limit
    if psutil.Process().memory_info().rss > _memory_limit and "jax" in sys.modules:
        sys.modules["jax"].clear_caches()
        gc.collect()
        _memory_limit = max(_memory_limit, psutil.Process().memory_info().rss + 3e8)  # Freed memory may stay mapped.


@pytest.fixture
def unoptimised():
    """Takes a third off a test that does little but compile. Its programs may round differently from other tests'."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("JAXRL_OFFLINE_TEST_DATA")
    if not folder:
        pytest.skip("JAXRL_OFFLINE_TEST_DATA is not set")
    return Path(folder).resolve()
