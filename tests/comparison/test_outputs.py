"""The command on real runs, and the files and figures of a comparison."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxrl_offline as jo
from jaxrl_offline.report.comparison.latex import comparison_latex
from tests.commands import command, json_of
from tests.comparison.made_up import FAILED, compared, made_up
from tests.logs import TINY, files_in, random_arrays, random_log

pytestmark = pytest.mark.xdist_group("comparison")

NAME = r"=[x]_$\input{a}$ & 5%"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    options = {"env": "CartPole-v1", "seeds": 2, "steps": 8, "rollout_every": 4, "rollout_episodes": 2}
    jo.train(TINY["fqi"], random_log(), out=folder / "lr=a", **options)
    jo.train(TINY["fqi"], random_log(), first_seed=2, out=folder / "more" / "b", **options)
    jo.train(TINY["fqi"].replace(learning_rate=1e30), random_log(), out=folder / "more" / "failed", **options)
    return folder


@pytest.fixture(scope="module")
def result():
    runs = {NAME: made_up([1, 2, 6], mean_return=2.5, diverged=[0]), "_other": made_up([0, FAILED, 1], jo.IQL())}
    return compared(runs | {"few": made_up([-2, -1], jo.CQL())}, normalize={"A-v0": (0, 10)})


def test_the_command_plays_every_run_below_a_folder_as_rollout_does(study):
    result = json_of("compare", study, study / "lr=a", "--episodes", 3)
    good, failed = result["results"]
    played = [jo.rollout(jo.restore(study / name), episodes=3) for name in ("lr=a", "more/b")]
    assert [trial["mean_return"] for trial in good["trials"]] == [
        row.mean_return for each in played for row in each.trials
    ]
    assert (good["curve"]["x"], failed["mean"]["value"], len(failed["trials"])) == ([4, 8], None, 2)
    # The last episode is as long as the time limit, and so it is whole.
    assert result["tasks"][0]["logged_return"] == pytest.approx(random_arrays()["rewards"].sum() / 10)


@pytest.mark.slow
def test_a_fine_tuned_run_is_a_method_of_its_own_on_the_task_of_its_log():
    options = {"env": "Pendulum-v1", "steps": 2, "progress": False}
    log, other = random_log("continuous"), random_log("continuous", seed=1)
    offline, elsewhere = (jo.train(TINY["ddpg"], each, **options) for each in (log, other))
    warm = jo.train(TINY["ddpg"], log, init=elsewhere, **options)
    tuned = jo.train_online(init=offline, data=log, warmup=2, **options).run
    result = jo.compare([tuned, warm, offline, elsewhere], episodes=1, horizon=12)
    (task,) = (task for task in result.tasks if task.log == offline.record.data.fingerprint)
    assert task.logged_return == offline.record.data.mean_return
    assert {each.method for each in result.results if each.task == task.name} == {
        "ddpg online=True, warm_start=True",
        "ddpg online=False, warm_start=True",
        "ddpg online=False, warm_start=False",
    }


def test_another_horizon_has_neither_the_curves_nor_the_logged_return(study):
    result = jo.compare(study / "lr=a", episodes=3, horizon=2)
    assert (result.results[0].mean.value, result.results[0].curve, result.tasks[0].logged_return) == (2, None, None)


def test_names_references_and_files_on_the_command_line(study, tmp_path):
    line = ["compare", f"Ours={study / 'lr=a'}", "--episodes", 0, "--reference", "CartPole-v1=0,50"]
    done = command(*line, "--out", tmp_path / "a.csv", "--out", tmp_path / "a.json")
    last = np.mean([row["mean_return"] for row in jo.restore(study / "lr=a").metrics[-2:]])
    (row,) = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert (row["method"], float(row["mean_return"]), float(row["score"])) == ("Ours", last, pytest.approx(2 * last))
    assert json.loads((tmp_path / "a.json").read_text()) == json_of(*line)
    assert "(logged)" in done.stdout and "No interval: 2 seeds" in done.stdout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--reference", "CartPole-v1=1"], "needs the form"),
        (["--reference", "CartPole-v1=0,nan"], '"normalize"'),
        (["--reference", "CartPole-v1=0,1", "--normalize", "min-max"], "not both"),
        (["--out", "table.xlsx"], "must end in"),
        (["--out", "notes.csv"], "--overwrite"),
        (["--out", "notes.csv/paper"], "is a file"),
    ],
)
def test_bad_options_are_refused_before_a_run_is_opened(options, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes.csv").write_text("mine")
    done = command("compare", "absent", *options)
    assert done.returncode == 2 and words in done.stderr
    assert list(files_in(tmp_path).values()) == [b"mine"]


@pytest.mark.parametrize("options", [{"baseline": "fq"}, {"normalize": {"CartPole": (0, 1)}}])
def test_a_misspelt_name_is_refused_before_any_run_is_played(study, options, monkeypatch):
    monkeypatch.delattr("jaxrl_offline.comparison.measuring.rollout")
    with pytest.raises(jo.InputError, match=r"fqi|CartPole-v1"):
        jo.compare(study / "lr=a", **options)


def test_runs_from_before_the_logged_return_was_recorded():
    old = Path(__file__).parents[1] / "stored_runs" / "format_3" / "bc"
    assert "no simulator" in command("compare", old).stderr
    result = jo.compare(old, env="Pendulum-v1", episodes=1)
    assert result.results[0].mean.value is not None and result.tasks[0].logged_return is None
    assert any("No logged return" in note for note in result.notes)


def test_a_folder_gets_everything_and_loses_nothing(result, tmp_path):
    (tmp_path / "profiles.png").write_text("mine")
    with pytest.raises(jo.InputError, match=r"profiles\.png exists"):
        jo.write_comparison(result, tmp_path)
    assert list(files_in(tmp_path).values()) == [b"mine"]

    written = jo.write_comparison(result, tmp_path, overwrite=True)
    files = files_in(tmp_path)
    assert set(written) == set(files) and len(written) == 17
    assert all(files[path].startswith(b"\x89PNG") for path in tmp_path.glob("*.png"))
    assert all(files[path].startswith(b"%PDF") and b"/Type3" not in files[path] for path in tmp_path.glob("*.pdf"))
    for path in tmp_path.glob("*.csv"):
        rows = list(csv.DictReader(path.read_text().splitlines()))
        assert rows[0]["method"] == f"'{NAME}" and len(rows) == len(result.to_pandas(path.stem))


def test_without_matplotlib_the_tables_are_still_written(result, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(jo.InputError, match=r"\[plots\]"):
        jo.write_comparison(result, tmp_path / "all.pdf")
    assert {path.suffix for path in jo.write_comparison(result, tmp_path)} == {".csv", ".json", ".tex"}


def test_the_latex_table(result):
    def rows(**options):
        return [line for line in comparison_latex(result, **options).splitlines() if line[0] not in "%\\"]

    name = r"={[}x{]}\_\$\textbackslash{}input\{a\}\$ \& 5\%"
    assert rows() == [
        r" & A-v0 & IQM normalised score \\",
        name + r" & $3.00 \pm 6.57^\dagger$ & $30.0$ $[10.0, 60.0]$ \\",  # 4.303 times the square root of 7 / 3.
        r"few & $-1.50$ & $-15.0$ \\",
        r"Logged & $2.50$ & -- \\",
    ]
    assert r"\_other & 1 of 3 failed & -- \\" in comparison_latex(result)
    assert r"$30.0 \pm 65.7^\dagger$" in rows(scores=True)[1]


def test_a_name_stays_on_one_line():
    assert compared({"a\n\\evil\x1b": made_up([1])}).methods[0].name == "a \\evil"


def test_the_figures_draw_the_results_and_name_every_method(result):
    curves = jo.plot_comparison(result, "curves")
    lines = [np.array(line.get_ydata()).tolist() for line in curves.axes[0].lines]
    assert [1.5, 3] in lines and [-0.75, -1.5] in lines and [2.5, 2.5] in lines
    profiles = jo.plot_comparison(result, "profiles")
    best = profiles.axes[0].lines[-1].get_xydata()[1:-1]
    np.testing.assert_allclose(best, [[10, 2 / 3], [20, 1 / 3], [60, 0]])
    labels = [text.get_text() for text in profiles.legends[0].get_texts()]
    assert labels == [NAME.replace("$", r"\$") + " (1 diverged)", "few", "_other (1 failed): no line"]
    aggregates = jo.plot_comparison(result, "aggregates").axes[0]
    assert [np.array(line.get_xdata()).tolist() for line in aggregates.lines] == [[10, 60], [30], [-15]]


def test_a_figure_with_nothing_to_show_says_why():
    figure = jo.plot_comparison(compared([made_up([1]), made_up([1], jo.IQL(), "B-v0")]))
    texts = [text.get_text() for part in figure.subfigs for text in part.texts]
    assert any("not pooled" in text for text in texts) and any("task in common" in text for text in texts)
