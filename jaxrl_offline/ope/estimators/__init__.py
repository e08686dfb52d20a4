"""The estimators, and the names by which users choose among them."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from jaxrl_offline import user_code
from jaxrl_offline.errors import InputError, shortened, suggest
from jaxrl_offline.ope.estimators.base import Estimator
from jaxrl_offline.ope.estimators.fqe import FQEEstimator
from jaxrl_offline.ope.estimators.importance_sampling import DR, IS, PDIS, WDR, WIS, WPDIS
from jaxrl_offline.ope.estimators.markov import LSTD, CountModel, MarginalDR

Estimators: TypeAlias = str | Estimator | Sequence[str | Estimator]

ESTIMATORS: dict[str, type[Estimator]] = {
    each.name: each for each in (FQEEstimator, LSTD, CountModel, IS, PDIS, WIS, WPDIS, DR, WDR, MarginalDR)
}
"""The shipped estimators by name, in the order in which results list them."""
MOST_ROBUST: tuple[Estimator, ...] = (WDR(), MarginalDR())
"""The best estimator without the Markov assumption, and the best with it. Neither trains a network."""


def chosen_estimators(given: Estimators | None) -> list[Estimator]:
    """Return the estimators that a user gave as instances, names or `MODULE:CLASS`, or else all the shipped ones."""
    if given is None:
        return [each() for each in ESTIMATORS.values()]
    entries: Any = given.split(",") if isinstance(given, str) else given
    chosen: dict[str, Estimator] = {}
    for estimator in map(_estimator, (list(entries) or [""]) if isinstance(entries, Iterable) else [entries]):
        name, owner = estimator.name, type(estimator).__name__
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise InputError(f"{owner} has the name {shortened(repr(name))}. Give it a line of text.")
        if not estimator.is_shipped() and (name in chosen or name.lower() in ESTIMATORS):
            raise InputError(f'Another estimator is already called "{name}". Give {owner} its own name.')
        chosen.setdefault(name, estimator)
    return list(chosen.values())


def _estimator(entry: Any) -> Estimator:
    found = entry
    if isinstance(entry, str) and user_code.is_reference(reference := entry.strip()):
        found = user_code.load(reference)
    elif isinstance(entry, str):
        if (name := entry.strip().lower()) not in ESTIMATORS:
            raise InputError(f'Unknown estimator "{name}". {suggest(name, ESTIMATORS)} Give your own as MODULE:CLASS.')
        found = ESTIMATORS[name]
    if isinstance(found, type) and issubclass(found, Estimator):
        try:
            inspect.signature(found).bind()
        except TypeError:
            raise InputError(f"{found.__name__} needs arguments. Give them defaults, or name an instance.") from None
        return found.asked_for()
    if not isinstance(found, Estimator):
        raise InputError(f"{shortened(repr(entry))} is not an estimator. Subclass jo.Estimator, and define estimate.")
    return found
