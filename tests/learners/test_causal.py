"""The causal learner on logs whose truth is known, and its policy on users' tables."""

import logging
from dataclasses import replace

import chex
import jax
import numpy as np
import pyarrow as pa
import pytest

import jaxrl_offline as jo
from jaxrl_offline.causal.packing import Packer
from jaxrl_offline.causal.sizing import choose_states, fewest_states
from jaxrl_offline.causal.vocabulary import CodedLog
from jaxrl_offline.data.episodes import episode_returns
from tests.logs import TINY, assert_identical, one_step_log, symbolic_log

DOOR, TIGER = jo.TASKS["door"], jo.TASKS["tiger-10"]


@pytest.mark.parametrize(("method", "offline"), [("em", 500_000), ("gradient", 1000)])
@pytest.mark.slow
def test_augmented_finds_the_doors_true_odds_though_offline_data_misleads(method, offline):
    logs = [[DOOR.sample(offline, expert), DOOR.sample(400, seed=1)] for expert in ("perfect_good", "strong_bad_bias")]
    for policy in jo.train_on_each(jo.Causal(method=method, latent_states=8), logs):
        memory = policy.start(0)
        np.testing.assert_allclose(policy.model.expected_rewards(memory.belief), [0.6, 0.4], atol=0.07)
        assert policy.decide(memory, jax.random.key(0)) == 0


def test_what_each_estimator_is_shown():
    offline, online = TIGER.sample(40, "noisy_good"), TIGER.sample(30, seed=1)

    def shown(estimator, *parts):
        return TINY["causal"].replace(estimator=estimator, horizon=10).prepared(jo.load_dataset(parts))

    # The estimator decides nothing else, so equal sequences are equal fits.
    assert_identical(shown("augmented", online), shown("no_obs", online))
    assert_identical(
        shown("naive", offline, online),
        shown("augmented", offline.replace(offline=~offline.offline), online),
    )
    assert shown("no_obs", offline, online).training.weight.sum() == online.steps + online.episodes


def test_without_offline_episodes_augmented_equals_no_obs():
    log = symbolic_log()
    log = log.replace(offline=np.zeros(10, bool))
    fits = [jo.train(TINY["causal"].replace(estimator=name), log, steps=25) for name in ("augmented", "no_obs")]
    assert_identical(*(run.progress for run in fits))


def test_the_size_starts_with_room_for_a_confounder_and_grows_only_on_a_clear_gain():
    coded = CodedLog.of(TIGER.sample(2000))
    assert fewest_states(coded.vocabulary) == 8
    assert fewest_states(CodedLog.of(jo.TASKS["hidden-treasures"].sample(50)).vocabulary) == 24

    def fit(states, logs):
        """Hearing that is nearer the true 0.85 with each size up to 32, and all but the same from there."""
        tried.append(states)
        heard = {8: 0.5, 16: 0.6, 32: 0.84, 64: 0.841}[states]
        tables = (
            replace(TIGER, observation=np.repeat([[heard, 1 - heard], [1 - heard, heard]], 3, axis=0)).model().tables
        )
        return [tables] * len(logs)

    tried = []
    assert choose_states(Packer(coded), [np.arange(2000), np.arange(10)], 8, fit) == [32, 8]
    assert tried == [8, 16, 32, 64]


def tiger_table(log, first_id=0):
    """As a user would hold it: words, no first reward and no final observation."""
    return pa.table(
        {
            "episode": first_id + np.repeat(np.arange(log.episodes), log.episode_lengths),
            "step": np.arange(log.steps) - np.repeat(log.first_rows, log.episode_lengths),
            "obs": np.array(["roar left", "roar right"])[log.observations[:, 0].astype(int)],
            "action": np.array(["listen", "left", "right"])[log.actions],
            "reward": log.rewards,
            "terminated": log.terminated,
            "regime": np.where(np.repeat(log.offline, log.episode_lengths), "offline", "online"),
        }
    )


@pytest.fixture(scope="module")
def tiger_run(tmp_path_factory):
    table = pa.concat_tables(
        [tiger_table(TIGER.sample(1500, "perfect_good")), tiger_table(TIGER.sample(20_000, seed=1), 1500)]
    )
    out = tmp_path_factory.mktemp("causal") / "run"
    jo.train(jo.Causal(latent_states=8), table, out=out)
    return jo.restore(out)


HISTORY = {
    "episode": ["b", "a", "a", "a", "b", "a"],
    "step": [1, 3, 0, 1, 0, 2],
    "obs": ["roar right", "roar left", "roar left", "roar left", "roar left", "roar left"],
    "action": [None, None, "listen", "listen", "listen", "listen"],
    "reward": [None, None, -1, -1, -1, -1],
}
same_worker = pytest.mark.xdist_group("tiger")


@same_worker
def test_predict_follows_each_episodes_history(tiger_run):
    assert (tiger_run.learner.horizon, tiger_run.policy().model.knows_first_reward) == ("inf", False)
    predicted = jo.predict(tiger_run, HISTORY).to_pydict()
    assert [predicted["action"][row] for row in (0, 1, 2, 4)] == ["listen", "right", "listen", "listen"]
    leads = np.array([0, 4, 1, 2, 1, 3])
    left = 1 / (1 + (0.15 / 0.85) ** leads)
    np.testing.assert_allclose(predicted["expected_reward_right"], -100 + 110 * left, atol=6)
    np.testing.assert_allclose(predicted["expected_reward_listen"], -1, atol=0.5)

    policy = tiger_run.policy()
    by_hand = policy.observe(policy.start({"obs": "roar left"}), "listen", -1, {"obs": "roar right"})
    with pytest.raises(jo.InputError, match="none of the model's actions"):
        policy.observe(by_hand, 7, -1, 0)
    np.testing.assert_allclose(jo.beliefs(policy, HISTORY)[0], by_hand.belief, atol=1e-6)


@same_worker
def test_what_training_never_saw_is_unknown_and_reported(tiger_run, caplog):
    strange = HISTORY | {"obs": ["purr", *HISTORY["obs"][1:]], "reward": [None, None, 7, -1, -1, -1]}
    with caplog.at_level(logging.WARNING):
        predicted = jo.predict(tiger_run, strange)["expected_reward_right"].to_numpy()
    assert "an observation never seen" in caplog.text and "a preceding reward never seen" in caplog.text
    assert np.isfinite(predicted).all() and predicted[0] == pytest.approx(predicted[4], abs=5)


@same_worker
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"episode": None}, "no episode column"),
        ({"reward": None}, 'no column for "reward"'),
        ({"action": [None, None, "listen", "run", "listen", "listen"]}, 'row 3.*"run"'),
        ({"reward": [None, None, None, -1, -1, -1]}, "row 2.*last row"),
        ({"step": [1, 3, 0, 1, 0, 1]}, "repeats step"),
        ({"step": [1, 4, 0, 1, 0, 2]}, "where step 3 should come"),
        ({"step": [2, 3, 0, 1, 1, 2]}, "where step 0 should come"),
        ({"episode": list("uvwxyz")}, "where step 0 should come"),
    ],
)
def test_a_broken_history_is_refused(tiger_run, change, message):
    with pytest.raises(jo.InputError, match=message):
        jo.predict(tiger_run, {name: cells for name, cells in (HISTORY | change).items() if cells})


@same_worker
def test_a_belief_is_evaluated_by_weights_alone(tiger_run):
    with pytest.raises(jo.InputError, match="holds a belief"):
        tiger_run.policy().act(0, jax.random.key(0))
    log = TIGER.sample(10_000, seed=2)
    table = tiger_table(log).append_column("propensity", [np.full(log.steps, 1 / 3)])
    estimates = jo.evaluate(tiger_run, table, gamma=1, horizon=4).trials[0].estimates
    assert all("holds a belief" in estimates[name].refused for name in ("fqe", "lstd", "model", "marginal_dr"))
    ratios = 3.0 * (np.array(jo.predict(tiger_run, table)["action"]) == np.array(table["action"]))
    weights = np.multiply.reduceat(np.where(np.array(table["step"]) < 4, ratios, 1), log.first_rows)
    assert estimates["is"].value == pytest.approx(np.mean(weights * episode_returns(log, 1, 4)), rel=1e-5)


def test_what_online_episodes_never_tried_gets_no_number():
    rows = np.arange(400)
    online = rows >= 300
    table = {
        "case": rows // 2,
        "visit": rows % 2 + 1,
        "obs": np.where(rows % 4 < 2, "north", "south"),
        "action": np.where((rows % 8 < 4) | (online & (rows % 4 >= 2)), "rest", "drug"),
        "reward": rows % 3 == 0,
        "source": np.where(online, "online", "offline"),
    }
    options = {"columns": {"episode": "case", "step": "visit", "regime": "source"}, "episode_end": "terminal"}
    policy = jo.train(TINY["causal"], jo.load_dataset(table, **options), steps=25).policy()
    predicted = jo.predict(policy, pa.table(table)[:4])  # The policy alone knows the columns' names.
    assert predicted["expected_reward_drug"].is_null().to_pylist() == [False, False, True, True]
    assert predicted["expected_reward_rest"].null_count == 0

    table["obs"] = np.where(online, np.strings.add(table["obs"], "ern"), table["obs"])
    with pytest.raises(jo.InputError, match="share no observation"):
        jo.train(TINY["causal"], jo.load_dataset(table, **options))


def test_a_privileged_agents_past_actions_are_evidence():
    peeking = replace(
        TIGER, experts={"peeks": [[1, 0, 0]] * 3 + [[0, 1, 0]] * 3}
    )  # It listens only if the tiger is left.
    policy = jo.plan(TIGER.model(), 10).replace(model=peeking.model("peeks"))
    history = {"episode": [0, 0, 1, 1], "step": [0, 1] * 2, "obs": [0, 1] * 2, "action": [0] * 4, "reward": [-1] * 4}
    beliefs = jo.beliefs(policy, history | {"regime": ["offline"] * 2 + ["online"] * 2})
    np.testing.assert_allclose(beliefs[[1, 3], 0, 0], [1, 0.5], atol=1e-6)


def test_rollouts_pass_on_the_first_reward():
    # Only the first reward tells which action pays.
    transition = np.eye(4)[[[3, 2], [2, 3], [2, 2], [3, 3]]]
    task = jo.Task([0.5, 0.5, 0, 0], transition, np.ones((4, 1)), [5, 6, 0, 1], time_limit=1)
    task.register("Hint-v0")
    policy = jo.plan(task.model(), 1)
    assert jo.rollout(policy, "Hint-v0").mean_return.mean == 1
    assert jo.collect("Hint-v0", policy, episodes=20).rewards.min() == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"regimes": None}, "which episodes are offline"),
        ({"regimes": [0, 1] * 150}, 'A regime is "offline" or "online"'),
        ({"regimes": ["online"] * 7}, "has 7 values"),
        ({"observations": np.linspace(0, 1, 300)}, "needs categorical observations"),
        ({"observations": np.arange(300)}, "300 different observations"),
        ({"rewards": np.linspace(0, 1, 300)}, "300 different rewards"),
        ({"actions": np.linspace(0, 1, 300)}, "continuous actions"),
        ({"regimes": "offline"}, "not identified"),
    ],
)
def test_a_log_that_the_model_cannot_use_is_refused(change, message):
    arrays = {
        "observations": np.zeros(300),
        "actions": np.arange(300) % 2,
        "rewards": np.ones(300),
        "regimes": "online",
    }
    with pytest.raises(jo.InputError, match=message):
        jo.train(jo.Causal(), one_step_log(**arrays | change))


def test_by_hand_the_settings_that_are_left_open_travel_with_the_prepared_data():
    learner, log = jo.Causal(restarts=2), DOOR.sample(20)
    resolved, data = learner.resolved(log), learner.prepared(log)
    assert (resolved.latent_states, resolved.horizon, resolved.lookahead) == (8, 1, 1)

    def policy_of(learner, data):
        key = jax.random.key(0)
        return learner.policy(learner.finish(learner.step(key, learner.init(key, data), data)[0], data))

    assert jax.eval_shape(policy_of, learner, data) == jax.eval_shape(policy_of, resolved, resolved.prepared(log))


@pytest.mark.slow
def test_each_setting_of_a_sweep_chooses_for_itself_as_it_would_alone(tmp_path, caplog, unoptimised):
    learner, log = jo.Causal(restarts=2), jo.load_dataset([TIGER.sample(20, "noisy_good"), TIGER.sample(20, seed=1)])
    sweep = {"horizon": [2, 3], "estimator": ["augmented", "naive"], "smoothing": [0.1, 1]}
    with caplog.at_level(logging.INFO):
        jo.train(learner, log, steps=2, sweep=sweep, out=tmp_path)
        assert "Trying 16 latent states" in caplog.text
        caplog.clear()
        jo.train(learner, log, steps=4, sweep=sweep, out=tmp_path)
        assert "Trying" not in caplog.text

    run = jo.restore(tmp_path)
    assert [(each.settings["horizon"], each.settings["lookahead"]) for each in run.trials] == (
        [(2, 2), (2, 2), (3, 3), (3, 3)] * 2
    )
    alone = jo.train(learner.replace(estimator="naive", smoothing=1, horizon=3), log, steps=4)
    assert run.learner_of(7) == alone.learner
    chex.assert_trees_all_close(run.policy(7).model, alone.policy().model, atol=1e-5)
    for trial in (0, 7):
        caplog.clear()
        jo.predict(run, {"episode": [0], "step": [0], "obs": [0], "action": [0], "reward": [-1]}, trial=trial)
        assert ("estimator is naive" in caplog.text) == (trial == 7)
    with pytest.raises(jo.InputError, match="chose from the log"):
        jo.train(learner.replace(lookahead=2), log, steps=4, sweep=sweep, out=tmp_path)


def test_a_run_does_not_resume_with_other_regimes(tmp_path):
    log = symbolic_log()
    jo.train(TINY["causal"], log, seeds=3, steps=12, log_every=4, out=tmp_path / "run")
    with pytest.raises(jo.InputError, match="other data"):
        jo.train(TINY["causal"], log.replace(offline=~log.offline), seeds=3, out=tmp_path / "run")
    resumed = jo.train(
        TINY["causal"].replace(latent_states=None), log, seeds=3, steps=16, log_every=4, out=tmp_path / "run"
    )
    assert (resumed.learner.latent_states, resumed.step) == (2, 16)
