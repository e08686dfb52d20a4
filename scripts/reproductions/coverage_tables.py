"""Print the tables of coverage, error and ranking from the CSV that interval_coverage.py prints."""

import argparse
import csv
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

POLICIES = ["logging", "near", "halfway", "best", "uniform", "spibb"]
ESTIMATORS = ["is", "pdis", "wis", "wpdis", "dr", "wdr", "model", "lstd", "marginal_dr"]


def coverage(rows: list[dict]) -> str:
    """Return the percent covered, and then the percent of the logs with an interval, if that is under 95."""
    covered, given, logs = (sum(int(row[key] or 0) for row in rows) for key in ("covered", "given", "logs"))
    if not given:
        return "none" if rows else ""
    return f"{100 * covered / given:.0f}" + (f" ({100 * given / logs:.2g})" if given < 0.95 * logs else "")


def errors(rows: list[dict]) -> str:
    by_policy = {row["policy"]: row["rmse"] if 2 * int(row["valued"]) >= int(row["logs"]) else "" for row in rows}
    return " / ".join(f"{float(by_policy[name]):.2g}" if by_policy[name] else "-" for name in ("near", "best"))


def ranking(rows: list[dict]) -> str:
    return " / ".join(
        f"{float(value):.2f}" if (value := rows[0][key]) else "-" for key in ("rank_correlation", "regret")
    )


def print_table(rows: list[dict], across: str, columns: list[str], cell: Callable[[list[dict]], str]) -> None:
    cases: dict[str, list[dict]] = defaultdict(list)
    for row in rows:
        cases[f"{row['task']}, {int(row['episodes']):,}{'*' * (row['propensities'] != 'logged')}"].append(row)
    print(f"\n| Task, episodes | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for case, own in sorted(cases.items(), key=lambda item: item[0].split(",")[0]):
        print(f"| {case} | {' | '.join(cell([row for row in own if row[across] == name]) for name in columns)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    rows = list(csv.DictReader(parser.parse_args().csv.read_text().splitlines()))
    print_table([row for row in rows if row["estimator"] == "primary"], "policy", POLICIES, coverage)
    print_table(rows, "estimator", [*ESTIMATORS, "bound"], coverage)
    logged = [row for row in rows if row["propensities"] == "logged"]
    for cell in (errors, ranking):
        print_table(logged, "estimator", ["is", "wpdis", "wdr", "lstd", "marginal_dr"], cell)


if __name__ == "__main__":
    main()
