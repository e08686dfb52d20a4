"""These sections show a training run: its returns, its sweep's ranking, its curves and its config."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from jaxrl_offline.envs.rollouts import Rollout
from jaxrl_offline.report.page.charts import COLOURS, Point, curves, legend
from jaxrl_offline.report.page.elements import element, folded, notes, table
from jaxrl_offline.report.ranking import ranking_notes, ranking_rows
from jaxrl_offline.report.tables import seed_mean_line, setting_text
from jaxrl_offline.runs.metrics import measures_in
from jaxrl_offline.runs.ranking import Ranking, mean_over_seeds
from jaxrl_offline.runs.record import RunRecord
from jaxrl_offline.runs.run import Run
from jaxrl_offline.settings import settings_of

MAX_POINTS = 150
_VALUE_PAIR = ("critic_estimate", "mean_discounted_return")


def run_section(run: Run, played: Rollout | str) -> Iterator[Element]:
    """Yield a run's returns, curves and trials. `played` is an undiscounted rollout, or why there is none."""
    counts = ", ".join(f"{count} {status}" for status, count in Counter(trial.status for trial in run.trials).items())
    troubled = any(trial.status != "ok" for trial in run.trials)
    yield element("p", f"{run.learner.name} at {run.step_text}. Trials: {counts}.", class_="alert" * troubled)
    ranking = None
    if isinstance(played, str):
        yield from notes(f"No returns: {played}")
    else:
        yield element(
            "h3", f"Return in {played.env}, over {played.episodes} episodes of up to {played.horizon:,} steps"
        )
        command = f"rollout --episodes {played.episodes} --gamma 1 --step {'best' if run.is_best else run.step}"
        yield from notes(
            f"Undiscounted, as given by {command}." + " Lower is better." * run.record.data.options.minimize
        )
        if played.mean_return:
            yield element("p", seed_mean_line("Mean", played.mean_return))
        if ranking := played.ranking:
            yield from ranking_table(ranking)
    yield from _curves(run, ranking)

    swept = list(run.record.settings.sweep or ())
    returns = [None] * len(run.trials) if isinstance(played, str) else [row.mean_return for row in played.trials]
    rows = [
        [trial.trial, *(str(trial.settings[name]) for name in swept), trial.seed, trial.step, trial.status, value]
        for trial, value in zip(run.trials, returns, strict=True)
    ]
    trials = folded("Trials", table(["trial", *swept, "seed", "step", "status", "return"], rows))
    if run.is_best or (swept and not ranking):
        trials.set("open", "")
    yield trials


def ranking_table(ranking: Ranking) -> list[Element]:
    """Return a sweep's ranking as a table, with its caveats."""
    return [table(*ranking_rows(ranking)), *notes(*ranking_notes(ranking))]


def config_section(record: RunRecord, fqe_ran: bool) -> Iterator[Element]:
    """Yield a folder's settings and a description of its log, which quotes no single row."""
    data, settings = record.data, settings_of(record.settings)
    sweep = settings.pop("sweep") or {}
    values = {f"learner.{name}": value for name, value in record.learner.items() if name not in sweep}
    values |= {f"sweep of learner.{name}": swept for name, swept in sweep.items()} | settings | (record.online or {})
    if record.target is not None:  # An evaluation's are FQE's, whether or not that ran.
        values = {f"FQE's {name}": value for name, value in values.items()} if fqe_ran else {}
    values |= {"data": data.path or "arrays", "data fingerprint": data.fingerprint} | record.versions
    if source := record.source:
        values |= {"started from": source.path, "started from step": source.step, "also drew from": source.log_path}
    if data.schema:
        values["columns"] = ", ".join(column.name for column in data.schema.columns)
    space = data.action_space
    # A rare label is one row's cell, and so is each bound of a continuous action.
    actions = f"{len(space['labels']):,} label(s)" if "labels" in space else f"{len(space['low']):,} continuous"
    named = f". Often taken: {', '.join(data.common_labels)}" if data.common_labels else ""
    yield element("p", f"Actions: {actions}{named}")
    rows = [[name, str(value)] for name, value in values.items() if value is not None]
    yield folded("Config", table(["setting", "value"], rows))


def _curves(run: Run, ranking: Ranking | None) -> Iterator[Element]:
    seeds, swept = run.record.settings.seeds, run.record.settings.sweep or {}
    firsts = [each.trials[0] for each in ranking.settings] if ranking else list(range(0, len(run.trials), seeds))
    shown = firsts[: len(COLOURS)]
    values: dict[str, dict[int, dict[int, list[float | None]]]] = defaultdict(
        lambda: {first: defaultdict(list) for first in shown}
    )
    for row in run.metrics:
        if (first := row["trial"] - row["trial"] % seeds) in shown and row.get("status") != "failed":
            for name, value in measures_in(row).items():
                if value is not None and abs(value) < float("inf"):
                    values[name][first][row["step"]].append(value)
    lines = {name: [_line(by_step) for by_step in by_setting.values()] for name, by_setting in values.items()}

    figures = [curves("mean_return", lines.pop("mean_return"))] if "mean_return" in lines else []
    if all(name in lines for name in _VALUE_PAIR):
        figures.append(curves("critic's estimate, and true value (dashed)", *map(lines.pop, _VALUE_PAIR)))
    figures += [curves(name, each) for name, each in lines.items()]
    yield element("h3", "Training, by step")
    if swept:
        yield legend([setting_text({name: run.trials[first].settings[name] for name in swept}) for first in shown])
    yield element("div", *figures, class_="figures")
    yield from notes(
        "Means over the seeds that were still training, with 95% intervals. A learner's own Q values are optimistic."
        + f" The first {len(shown)} of {len(firsts)} settings are shown." * (len(firsts) > len(shown))
    )


def _line(by_step: dict[int, list[float | None]]) -> dict[int, Point]:
    steps = list(by_step)
    kept = steps[:: -1 - len(steps) // MAX_POINTS][::-1]  # Always with the last.
    means = {step: mean_over_seeds(by_step[step]) for step in kept}
    return {step: Point.of(mean.mean, mean) for step, mean in means.items() if mean.mean is not None}
