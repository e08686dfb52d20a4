import os
from pathlib import Path

import pytest
from hypothesis import settings

# Before JAX loads, and inherited by subprocesses: every test also exercises sharding.
os.environ["JAX_NUM_CPU_DEVICES"] = "2"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("JAXRL_OFFLINE_TEST_DATA")
    if not folder:
        pytest.skip("JAXRL_OFFLINE_TEST_DATA is not set")
    return Path(folder).resolve()
