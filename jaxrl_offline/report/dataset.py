"""This module words the summary that `inspect` gives of a log."""

import math
from typing import Any

from jaxrl_offline.data.names import listed, quoted
from jaxrl_offline.report.tables import cell, columns

_MAX_LISTED = 20


def dataset_text(summary: dict[str, Any]) -> str:
    """Return a log's summary as labelled lines."""
    width, images = len(summary["observation_columns"]), summary["images"]
    features = summary["observation_size"] - sum(map(math.prod, images.values()))
    sections = {
        "Episodes": ["{episodes:,} ({terminated:,} terminated, {timed_out:,} timed out or cut off)".format(**summary)],
        "Steps": [f"{summary['steps']:,}"],
        "Length": ["{min_length:,} to {max_length:,}".format(**summary)],
        "Time limit": [str(summary["time_limit"] or "none evident, so the default horizon is infinite")],
        "Return": ["mean {mean_return:,.7g}, from {min_return:,.7g} to {max_return:,.7g}".format(**summary)],
        "Better": ["a lower return" if summary["minimize"] else "a higher return (for a lower one, pass --minimize)"],
        "Observations": [f"{features:,} features" + (f" from {width:,} columns" if features != width else "")]
        * bool(width),
        "Images": [f"{quoted(name)}: {' x '.join(map(str, shape))}, uint8" for name, shape in images.items()],
        "Categories": [f"{quoted(name)}: {listed(labels, 6)}" for name, labels in summary["categories"].items()],
        "Empty cells": [f"{count:,} in {quoted(name)}" for name, count in summary["missing_cells"].items()],
        "Actions": [_actions_text(summary["actions"])],
    }
    if summary["propensity_range"]:
        sections["Propensity"] = [" to ".join(map(cell, summary["propensity_range"]))]
    if summary["mean_cost"] is not None:
        sections["Cost"] = [f"mean {summary['mean_cost']:,.7g} an episode"]
    if summary["groups"]:
        sections["Groups"] = [f"{summary['groups']:,}"]
    if (offline := summary["offline_episodes"]) is not None:
        sections["Regimes"] = [f"{offline:,} offline episodes, {summary['episodes'] - offline:,} online"]
    if count := summary["rows_without_target"]:
        sections["Time-out rows"] = [f"{count:,} have no next observation: they count in returns but cannot bootstrap"]
    if summary["columns"]:
        sections["Columns used"] = [
            f"{role}: {listed(names, _MAX_LISTED)}" for role, names in summary["columns"].items()
        ]
        sections["Not used"] = [listed(summary["unused_columns"], _MAX_LISTED) or "none"]
    sections |= {"Skipped": summary["skipped"], "Left out": summary["left_out"], "Read as": summary["notes"]}
    sections["Suspicious"] = summary["suspicious"]
    rows = [["" if index else name, line] for name, lines in sections.items() for index, line in enumerate(lines)]
    return columns(rows, justify="left")


def counts_text(counts: dict[Any, int]) -> str:
    """Return the first few labels, each with how often it occurs."""
    return _joined([f"{quoted(label)} ({count:,} times)" for label, count in counts.items()])


def _actions_text(actions: dict[str, Any]) -> str:
    if actions["kind"] == "discrete":
        return f"discrete: {counts_text(dict(zip(actions['labels'], actions['counts'], strict=True)))}"
    bounds = zip(actions["low"], actions["high"], strict=True)
    return f"continuous: {_joined([f'[{cell(low)}, {cell(high)}]' for low, high in bounds])}"


def _joined(items: list[str]) -> str:
    return ", ".join(items[:_MAX_LISTED]) + (
        f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    )
