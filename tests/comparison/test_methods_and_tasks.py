"""Which trials are pooled, which are kept apart, and what is said of the rest."""

import numpy as np
import pytest
from scipy import stats

import jaxrl_offline as jo
from tests.comparison.made_up import FAILED, compared, made_up


def means(result):
    return {(each.method, each.task): each.mean.value for each in result.results}


def noted(result, words):
    return any(words in note for note in result.notes)


def test_runs_of_one_method_pool_their_seeds_and_a_seed_counts_once():
    result = compared([made_up([1, 2, 3]), made_up([3, 10], first_seed=2), made_up([1, 2, 3])])
    (own,) = result.results
    assert [(trial.seed, trial.mean_return) for trial in own.trials] == [(0, 1), (1, 2), (2, 3), (3, 10)]
    interval = stats.ttest_1samp([1, 2, 3, 10], 0).confidence_interval()
    assert (own.mean.value, own.mean.low, own.mean.high) == pytest.approx((4, *interval))
    assert (own.curve.x, own.curve.value) == ([10, 20], [2, 4])
    assert own.curve.high == pytest.approx([interval.high / 2, interval.high])
    assert (result.unit, result.methods[0].iqm.value) == ("return", 2.5)
    assert noted(result, "3 seed(s) were given more than once") and not noted(result, "differ")


def test_a_copy_of_a_seed_that_failed_is_not_dropped_silently():
    assert noted(
        compared([made_up([1, 2]), made_up([1, FAILED])]), "seed 1 is ok at 2 in a run without a folder, but failed"
    )


def test_settings_and_budgets_are_methods_of_their_own_and_the_best_comes_first():
    sweep = made_up([1, 2, 5, 6], sweep={"learning_rate": [0.1, 0.2]})
    longer = made_up([3, 4], jo.BC(learning_rate=0.1), steps=40)
    result = compared([sweep, longer, made_up([0, 1], jo.IQL())])
    names = [
        "bc learning_rate=0.2, steps=20",
        "bc learning_rate=0.1, steps=40",
        "bc learning_rate=0.1, steps=20",
        "iql",
    ]
    assert [(each.name, each.iqm.value) for each in result.methods] == list(
        zip(names, [5.5, 3.5, 1.5, 0.5], strict=True)
    )
    assert [each.probability.value for each in result.improvements] == [1, 1, 1, 1, 1, 0.875]
    assert all(each.iqm.low is None and "it takes 3" in each.iqm.reason for each in result.methods)
    assert all(each.mean.low is None and each.curve.low is None for each in result.results)


def test_a_method_may_be_tuned_for_each_task_and_that_is_said():
    result = compared([made_up([1], jo.IQL(expectile=0.7)), made_up([2], jo.IQL(expectile=0.9), "B-v0")])
    assert means(result) == {("iql", "A-v0"): 1, ("iql", "B-v0"): 2}
    assert (
        noted(result, "iql has other settings on each task: expectile")
        and "expectile" not in result.methods[0].settings
    )


def test_names_keep_runs_apart_but_never_pool_different_learners():
    result = compared({"before": made_up([1]), "after": made_up([2]), "both": [made_up([3]), made_up([4], jo.IQL())]})
    assert [each.name.split(",")[0] for each in result.methods] == [
        "both learner=iql",
        "both learner=bc",
        "after",
        "before",
    ]


def test_each_log_horizon_and_direction_is_a_task():
    def on(value, fingerprint, path, **others):
        return made_up([value], fingerprint=fingerprint, path=path, **others)

    assert means(compared([on(1, "a", "x/small.h5"), on(2, "b", "x/large.h5")])) == {
        ("bc", "A-v0, small"): 1,
        ("bc", "A-v0, large"): 2,
    }
    for runs, names in [
        ([on(1, "a", "x/log.h5"), on(2, "b", "y/log.h5")], ["A-v0, x/log.h5", "A-v0, y/log.h5"]),
        ([on(1, "a", None), on(2, "b", None)], ["A-v0, log a", "A-v0, log b"]),
        ([on(1, "a", None), on(2, "a", None, time_limit=5)], ["A-v0, horizon 5", "A-v0, horizon 1000"]),
        ([on(1, "a", None), on(2, "a", None, minimize=True)], ["A-v0, maximised", "A-v0, minimised"]),
    ]:
        assert [task.name for task in compared(runs).tasks] == names


def test_an_online_run_joins_its_environments_only_log():
    agent = made_up([5], jo.DDPG(), online={"warmup": 1}, fingerprint="own", mean_return=0.0)
    result = compared([agent, made_up([1], mean_return=3.0)])
    assert means(result) == {("ddpg", "A-v0"): 5, ("bc", "A-v0"): 1} and result.tasks[0].logged_return == 3
    apart = compared([agent, made_up([1], fingerprint="a"), made_up([1], fingerprint="b")])
    assert (apart.tasks[0].name, apart.tasks[0].logged_return) == ("A-v0, online", None)


def test_a_name_leaves_out_the_settings_of_exploration_unless_they_tell_methods_apart():
    offline, agent = made_up([1], jo.DDPG()), made_up([2], jo.DDPG(), online={"warmup": 1, "noise": 0.1})
    assert [each.name for each in compared([offline, agent]).methods] == ["ddpg online=True", "ddpg online=False"]
    noisier = made_up([3], jo.DDPG(), online={"warmup": 1, "noise": 0.2})
    assert compared([offline, agent, noisier]).methods[0].name == "ddpg online=True, noise=0.2"


def test_lower_is_better_when_minimizing():
    result = compared([made_up([4, 5, 6], minimize=True), made_up([1, 2, 5], jo.IQL(), minimize=True)])
    (pair,) = result.improvements
    assert (pair.method, pair.other, pair.probability.value) == ("iql", "bc", pytest.approx(7.5 / 9))
    assert result.methods[0].iqm.value == pytest.approx(8 / 3)
    assert (result.methods[0].profile.x, result.methods[0].profile.value) == (
        [5, 2, 1],
        pytest.approx([2 / 3, 1 / 3, 0]),
    )


def test_a_failed_trial_leaves_its_method_without_a_value_and_a_diverged_one_counts():
    result = compared([made_up([90, FAILED, 90]), made_up([1, 2, 6], jo.IQL(), diverged=[2])])
    assert means(result) == {("iql", "A-v0"): 3, ("bc", "A-v0"): None}
    failed = result.methods[1]
    assert (failed.iqm.value, failed.profile, result.improvements[0].probability.value) == (None, None, None)
    assert "1 of 3 trial(s) failed" in failed.iqm.reason
    assert (result.results[1].curve.x, result.results[1].curve.value) == ([10], [30])
    assert noted(result, "(seed 1) turned non-finite") and noted(result, "(seed 2) diverged")
    rows = result.to_pandas().set_index("method")
    assert (rows.failed.to_dict(), rows.diverged.to_dict()) == ({"iql": 0, "bc": 1}, {"iql": 1, "bc": 0})


def two_tasks(first="A-v0", second="B-v0", **options):
    small = [made_up([1, 2, 3], env=first), made_up([3, 4, 5], jo.IQL(), first)]
    return [
        *small,
        made_up([100, 300, 500], env=second, **options),
        made_up([200, 200, 200], jo.IQL(), second, **options),
    ]


def test_raw_returns_of_two_tasks_are_not_pooled_but_still_give_a_probability():
    result = compared(two_tasks(first="Hopper-v5"), baseline="bc")
    assert result.unit is None and noted(result, "B-v0: no reference returns")
    assert all(each.iqm.value is None and each.profile is None for each in result.methods)
    assert result.improvements[0].probability.value == pytest.approx((8.5 / 9 + 3 / 9) / 2)


@pytest.mark.parametrize(
    ("runs", "normalize", "unit", "ends"),
    [
        (two_tasks("Hopper-v5", "Walker2d-v4"), None, "D4RL score", [(-20.272305, 3234.3), (1.629008, 4592.3)]),
        (two_tasks(), "min-max", "min-max score", [(1, 5), (100, 500)]),
        (two_tasks(minimize=True), "min-max", "min-max score", [(1, 5), (500, 100)]),
        (two_tasks(second="Hopper-v5"), {"A-v0": (0, 10)}, "normalised score", [(0, 10), (-20.272305, 3234.3)]),
    ],
)
def test_normalised_scores_are_pooled_and_the_normalisation_is_stated(runs, normalize, unit, ends):
    result = compared(runs, normalize=normalize)
    zero, hundred = np.transpose(ends)[..., None]
    scores = 100 * (np.array([[1, 2, 3], [100, 300, 500]]) - zero) / (hundred - zero)
    (own,) = (each for each in result.methods if each.name == "bc")
    assert (result.unit, own.iqm.value) == (unit, pytest.approx(stats.trim_mean(scores.ravel(), 0.25)))
    assert all(noted(result, f"{low:.6g} and {high:.6g}") for low, high in ends)
    assert result.to_pandas("trials").query("method == 'bc'").score.tolist() == pytest.approx(scores.ravel())


def test_d4rl_scores_need_its_horizon():
    assert compared(made_up([1], env="Hopper-v5", time_limit=200)).unit == "return"


def test_a_method_that_lacks_a_task_has_no_score_over_all_tasks():
    result = compared(two_tasks("Hopper-v5", "Walker2d-v5")[:3])
    assert [each.name for each in result.methods] == ["bc", "iql"]
    assert "1 of the 2 tasks" in result.methods[1].iqm.reason and result.improvements[0].tasks == 1


def test_of_many_methods_only_the_best_is_set_against_the_others():
    result = compared(made_up(list(range(13)), sweep={"gamma": [step / 20 for step in range(13)]}))
    assert [pair.method for pair in result.improvements] == ["bc gamma=0.6"] * 12 and noted(result, "--baseline")


@pytest.mark.parametrize(
    ("runs", "options", "words"),
    [
        ([], {}, "at least one run"),
        ([3], {}, "not int"),
        ({" ": made_up([1])}, {}, "name must be some text"),
        (made_up([1], env=None), {}, "no simulator.*--env.*evaluate"),
        (made_up([1]), {"env": "B-v0"}, "cannot change"),
        (made_up([1]), {"step": 10}, "open already"),
        (two_tasks(), {"baseline": "iqk"}, 'Did you mean "iql"'),
        (two_tasks(), {"normalize": "z"}, '"normalize"'),
        (two_tasks(), {"normalize": {"A-v0": (0, 1)}}, "B-v0 has no references"),
        (two_tasks(), {"normalize": {"A-v1": (0, 1)}}, "Choose from: A-v0, B-v0"),
        (made_up([1]), {"normalize": {"A-v0": (1, 1)}}, "here is the higher"),
        (made_up([1], minimize=True), {"normalize": {"A-v0": (0, 1)}}, "here is the lower"),
        (made_up([1, 1]), {"normalize": "min-max"}, "no two different returns"),
    ],
)
def test_refusals(runs, options, words):
    with pytest.raises(jo.InputError, match=words):
        compared(runs, **options)
