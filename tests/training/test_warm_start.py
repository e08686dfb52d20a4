"""`train --init` goes on from a run's states, in the units that they were trained in."""

import json
import shutil
import sys
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

import jaxrl_offline as jo
from jaxrl_offline.provenance import Verdict
from jaxrl_offline.runs.verdicts import deployable_verdict
from jaxrl_offline.training import warm_start
from jaxrl_offline.training.new_log import in_scaling
from tests.clinic import changed, clinic_rows, renamed, saved, without
from tests.commands import TINY_FQI, command, json_of
from tests.logs import TINY, assert_close, assert_identical, files_in, random_arrays, random_log, symbolic_log
from tests.ope.test_provenance import bandit, first, seen

pytestmark = pytest.mark.xdist_group("warm start")

KEY = jax.random.key(0)
FQI = TINY["fqi"]


def shifted(kind="discrete", **changes):
    """A second log, whose statistics are far from the first's."""
    arrays = random_arrays(kind, seed=1)
    moved = {name: 2 * arrays[name] + 1 for name in ("observations", "next_observations")}
    return arrays | moved | {"rewards": 7 * arrays["rewards"]} | changes


def train(*arguments, **keywords):
    return jo.train(*arguments, log_every=4, progress=False, **keywords)


def by_hand(learner, state, log, seed, steps):
    for number in range(steps):
        state, _ = jax.jit(type(learner).step)(learner, jo.step_key(seed, number), state, log)
    return state


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    np.savez(folder / "log.npz", **random_arrays())
    return train(FQI, folder / "log.npz", seeds=2, first_seed=5, steps=8, checkpoint_every=4, out=folder / "run")


@pytest.fixture(scope="module")
def clinic():
    return train(FQI, clinic_rows(40), steps=4)


def test_no_steps_give_the_source_itself_and_it_opens_without_it(source, tmp_path):
    copy = shutil.copytree(source.path, tmp_path / "source")
    train(data=shifted(), init=copy, steps=0, out=tmp_path / "run")
    shutil.rmtree(copy)
    run = jo.restore(tmp_path / "run", step=0)
    assert (run.step, [trial.seed for trial in run.trials]) == (0, [5, 6])
    assert_identical(run.progress, source.progress)
    assert_identical(run.policy(1), source.policy(1))
    assert command("report", run.path, "--out", tmp_path / "page.html").returncode == 0


def test_steps_are_the_learners_own_on_the_new_rows_in_the_old_scaling(source):
    learner, log = FQI.replace(learning_rate=0.03, gamma=0.5), jo.load_dataset(shifted())
    run = train(learner, log, init=source, steps=4)
    in_old_units = log.replace(scaling=source.policy(1).scaling)
    assert_close(run.state(1), by_hand(learner, source.state(1), in_old_units, seed=6, steps=4))
    assert run.state(1).q.updates_done == 12
    with pytest.raises(AssertionError):
        assert_close(run.state(1).q, by_hand(learner, source.state(1), log, seed=6, steps=4).q)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vae_bc", "td3_bc"])
def test_with_no_steps_a_policy_acts_as_its_source(name, tmp_path):
    kind = TINY[name].action_kinds[-1]
    trained = train(TINY[name], random_log(kind), steps=4, out=tmp_path)
    run, rows = train(data=shifted(kind), init=tmp_path, steps=0), shifted(kind)["observations"]
    np.testing.assert_array_equal(run.policy().act(rows, KEY), trained.policy().act(rows, KEY))


@pytest.mark.slow
def test_each_trial_keeps_its_own_unit_of_reward():
    sweep, log = {"reward_scaling": ["none", "return_span"]}, jo.load_dataset(shifted())
    trained = train(TINY["cql"], random_log(), steps=4, sweep=sweep)
    run = train(data=log, init=trained, steps=4)
    for trial in range(2):
        learner, state = trained.learner_of(trial), trained.state(trial)
        assert_close(run.state(trial), by_hand(learner, state, log.replace(scaling=state.scaling), 0, 4))
    with pytest.raises(jo.InputError, match=r"learner\.reward_scaling = none"):
        train(TINY["cql"], log, init=trained, init_trial=0, steps=4)


def test_it_resumes_as_if_unbroken_and_refuses_another_source(source, tmp_path):
    flags = ["--data", tmp_path / "new.npz", "--set", "log_every=4", "--out", tmp_path / "run"]
    np.savez(tmp_path / "new.npz", **shifted())
    for steps in (0, 4, 8):
        json_of("train", "--init", source.path, "--steps", steps, *flags)
    json_of("train", "--out", tmp_path / "run", "--steps", 12)
    run, unbroken = jo.restore(tmp_path / "run"), train(data=shifted(), init=source, steps=12)
    assert_identical(run.progress, unbroken.progress)
    assert (run.metrics, run.record.source) == (unbroken.metrics, unbroken.record.source)

    before = files_in(tmp_path) | files_in(source.path)
    for arguments, cause in (
        (["--init", source.path, "--init-step", 4, *flags], "pass --init-step 8"),
        (["--init", source.path, "--init-trial", 1, "--seeds", 2, "--first-seed", 5, *flags], "another source"),
        ([*TINY_FQI, "--seeds", 2, "--first-seed", 5, *flags], f"a warm start from step 8 of {source.path}"),
        (["--init", run.path, "--out", source.path], "trained from scratch"),
    ):
        assert cause in command("train", "--steps", 16, *arguments).stderr
    assert files_in(tmp_path) | files_in(source.path) == before


def test_a_run_is_extended_with_nothing_but_its_folder(source, tmp_path):
    copy = shutil.copytree(source.path, tmp_path / "run")
    assert json_of("train", "--out", copy, "--steps", 12)["step"] == 12
    run = jo.restore(copy)
    assert_identical(run.progress, train(FQI, random_log(), seeds=2, first_seed=5, steps=12).progress)
    assert (run.record.source, run.record.settings) == (None, replace(source.record.settings, steps=12))


def test_trials_start_from_their_counterparts(source):
    def starts(run, origin):
        weights = [jax.tree.leaves(origin.state(each.trial).q.model)[-1] for each in origin.trials]
        own = [jax.tree.leaves(run.state(each.trial).q.model)[-1] for each in run.trials]
        return [next(at for at, theirs in enumerate(weights) if (theirs == ours).all()) for ours in own]

    assert starts(train(init=source, init_trial=1, seeds=3, steps=0), source) == [1, 1, 1]
    assert starts(train(init=source, sweep={"batch_size": [8, 4]}, steps=0), source) == [0, 1, 0, 1]
    swept = train(FQI, random_log(), steps=4, sweep={"gamma": [0.1, 0.9]})
    again = {"data": shifted(), "init": swept, "steps": 0}
    assert starts(train(**again), swept) == [0, 1]
    assert starts(train(**again, sweep={"gamma": [0.9, 0.1], "weight_decay": [0, 1]}), swept) == [1, 1, 0, 0]
    assert starts(train(FQI.replace(gamma=0.9), **again, sweep={}, seeds=2), swept) == [1, 1]
    with pytest.raises(jo.InputError, match=r"no trial at learner\.gamma = 0\.99"):
        train(FQI, **again, sweep={})


def test_only_another_optimiser_starts_afresh(source):
    state = train(FQI.replace(optimizer=optax.adamw), init=source, steps=0).state(0)
    assert_identical(state.q.model, source.state(0).q.model)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(state.q.optimizer_state))


@pytest.mark.slow
def test_evaluation_gives_no_interval_on_the_sources_log():
    run = train(data=bandit(1), init=train(FQI, bandit(0), steps=4), steps=4)
    on_source, fresh = (jo.evaluate(run, bandit(seed), estimators="wis").trials[0].estimates["wis"] for seed in (0, 2))
    assert on_source.low is None and fresh.low < fresh.value


def test_compare_does_not_take_it_for_a_run_from_scratch(source):
    runs = [source, train(init=source, first_seed=0, steps=8)]
    assert len(jo.compare(runs, env="CartPole-v1", episodes=1).methods) == 2


def test_a_table_is_matched_by_its_names_and_labels(clinic, caplog):
    rows = [row for row in clinic_rows(30, seed=1) if row["obs_ward"] != "crèche" and row["action"] != "=watch"]
    rows = [row | {"episode": at, "terminated": 1} for at, row in enumerate(changed(rows, 0, obs_ward="annex"))]
    log = jo.load_dataset(rows, columns={"obs": ["obs_ward", "obs_smoker", "obs_pressure"]})
    scaling = clinic.policy().scaling
    fitted = in_scaling(log, scaling, "the source")
    assert "annex" in caplog.text
    assert [scaling.action_space.user_labels[code] for code in fitted.actions] == [row["action"] for row in rows]
    cells = {name: [row[name] for row in rows] for name in ("obs_pressure", "obs_smoker", "obs_ward")}
    np.testing.assert_array_equal(clinic.policy().q_values(fitted.observations), clinic.policy().q_values(cells))
    assert seen(train(data=log, init=clinic, steps=0), log)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (without(clinic_rows(), "obs_smoker"), "lacks .*obs_smoker"),
        (renamed(clinic_rows(), note="obs_note"), "column.* .*obs_note.* no input for"),
        (changed(clinic_rows(), 2, action="surgery"), "action.* .*surgery.* outputs only for"),
    ],
)
def test_a_table_that_does_not_fit_is_refused_by_name(clinic, rows, cause, tmp_path):
    with pytest.raises(jo.InputError, match=cause):
        train(data=saved(tmp_path / "new.csv", rows), init=clinic, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_continuous_actions_keep_their_bounds(caplog):
    trained, actions = train(TINY["bc"], random_log("continuous"), steps=4), random_arrays("continuous")["actions"]
    for wrong, cause in ((3 * actions, "lie outside"), (actions.repeat(2, axis=1), "2 action column")):
        with pytest.raises(jo.InputError, match=cause):
            train(data=shifted("continuous", actions=wrong), init=trained)
    actions[0] = 2.5
    observations = random_arrays("continuous")["observations"] * [1, 1000, 1]
    run = train(data=shifted("continuous", actions=actions, observations=observations), init=trained, steps=0)
    assert run.record.data.action_space == trained.record.data.action_space
    assert "0.8% of the values" in caplog.text and 'most values of "obs_1" lie' in caplog.text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--set learner.hidden=[9]", "learner.hidden = [8], so its networks do not fit [9]"),
        ("--set learner.activation=tanh", "learner.activation = relu"),
        ("--sweep learner.layer_norm=[false,true]", "learner.layer_norm = False"),
        ("--learner cql", 'trained with "fqi", so "cql" cannot'),
        ("--minimize", "--no-minimize"),
        ("--seeds 3", "has 2 seeds, so 3 cannot"),
        ("--init-trial 2", "from 0 to 1"),
        ("--init-step 3", "no checkpoint at step 3"),
        ("--env Pendulum-v1", "has 4 features"),
    ],
)
def test_bad_input_writes_nothing(source, flags, cause, tmp_path):
    result = command("train", "--init", source.path, *flags.split(), "--out", tmp_path / "run")
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert cause in result.stderr


def test_what_cannot_be_started_from_is_refused(source):
    failed = replace(source, progress=source.progress.replace(failed_at=np.array([0, 8])))
    for keywords, cause in (
        ({"init": train(TINY["spibb"], symbolic_log(), steps=1), "data": symbolic_log()}, "a model of that very log"),
        ({"init": train(FQI, jo.load_dataset(source.record.data.path).split(0.5)[0], steps=4)}, "holds other rows"),
        ({"init": train(FQI, random_log(), steps=4)}, "not trained on a file"),
        ({"init": failed}, "Trial 1 of .* turned non-finite"),
        ({"init": source.policy(0)}, "init must be a run"),
        (
            {"init": source, "data": shifted(observations=np.ones((120, 5)), next_observations=np.ones((120, 5)))},
            "5 obs",
        ),
        ({"learner": FQI, "data": random_log(), "steps": 0}, '"steps" is 0'),
        ({"learner": FQI, "data": random_log(), "init_trial": 0}, "Name that run with --init"),
    ):
        with pytest.raises(jo.InputError, match=cause):
            train(**keywords)
    assert train(init=failed, init_trial=0, steps=0).trials[0].seed == 5


def test_a_policy_remembers_every_log_before_its_own(tmp_path, monkeypatch):
    run = train(FQI, bandit(0), steps=4)
    for seed in (1, 2):
        run = train(data=bandit(seed), init=run, steps=0, out=tmp_path / str(seed))
    policy = jo.restore(tmp_path / "2").policy()
    assert [seen(policy, first(bandit(seed), 300)) for seed in range(4)] == [True, True, True, False]
    monkeypatch.setattr(warm_start, "MAX_LOGS", 2)
    with pytest.raises(jo.InputError, match="remember no more"):
        train(data=bandit(3), init=run)


@pytest.mark.parametrize("verdict", ["better", "not_better"])
def test_a_verdict_is_neither_inherited_nor_shed(source, verdict):
    assert deployable_verdict(train(init=source, steps=0).policy(0), force=False) is None
    child = train(init=replace(source, verdict=Verdict(verdict, "")), steps=0)
    with pytest.raises(jo.InputError, match=r"changed\. It started from a policy of improve"):
        deployable_verdict(train(init=child, steps=0).policy(0), force=False)


@pytest.mark.parametrize(("part", "key"), [("learner", "name"), ("learner", "optimizer"), ("settings", "env")])
def test_a_source_never_imports_code(source, part, key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "unasked.py").write_text("")
    record = json.loads((source.path / "run.json").read_text())
    record[part][key] = "unasked:Thing"
    shutil.copytree(source.path, "source")
    (tmp_path / "source" / "run.json").write_text(json.dumps(record))
    monkeypatch.setattr("jaxrl_offline.runs.checkpoints.Checkpoints.seal", lambda *_: None)  # As before run format 4.
    for flags in (["--init", "source", "--out", "run"], ["--out", "source", "--steps", 12]):
        result = command("train", *flags)
        assert (result.returncode, "unasked" in sys.modules, "unasked" in result.stderr) == (2, False, True)
