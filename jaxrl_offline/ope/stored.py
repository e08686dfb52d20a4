"""Read back the results that `evaluate` and `improve` keep in a folder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from jaxrl_offline.errors import InputError
from jaxrl_offline.improvement.verdict import Cost
from jaxrl_offline.ope.results import NO_CONFOUNDING, RESULTS, Estimate, Evaluation, Overlap
from jaxrl_offline.runs import verdicts
from jaxrl_offline.runs.folder import RunFolder

Result = TypeVar("Result")

_ABSENT_WHEN_ONLY_FQE_EXISTED = {
    "episodes": 0,
    "time_outs": "continued",
    "resampled": "episodes",
    "propensities": None,
    "assumption": NO_CONFOUNDING,
}


@dataclass(frozen=True)
class StoredImprovement:
    """The part of an `Improvement` that a report shows."""

    verdict: str
    reason: str
    gamma: float
    horizon: int | None
    baseline: Estimate
    candidate: Estimate
    gain: Estimate
    chosen: str
    overlap: Overlap
    episodes: dict[str, int]
    cost: Cost | None = None
    minimize: bool = False


def stored_evaluation(folder: RunFolder) -> Evaluation:
    if not (path := folder.path / RESULTS).exists():
        raise InputError(f"{folder.path} holds an evaluation that did not finish. Repeat its evaluate command.")
    return _read(path, Evaluation, _ABSENT_WHEN_ONLY_FQE_EXISTED)


def stored_improvement(folder: RunFolder) -> StoredImprovement | None:
    """Return the result of `improve`, with the verdict that holds for the folder's latest checkpoint."""
    if not (path := folder.path / verdicts.RESULTS).exists():
        return None
    result = _read(path, StoredImprovement, {})
    latest = verdicts.stored_verdict(folder, folder.read_record(), folder.latest_step())
    assert latest
    return replace(result, verdict=latest.verdict, reason=latest.reason)


def _read(path: Path, cls: type[Result], defaults: dict[str, Any]) -> Result:
    try:
        return TypeAdapter(cls).validate_python(defaults | TypeAdapter(dict).validate_json(path.read_bytes()))
    except (OSError, ValidationError):
        raise InputError(f"{path} is cut off or damaged. Copy it again.") from None
