"""Scores of fitted causal policies, and their table and plot. Shared by the causal reproductions."""

import json
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import t

import jaxrl_offline as jo

ESTIMATORS = ("augmented", "no_obs", "naive")
MEASURES = {"js": "JS divergence (nats)", "return": "Return"}


def log_seed(seed: int, part: int) -> int:
    """Each part of each seed's log has its own random numbers."""
    return 1000 * seed + part


def scores(task: jo.Task, policy: jo.BeliefPolicy, episodes: int, seed: int) -> dict[str, float]:
    truth, options = task.model(), {"horizon": task.time_limit, "episodes": episodes, "seed": log_seed(seed, 900)}
    return {
        "js": jo.js_divergence(truth, policy.model, **options),
        "return": jo.model_value(truth, policy, **options).value,
        "states": policy.model.tables.start.shape[-1],
    }


def mean_and_margin(values: list[float]) -> tuple[float, float]:
    """With half the width of a 95% Student-t interval."""
    return np.mean(values), t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / np.sqrt(len(values))


def publish(rows: list[dict], title: str, stem: Path) -> None:
    """Save each seed's scores and the plot, and print the means."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".json").write_text(json.dumps(rows))
    groups = defaultdict(list)
    for row in rows:
        groups[row["expert"], row["estimator"], row["online"]].append(row)
    experts, counts = (list(dict.fromkeys(row[key] for row in rows)) for key in ("expert", "online"))

    print(f"{title}\n\n| Expert | Online | Estimator | JS | Return | Latent states: seeds |\n{'|---' * 6}|")
    figure = Figure(figsize=(max(2.6 * len(experts), 4.5) + 0.6, 5), layout="constrained")
    figure.suptitle(title, fontsize=10)
    axes = figure.subplots(2, len(experts), sharex=True, sharey="row", squeeze=False)
    for column, expert in enumerate(experts):
        for estimator in ESTIMATORS:
            cells = [groups[expert, estimator, online] for online in counts]
            curves = [[mean_and_margin([row[name] for row in cell]) for cell in cells] for name in MEASURES]
            for plot, curve in zip(axes[:, column], curves, strict=True):
                means, margins = np.transpose(curve)
                plot.plot(counts, means, marker=".", label=estimator)
                plot.fill_between(counts, means - margins, means + margins, alpha=0.2)
            for online, cell, js, value in zip(counts, cells, *curves, strict=True):
                sizes = dict(sorted(Counter(row["states"] for row in cell).items()))
                figures = "{:.4f} ± {:.4f} | {:.3f} ± {:.3f}".format(*js, *value)
                print(f"| {expert} | {online} | {estimator} | {figures} | {sizes} |")
        axes[0, column].set_title(expert, fontsize=10)
        axes[1, column].set(xscale="log", xlabel="Online episodes")
        axes[1, column].set_xticks(counts, map(str, counts))
        axes[1, column].minorticks_off()
    for plot, label in zip(axes[:, 0], MEASURES.values(), strict=True):
        plot.set_ylabel(label)
    axes[0, 0].set_ylim(bottom=0)
    axes[0, 0].legend()
    figure.savefig(stem.with_suffix(".png"), dpi=80)
