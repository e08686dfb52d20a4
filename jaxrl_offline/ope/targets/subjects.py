"""What a user may ask to have evaluated: a run, a policy, a function, "uniform", or columns of the log."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeAlias

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.io.loading import Data, as_buffer, as_remembered, is_table_source
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.errors import InputError
from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.ope.targets.functions import function_target
from jaxrl_offline.ope.targets.sources import column_target, policy_targets, uniform_target
from jaxrl_offline.ope.targets.target_policy import TargetPolicy
from jaxrl_offline.policies import Policy
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.run import Run, Trial, trials_and_policies
from jaxrl_offline.runs.view import PolicyView
from jaxrl_offline.settings import UNCHECKED

Subject: TypeAlias = Annotated[Run | Policy | Callable[[Any], Any] | str, UNCHECKED]


def data_for(subject: Subject, data: ReplayBuffer | Data, options: Mapping[str, Any] | None = None) -> ReplayBuffer:
    """Read a log for a subject. A run remembers how its own log was read, and `options` override that."""
    options = dict(options or {})
    if isinstance(subject, str) and subject != "uniform":
        has_columns = data.target_probabilities is not None if isinstance(data, ReplayBuffer) else is_table_source(data)
        if not any(mark in subject for mark in "*,") and (not has_columns or RunFolder(subject).holds_a_run()):
            raise InputError(
                f'The target "{subject}" is neither uniform nor columns of a table, such as "pi_*". Give a run\'s '
                "folder without --target, or in Python open it with restore()."
            )
        if not has_columns and not isinstance(data, ReplayBuffer):
            raise InputError("Probability columns need a table, and the data holds arrays.")
        options["columns"] = options.get("columns", {}) | {"target": subject}
    if not isinstance(subject, Run):
        return as_buffer(data, DataOptions.parse(options))
    trained_on = subject.record.data
    # Another log may be too short to show the kind of action.
    return as_remembered(data, trained_on.options, {"actions": trained_on.action_space["kind"]} | options)


def policies_of(subject: Subject) -> tuple[list[Trial], Mapping[int, Any]]:
    """Return every trial to report on, and the policies of the healthy ones. Anything but a run is one trial."""
    if isinstance(subject, Run | Policy) or not (isinstance(subject, str) or callable(subject)):
        return trials_and_policies(subject)
    return [Trial(0, None, {}, "ok")], {0: subject}


def targets_of(
    policies: Sequence[Any],
    dataset: OPEDataset,
    view: PolicyView,
    progress: bool = False,
    block_rows: int | None = None,
) -> list[TargetPolicy]:
    """Make a target of each of a subject's policies. The seeds of their draws count up from the dataset's."""
    if isinstance(first := policies[0], Policy):
        seeds = range(dataset.seed, dataset.seed + len(policies))
        return policy_targets(policies, dataset, view, seeds, progress, block_rows)
    if callable(first):
        return [function_target(first, dataset)]
    return [uniform_target(dataset, dataset.seed) if first == "uniform" else column_target(dataset)]


def name_of(subject: Subject) -> str | None:
    """Return the words by which a result names a run or a `--target`."""
    if isinstance(subject, Run):
        return f"{subject.learner.name}{f' in {subject.path}' if subject.path else ''} at {subject.step_text}"
    return f"the target {subject}" if isinstance(subject, str) else None
