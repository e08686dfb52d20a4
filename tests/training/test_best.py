"""A user's score, and each trial's best checkpoint by that or by its rollouts."""

import itertools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.runs.checkpoints import Checkpoints
from tests.commands import TINY_FQI, command, json_of
from tests.logs import TINY, assert_identical, random_arrays, random_log
from tests.runs.test_failed_trials import FRAGILE

ROWS = random_arrays()["observations"]


def mean_q(policy):
    return policy.q_values(ROWS).mean()


def scripted(*by_step):
    """A score that gives these figures, which are listed by step and then by trial."""
    figures = itertools.chain(*by_step)
    return lambda policy: next(figures)


def train(out=None, learner=TINY["fqi"], log=None, **settings):
    settings = {"seeds": 3, "steps": 12, "log_every": 4, "rollout_every": 4} | settings
    return jo.train(learner, log or random_log(), out=out, **settings)


def steps_of(run):
    return [trial.step for trial in run.trials]


PEAKS = ([5, 1, math.nan], [4, 2, -7], [5, 3, math.inf])


@pytest.mark.parametrize(("minimize", "steps"), [(False, [4, 12, 8]), (True, [8, 4, 8])])
def test_each_trial_is_opened_at_its_own_peak_between_checkpoints(minimize, steps, tmp_path):
    log = jo.load_dataset(random_arrays(), minimize=minimize)
    run = train(tmp_path, log=log, score=scripted(*PEAKS), checkpoint_every=12)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["12"]
    for best in (run.best(), jo.restore(tmp_path, "best")):
        assert (steps_of(best), best.step) == (steps, 12)
        for trial, step in enumerate(steps):
            assert_identical(best.state(trial), train(log=log, steps=step, rollout_every=None).state(trial))
    assert steps_of(jo.restore(tmp_path)) == [12, 12, 12]


def test_a_resumed_sweep_chooses_as_an_unbroken_one(tmp_path):
    figures = [[*each, 0, 0, 0] for each in PEAKS]
    figures[1][4] = 1
    sweep = {"hidden": [(8,), (4,)]}
    unbroken = train(sweep=sweep, score=scripted(*figures))
    train(tmp_path, sweep=sweep, score=scripted(*figures[:1]), steps=4)
    resumed = train(tmp_path, sweep=sweep, score=scripted(*figures[1:]))
    assert_identical(resumed.progress, unbroken.progress)

    train(tmp_path, sweep=sweep, steps=16, rollout_every=None)  # Without scores, the choice so far is kept.
    best = jo.restore(tmp_path, "best")
    assert steps_of(best) == [4, 12, 8, 4, 8, 4]
    assert_identical(best.state(5), jo.restore(tmp_path, 4).state(5))
    assert steps_of(jo.restore(tmp_path, 4).best()) == [4] * 6


@pytest.mark.slow
def test_a_trial_that_fails_later_keeps_its_best_and_one_without_a_score_its_latest(caplog):
    run = train(learner=FRAGILE, score=scripted([1, 1, math.nan], [2, math.nan], [1, math.nan]))
    assert [trial.status for trial in run.trials] == ["ok", "failed", "ok"]
    best = run.best()
    assert (steps_of(best), {trial.status for trial in best.trials}) == ([8, 4, 12], {"ok"})
    assert_identical(best.state(2), run.state(2))
    assert "Trial 1 turned non-finite after its best step" in caplog.text
    assert "Trial 2 has had no finite score" in caplog.text
    assert train(learner=FRAGILE, score=mean_q, rollout_every=8).best().trials[1].status == "failed"


def test_the_best_states_are_sealed(tmp_path, monkeypatch):
    train(tmp_path, score=mean_q)
    opened = Checkpoints._opened

    def with_other_weights(checkpoints, step):
        arrays = opened(checkpoints, step)
        first, second = [name for name in arrays if name.startswith("best.state.") and "kernel" in name][:2]
        return arrays | {first: arrays[second]}

    monkeypatch.setattr(Checkpoints, "_opened", with_other_weights)
    with pytest.raises(jo.InputError, match="do not match their checksum"):
        jo.restore(tmp_path, "best")


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tracked")
    learner = TINY["fqi"].replace(learning_rate=0.1)
    train(folder, learner, env="CartPole-v1", rollout_episodes=2, steps=20)
    return folder


def test_rollouts_choose_and_every_output_names_the_steps(tracked, tmp_path):
    best = jo.restore(tracked, "best")
    curves = [[row["mean_return"] for row in best.metrics if row["trial"] == trial] for trial in range(3)]
    steps = [4 + 4 * int(np.argmax(curve)) for curve in curves]
    assert steps_of(best) == steps != [20] * 3
    replayed = jo.rollout(best, episodes=2, seed=0)
    assert [trial.mean_return for trial in replayed.trials] == [max(curve) for curve in curves]

    played = json_of("rollout", tracked, "--step", "best", "--episodes", 2)["trials"]
    (compared,) = json_of("compare", tracked, "--step", "best", "--episodes", 2)["results"]
    assert [trial["step"] for trial in played] == [trial["step"] for trial in compared["trials"]] == steps
    assert [trial["mean_return"] for trial in played] == [trial["mean_return"] for trial in compared["trials"]]
    both = jo.compare([best, tracked], episodes=2)
    assert {method.name for method in both.methods} == {"fqi step=best", "fqi"}
    assert "fqi step=best: each trial is at its best step of training, not its last." in both.notes
    result = command("export", tracked, "--step", "best", "--trial", 1, "--out", tmp_path / "policy.jax")
    assert f"Trial 1 is used as it was at step {steps[1]}." in result.stderr

    result = command("report", tracked, "--step", "best", "--episodes", 2, "--out", tmp_path / "page.html")
    assert f"trial 2 at {steps[2]}." in result.stderr
    assert "--step best" in (tmp_path / "page.html").read_text()


def test_the_return_that_chose_a_checkpoint_is_never_its_value(tracked):
    result = command("compare", tracked, "--step", "best", "--episodes", 0)
    assert (result.returncode, "Leave out --episodes 0" in result.stderr) == (2, True)
    with pytest.raises(jo.InputError, match="flatter"):
        jo.compare(jo.restore(tracked).best(), episodes=0)


@pytest.mark.slow
def test_a_warm_start_takes_the_best_states_and_none_of_their_scores(tracked, tmp_path):
    np.savez(tmp_path / "log.npz", **random_arrays())
    line = ["--init", tracked, "--init-step", "best", "--data", tmp_path / "log.npz", "--out", tmp_path / "run"]
    json_of("train", *line, "--steps", 0)
    copy = jo.restore(tmp_path / "run")
    assert_identical(copy.progress.state, jo.restore(tracked, "best").progress.state)
    assert copy.record.source.step == "best"
    with pytest.raises(jo.InputError, match=r"no best checkpoint.*rollout_every=N"):
        copy.best()


def test_a_score_joins_the_metrics_and_outranks_the_rollouts(tmp_path):
    settings = {"env": "CartPole-v1", "rollout_episodes": 2}
    train(tmp_path, steps=4, **settings)
    figures = iter(-np.arange(6.0))

    def score(policy):
        assert policy.provenance.fingerprints == (jo.inspect(random_log())["fingerprint"],)
        return {"falling": next(figures), "mean_q": mean_q(policy)}

    run = train(tmp_path, score=score, **settings)
    row = run.metrics[-1]
    assert (row["score"], row["falling"], row["mean_q"]) == (-5, -5, mean_q(run.policy(2)))
    assert row["mean_return"] > 0
    assert steps_of(run.best()) == [8, 8, 8]


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        *((result, "one number") for result in (None, "0.5", jnp.ones(2), {}, {"a": [1]}, {1: 1}, np.array(1j))),
        ({"step": 1}, 'have a "step" already'),
    ],
)
def test_a_bad_score_is_refused_and_loses_no_training(result, cause, tmp_path):
    with pytest.raises(jo.InputError, match=f"for trial 0 at step 4.*{cause}"):
        train(tmp_path, score=lambda policy: result)
    assert jo.restore(tmp_path).step == 4


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"score": 3}, "must be a function"), ({"score": mean_q, "rollout_every": None}, "needs the"), ({}, "or a score")],
)
def test_a_score_that_cannot_work_is_refused_at_once(settings, cause):
    with pytest.raises(jo.InputError, match=cause):
        train(**settings)


@pytest.mark.slow
def test_a_config_names_a_score_but_a_runs_files_cannot(tmp_path):
    np.savez(tmp_path / "log.npz", **random_arrays())
    line = ["train", *TINY_FQI, "--data", tmp_path / "log.npz", "--seeds", 3, "--out", tmp_path / "run"]
    json_of(*line, "--steps", 4, "--set", f"score={__name__}:mean_q", "--set", "rollout_every=4")
    (trial, *_) = json_of("train", "--out", tmp_path / "run", "--steps", 8)["trials"]
    assert trial["metrics"]["score"] == jax.device_get(mean_q(jo.restore(tmp_path / "run").policy(0)))

    record = json.loads((tmp_path / "run" / "run.json").read_text())
    for name in ("this:s", "builtins:id", f"{__name__}:command"):  # Not loaded, not named, and only imported there.
        record["settings"]["score"] = name
        (tmp_path / "run" / "run.json").write_text(json.dumps(record))
        result = command("train", "--out", tmp_path / "run", "--steps", 12)
        assert (result.returncode, "never loads by itself" in result.stderr) == (2, True)
