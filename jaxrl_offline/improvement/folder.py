"""The folder of `improve`, which holds one question, one policy and one test."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.fingerprints import fingerprint
from jaxrl_offline.errors import InputError
from jaxrl_offline.improvement.verdict import Cost
from jaxrl_offline.ope.folder import read_result
from jaxrl_offline.ope.results import Estimate, Overlap
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.record import RunRecord
from jaxrl_offline.runs.verdicts import RESULTS, stored_verdict
from jaxrl_offline.trials.hosts import on_first_host

REQUEST = "request.json"
OTHER_COLUMNS = "other_columns"
"""In a request, the hash of what the log's fingerprint leaves out. Every other key is the name of an option."""


@dataclass(frozen=True)
class StoredImprovement:
    """A stored improvement is the part of an `Improvement` that a report shows."""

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


def stored_improvement(folder: RunFolder) -> StoredImprovement | None:
    """Return the result of `improve`, with the verdict that holds for the folder's latest checkpoint."""
    if not (path := folder.path / RESULTS).exists():
        return None
    result = read_result(path, StoredImprovement, {})
    latest = stored_verdict(folder, folder.read_record(), folder.latest_step())
    assert latest
    return replace(result, verdict=latest.verdict, reason=latest.reason)


def check_folder(folder: RunFolder, request: dict[str, Any], training: ReplayBuffer) -> None:
    """Refuse a folder that holds anything but this very request's run, before any training.

    Args:
        folder: Where the tested policy is to go.
        request: The options that the verdict depends on.
        training: The episodes on which that policy is trained.
    """
    if (record := folder.earlier_record_unless_free()) is None:
        return
    if record.data.part_of != training.part_of:
        raise InputError(f"{folder.path} holds a run that improve did not make from this log. Choose another --out.")
    earlier = request | on_first_host(lambda: _earlier_request(folder, record))
    for name, value in request.items():
        if name != OTHER_COLUMNS and earlier[name] != value:
            raise InputError(
                f"{folder.path} holds a run of improve with another --{name.replace('_', '-')}: "
                f"{_shown(name, earlier[name])} there, and {_shown(name, value)} here. Repeat that command, or choose "
                "another --out. A second test on the same log no longer has the stated error rate."
            )
    if earlier != request or record.data.fingerprint != fingerprint(training):
        raise InputError(
            f"{folder.path} holds a run of improve on these steps with other costs, propensities or groups. Read the "
            "log as it was read then, or choose another --out."
        )


@contextmanager
def holding(folder: RunFolder, record: RunRecord, request: dict[str, Any]) -> Iterator[None]:
    """Hold the folder from the start of the chosen candidate's training until its verdict is written."""

    def drop_verdict_on_other_step() -> None:
        if folder.latest_step() != record.settings.steps:
            (folder.path / RESULTS).unlink(missing_ok=True)

    with folder.writing(record):
        if (latest := folder.latest_step()) > (record.settings.steps or 0):
            raise InputError(
                f"{folder.path} was trained to step {latest:,}, past the {record.settings.steps:,} that improve would "
                "test. Choose another --out."
            )
        on_first_host(drop_verdict_on_other_step)
        folder.write_json(REQUEST, request)
        yield


def _earlier_request(folder: RunFolder, record: RunRecord) -> dict[str, Any]:
    """Return as much of the request as the folder shows. Those of run formats before 4 did not keep it whole."""
    if request := _read(folder.path / REQUEST):
        return request
    known = {"seed": record.settings.first_seed, "minimize": record.data.options.minimize}
    if result := _read(folder.path / RESULTS):
        return known | {name: result.get(name) for name in ("gamma", "horizon", "max_cost")}
    return known


def _read(path: Path) -> dict[str, Any]:
    try:
        return TypeAdapter(dict[str, Any]).validate_json(path.read_bytes())
    except (FileNotFoundError, ValidationError):  # Repeating the command writes it anew.
        return {}


def _shown(name: str, value: Any) -> str:
    if value is None:
        return "the default" if name == "steps" else "inf"
    return json.dumps(value).strip('"')
