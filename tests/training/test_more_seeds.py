import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxrl_offline as jo
from tests.commands import TINY_FQI, json_of
from tests.logs import TINY, assert_close, assert_identical, files_in, random_arrays, random_log

SWEEP = {"gamma": [0.5, 0.9], "hidden": [[8], [4]]}


def train(out=None, **settings):
    return jo.train(TINY["fqi"], random_log(), out=out, **{"steps": 8, "log_every": 4} | settings)


def places(rows):
    return [(row["step"], row["trial"], row["seed"]) for row in rows]


def test_a_sweep_with_added_seeds_is_the_run_that_had_them_all_along(tmp_path):
    train(tmp_path, seeds=1, first_seed=5, sweep=SWEEP, steps=4)
    old, rows = train(tmp_path, seeds=1, first_seed=5, sweep=SWEEP), []
    train(tmp_path, seeds=2, first_seed=5, sweep=SWEEP, steps=12, callback=rows.append)

    for step in (4, 8, 12):
        run, at_once = jo.restore(tmp_path, step), train(seeds=2, first_seed=5, sweep=SWEEP, steps=step)
        assert_close(run.progress, at_once.progress)
        assert (run.trials, places(run.metrics)) == (at_once.trials, places(at_once.metrics))
    assert_identical(jo.restore(tmp_path, 8).state(6), old.state(3))
    assert sorted(places(rows)) == [place for place in places(run.metrics) if place[0] == 12 or place[2] == 6]
    assert {entry.name for entry in tmp_path.iterdir()} == {"run.json", "run.lock", "metrics.jsonl", "checkpoints"}


@pytest.mark.parametrize("scored_before", [True, False])
def test_each_trial_keeps_its_own_best_step(tmp_path, scored_before):
    scores = iter([2, 1] * scored_before + [1, 2])
    scoring = {"score": lambda policy: next(scores), "rollout_every": 4}
    train(tmp_path, seeds=1, **scoring if scored_before else {})
    train(tmp_path, seeds=1, steps=9, **scoring)
    with pytest.raises(jo.InputError, match="rollout_every = 4, and here it is None"):
        train(tmp_path, seeds=2)
    train(tmp_path, seeds=2, **scoring)
    best = jo.restore(tmp_path, "best")
    assert [trial.step for trial in best.trials] == [4 if scored_before else 9, 8]
    assert_close(best.state(0), train(seeds=1, steps=best.trials[0].step).state())


def test_the_folder_and_the_seeds_are_the_whole_command(tmp_path):
    np.savez(tmp_path / "log.npz", **random_arrays())
    flags = ["--data", tmp_path / "log.npz", "--steps", 4, "--set", "log_every=4"]
    json_of("train", *TINY_FQI, *flags, "--out", tmp_path / "run")
    (tmp_path / "run/run.json").chmod(0o600)
    result = json_of("train", "--out", tmp_path / "run", "--seeds", 2)
    assert (result["step"], [trial["seed"] for trial in result["trials"]]) == (4, [0, 1])
    assert (tmp_path / "run/run.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_a_kill_at_any_move_of_a_file_leaves_a_whole_run_that_goes_on(tmp_path, monkeypatch):
    old, at_once = train(tmp_path / "old", seeds=1), train(seeds=2)
    seeds_after_the_kill = set()
    for allowed in itertools.count():
        folder, moves = shutil.copytree(tmp_path / "old", tmp_path / str(allowed)), iter(range(allowed))

        def move_or_die(source, target, moves=moves):
            if next(moves, None) is None:
                raise KeyboardInterrupt
            shutil.move(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", move_or_die)
            patch.setattr(Path, "rename", move_or_die)
            try:
                train(folder, seeds=2)
                break
            except KeyboardInterrupt:
                pass
        left = jo.restore(folder)
        seeds_after_the_kill.add(len(left.trials))
        assert_identical(left.state(0), old.state())
        assert len(left.metrics) == 2 * len(left.trials)
        train(folder, seeds=2)
        assert_close(jo.restore(folder).progress, at_once.progress)
        assert not (folder / "replacement").exists()
    assert seeds_after_the_kill == {1, 2}


def test_what_cannot_gain_seeds_is_refused_and_left_alone(tmp_path):
    source = train(tmp_path / "plain", seeds=2)
    train(tmp_path / "warm", init=source, init_trial=0, steps=0)
    before = files_in(tmp_path)
    with pytest.raises(jo.InputError, match="seeds is 2 there, and 1 here"):
        train(tmp_path / "plain", seeds=1)
    with pytest.raises(jo.InputError, match="first_seed is 0 there"):
        train(tmp_path / "plain", seeds=3, first_seed=1)
    with pytest.raises(jo.InputError, match=r"warm start.*--first-seed 1 --seeds 2"):
        train(tmp_path / "warm", init=source, init_trial=0, seeds=3)
    assert files_in(tmp_path) == before

    (tmp_path / "plain/improvement.json").write_text("{}")
    with pytest.raises(jo.InputError, match="verdict would not cover them"):
        train(tmp_path / "plain", seeds=3)
