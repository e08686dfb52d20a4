"""The verdict that `improve` leaves in a run's folder, and what it lets be deployed."""

import logging
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from jaxrl_offline.errors import InputError
from jaxrl_offline.policies import Policy
from jaxrl_offline.provenance import Verdict, all_provenances, own_provenance
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.record import RunRecord

logger = logging.getLogger(__name__)

RESULTS = "improvement.json"
_REPEAT = "Repeat the improve command to finish it."
NOT_TESTED = Verdict("unfinished", f"improve stopped before it tested this policy. {_REPEAT}")
TRAINED_FURTHER = Verdict("changed", "It started from a policy of improve, whose verdict does not carry over.")
_FROM_WORST = ("unfinished", "not_better", "changed", "inconclusive", "better")


@dataclass(frozen=True)
class _Tested(Verdict):
    step: int | None = None
    """Before run format 4 it was not stored, and is the run's budget."""


def stored_verdict(folder: RunFolder, record: RunRecord, step: int) -> Verdict | None:
    """Return the verdict on the checkpoint at `step`, or None if `improve` did not make the run."""
    if not (path := folder.path / RESULTS).exists():
        return NOT_TESTED if record.data.part_of else None
    try:
        tested = TypeAdapter(_Tested).validate_json(path.read_bytes())
    except (OSError, ValidationError):
        tested = None
    if tested is None or tested.verdict not in _FROM_WORST:
        return Verdict("unfinished", f"{path} is cut off or damaged. Copy it again, or repeat the improve command.")
    if step == (tested_step := tested.step or (record.settings.steps if record.data.part_of else None)):
        return Verdict(tested.verdict, tested.reason)
    if tested_step in folder.checkpoints.steps():
        advice = f"Pass --step {tested_step} for the policy that it tested."
    else:
        advice = "The tested one is not in the folder, so run improve again."
    return Verdict("unfinished", f"improve did not test the checkpoint at step {step:,}. {advice}")


def deployable_verdict(policy: Policy, force: bool) -> Verdict | None:
    """Return the verdict on a policy that is to be deployed, if it has one. Refuse one that failed or missed its test.

    Args:
        policy: It may have been changed since it left its run, or hold trained policies in its fields.
        force: Whether to accept `not_better` and `changed`.
    """
    verdicts = [source.verdict for source in all_provenances(policy) if source.verdict]
    if not verdicts:
        return None
    if not ((own := own_provenance(policy)) and own.verdict):
        reason = "This policy was made from the one that improve tested, and its verdict does not carry over."
        verdicts.append(Verdict("changed", reason))
    worst = min(verdicts, key=lambda each: _FROM_WORST.index(each.verdict))
    if worst.verdict == "unfinished":
        raise InputError(f"The run is unfinished, so its policy has no verdict: {worst.reason}")
    if worst.verdict in ("not_better", "changed") and not force:
        raise InputError(
            f"The verdict on this policy is {worst.verdict}. {worst.reason} To deploy it regardless, pass --force "
            "(force=True in Python)."
        )
    if worst.verdict != "better":
        logger.warning("The verdict is %s, so this policy has not been shown to beat the log's.", worst.verdict)
    return worst
