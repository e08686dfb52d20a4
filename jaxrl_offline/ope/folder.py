"""The folder of an evaluation: the record that says what it holds, and its stored results."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from jaxrl_offline.data.hashing import hash_arrays
from jaxrl_offline.errors import InputError
from jaxrl_offline.ope.estimators.fqe import FQETraining
from jaxrl_offline.ope.results import NO_CONFOUNDING, Evaluation
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.record import RunRecord, policy_fingerprint
from jaxrl_offline.training.loop import with_defaults
from jaxrl_offline.trials.hosts import on_first_host

Result = TypeVar("Result")

RESULTS = "evaluation.json"
_ABSENT_WHEN_ONLY_FQE_EXISTED = {
    "episodes": 0,
    "time_outs": "continued",
    "resampled": "episodes",
    "propensities": None,
    "assumption": NO_CONFOUNDING,
}


def evaluation_record(
    folder: RunFolder, training: FQETraining, signal: str, trials: list[int], program: str | None
) -> RunRecord:
    """Describe an evaluation for its folder, which stores it as a run of FQE whether or not that is fitted.

    Args:
        folder: Where the evaluation goes.
        training: The plan for FQE.
        signal: "reward" or "cost".
        trials: The numbers of the evaluated trials.
        program: The policies' `program_hash`, if they have one.
    """
    targets = [problem.target for problem in training.problems]
    outputs = [target.log_probabilities for target in targets if target.log_probabilities is not None]
    if training.inputs or not outputs:
        outputs = [array for target in targets for array in target.actions]
    target = {"signal": signal, "trials": trials} | policy_fingerprint(outputs, program)
    if training.inputs and training.inputs[0].bootstrap_counts is not None:
        target["resampled"] = _resampled_units(folder, training)
    return RunRecord.of(training.fqe, training.buffer, with_defaults(training.settings, training.fqe, folder), target)


def stored_evaluation(folder: RunFolder) -> Evaluation:
    """Read the results that `evaluate` left in a folder."""
    if not (path := folder.path / RESULTS).exists():
        raise InputError(f"{folder.path} holds an evaluation that did not finish. Repeat its evaluate command.")
    return read_result(path, Evaluation, _ABSENT_WHEN_ONLY_FQE_EXISTED)


def read_result(path: Path, cls: type[Result], defaults: Mapping[str, Any]) -> Result:
    """Read a JSON file as the dataclass `cls`. `defaults` stand in for the keys that older versions did not write."""
    try:
        return TypeAdapter(cls).validate_python({**defaults, **TypeAdapter(dict).validate_json(path.read_bytes())})
    except (OSError, ValidationError):
        raise InputError(f"{path} is cut off or damaged. Copy it again.") from None


def _resampled_units(folder: RunFolder, training: FQETraining) -> str:
    """Name the units that the refits resample, and refuse a folder whose refits resampled others."""

    def in_result() -> str:
        return stored_evaluation(folder).resampled if (folder.path / RESULTS).exists() else "episodes"

    units = training.problems[0].dataset.units
    wanted = "episodes" if training.buffer.groups is None else f"groups {hash_arrays([units])[:16]}"
    earlier = folder.earlier_record()
    if earlier and earlier.target and earlier.settings.seeds == training.settings.seeds:
        # Before format 4 only the finished result said which units these were, and not which groups.
        stored = earlier.target.get("resampled") or on_first_host(in_result)
        if stored not in (wanted, wanted.split()[0]):
            ours, theirs = wanted.split()[0], stored.split()[0]
            raise InputError(
                f"{folder.path} holds refits that resampled {'other ' * (ours == theirs)}{theirs}, and this log "
                f"needs refits on its {ours}. Choose another --out."
            )
    return wanted
