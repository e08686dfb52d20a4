import numpy as np
import pytest

import jaxrl_offline as jo
from tests.corridor import STATES, corridor_log, value_iteration


@pytest.mark.parametrize(
    ("log_options", "gamma", "rounds"),
    [
        pytest.param({"exits": True, "limit": 1000}, 0.9, 50, id="terminals"),
        pytest.param({"exits": False, "limit": 8}, 0.9, 50, id="time-outs"),
        pytest.param({"exits": True, "limit": 12, "next_observations": False}, 0.9, 50, id="no next observations"),
        pytest.param({"exits": True, "limit": 1000}, 1, 50, id="gamma 1"),
        pytest.param({"exits": False, "limit": 8}, 1 - 1e-3, 3, id="three rounds look three steps ahead"),
    ],
)
def test_k_rounds_match_k_sweeps_of_value_iteration(log_options, gamma, rounds):
    log = corridor_log(**log_options)
    exact = value_iteration(log, gamma, rounds)
    policy = jo.train(jo.FQI(hidden=(64, 64), gamma=gamma, rounds=rounds), log).policy()
    np.testing.assert_allclose(policy.q_values(np.eye(STATES)), exact, atol=0.02 * np.ptp(exact))
