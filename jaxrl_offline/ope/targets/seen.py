"""Tell whether a policy has seen episodes of a log, which is then no independent test of it."""

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.fingerprints import fingerprint
from jaxrl_offline.policies import Policy
from jaxrl_offline.provenance import all_provenances, own_provenance
from jaxrl_offline.runs.run import Run, scaling_of
from jaxrl_offline.runs.view import PolicyView


def has_seen(subject: object, whole: ReplayBuffer, used: ReplayBuffer, view: PolicyView) -> bool | None:
    """Return whether episodes of a log served to train, choose or test a run or a policy.

    Args:
        subject: What is being evaluated.
        whole: The log as it was read.
        used: Those of its episodes that the evaluation uses, with their own rewards.
        view: How the subject sees the log.

    Returns:
        None if that cannot be told. So it is for a function, for columns of probabilities, and for a policy that was
        written or changed by hand and has no part that saw the log.
    """
    if not isinstance(subject, Run | Policy):
        return None
    sources = [subject.provenance] if isinstance(subject, Run) else list(all_provenances(subject))
    if sources:
        name, episodes = fingerprint(whole), view.rows_of(used)
        for source in sources:
            if name in source.fingerprints or any(each.shares_episodes_with(episodes) for each in source.sketches):
                return True
    if isinstance(subject, Run) or own_provenance(subject):
        return False
    return _was_scaled_to(subject, whole) or None


def _was_scaled_to(policy: Policy, log: ReplayBuffer) -> bool:
    """Return whether the policy has the log's means and spreads, as one does that was trained outside any run."""
    if (scaling := scaling_of(policy)) is None:
        return False
    statistics = ["observation_mean", "observation_std"]
    if not np.nan_to_num(log.narrow.observations % 1).any():  # Those of whole numbers can agree by chance.
        statistics.append("reward_unit")
    return all(np.array_equal(getattr(scaling, name), getattr(log.scaling, name)) for name in statistics)
