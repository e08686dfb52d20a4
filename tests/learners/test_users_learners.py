"""Learners that users write: they need no registration, run from the command line, and have their mistakes named."""

import importlib
import json
import pydoc
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline import user_code
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import static
from jaxrl_offline.trials.protocol import checked_learner
from tests.commands import command, json_of
from tests.logs import TINY, files_in, random_arrays, random_log

LOG = random_log("continuous")
MEAN_ACTION = float(LOG.actions.mean())
OFFSET = 0.0


class Constant(jo.Policy):
    scaling: Scaling
    action: jax.Array

    def act(self, observation, key):
        return jnp.broadcast_to(self.action, (*jnp.shape(observation)[:-1], 1))


class Averaging(jo.Learner):
    """After n steps, its action is 1 - (1 - rate)^n of the mean logged one."""

    action_kinds = ("continuous",)

    rate: float = 0.5

    def init(self, key, buffer, inputs):
        return {"scaling": buffer.scaling, "action": jnp.zeros(1)}

    def step(self, key, state, buffer, inputs):
        gap = buffer.actions.mean() + OFFSET - state["action"]
        return state | {"action": state["action"] + self.rate * gap}, {"gap": gap[0]}

    def policy(self, state):
        return Constant(state["scaling"], state["action"])


def action_of(run, trial=None):
    return float(run.policy(trial).action[0])


def test_a_class_needs_no_name_or_registration(tmp_path):
    jo.train(Averaging(), LOG, steps=2, sweep={"rate": [0.5, 0.1]}, out=tmp_path)
    run = jo.restore(tmp_path)
    assert run.record.learner == {"name": f"{__name__}:Averaging", "gamma": 0.99, "rate": 0.5}
    assert [action_of(run, trial) for trial in (0, 1)] == pytest.approx([0.75 * MEAN_ACTION, 0.19 * MEAN_ACTION])


def test_a_global_that_changed_between_two_runs_is_read_again(monkeypatch):
    assert action_of(jo.train(Averaging(rate=1), LOG, steps=1)) == pytest.approx(MEAN_ACTION)
    monkeypatch.setitem(globals(), "OFFSET", 1.0)
    assert action_of(jo.train(Averaging(rate=1), LOG, steps=1)) == pytest.approx(MEAN_ACTION + 1)


class Inheriting(jo.SPIBB):
    pass


class Impostor(jo.SPIBB):
    name = "spibb"


@pytest.mark.parametrize("cls", [Inheriting, Impostor])
def test_a_subclass_of_a_shipped_learner_is_never_taken_for_it(cls, tmp_path, monkeypatch):
    monkeypatch.setitem(jo.LEARNERS, cls.name, cls)
    log = jo.known_task("river").sample(20)
    jo.train(cls(), log, steps=1, out=tmp_path)
    assert jo.restore(tmp_path).record.learner["name"] == f"{__name__}:{cls.__name__}"
    assert type(jo.restore(tmp_path).learner) is cls
    with pytest.raises(jo.InputError, match=r"another config: learner\.name"):
        jo.train(jo.SPIBB(), log, steps=2, out=tmp_path)


class Episodes(NamedTuple):
    lengths: Any
    by_name: Any


class Summary(PyTreeNode):
    log: jo.ReplayBuffer
    episodes: Episodes
    copies: int = static(1)


class Summarising(Averaging):
    """It reads a pytree of its own, and its state has a number for each row and each episode."""

    copies: int = static(2)

    def prepared(self, buffer):
        return Summary(buffer, Episodes(buffer.episode_lengths, {"weights": [np.ones(buffer.steps), 3]}), self.copies)

    def init(self, key, buffer, inputs):
        sized = [buffer.episodes.by_name["weights"][0], jnp.tile(buffer.episodes.lengths, buffer.copies)]
        return super().init(key, buffer.log, inputs) | {"sized": sized}

    def step(self, key, state, buffer, inputs):
        state, _ = super().step(key, state, buffer.log, inputs)
        return state, {"logged_q": 1e6}


def test_a_state_whose_shapes_follow_the_learners_own_data_is_restored_without_the_log(tmp_path):
    trained = jo.train(Summarising(), LOG, steps=2, sweep={"copies": [2, 3]}, out=tmp_path)
    restored = jo.restore(tmp_path)
    chex.assert_trees_all_equal(restored.progress, trained.progress)
    assert [array.shape for array in restored.state(1)["sized"]] == [(120,), (30,)]
    assert [trial.status for trial in restored.trials] == ["diverged"] * 2  # The log's rewards still bound its values.


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"learner": {"name": "os:system"}}, "is not a learner"),
        ({"learner": {"name": "this:s"}}, "--import this"),
        ({"layouts": [{"class": "subprocess:Popen", "fields": {"args": "true"}}]}, "cannot be rebuilt"),
        ({"layouts": [{"class": "this:s", "fields": {}}]}, "--import this"),
        ({"layouts": [{"array": "nonsense 3"}]}, "cannot be rebuilt"),
    ],
)
def test_a_record_cannot_make_restore_import_or_call_other_code(change, cause, tmp_path):
    # Its checkpoint has no seal, which would give the change away sooner.
    run = shutil.copytree(Path(__file__).parents[1] / "stored_runs" / "format_1" / "fqi", tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    (record if "learner" in change else record["data"]).update(change)
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(jo.InputError, match=cause):
        jo.restore(run)
    assert "this" not in sys.modules


def test_a_learner_that_cannot_be_imported_is_handed_to_restore(tmp_path, monkeypatch):
    class Local(Averaging):
        pass

    trained = jo.train(Local(gamma=0.9), LOG, steps=2, sweep={"rate": [0.5, 0.1]}, out=tmp_path)
    monkeypatch.setattr(user_code, "_handed_over", {})  # As in a new process.
    with pytest.raises(jo.InputError, match=r"jo\.restore\(path, learner="):
        jo.restore(tmp_path)
    for given in (Local, Local(gamma=0.9, rate=0.3)):
        restored = jo.restore(tmp_path, learner=given)
        assert (restored.learner_of(1), action_of(restored, 1)) == (Local(gamma=0.9, rate=0.1), action_of(trained, 1))
    for given, cause in [
        (Local(), "learner.gamma = 0.9, but the given learner has 0.99"),
        (Averaging, "not with"),
        (TINY["bc"], "not with"),
        ("Local", "must be a learner"),
    ]:
        with pytest.raises(jo.InputError, match=cause):
            jo.restore(tmp_path, learner=given)


SCRIPT = """
import pathlib
import jaxrl_offline as jo
from tests.learners.test_users_learners import Averaging

pathlib.Path("imported").touch()

class Mine(Averaging):
    pass

if __name__ == "__main__":
    jo.train(Mine(), "log.npz", env="Pendulum-v1", steps=2, sweep={"rate": [0.5, 0.1]}, out="run")
"""
SWEEP = ["--data", "log.npz", "--env", "Pendulum-v1", "--sweep", "rate=[0.5,0.1]", "--out", "run"]


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Go into a folder that holds a log and the module `my_learner`."""
    (tmp_path / "my_learner.py").write_text(SCRIPT)
    np.savez(tmp_path / "log.npz", **random_arrays("continuous"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    forget_the_module()


def forget_the_module():
    Path("imported").unlink(missing_ok=True)
    sys.modules.pop("my_learner", None)
    user_code._handed_over.pop("my_learner:Mine", None)
    importlib.invalidate_caches()


def test_the_command_line_sweeps_and_resumes_it_and_later_commands_import_it_only_when_told(script):
    json_of("train", "--learner", "my_learner:Mine", "--steps", 2, *SWEEP)
    forget_the_module()
    Path("config.yaml").write_text("learner: {name: 'my_learner:Mine'}\nsteps: 3\n")
    assert json_of("train", "config.yaml", *SWEEP)["step"] == 3
    assert action_of(jo.restore("run"), 0) == pytest.approx(0.875 * MEAN_ACTION)

    forget_the_module()
    rollout = ["rollout", "run", "--episodes", 1, "--horizon", 2]
    refused = command(*rollout)
    assert (refused.returncode, "--import my_learner" in refused.stderr, Path("imported").exists()) == (2, True, False)
    assert [trial["settings"]["rate"] for trial in json_of(*rollout, "--import", "my_learner")["trials"]] == [0.5, 0.1]


@pytest.mark.slow
def test_a_script_and_the_command_line_resume_each_other(script, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    json_of("train", "--learner", "my_learner:Mine", "--steps", 1, *SWEEP)
    subprocess.run([sys.executable, "my_learner.py"], check=True)
    json_of("train", "--learner", "my_learner:Mine", "--steps", 3, *SWEEP)
    assert [row["step"] for row in jo.restore("run").metrics if row["trial"] == 0] == [1, 2, 3]


def variant(settings=None, **members):
    """Return an `Averaging` with some members replaced, and with further settings as `name: (type, default)`."""
    settings = settings or {}
    members |= {name: default for name, (_, default) in settings.items()}
    members["__annotations__"] = {name: kind for name, (kind, _) in settings.items()}
    return type("Mistaken", (Averaging,), members)()


def stepping(result):
    return {"step": lambda self, key, state, buffer, inputs: result(self, state)}


def starting_with(extra):
    return {"init": lambda self, key, buffer, inputs: Averaging.init(self, key, buffer, inputs) | {"extra": extra(key)}}


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"action_kinds": ()}, "which actions it supports"),
        ({"action_kinds": "continuous"}, "which actions it supports"),
        ({"policy": jo.Learner.policy}, "does not define policy"),
        ({"policy": lambda self, state: lambda observation: 0}, "policy returns a function"),
        ({"temperature": 3.0}, 'sets "temperature" without a type'),
        ({"settings": {"name": (str, "mine")}}, '"name" as a setting'),
        ({"settings": {"mode": (str, "fast")}}, r"\"mode\" is not a number.*static\('fast'\)"),
        (
            {"settings": {"size": (int, 4)}} | stepping(lambda self, state: (state, {"a": jnp.ones(self.size).sum()})),
            r'"size" is used as a shape.*static\(4\)',
        ),
        (stepping(lambda self, state: state), "must return a pair"),
        (stepping(lambda self, state: (state, 1.0)), "dictionary of scalars"),
        (stepping(lambda self, state: (state, {"loss": jnp.ones(8)})), r'"loss" has the shape \(8,\)'),
        (stepping(lambda self, state: (state, {"step": 1.0})), 'metric named "step"'),
        (stepping(lambda self, state: (state | {"new": 1.0}, {})), r"state\['new'\] from absent to float32"),
        (stepping(lambda self, state: (state | {"action": jnp.zeros(1, int)}, {})), r"float32\[1\] to int32\[1\]"),
        (stepping(lambda self, state: (state | {"action": jnp.zeros(2)}, {})), r"float32\[1\] to float32\[2\]"),
        ({"measure": lambda self, state, buffer, inputs: {"note": "fine"}}, 'measure\'s metric "note" is a str'),
        ({"critic": lambda self, state, observations, actions: actions}, r"critic gives the shape \(2, 1\)"),
        ({"finish": lambda self, state, buffer, inputs: None}, "finish changes"),
        (starting_with(lambda key: print), r"init holds a builtin_function_or_method at \['extra'\]"),
        (starting_with(lambda key: key), "holds a random key"),
        ({"prepared": lambda self, buffer: (buffer, "text")}, "prepared returns holds a str"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(members, cause, tmp_path):
    with pytest.raises(jo.InputError, match=cause):
        jo.train(variant(**members), LOG, steps=1, out=tmp_path / "run")
    assert files_in(tmp_path) == {}


@pytest.mark.parametrize("method", ["actor_loss", "critic_loss"])
@pytest.mark.parametrize(("result", "cause"), [(1.0, "must return a pair"), ((np.ones(8), {}), r"shape \(8,\)")])
def test_a_loss_that_returns_the_wrong_thing_is_named(method, result, cause):
    with pytest.raises(jo.InputError, match=cause):
        jo.train(type("Mistaken", (jo.TD3BC,), {method: lambda *_: result})(hidden=(4,)), LOG)


def test_a_loss_that_nothing_calls_is_pointed_out(caplog):
    class Misnamed(jo.TD3BC):
        def policy_loss(self, *arguments):
            return super().actor_loss(*arguments)

        def critic_loss(self, *arguments):
            return (lambda: self.extra_loss(*arguments))()

        def extra_loss(self, *arguments):
            return super().critic_loss(*arguments)

    checked_learner(Misnamed())
    assert caplog.messages == [
        "Misnamed.policy_loss is never called. The losses to override are: actor_loss, critic_loss."
    ]


def test_an_actor_critics_state_may_be_a_dictionary():
    learner, batch = TINY["ddpg"], LOG.batch(np.arange(3))
    state = learner.init(jax.random.key(0), LOG)
    expected = state.critics.model[0](batch.observations, batch.actions)[:, 0]
    np.testing.assert_allclose(learner.critic(vars(state), batch.observations, batch.actions), expected)
    with pytest.raises(jo.InputError, match='no Trainable named "critics"'):
        learner.critic({"q": state.critics}, batch.observations, batch.actions)


def test_help_shows_plain_types_and_what_each_setting_means():
    text = pydoc.render_doc(jo.IQL) + pydoc.render_doc(jo.train) + pydoc.render_doc(jo.fit_q)
    assert "expectile: The expectile of" in text
    assert "gamma: The discount." in text
    assert "rollout_episodes: int = 10" in text
    assert "FieldInfo" not in text


def test_a_budget_is_needed_from_the_learner_or_the_user():
    with pytest.raises(jo.InputError, match="does not define default_steps"):
        jo.train(Averaging(), LOG)


def test_an_error_in_the_users_own_code_stays_theirs():
    with pytest.raises(KeyError, match="actor"):
        jo.train(variant(**stepping(lambda self, state: state["actor"])), LOG, steps=1)
