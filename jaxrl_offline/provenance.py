"""A trained policy carries its provenance: the episodes that shaped it, and the verdict on it."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import numpy as np

from jaxrl_offline.data.fingerprints import Sketch
from jaxrl_offline.data.hashing import hash_arrays
from jaxrl_offline.draws import is_key
from jaxrl_offline.policies import Policy

REMEMBERED_POLICIES = 1024

AnyPolicy = TypeVar("AnyPolicy", bound=Policy)


@dataclass(frozen=True)
class Verdict:
    """A verdict is what the test of `improve` says of a policy, with the reason."""

    verdict: str
    """The test's `better`, `not_better` or `inconclusive`. Otherwise `unfinished` if the test was not of this
    checkpoint, or `changed` if the policy was altered after it left its run."""
    reason: str


@dataclass(frozen=True)
class Provenance:
    """Provenance is what a policy knows of the run that it was taken from."""

    fingerprints: tuple[str, ...]
    """The fingerprints of its training logs, and of any log that `improve` split to get one of those."""
    sketches: tuple[Sketch, ...]
    """A sample of hashes from each training log, by which its episodes are recognised inside another."""
    verdict: Verdict | None = None
    """None unless the run is `improve`'s."""
    digest: str | None = None
    """A hash of the policy as it left the run."""


# The result of a compiled function has no provenance (see `pytree.annotation`), so it is known again by its arrays.
_by_digest: OrderedDict[str, Provenance] = OrderedDict()


def with_provenance(policy: AnyPolicy, provenance: Provenance) -> AnyPolicy:
    """Return the policy carrying `provenance`, which changes neither its leaves nor its pytree structure."""
    digest = _digest(policy)
    _by_digest[digest] = provenance = replace(provenance, digest=digest)
    _by_digest.move_to_end(digest)
    if len(_by_digest) > REMEMBERED_POLICIES:
        _by_digest.popitem(last=False)
    return policy.replace(provenance=provenance)


def own_provenance(policy: Policy) -> Provenance | None:
    """Return the provenance of a policy that is still as it left its run, and None for any other."""
    digest = _digest(policy)
    return policy.provenance if policy.provenance and policy.provenance.digest == digest else _by_digest.get(digest)


def all_provenances(policy: Policy) -> Iterator[Provenance]:
    """Yield the provenance of each trained policy that this one is, was made from, or holds in a field."""
    if provenance := own_provenance(policy) or policy.provenance:
        yield provenance
    for part in jax.tree.leaves(policy, is_leaf=lambda node: node is not policy and isinstance(node, Policy)):
        if isinstance(part, Policy):
            yield from all_provenances(part)


def _digest(policy: Policy) -> str:
    def numbers(leaf: Any) -> np.ndarray:
        # One type for all, because `jit` turns Python's numbers and float64 into 32-bit arrays.
        return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf).astype(np.float32)

    return f"{type(policy).__qualname__} {hash_arrays(map(numbers, jax.tree.leaves(policy)))}"
