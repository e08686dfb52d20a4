"""`inspect`'s summary as text."""

from typing import Any

from jaxrl_offline.report.tables import cell

_MAX_LISTED = 20


def dataset_text(summary: dict[str, Any]) -> str:
    lines = {
        "Episodes": "{episodes:,} ({terminated:,} terminated, {timed_out:,} timed out or cut off)".format(**summary),
        "Steps": f"{summary['steps']:,}",
        "Length": "{min_length:,} to {max_length:,}".format(**summary),
        "Time limit": summary["time_limit"] or "none evident, so the default horizon is infinite",
        "Return": "mean {mean_return:,.7g}, from {min_return:,.7g} to {max_return:,.7g}".format(**summary),
        "Observations": f"{summary['observation_size']} features",
        "Actions": _actions_text(summary["actions"]),
    }
    if summary["mean_cost"] is not None:
        lines["Cost"] = f"mean {summary['mean_cost']:,.7g} an episode"
    if count := summary["rows_without_target"]:
        lines["Time-out rows"] = f"{count:,} have no next observation: they count in returns but cannot bootstrap"
    return "\n".join(f"{name:<14}{text}" for name, text in lines.items())


def _actions_text(actions: dict[str, Any]) -> str:
    if actions["kind"] == "discrete":
        items = [
            f"{label} ({count:,} times)" for label, count in zip(actions["labels"], actions["counts"], strict=True)
        ]
    else:
        items = [f"[{cell(low)}, {cell(high)}]" for low, high in zip(actions["low"], actions["high"], strict=True)]
    more = f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return f"{actions['kind']}: {', '.join(items[:_MAX_LISTED])}{more}"
