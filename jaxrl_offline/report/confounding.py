"""This module words the result of `confounding`."""

from typing import Any

from jaxrl_offline.causal.confounding import Bound, Confounding
from jaxrl_offline.data.names import quoted
from jaxrl_offline.report.tables import cell, table

_MAX_ROWS = 40
_VERDICTS = {
    "confounded": (
        "Confounded: after the same history and action, offline and online episodes go on differently (p = {p}). "
        "Something that the log does not hold drove the offline actions, or the two come from different systems."
    ),
    "no_evidence": (
        "No evidence of confounding (p = {p}). That does not show that there is none: the test misses small effects "
        "and rare histories."
    ),
    "untestable": "Cannot tell: no history and action with varied outcomes occurs in both regimes.",
    "not_identified": (
        "Not identified: without online episodes, confounding can be neither shown nor ruled out, and the effect of "
        "an action has no single estimate. More offline episodes would shrink only the sampling error."
    ),
}


def confounding_text(result: Confounding) -> str:
    """Return the verdict on confounding in words, with a table of any bounds."""
    lines = [
        f"{result.offline_episodes:,} offline and {result.online_episodes:,} online episodes.",
        _VERDICTS[result.verdict].format(p=cell(result.p_value)),
    ]
    if result.episodes_left_out:
        lines.append(f"One episode of each group is used, which leaves out {result.episodes_left_out:,}.")
    if result.online_steps:
        compared = f"{result.compared_online_steps:,} of {result.online_steps:,} online steps"
        lines.append(f"{compared} have a history and action that also occur offline.")
    if result.start_p_value is not None and result.start_p_value <= result.level:
        lines.append(
            f"The regimes differ in their first observations (p = {cell(result.start_p_value)}), but the causal model "
            "assumes that they start alike."
        )
    if result.bounds:
        header = ["first observation", "if imposed", "probability of", "bounds", "with sampling error (95%)"]
        lines += ["", table(header, [_row(bound) for bound in result.bounds[:_MAX_ROWS]])]
        if len(result.bounds) > _MAX_ROWS:
            lines.append(f"--json lists the other {len(result.bounds) - _MAX_ROWS:,}.")
    return "\n".join(lines)


def _row(bound: Bound) -> list[str]:
    earlier = [f"reward {step['reward']} and {_cells(step['observation'])}" for step in bound.earlier]
    last = f"reward {bound.outcome['reward']}" if "reward" in bound.outcome else _cells(bound.outcome["observation"])
    return [
        _cells(bound.first_observation),
        ", then ".join(map(quoted, [*(step["action"] for step in bound.earlier), bound.action])),
        ", then ".join([*earlier, last]),
        f"{bound.low:.3f} to {bound.high:.3f}",
        f"{bound.outer_low:.3f} to {bound.outer_high:.3f}",
    ]


def _cells(observation: dict[str, Any]) -> str:
    return " ".join(
        f"{quoted(name)[1:-1]}={'empty' if value is None else quoted(value)}" for name, value in observation.items()
    )
