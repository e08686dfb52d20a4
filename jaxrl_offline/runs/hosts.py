"""What the processes of one run must agree on. With a single process, all of it is trivial."""

import hashlib
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_first_host() -> bool:
    """Only the first writes records and metrics."""
    return jax.process_index() == 0


def from_every_host(number: int) -> list[int]:
    """Also waits for them all."""
    if jax.process_count() == 1:
        return [number]
    return multihost_utils.process_allgather(np.int32(number)).ravel().tolist()


def hosts_agree_on(value: Any) -> bool:
    digest = int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:4], signed=True)
    return len(set(from_every_host(digest))) == 1


def on_every_host(tree: Any) -> Any:
    """Whole copies of sharded arrays."""
    return jax.device_get(tree) if jax.process_count() == 1 else multihost_utils.process_allgather(tree, tiled=True)
