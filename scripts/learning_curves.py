"""The table and plot of several runs in one task. Shared by the MuJoCo reproductions."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import jaxrl_offline as jo
from jaxrl_offline.report.tables import cell
from jaxrl_offline.runs.statistics import SeedMean, mean_over_seeds

FINAL_EPISODES = {"episodes": 20, "seed": 10_000, "horizon": 1000}
"""Not those that training tracked."""
COLOURS = {"bcq": "C0", "ddpg": "C3", "dqn": "C1", "bc": "C2", "vae_bc": "C4", "td3_bc": "C5", "iql": "C6", "cql": "C9"}


def logged_return(log: jo.ReplayBuffer) -> float:
    """Without the last episode, which the end of logging cut off."""
    return float(np.add.reduceat(log.rewards.astype(float), log.first_rows)[:-1].mean())


def publish(runs: dict[str, jo.Run], logged: float | None, title: str, figure_path: Path) -> None:
    print(title + ("" if logged is None else f". Logged return: {logged:,.0f}"))
    print(f"\n| Learner | Updates | Return | D4RL score | Critic's estimate | True value | Diverged |\n{'|---' * 7}|")
    for name, run in runs.items():
        print(f"| {' | '.join([name, f'{run.step:,}', *_final_cells(run)])} |", flush=True)
    print()

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    figure.suptitle(title, fontsize=10)
    returns, values = figure.subplots(1, 2)
    for name, run in runs.items():
        colour = COLOURS.get(name, "black")
        _curve(returns, run, "mean_return", color=colour, label=name)
        if _curve(values, run, "critic_estimate", color=colour):
            _curve(values, run, "mean_discounted_return", color=colour, linestyle=":")
    if logged is not None:
        returns.axhline(logged, color="grey", linestyle="--", label="logged")
    returns.set(xlabel="Updates", ylabel="Return")
    values.set(xlabel="Updates", ylabel="Estimated (solid), true (dotted)")
    values.set_yscale("symlog", linthresh=500, linscale=5)
    values.set_ylim(bottom=max(values.get_ylim()[0], -100))
    values.set_yticks([tick for tick in (0, 100, 200, 300, 400, 1e3, 1e5, 1e7, 1e9) if tick < values.get_ylim()[1]])
    values.yaxis.set_major_formatter("{x:g}")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(figure_path, dpi=80)


def _final_cells(run: jo.Run) -> list[str]:
    statuses = [trial.status for trial in run.trials]
    if set(statuses) == {"failed"}:
        return ["-"] * 4 + ["all non-finite"]
    played = jo.rollout(run, **FINAL_EPISODES)
    estimate = mean_over_seeds([trial.critic_estimate for trial in played.trials]).mean
    diverged = f"{statuses.count('diverged')} of {len(statuses)}" if estimate is not None else "-"
    return [
        _with_margin(played.mean_return),
        f"{played.normalized_score.mean:.1f}" if played.normalized_score else "-",
        cell(None) if estimate is None else f"{estimate:,.0f}" if abs(estimate) < 1e5 else f"{estimate:.1e}",
        f"{played.mean_discounted_return.mean:,.0f}",
        diverged + (f", {statuses.count('failed')} non-finite" if "failed" in statuses else ""),
    ]


def _with_margin(mean: SeedMean) -> str:
    return f"{mean.mean:,.0f}" + ("" if mean.high is None else f" ± {mean.high - mean.mean:,.0f}")


def _curve(plot: Axes, run: jo.Run, metric: str, **style: str) -> bool:
    """The mean over seeds with its 95% interval. Gives whether the run has the metric."""
    by_step = defaultdict(list)
    for row in run.metrics:
        if row.get(metric) is not None:
            by_step[row["step"]].append(row[metric])
    if by_step:
        means = [mean_over_seeds(values) for values in by_step.values()]
        centre, low, high = np.array([(mean.mean, mean.low, mean.high) for mean in means], float).T
        plot.plot(list(by_step), centre, **style)
        if metric == "critic_estimate":  # Exploding values have intervals that would cover the whole plot.
            low = np.where(high - low > np.abs(centre), np.nan, low)
        plot.fill_between(list(by_step), low, high, color=style["color"], alpha=0.12, linewidth=0)
    return bool(by_step)
