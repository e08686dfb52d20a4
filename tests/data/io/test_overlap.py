"""Logs that hold the same episodes are not joined, and independent ones are, however often they agree by chance."""

import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.data.buffer import select_episodes
from tests.clinic import saved
from tests.logs import one_step_log, random_arrays, random_log


def coin_flips(ids, seed=0):
    """One-step episodes of only eight kinds."""
    cells = np.random.default_rng(seed).integers(2, size=(len(ids), 3)).tolist()
    return [
        {"episode": id, "step": 0, "obs": state, "action": "ab"[action], "reward": reward, "terminated": True}
        for id, (state, action, reward) in zip(ids, cells, strict=True)
    ]


def test_one_file_is_not_read_twice(tmp_path):
    path = saved(tmp_path / "log.csv", coin_flips(range(3)))
    with pytest.raises(jo.InputError, match="given more than once"):
        jo.load_dataset([path, tmp_path / ".." / tmp_path.name / "log.csv"])
    assert jo.load_dataset([path, path], all_rows=True).episodes == 6


@pytest.mark.parametrize(
    ("ids", "shared", "options"),
    [
        ([f"mrn{4711 + at}" for at in range(300)], 2, {}),
        (range(300), 40, {}),
        (range(300), 40, {"one_step": True}),
        (range(300), 40, {"ids": "shared"}),
    ],
)
def test_an_id_with_the_same_rows_in_two_tables_is_refused(ids, shared, options):
    rows = coin_flips(ids)
    with pytest.raises(jo.InputError, match=f"log 1 and log 2 share at least {shared} episode.*--all-rows"):
        jo.load_dataset([rows[:200], rows[200 - shared :]], **options)
    assert jo.load_dataset([rows[:200], rows[200 - shared :]], all_rows=True, **options).episodes == 300 + shared
    assert jo.load_dataset([rows, coin_flips(ids, seed=1)], **options).episodes == 600


def test_episodes_that_recur_in_arrays_are_refused():
    last_two = {key: values[96:] for key, values in random_arrays().items()}
    with pytest.raises(jo.InputError, match=r"2 episode\(s\) of log 2 \+ log 3 are also in log 1"):
        jo.load_dataset([random_arrays(), random_log(seed=1), last_two])
    log, numbers = jo.known_task("treatment").sample(2000), np.arange(2000)
    for second in (numbers < 100, numbers >= 600):
        with pytest.raises(jo.InputError, match="count twice"):
            jo.load_dataset([select_episodes(log, numbers < 1400), select_episodes(log, second)])


@pytest.mark.parametrize("name", ["treatment", "aliased"])
@pytest.mark.parametrize(("episodes", "policy"), [(30, "logging"), (1000, "logging"), (1000, "best")])
def test_independent_logs_of_a_small_task_join(name, episodes, policy):
    task = jo.known_task(name)
    assert jo.load_dataset([task.sample(1000), task.sample(episodes, policy, seed=1)]).episodes == 1000 + episodes


def test_a_new_experiment_on_the_same_contexts_joins():
    rng = np.random.default_rng(0)
    contexts = rng.normal(size=(500, 2))
    assert jo.load_dataset([one_step_log(contexts, *rng.integers(2, size=(2, 500))) for _ in range(2)]).episodes == 1000
