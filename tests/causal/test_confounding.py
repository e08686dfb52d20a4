"""The test's level and power, and the bounds against enumeration."""

import numpy as np
import pytest
from scipy.stats import hypergeom

import jaxrl_offline as jo
from tests.causal import exact
from tests.commands import command, json_of

DOOR = jo.TASKS["door"]


def fired(task, expert, offline, online, logs):
    pairs = [[task.sample(offline, expert, seed=2 * at), task.sample(online, seed=2 * at + 1)] for at in range(logs)]
    return np.mean([jo.confounding(pair).verdict == "confounded" for pair in pairs])


def test_it_keeps_its_level_and_finds_perfect_experts():
    assert fired(DOOR, "random", 512, 128, logs=200) <= 0.08
    assert min(fired(DOOR, expert, 512, 128, logs=20) for expert in ("perfect_good", "perfect_bad")) >= 0.9


def test_on_one_table_it_is_an_exact_test():
    def log(successes, failures, regime):
        return exact.log_of([(0, (0, 1.0, 0))] * successes + [(0, (0, 0.0, 0))] * failures, regime)

    # 20 of 40 episodes succeed, so 13 online successes of 20 are as far out as 7.
    result = jo.confounding([log(7, 13, "offline"), log(13, 7, "online")])
    assert result.p_value == pytest.approx(2 * hypergeom(40, 20, 20).sf(12), rel=0.25)
    assert (result.verdict, result.compared_online_steps) == ("no_evidence", 20)


def test_it_sees_confounding_that_starts_later_and_ignores_what_only_one_regime_logged():
    same, different = (0, (0, 0.0, 1), (0, 0.0, 0)), (0, (0, 0.0, 1), (0, 0.0, 1))
    offline = exact.log_of([same] * 30, "offline")
    assert jo.confounding([offline, exact.log_of([different] * 30, "online")]).verdict == "confounded"
    sparse = offline.replace(offline=np.zeros(30, bool), final_observed=np.zeros(30, bool), first_rewards=np.ones(30))
    assert jo.confounding([offline, sparse]).verdict == "untestable"


def test_different_starts_are_not_called_confounding():
    def log(first, regime):
        return exact.log_of([(seen, (0, float(at % 2), 0)) for at, seen in enumerate(first)], regime)

    result = jo.confounding([log([0] * 40 + [1] * 10, "offline"), log([0] * 10 + [1] * 40, "online")])
    assert result.verdict == "no_evidence" and result.start_p_value < 0.001


def whole_population(task, expert, size):
    probabilities = exact.episode_probabilities(task, expert)
    return exact.log_of([episode for episode, p in probabilities.items() for _ in range(round(size * p))], "offline")


@pytest.mark.parametrize(
    ("expert", "expected"),
    [
        ("noisy_good", [0.54, 0.84, 0.24, 0.94]),
        ("perfect_good", [0.6, 1, 0.4, 1]),
        ("strong_bad_bias", [0.6, 0.68, 0.08, 1]),
    ],
)
def test_one_step_bounds_are_manskis(expert, expected):
    result = jo.confounding(whole_population(DOOR, expert, 1000))
    opened = [bound for bound in result.bounds if bound.outcome == {"reward": 1}]
    assert result.verdict == "not_identified" and result.p_value is None
    assert [end for bound in opened for end in (bound.low, bound.high)] == pytest.approx(expected)
    assert all(0 < bound.low - bound.outer_low < 0.06 and bound.outer_high >= bound.high for bound in opened)


@pytest.mark.parametrize("seed", range(3))
def test_two_step_bounds_hold_the_true_intervention(seed):
    rng = np.random.default_rng(seed)
    start, transition, observation = (rng.dirichlet([3] * shape[-1], shape[:-1]) for shape in [(3,), (3, 2, 3), (3, 2)])
    task = jo.Task(
        start, transition, observation, [0, 1, 1], 2, experts={"sharp": [[0.95, 0.05], [0.1, 0.9], [0.9, 0.1]]}
    )
    imposed, logged = exact.episode_probabilities(task), exact.episode_probabilities(task, "sharp")
    bounds = jo.confounding(whole_population(task, "sharp", 50_000), steps=2).bounds
    assert len(bounds) == 2 * 64

    for bound in bounds[:64]:
        first, [step] = bound.first_observation["obs"], bound.earlier
        history = (first, (step["action"], step["reward"], step["observation"]["obs"]))

        def chance(table, *beginning):
            flat = {(episode[0], *episode[1], *episode[2]): p for episode, p in table.items()}
            return sum(p for episode, p in flat.items() if episode[: len(beginning)] == beginning)

        path = (first, *history[1], bound.action, bound.outcome["reward"])
        low = chance(logged, *path) / chance(logged, first)
        chosen = (
            chance(logged, *path[:2]) / chance(logged, first) * chance(logged, *path[:5]) / chance(logged, *path[:4])
        )
        assert (bound.low, bound.high) == pytest.approx((low, low + 1 - chosen), abs=0.01)
        assert bound.low <= 4 * chance(imposed, *path) / chance(imposed, first) <= bound.high


def test_one_episode_of_each_group_counts():
    log = jo.load_dataset([DOOR.sample(500, "perfect_good"), DOOR.sample(100, seed=1)])
    result = jo.confounding(log.replace(groups=np.arange(600) // 100))
    assert (result.episodes_left_out, result.verdict) in [(594, "no_evidence"), (594, "untestable")]


def test_the_command_joins_logs_and_gives_no_point_estimate_for_offline_ones(tmp_path):
    offline, online = tmp_path / "offline.csv", tmp_path / "online.h5"
    json_of("collect", "--env=door", "--policy=perfect_good", "--episodes=200", "--out", offline)
    json_of("collect", "--env=door", "--regime=online", "--episodes=60", "--out", online)
    assert json_of("confounding", "--data", offline, "--data", online)["verdict"] == "confounded"
    assert "Not identified" in command("confounding", "--data", offline).stdout
    assert "only online" in command("confounding", "--data", online).stderr
    refused = command("train", "--learner=causal", "--data", offline, "--out", tmp_path / "run")
    assert refused.returncode == 2 and "not identified" in refused.stderr and not (tmp_path / "run").exists()
