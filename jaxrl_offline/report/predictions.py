"""What `predict` wrote, in brief."""

from pathlib import Path
from typing import Any

from jaxrl_offline.report.dataset import counts_text


def prediction_summary(table: Any, out: Path) -> dict[str, Any]:
    discrete = any(name.startswith("prob_") for name in table.column_names) and "action" in table.column_names
    counts = sorted(table["action"].value_counts().to_pylist(), key=lambda item: -item["counts"]) if discrete else None
    return {
        "rows": len(table),
        "out": str(out),
        "action_counts": counts and {str(item["values"]): item["counts"] for item in counts},
    }


def prediction_text(summary: dict[str, Any]) -> str:
    counts = f" Recommended: {counts_text(summary['action_counts'])}." if summary["action_counts"] else ""
    return f"Wrote {summary['rows']:,} row(s) to {summary['out']}.{counts}"
