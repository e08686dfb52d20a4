"""`online --init` goes on from a run's states in a simulator, with or without a log."""

import jax
import numpy as np
import pytest

import jaxrl_offline as jo
import tests.runs.probes  # noqa: F401
from jaxrl_offline.data.buffer import COLUMNS, GrowingBuffer
from tests.commands import command, json_of
from tests.logs import TINY, assert_close, assert_identical, files_in, one_step_log, random_arrays, random_log
from tests.ope.test_provenance import seen
from tests.training.test_warm_start import by_hand, shifted, train

pytestmark = pytest.mark.xdist_group("warm start")

BRIEF = {"warmup": 10, "steps_per_round": 5, "log_every": 5}
FLAGS = [flag for name, value in BRIEF.items() for flag in ("--set", f"{name}={value}")]


def fine_tune(*arguments, **keywords):
    return jo.train_online(*arguments, **BRIEF | keywords, progress=False)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    np.savez(folder / "new.npz", **shifted())
    return train(TINY["fqi"], random_log(), env="CartPole-v1", seeds=2, steps=4, out=folder / "run")


@pytest.mark.parametrize(("share", "from_log"), [(0, 0), (0.3, 300), (1, 1000)])
def test_a_batch_holds_its_share_of_the_log_and_each_row_is_whole(share, from_log):
    log, own = random_log("continuous"), jo.load_dataset(shifted("continuous"))
    columns = {name: getattr(own, name) for name in (*COLUMNS, "has_target")}
    buffer = GrowingBuffer(**columns, episode_bounds=None, scaling=own.scaling, added=9, log=log, log_share=share)
    rows = np.asarray(buffer.sample_rows(jax.random.key(0), 1000))
    assert (rows < 0).sum() == from_log
    assert set(rows[rows >= 0]) == set(range(9 * (share < 1)))
    assert len(set(rows[rows < 0])) >= 100 * (share > 0) and rows.min() >= -120

    batch = jax.jit(lambda buffer: buffer.batch(rows, 3, next_actions=True))(buffer)
    for part, chosen, numbers in (
        (log.replace(scaling=own.scaling), rows < 0, -1 - rows),
        (buffer.replace(log=None), rows >= 0, rows),
    ):
        expected = jax.jit(lambda part, rows: part.batch(rows, 3, next_actions=True))(part, np.maximum(numbers, 0))
        assert_close(*jax.tree.map(lambda array, chosen=chosen: np.asarray(array)[chosen], (batch, expected)))


def test_the_warm_up_follows_the_source_and_no_steps_leave_it_as_it_was(source, tmp_path):
    result = fine_tune(init=source, epsilon=0, warmup=40, steps=0, out=tmp_path)
    assert_identical(jo.restore(tmp_path).progress, source.progress)
    for trial, log in enumerate(result.logs):
        np.testing.assert_array_equal(log.actions, source.policy(trial).act(log.observations, jax.random.key(0)))


def test_it_resumes_as_if_unbroken_and_remembers_all_that_it_saw(source, tmp_path):
    data = source.path.with_name("new.npz")
    flags = ["--init", source.path, *FLAGS, "--out", tmp_path]
    for steps in (7, 40):
        json_of("online", *flags, "--data", data, "--steps", steps)
    run, unbroken = jo.restore(tmp_path), fine_tune(init=source, data=data, steps=40)
    assert_identical(run.progress, unbroken.run.progress)
    assert_identical(run.policy(1).scaling, source.policy(1).scaling)
    logs = [random_log(), jo.load_dataset(data), unbroken.logs[1], random_log(seed=2)]
    assert [seen(run.policy(0), log) for log in logs] == [True, True, True, False]

    before = files_in(tmp_path)
    assert "other data" in command("online", *flags).stderr
    assert "log_share is 0.5 there, and 0.1" in command("online", *flags, "--data", data, "--log-share", 0.1).stderr
    assert files_in(tmp_path) == before
    with pytest.raises(jo.InputError, match="more than its own steps"):
        jo.train_beside(TINY["fqi"], unbroken)


def test_values_weigh_the_log_against_the_simulator_by_the_share():
    """The log says that an action pays 5, and the simulator that it pays 1."""
    log = one_step_log(np.zeros(40), 3 + np.arange(40) % 2, np.full(40, 5.0), minimize=True)
    trained = train(TINY["dqn"].replace(learning_rate=0.02, batch_size=64), log, steps=4)
    result = fine_tune(env="OneDrip-v0", init=trained, data=log, log_share=0.25, epsilon=1, steps=300)
    assert result.run.metrics[-1]["logged_q"] == pytest.approx(0.25 * 5 + 0.75 * 1, abs=0.05)
    assert result.run.trials[0].status == "ok" and result.logs[0].scaling.minimize


@pytest.mark.slow
@pytest.mark.parametrize("name", ["iql", "rebrac", "bcq"])
def test_with_the_whole_batch_from_the_log_it_is_an_offline_warm_start(name):
    trained = train(TINY[name], random_log("continuous"), env="Pendulum-v1", steps=4)
    run = fine_tune(init=trained, data=shifted("continuous"), log_share=1, steps=5).run
    if name == "bcq":  # Its policy draws, and must not make one draw for every step.
        actions = fine_tune(env="Still-v0", init=trained, noise=0, steps=0).logs[0].actions
        assert len(np.unique(actions)) > 5
    log = jo.load_dataset(shifted("continuous")).replace(scaling=trained.policy().scaling)
    assert_close(run.state(), by_hand(trained.learner, trained.state(), log, seed=0, steps=5), atol=1e-4)


@pytest.mark.slow
def test_online_agents_each_keep_their_own_scaling_on_a_log():
    agents, log = fine_tune(TINY["dqn"], "Pendulum-v1", seeds=2, steps=5).run, random_log("continuous")
    assert agents.state(0).scaling.reward_unit != agents.state(1).scaling.reward_unit
    run = train(data=log, init=agents, steps=4)
    for trial in range(2):
        state = agents.state(trial)
        assert_close(run.state(trial), by_hand(agents.learner, state, log.replace(scaling=state.scaling), trial, 4))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--env Pendulum-v1", "has 4 features"),
        ("--set learner.hidden=[4]", "learner.hidden = [8]"),
        ("--log-share 0.2", "Pass --data"),
        ("--data {new} --minimize", "--no-minimize"),
        ("--data {new} --log-share 2", "log_share"),
    ],
)
def test_bad_input_writes_nothing(source, flags, cause, tmp_path):
    flags = flags.format(new=source.path.with_name("new.npz")).split()
    result = command("online", "--init", source.path, *flags, "--out", tmp_path / "run")
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert cause in result.stderr


def test_what_cannot_be_fine_tuned_is_refused(source, tmp_path):
    class Shaped(jo.FQI):
        def prepared(self, buffer):
            return buffer.replace(rewards=buffer.rewards - 1)

    swept = train(data=random_log(), init=source, sweep={"gamma": [0.1, 0.9]}, steps=0, out=tmp_path / "sweep")
    one_action = jo.load_dataset(random_arrays() | {"actions": np.ones(120, int)})
    for keywords, cause in (
        ({"learner": TINY["dqn"], "data": random_log()}, "--data is for fine-tuning"),
        ({"init": train(TINY["bc"], random_log(), steps=4)}, "only imitate itself"),
        ({"init": train(TINY["fqi"], one_action, steps=4)}, r"has the action\(s\) .?0"),
        ({"learner": Shaped(hidden=(8,)), "init": source, "data": random_log()}, "prepares a whole log"),
        ({"init": swept}, "is a sweep"),
    ):
        with pytest.raises(jo.InputError, match=cause):
            fine_tune(env="CartPole-v1", **keywords)
    flags = ["online", "--init", swept.path, *FLAGS, "--steps", 0, "--out", tmp_path / "run"]
    assert "--set learner.gamma=VALUE" in command(*flags).stderr
    assert [each["settings"]["gamma"] for each in json_of(*flags, "--set", "learner.gamma=0.9")["trials"]] == [0.9] * 2
