"""A trial that turns non-finite stops, and keeps its last finite weights."""

import jax
import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.trials.chunk import TrainState
from tests.commands import command, json_of
from tests.logs import assert_close, random_log
from tests.runs.test_training import Fragile

FRAGILE = Fragile(hidden=(8,), batch_size=8, steps_per_round=3)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(jo.LEARNERS, "fragile", Fragile)


def train(out=None, **settings):
    return jo.train(FRAGILE, random_log(), out=out, **{"seeds": 3, "steps": 20, "log_every": 4} | settings)


@pytest.mark.device
@pytest.mark.parametrize("seeds", [pytest.param(3, id="in turn"), pytest.param(8, id="under vmap")])
def test_the_last_finite_weights_outlive_their_checkpoint(seeds, tmp_path):
    before = train(seeds=seeds, steps=4)
    finished = train(tmp_path, seeds=seeds, checkpoint_every=4, keep_checkpoints=1)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["20"]
    with pytest.raises(jo.InputError, match=r"non-finite by step 8.*--step last-good"):
        jo.restore(tmp_path).policy(1)

    for run in (jo.restore(tmp_path, "last-good"), finished.last_good()):
        assert_close(run.state(1), before.state(1), rtol=0, atol=0)
        assert_close(run.state(2), finished.state(2), rtol=0, atol=0)
        assert {trial.status for trial in run.trials} == {"ok"}


def test_the_command_line_reaches_them_and_tensorboard_resumes(tmp_path):
    train(tmp_path, steps=12, tensorboard=True)
    assert train(tmp_path, tensorboard=True).last_good_steps == {1: 4}

    line = ["rollout", tmp_path, "--env", "CartPole-v1", "--episodes", 1, "--step"]
    assert json_of(*line, 20)["mean_return"]["left_out"] == [1]
    assert json_of(*line, "last-good")["mean_return"]["left_out"] == []
    assert "Trial 1 has its weights of step 4" in command(*line, "last-good").stderr
    assert command(*line, "latest").returncode == 2


def test_untrained_or_non_finite_weights_are_never_offered():
    run = train()
    not_kept = jax.tree.map(lambda leaf: leaf * np.float32("nan"), run.progress.state)
    as_stored_earlier = jo.Run(FRAGILE, run.record, 20, TrainState(not_kept, run.progress.failed_at), run.metrics)
    at_once = jo.Run(FRAGILE, run.record, 20, run.progress, [row for row in run.metrics if row["step"] > 4])
    for each in (as_stored_earlier, at_once):
        with pytest.raises(jo.InputError, match="Choose another trial"):
            each.last_good().policy(1)
