"""Redaction takes single rows' values out of stored results, because a page gets passed around."""

import re
from dataclasses import replace

from jaxrl_offline.ope.results import Estimate, EvaluatedTrial

# Greedy, because a label in the example may itself hold the closing words.
_EXAMPLE = re.compile(r", (?:such as|for example) .*(?=\. The log cannot say what follows them)", re.DOTALL)
# With one-step episodes, the ends of this range are the rewards of two rows.
_RETURN_RANGE = re.compile(r"(?<=lies outside )\S+ to \S+, ")


def redacted(reason: str) -> str:
    """Return a reason without the observation, action or extreme rewards that it quotes."""
    return _RETURN_RANGE.sub("", _EXAMPLE.sub("", reason))


def redacted_trial(trial: EvaluatedTrial) -> EvaluatedTrial:
    """Return a trial whose reasons for missing values and intervals are redacted."""

    def cleaned(each: Estimate) -> Estimate:
        refused, withheld = (reason and redacted(reason) for reason in (each.refused, each.withheld))
        return replace(each, refused=refused, withheld=withheld)

    return replace(trial, estimates={name: cleaned(each) for name, each in trial.estimates.items()})
