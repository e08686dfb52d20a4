"""How an evaluation's folder knows its policies again, also on hardware that rounds differently."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl_offline.data.summary import hash_arrays

PROJECTIONS = 8
ROUNDING = 1e-5
"""The root mean square difference in outputs, which are of about unit size, that counts as rounding."""
MOST_ROUNDING = 0.02
"""The most for a whole log, so that another choice at a single row never passes for rounding."""


def policy_fingerprint(outputs: Sequence[np.ndarray], program: str | None) -> dict[str, Any]:
    """Describe policies by what they do, because their code can change while their arrays stay the same.

    Args:
        outputs: Their actions, probabilities or log densities over the log.
        program: A hash of their compiled code and arrays, if they have one.
    """
    # Random projections keep the distance between two sets of outputs (Johnson and Lindenstrauss) in a few numbers.
    # NumPy promises never to change the numbers of this generator.
    generator, sums, size = np.random.RandomState(0), np.zeros(PROJECTIONS), sum(array.size for array in outputs)
    for array in outputs:
        values = np.nan_to_num(array.astype(np.float64).ravel(), neginf=-1e3)
        sums += [values @ (generator.randint(2, size=values.size, dtype=np.int8) * 2 - 1) for _ in sums]
    tolerance = min(ROUNDING * math.sqrt(size), MOST_ROUNDING)
    return {"policy": hash_arrays(outputs)[:16], "projections": (sums / tolerance).tolist(), "program": program}


def same_policies(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Return whether two fingerprints have the same outputs up to rounding, or the same program.

    The program settles it for a policy that takes the best of nearly equal actions, where rounding changes the choice.
    """
    if first["policy"] == second["policy"] or (first.get("program") and first["program"] == second.get("program")):
        return True
    if "projections" not in first or "projections" not in second:  # Run formats before 4.
        return False
    return bool(np.mean(np.subtract(first["projections"], second["projections"]) ** 2) <= 1)
