"""`fit_q` and FQE stepped by hand, against exact Q functions."""

import math
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
import pytest

import jaxrl_offline as jo
from tests.clinic import saved
from tests.commands import command, json_of
from tests.corridor import REWARDS, STATES, TablePolicy, corridor_log, counted_transitions, exact_values
from tests.logs import TINY, assert_close, one_step_log, random_log

MOSTLY_RIGHT = np.array([[0.1, 0.9], [0.0, 1.0], [0.3, 0.7], [0.5, 0.5], [0.2, 0.8]])
LOG = corridor_log(exits=False, limit=4, episodes=2000, starts=range(STATES))
LINEAR = jo.FQE(hidden=(), learning_rate=0.03)


def exact_q(table, gamma, steps_left=None):
    onward = np.zeros(STATES) if steps_left == 1 else exact_values(LOG, table, gamma, steps_left and steps_left - 1)
    return REWARDS + gamma * counted_transitions(LOG) @ onward


def table_of(q, **options):
    return np.column_stack([q(np.eye(STATES), action, **options) for action in (0, 1)])


@pytest.fixture(scope="module")
def q():
    return jo.fit_q(lambda seen: seen @ MOSTLY_RIGHT, LOG, gamma=0.8, horizon=math.inf, steps=4000)


def test_q_is_the_linear_solve_and_agrees_with_evaluate(q):
    exact = exact_q(MOSTLY_RIGHT, 0.8)
    assert table_of(q) == pytest.approx(exact, abs=0.02 * np.ptp(exact))
    options = {"gamma": 0.8, "horizon": math.inf, "steps": 4000, "estimators": "fqe"}
    assert q.value == jo.evaluate(lambda seen: seen @ MOSTLY_RIGHT, LOG, **options).trials[0].estimates["fqe"].value
    first_values = LOG.observations[LOG.first_rows] @ (table_of(q) * MOSTLY_RIGHT).sum(axis=1)
    assert q.value == pytest.approx(first_values.mean(), abs=1e-4) and q.warning is None


def test_q_takes_one_pair_or_batches_also_under_jit(q):
    table, seen, actions = table_of(q), np.eye(STATES)[[[4, 0], [1, 2]]], np.array([[1, 0], [0, 1]])
    assert q(seen[0, 0], 1).shape == ()
    assert_close(q(seen[0, 0], [0, 1]), table[4])
    assert_close(q(seen, actions), table[[[4, 0], [1, 2]], actions])
    traced = jax.jit(lambda q, action: q(seen[0, 0], action))
    assert traced(q, 1) == pytest.approx(table[4, 1], rel=1e-5) and np.isnan(traced(q, 7))


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (np.eye(STATES), 7, "7 is not among the log's: 0, 1"),
        (np.eye(STATES), "left", '"left" is not among'),
        (np.eye(STATES), np.zeros((STATES, 1), int), r"\(5,\), \(5, 1\) and \(\)"),
        (np.eye(4), 0, "holds 5 number"),
        (["a"] * STATES, 0, "hold text"),
    ],
)
def test_q_refuses_what_the_log_does_not_have(q, observations, actions, message):
    with pytest.raises(jo.InputError, match=message):
        q(observations, actions)


@pytest.mark.slow
def test_under_a_horizon_q_depends_on_the_time_and_a_run_gives_its_trial_and_discount():
    run = jo.train(TINY["fqi"].replace(gamma=0.8), LOG, seeds=3, steps=4)
    with pytest.raises(jo.InputError, match="Name one, from 0 to 2"):
        jo.fit_q(run, LOG)
    q, table = jo.fit_q(run, LOG, trial=2, steps=4000), np.asarray(run.policy(2).probabilities(np.eye(STATES)))
    assert (q.fqe.gamma, q.fqe.horizon) == (0.8, 4)
    for time in range(4):
        assert table_of(q, time=time) == pytest.approx(exact_q(table, 0.8, 4 - time), abs=0.15)
    assert not table_of(q, time=4).any()


@pytest.mark.parametrize("minimize", [False, True])
def test_a_linear_system_keeps_the_users_units_and_sign(minimize):
    """x' = x / 2 + a and the reward is 1000 x. Under a = 10 - x / 4 at gamma 0.8, V(x) = 1250 x + 50,000."""
    rng = np.random.default_rng(0)
    seen, actions = rng.uniform(0, 40, 4000), rng.uniform(-5, 15, 4000)
    log = jo.from_arrays(
        observations=seen,
        next_observations=seen / 2 + actions,
        actions=actions,
        rewards=1000 * seen,
        terminated=0 * seen,
        time_limit=1,
        minimize=minimize,
    )
    q = jo.fit_q(lambda x: 10 - x / 4, log, fqe=LINEAR.replace(gamma=0.8), horizon=math.inf, steps=4000)
    exact = 1000 * seen + 0.8 * (1250 * (seen / 2 + actions) + 50_000)
    assert np.asarray(q(seen, actions)) == pytest.approx(exact, rel=0.01)
    assert jax.grad(q, argnums=1)(20.0, 5.0) == pytest.approx(1000, rel=0.02)


def test_a_table_keeps_its_column_names_and_labels_and_costs_can_be_the_signal():
    wards, drugs = np.tile(["east", "west"], 200), np.tile(["none", "none", "aspirin", "aspirin"], 100)
    costs = 3.0 * (wards == "west") + (drugs == "aspirin")
    log = jo.load_dataset(pa.table({"obs": wards, "action": drugs, "reward": -costs, "cost": costs}), one_step=True)
    q = jo.fit_q("uniform", log, signal="cost", fqe=LINEAR, steps=1000)
    assert_close(q({"obs": ["west", "east", "west"]}, ["aspirin", "aspirin", "none"]), np.array([4, 1, 3]), atol=0.02)
    assert q({"obs": "east"}, "none") == pytest.approx(0, abs=0.02)


@pytest.mark.slow
def test_q_is_corrected_for_rare_rewards_as_the_estimate_is():
    rng = np.random.default_rng(14)
    observations, rewards = rng.normal(size=(20_000, 4)), 100.0 * (rng.random(20_000) < 0.002)
    q = jo.fit_q("uniform", one_step_log(observations, np.ones(20_000, int), rewards), steps=2000)
    assert q(observations, 1).mean() == pytest.approx(rewards.mean(), rel=0.001)


def test_a_fit_that_fails_a_check_says_so_and_a_non_finite_one_is_refused(caplog):
    q = jo.fit_q("uniform", LOG, fqe=LINEAR, steps=40)
    assert q.value is None and "40 updates cannot carry" in q.warning and q.warning in caplog.text
    with pytest.raises(jo.InputError, match="non-finite"):
        jo.fit_q("uniform", LOG, fqe=LINEAR.replace(learning_rate=1e30), steps=40)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stepz": 3}, 'Did you mean "steps"'),
        ({"steps": 0}, '"steps" is 0'),
        ({"fqe": jo.IQL()}, "instance of FQE"),
        ({"fqe": jo.FQE(target_rate=2)}, '"learner.target_rate" is 2'),
        ({"fqe": jo.FQE(gamma=0.5), "gamma": 0.9}, "gamma=0.9, but its FQE has gamma=0.5"),
        ({"gamma": 1, "horizon": math.inf}, "gamma 1 have no end"),
        ({"signal": "cost"}, "no costs"),
    ],
)
@pytest.mark.parametrize("function", [jo.fit_q, jo.evaluate])
def test_bad_requests(function, options, message):
    with pytest.raises(jo.InputError, match=message):
        function("uniform", LOG.replace(costs=None), **options)


class Squares(nn.Module):
    @nn.compact
    def __call__(self, features):
        return jnp.concatenate([features, features**2])


@pytest.mark.slow
def test_an_fqe_with_the_users_parts_serves_fit_q_and_evaluate(tmp_path):
    """The reward is x^2, which a linear Q can fit only through the encoder."""
    seen = np.random.default_rng(0).uniform(-1, 1, 2000)
    log = one_step_log(seen, np.ones(2000, int), seen**2)
    fqe = LINEAR.replace(encoder=Squares(), optimizer=lambda rate: optax.sgd(rate, 0.9), max_grad_norm=1.0)
    q = jo.fit_q("uniform", log, fqe=fqe, steps=1000)
    assert np.asarray(q(seen, 1)) == pytest.approx(seen**2, abs=1e-3)
    for _ in ("fitting", "reopening"):
        result = jo.evaluate("uniform", log, estimators="fqe", fqe=fqe, steps=1000, out=tmp_path)
        assert result.trials[0].estimates["fqe"].value == q.value == pytest.approx(np.mean(seen**2), abs=1e-4)
    with pytest.raises(jo.InputError, match=r"learner\.encoder"):
        jo.evaluate("uniform", log, estimators="fqe", fqe=fqe.replace(encoder=None), steps=1000, out=tmp_path)


@pytest.mark.slow
def test_a_subclass_of_fqe_is_fitted_with_its_own_loss():
    class Median(jo.FQE):
        def critic_loss(self, q, batch, steps_left, targets, scaling, inputs):
            values = self.q_values(q, scaling, inputs, batch.observations, batch.actions, steps_left)
            return abs(values - targets).mean(), {}

    seen = np.tile([1, -1], 500)
    log = one_step_log(seen, np.zeros(1000, int), seen * np.repeat([100, -100], [800, 200]))
    q = jo.fit_q("uniform", log, fqe=Median(hidden=(), learning_rate=0.03), steps=1000)
    assert np.asarray(q([1, -1], 0)) == pytest.approx([100, -100], abs=1)  # The means are 60 and -60.


@pytest.mark.slow
def test_the_command_line_loads_an_encoder_for_fqe_and_a_report_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("fqe_parts.py").write_text("import flax.linen as nn\nencoder = nn.Dense(3)")
    rows = [{"obs": row % 2, "action": "a", "reward": row % 4} for row in range(400)]
    line = ["evaluate", "--target", "uniform", "--data", saved(tmp_path / "log.csv", rows), "--one-step"]
    settings = ["--set", "learner={encoder: 'fqe_parts:encoder', hidden: []}", "--set", "steps=1000"]
    result = json_of(*line, "--estimators", "fqe", *settings, "--out", "evaluation")
    assert result["trials"][0]["estimates"]["fqe"]["value"] == pytest.approx(1.5, abs=1e-3)

    del sys.modules["fqe_parts"]
    assert command("report", "evaluation", "--out", "report.html").returncode == 0
    assert "fqe_parts:encoder" in Path("report.html").read_text() and "fqe_parts" not in sys.modules


def stepped(fqe, inputs, steps):
    def step(state, number):
        return fqe.step(jo.step_key(0, number), state, LOG, inputs)

    return jax.lax.scan(step, fqe.init(jo.init_key(0), LOG, inputs), jnp.arange(steps))[0]


def test_by_hand_fqe_is_what_fit_q_runs():
    fqe, policy = LINEAR.replace(gamma=0.8, horizon=4, decay_steps=200), TablePolicy(MOSTLY_RIGHT)
    state = stepped(fqe, jo.fqe_inputs(policy, LOG, fqe), 200)
    assert_close(state.target_q, jo.fit_q(policy, LOG, fqe=fqe).network)


def test_by_hand_the_discount_is_swept_under_vmap():
    fqe, gammas = LINEAR.replace(gamma=0.8, decay_steps=3000), [0.0, 0.5, 0.8]
    inputs = jo.fqe_inputs(TablePolicy(MOSTLY_RIGHT), LOG, fqe)

    def values(gamma):
        swept = fqe.replace(gamma=gamma)
        q = jo.QFunction.of(swept, stepped(swept, inputs, 3000), LOG, inputs)
        return jnp.column_stack([q(np.eye(STATES), action) for action in (0, 1)])

    exact = np.array([exact_q(MOSTLY_RIGHT, gamma) for gamma in gammas])
    assert np.asarray(jax.vmap(values)(jnp.array(gammas))) == pytest.approx(exact, abs=0.1)


def test_inputs_are_refused_where_stepping_by_hand_would_be_wrong():
    log = random_log()
    columns = log.replace(target_probabilities=np.eye(log.action_space.size, dtype=np.float32)[[0] * log.steps])
    with pytest.raises(jo.InputError, match="after 5 time-out"):
        jo.fqe_inputs("pi_*", columns, jo.FQE())
    with pytest.raises(jo.InputError, match="gamma 1 have no end"):
        jo.fqe_inputs("uniform", LOG, jo.FQE(gamma=1))
    with pytest.raises(jo.InputError, match="single policy"):
        jo.fqe_inputs("uniform", LOG, jo.FQE(), trial=1)
