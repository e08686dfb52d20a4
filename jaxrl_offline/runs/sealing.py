"""A checkpoint's seal: the checksum of its arrays, and what ties it to the rest of its run's folder."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import jax
import numpy as np

_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Seal:
    """What a checkpoint stores beside the states, so that any change to them or to the run's files shows."""

    step: int
    arrays: int
    """The `checksum` of the other arrays."""
    metrics: int
    """The checksum of the metrics file up to this step."""
    record: str
    """The text of `run.json` when the checkpoint was written."""

    def as_array(self) -> np.ndarray:
        """Return the seal as bytes that start with their own SHA-256."""
        content = json.dumps(asdict(self)).encode()
        return np.frombuffer(hashlib.sha256(content).digest() + content, np.uint8)

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self | None:
        """Return the seal that `as_array` stored, or None if the bytes have changed."""
        digest, content = array[:_DIGEST_BYTES].tobytes(), array[_DIGEST_BYTES:].tobytes()
        return cls(**json.loads(content)) if hashlib.sha256(content).digest() == digest else None


def checksum(arrays: Mapping[str, Any]) -> int:
    """Return the sum of the SHA-256 hashes of the arrays' rows, each with its array's name, type and row number.

    Of a JAX array, only this host's shards count. As the checksum is a sum, the hosts' checksums of their own shards
    add up to that of the whole arrays, however those were divided.
    """
    total = 0
    for name, array in arrays.items():
        parts = [(0, array)]
        if isinstance(array, jax.Array):
            parts = [(shard.index[0].start or 0, shard.data) for shard in array.addressable_shards]
        for first, rows in parts:
            label = f"{name} {rows.dtype.name} {rows.shape[1:]}"
            for number, row in enumerate(np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8), first):
                digest = hashlib.sha256(f"{label} {number}".encode())
                digest.update(row.data)
                total += int.from_bytes(digest.digest())
    return total
