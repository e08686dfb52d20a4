"""The reproductions' table and plot of several runs in one task, which show their critics beside their returns."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import jaxrl_offline as jo
from jaxrl_offline.comparison.measuring import by_trial_and_step
from jaxrl_offline.comparison.results import Curve
from jaxrl_offline.comparison.summary import learning_curve
from jaxrl_offline.report.comparison.figures import draw_curve

FINAL_EPISODES = {"episodes": 20, "seed": 10_000, "horizon": 1000}
"""The final returns come from other episodes than those that training tracked."""
COLOURS = {"bcq": "C0", "ddpg": "C3", "dqn": "C1", "bc": "C2", "vae_bc": "C4"}


def publish(runs: dict[str, jo.Run], title: str, figure_path: Path) -> None:
    """Roll out the runs' final policies, print their table, and save the plot of their learning curves."""
    record = next(iter(runs.values())).record
    logged = None if record.online else record.data.mean_return
    print(title + ("" if logged is None else f". Logged return: {logged:,.0f}"))
    print(f"\n| Learner | Updates | Return | D4RL score | Critic's estimate | True value | Diverged |\n{'|---' * 7}|")
    for name, run in runs.items():
        print(f"| {' | '.join([name, f'{run.step:,}', *_final_cells(run)])} |", flush=True)
    print()
    plot(runs, logged, title).savefig(figure_path, dpi=80)


def plot(runs: dict[str, jo.Run], logged: float | None, title: str) -> Figure:
    """Plot returns on the left, and each critic in its own panel, as some estimates are a million times others."""
    critics = [name for name, run in runs.items() if any("critic_estimate" in row for row in run.metrics)]
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    figure.suptitle(title, fontsize=10)
    returns, *panels = figure.subplots(1, 1 + len(critics), width_ratios=[len(critics) / 2 + 0.5] + [1] * len(critics))
    for name, run in runs.items():
        _curve(returns, run, "mean_return", color=COLOURS.get(name, "black"), label=name)
    if logged is not None:
        returns.axhline(logged, color="grey", linestyle="--", label="logged")
    returns.set_ylabel("Return")
    figure.legend(loc="outside left center", frameon=False, fontsize=9)

    for name, panel in zip(critics, panels, strict=True):
        colour = COLOURS.get(name, "black")
        estimates = _curve(panel, runs[name], "critic_estimate", color=colour)
        _curve(panel, runs[name], "mean_discounted_return", color=colour, linestyle=":")
        panel.set_title(name, fontsize=10)
        if np.abs(estimates).max(initial=0) > 3000:
            panel.set_yscale("symlog", linthresh=100)
        panel.set_ylim(bottom=max(panel.get_ylim()[0], min(-50, 2 * estimates.min(initial=0))))
    panels[0].set_ylabel("Estimated (solid), true (dotted)")
    for panel in (returns, *panels):
        panel.set_xlabel("Updates")
        panel.xaxis.set_major_formatter(lambda step, _: f"{step / 1000:g}k")
        panel.tick_params(labelsize=8)
    return figure


def _final_cells(run: jo.Run) -> list[str]:
    statuses = [trial.status for trial in run.trials]
    if set(statuses) == {"failed"}:
        return ["-"] * 4 + ["all non-finite"]
    played = jo.rollout(run, **FINAL_EPISODES)
    estimates = [trial.critic_estimate for trial in played.trials if trial.critic_estimate is not None]
    estimate = np.mean(estimates) if estimates else None
    mean = played.mean_return
    diverged = f"{statuses.count('diverged')} of {len(statuses)}" if estimate is not None else "-"
    return [
        f"{mean.mean:,.0f}" + ("" if mean.high is None else f" ± {mean.high - mean.mean:,.0f}"),
        f"{played.normalized_score.mean:.1f}" if played.normalized_score else "-",
        "-" if estimate is None else f"{estimate:,.0f}" if abs(estimate) < 1e5 else f"{estimate:.1e}",
        f"{played.mean_discounted_return.mean:,.0f}",
        diverged + (f", {statuses.count('failed')} non-finite" if "failed" in statuses else ""),
    ]


def _curve(panel: Axes, run: jo.Run, metric: str, **style: str) -> np.ndarray:
    """Draw the mean over seeds with its 95% interval, and give the mean."""
    values = by_trial_and_step(run.metrics, metric)
    curve = learning_curve([values[trial.trial] for trial in run.trials]) or Curve([], [], None, None)
    draw_curve(panel, curve, **style)
    return np.array(curve.value)
