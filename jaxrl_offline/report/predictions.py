"""This module says in brief what `predict` and `export` wrote."""

from pathlib import Path
from typing import Any

from jaxrl_offline.report.dataset import counts_text


def prediction_summary(table: Any, out: Path) -> dict[str, Any]:
    """Return the JSON of the command `predict`: the number of rows, the actions' counts, the seed and any verdict."""
    discrete = any(name.startswith("prob_") for name in table.column_names) and "action" in table.column_names
    counts = sorted(table["action"].value_counts().to_pylist(), key=lambda item: -item["counts"]) if discrete else None
    metadata = {name.decode(): value.decode() for name, value in (table.schema.metadata or {}).items()}
    return {
        "rows": len(table),
        "out": str(out),
        "action_counts": counts and {str(item["values"]): item["counts"] for item in counts},
        "seed": int(metadata["seed"]) if "seed" in metadata else None,
        "verdict": metadata.get("verdict"),
        "verdict_reason": metadata.get("verdict_reason"),
    }


def prediction_text(summary: dict[str, Any]) -> str:
    """Return a summary of predictions in words."""
    counts = f" Recommended: {counts_text(summary['action_counts'])}." if summary["action_counts"] else ""
    lines = [f"Wrote {summary['rows']:,} row(s) to {summary['out']}.{counts}"]
    if (seed := summary["seed"]) is not None:
        lines.append(f"The seed was {seed}. --seed {seed} repeats any random draws.")
    return "\n".join(lines + verdict_lines(summary))


def export_text(schema: dict[str, Any], out: Path) -> str:
    """Return where an artifact was written, which versions of JAX run it, and any verdict."""
    lifetime = f"It runs with jax {schema['jax']}, and with versions up to six months newer. Keep the run's folder."
    return "\n".join([f"Wrote {out}, and its schema to {out}.json.", lifetime, *verdict_lines(schema)])


def verdict_lines(result: dict[str, Any]) -> list[str]:
    """Return the verdict of `improve` as one line, or no lines if the policy has none."""
    return [f"Verdict: {result['verdict']}. {result['verdict_reason']}"] if result["verdict"] else []
